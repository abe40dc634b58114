"""Exponentials and logarithms."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor as Raw

from toro._tensor import ops, results
from toro._tensor.aliases import Operand, TensorLike
from toro._tensor.base import Base

if TYPE_CHECKING:
    from toro._tensor.tensor import Tensor


class Exponential(Base):
    """Exponentials and logarithms."""

    __slots__ = ()

    def exp(self) -> Tensor:
        """`e ** x`."""
        return self._unary(ops.exp)

    def exp_(self) -> Tensor:
        """`exp`, in place."""
        return self._update(Raw.exp_)

    def exp2(self) -> Tensor:
        """`2 ** x`."""
        return self._unary(ops.exp2)

    def exp2_(self) -> Tensor:
        """`exp2`, in place."""
        return self._update(Raw.exp2_)

    def expm1(self) -> Tensor:
        """`exp(x) - 1`, accurate for small `x`."""
        return self._unary(ops.expm1)

    def expm1_(self) -> Tensor:
        """`expm1`, in place."""
        return self._update(Raw.expm1_)

    def log(self) -> Tensor:
        """The natural logarithm."""
        return self._unary(ops.log)

    def log_(self) -> Tensor:
        """`log`, in place."""
        return self._update(Raw.log_)

    def log2(self) -> Tensor:
        """The logarithm to base 2."""
        return self._unary(ops.log2)

    def log2_(self) -> Tensor:
        """`log2`, in place."""
        return self._update(Raw.log2_)

    def log10(self) -> Tensor:
        """The logarithm to base 10."""
        return self._unary(ops.log10)

    def log10_(self) -> Tensor:
        """`log10`, in place."""
        return self._update(Raw.log10_)

    def log1p(self) -> Tensor:
        """`log(1 + x)`, accurate for small `x`."""
        return self._unary(ops.log1p)

    def log1p_(self) -> Tensor:
        """`log1p`, in place."""
        return self._update(Raw.log1p_)

    def logit(self, eps: float | None = None) -> Tensor:
        """`log(x / (1 - x))`, the inverse of `sigmoid`. `eps` first clamps `x` to `[eps, 1 - eps]`."""
        return self._binary(ops.logit, eps)

    def logit_(self, eps: float | None = None) -> Tensor:
        """`logit`, in place."""
        return self._update_with(Raw.logit_, eps)

    def logaddexp(self, other: TensorLike) -> Tensor:
        """`log(exp(x) + exp(other))`, without overflow."""
        return self._binary(ops.logaddexp, other)

    def logaddexp2(self, other: TensorLike) -> Tensor:
        """`log2(2**x + 2**other)`, without overflow."""
        return self._binary(ops.logaddexp2, other)

    def xlogy(self, other: Operand) -> Tensor:
        """`x * log(other)`, and 0 where `x` is 0."""
        return self._binary(ops.xlogy, other)

    def xlogy_(self, other: Operand) -> Tensor:
        """`xlogy`, in place."""
        return self._update_with(Raw.xlogy_, other)

    def xlog1py(self, other: Operand) -> Tensor:
        """`x * log1p(other)`, and 0 where `x` is 0."""
        return self._binary(torch.special.xlog1py, other)

    def entr(self) -> Tensor:
        """`-x * log(x)`: each probability's share of the entropy."""
        return self._unary(torch.special.entr)

    def ldexp(self, other: TensorLike) -> Tensor:
        """`x * 2**other`."""
        return self._binary(ops.ldexp, other)

    def ldexp_(self, other: TensorLike) -> Tensor:
        """`ldexp`, in place."""
        return self._update_with(Raw.ldexp_, other)

    def frexp(self) -> results.Frexp:
        """The mantissa and the exponent, such that `x == mantissa * 2**exponent`."""
        return self._query(Raw.frexp)
