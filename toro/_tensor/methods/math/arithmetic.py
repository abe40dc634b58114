"""Sums, products, quotients and powers, element by element."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor as Raw

from toro._tensor import ops
from toro._tensor.aliases import Number, Operand, TensorLike
from toro._tensor.base import Base, call

if TYPE_CHECKING:
    from toro._tensor.tensor import Tensor


class Arithmetic(Base):
    """Sums, products, quotients and powers, element by element."""

    __slots__ = ()

    def add(self, other: Operand, *, alpha: Number = 1) -> Tensor:
        """`x + alpha * other`."""
        if alpha == 1:
            return self._binary(ops.add, other)
        return call(ops.add, self, other, alpha=alpha)

    def add_(self, other: Operand, *, alpha: Number = 1) -> Tensor:
        """`add`, in place."""
        if alpha == 1:
            return self._update_with(Raw.add_, other)
        return self._update(Raw.add_, other, alpha=alpha)

    def sub(self, other: Operand, *, alpha: Number = 1) -> Tensor:
        """`x - alpha * other`."""
        if alpha == 1:
            return self._binary(ops.sub, other)
        return call(ops.sub, self, other, alpha=alpha)

    def sub_(self, other: Operand, *, alpha: Number = 1) -> Tensor:
        """`sub`, in place."""
        if alpha == 1:
            return self._update_with(Raw.sub_, other)
        return self._update(Raw.sub_, other, alpha=alpha)

    def subtract(self, other: Operand, *, alpha: Number = 1) -> Tensor:
        """Another name for `sub`."""
        if alpha == 1:
            return call(Raw.subtract, self, other)
        return call(Raw.subtract, self, other, alpha=alpha)

    def subtract_(self, other: Operand, *, alpha: Number = 1) -> Tensor:
        """`subtract`, in place."""
        if alpha == 1:
            return self._update_with(Raw.subtract_, other)
        return self._update(Raw.subtract_, other, alpha=alpha)

    def mul(self, other: Operand) -> Tensor:
        """`x * other`."""
        return self._binary(ops.mul, other)

    def mul_(self, other: Operand) -> Tensor:
        """`mul`, in place."""
        return self._update_with(Raw.mul_, other)

    def multiply(self, other: Operand) -> Tensor:
        """Another name for `mul`."""
        return self._binary(ops.multiply, other)

    def multiply_(self, other: Operand) -> Tensor:
        """`multiply`, in place."""
        return self._update_with(Raw.multiply_, other)

    def div(self, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
        """`x / other`, rounded if `rounding_mode` is `"floor"` or `"trunc"`."""
        if rounding_mode is None:
            return self._binary(ops.div, other)
        return call(ops.div, self, other, rounding_mode=rounding_mode)

    def div_(self, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
        """`div`, in place."""
        if rounding_mode is None:
            return self._update_with(Raw.div_, other)
        return self._update(Raw.div_, other, rounding_mode=rounding_mode)

    def divide(self, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
        """Another name for `div`."""
        return call(Raw.divide, self, other, rounding_mode=rounding_mode)

    def divide_(self, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
        """`divide`, in place."""
        return self._update(Raw.divide_, other, rounding_mode=rounding_mode)

    def true_divide(self, other: Operand) -> Tensor:
        """`x / other`, never rounded."""
        return self._binary(ops.true_divide, other)

    def true_divide_(self, other: Operand) -> Tensor:
        """`true_divide`, in place."""
        return self._update_with(Raw.true_divide_, other)

    def floor_divide(self, other: Operand) -> Tensor:
        """`x // other`: the quotient, rounded down."""
        return self._binary(ops.floor_divide, other)

    def floor_divide_(self, other: Operand) -> Tensor:
        """`floor_divide`, in place."""
        return self._update_with(Raw.floor_divide_, other)

    def remainder(self, other: Operand) -> Tensor:
        """`x % other`, with the sign of `other`."""
        return self._binary(ops.remainder, other)

    def remainder_(self, other: Operand) -> Tensor:
        """`remainder`, in place."""
        return self._update_with(Raw.remainder_, other)

    def fmod(self, other: Operand) -> Tensor:
        """The remainder of `x / other`, with the sign of `x`."""
        return self._binary(ops.fmod, other)

    def fmod_(self, other: Operand) -> Tensor:
        """`fmod`, in place."""
        return self._update_with(Raw.fmod_, other)

    def pow(self, exponent: Operand) -> Tensor:
        """`x ** exponent`."""
        return self._binary(ops.pow, exponent)

    def pow_(self, exponent: Operand) -> Tensor:
        """`pow`, in place."""
        return self._update_with(Raw.pow_, exponent)

    def float_power(self, exponent: Operand) -> Tensor:
        """`x ** exponent`, computed in double precision."""
        return self._binary(ops.float_power, exponent)

    def float_power_(self, exponent: Operand) -> Tensor:
        """`float_power`, in place."""
        return self._update_with(Raw.float_power_, exponent)

    def neg(self) -> Tensor:
        """`-x`."""
        return self._unary(ops.neg)

    def neg_(self) -> Tensor:
        """`neg`, in place."""
        return self._update(Raw.neg_)

    def negative(self) -> Tensor:
        """Another name for `neg`."""
        return self._unary(ops.negative)

    def negative_(self) -> Tensor:
        """`negative`, in place."""
        return self._update(Raw.negative_)

    def positive(self) -> Tensor:
        """`+x`: the same values."""
        return self._unary(ops.positive)

    def abs(self) -> Tensor:
        """The absolute value, or the modulus of a complex number."""
        return self._unary(ops.abs)

    def abs_(self) -> Tensor:
        """`abs`, in place."""
        return self._update(Raw.abs_)

    def absolute(self) -> Tensor:
        """Another name for `abs`."""
        return self._unary(ops.absolute)

    def absolute_(self) -> Tensor:
        """`absolute`, in place."""
        return self._update(Raw.absolute_)

    def sign(self) -> Tensor:
        """-1, 0 or 1, by the sign of each element."""
        return self._unary(ops.sign)

    def sign_(self) -> Tensor:
        """`sign`, in place."""
        return self._update(Raw.sign_)

    def sgn(self) -> Tensor:
        """`sign`, extended to complex numbers as `x / abs(x)`."""
        return self._unary(ops.sgn)

    def sgn_(self) -> Tensor:
        """`sgn`, in place."""
        return self._update(Raw.sgn_)

    def copysign(self, other: Operand) -> Tensor:
        """The magnitude of `x` with the sign of `other`."""
        return self._binary(ops.copysign, other)

    def copysign_(self, other: Operand) -> Tensor:
        """`copysign`, in place."""
        return self._update_with(Raw.copysign_, other)

    def reciprocal(self) -> Tensor:
        """`1 / x`."""
        return self._unary(ops.reciprocal)

    def reciprocal_(self) -> Tensor:
        """`reciprocal`, in place."""
        return self._update(Raw.reciprocal_)

    def square(self) -> Tensor:
        """`x * x`."""
        return self._unary(ops.square)

    def square_(self) -> Tensor:
        """`square`, in place."""
        return self._update(Raw.square_)

    def sqr(self) -> Tensor:
        """Another name for `square`."""
        return self._unary(ops.square)

    def sqrt(self) -> Tensor:
        """The square root."""
        return self._unary(ops.sqrt)

    def sqrt_(self) -> Tensor:
        """`sqrt`, in place."""
        return self._update(Raw.sqrt_)

    def rsqrt(self) -> Tensor:
        """`1 / sqrt(x)`."""
        return self._unary(ops.rsqrt)

    def rsqrt_(self) -> Tensor:
        """`rsqrt`, in place."""
        return self._update(Raw.rsqrt_)

    def hypot(self, other: TensorLike) -> Tensor:
        """`sqrt(x**2 + other**2)`, without overflow on the way."""
        return self._binary(ops.hypot, other)

    def hypot_(self, other: TensorLike) -> Tensor:
        """`hypot`, in place."""
        return self._update_with(Raw.hypot_, other)

    def addcmul(self, tensor1: TensorLike, tensor2: TensorLike, *, value: Number = 1) -> Tensor:
        """`x + value * tensor1 * tensor2`."""
        if value == 1:
            return self._ternary(ops.addcmul, tensor1, tensor2)
        return call(ops.addcmul, self, tensor1, tensor2, value=value)

    def addcmul_(self, tensor1: TensorLike, tensor2: TensorLike, *, value: Number = 1) -> Tensor:
        """`addcmul`, in place."""
        if value == 1:
            return self._update(Raw.addcmul_, tensor1, tensor2)
        return self._update(Raw.addcmul_, tensor1, tensor2, value=value)

    def addcdiv(self, tensor1: TensorLike, tensor2: TensorLike, *, value: Number = 1) -> Tensor:
        """`x + value * tensor1 / tensor2`."""
        if value == 1:
            return self._ternary(ops.addcdiv, tensor1, tensor2)
        return call(ops.addcdiv, self, tensor1, tensor2, value=value)

    def addcdiv_(self, tensor1: TensorLike, tensor2: TensorLike, *, value: Number = 1) -> Tensor:
        """`addcdiv`, in place."""
        if value == 1:
            return self._update(Raw.addcdiv_, tensor1, tensor2)
        return self._update(Raw.addcdiv_, tensor1, tensor2, value=value)

    def lerp(self, end: TensorLike, weight: Operand) -> Tensor:
        """`x + weight * (end - x)`: the point a fraction of the way to `end`."""
        return self._ternary(ops.lerp, end, weight)

    def lerp_(self, end: TensorLike, weight: Operand) -> Tensor:
        """`lerp`, in place."""
        return self._update(Raw.lerp_, end, weight)

    def gcd(self, other: TensorLike) -> Tensor:
        """The greatest common divisor of integers."""
        return self._binary(ops.gcd, other)

    def gcd_(self, other: TensorLike) -> Tensor:
        """`gcd`, in place."""
        return self._update_with(Raw.gcd_, other)

    def lcm(self, other: TensorLike) -> Tensor:
        """The least common multiple of integers."""
        return self._binary(ops.lcm, other)

    def lcm_(self, other: TensorLike) -> Tensor:
        """`lcm`, in place."""
        return self._update_with(Raw.lcm_, other)

    def affine(self, mul: Operand, add: Operand) -> Tensor:
        """`x * mul + add`.

        >>> Tensor([1.0, 2.0]).affine(2.0, 1.0).tolist()
        [3.0, 5.0]
        """
        return self._ternary(lambda x, mul, add: x.mul(mul).add(add), mul, add)
