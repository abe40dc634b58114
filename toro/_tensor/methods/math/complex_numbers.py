"""The parts and conjugates of complex tensors."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor as Raw

from toro._tensor import ops
from toro._tensor.aliases import Operand, TensorLike
from toro._tensor.base import Base

if TYPE_CHECKING:
    from toro._tensor.tensor import Tensor


class ComplexNumbers(Base):
    """The parts and conjugates of complex tensors."""

    __slots__ = ()

    @property
    def real(self) -> Tensor:
        """The real parts, as a view."""
        return self._unary(ops.real)

    @real.setter
    def real(self, value: Operand) -> None:
        self._update(setattr, "real", value)

    @property
    def imag(self) -> Tensor:
        """The imaginary parts, as a view."""
        return self._unary(ops.imag)

    @imag.setter
    def imag(self, value: Operand) -> None:
        self._update(setattr, "imag", value)

    def angle(self) -> Tensor:
        """The phase of each element, in radians."""
        return self._unary(ops.angle)

    def polar(self, angle: TensorLike) -> Tensor:
        """The complex numbers with these moduli and the phases `angle`."""
        return self._binary(ops.polar, angle)

    def conj(self) -> Tensor:
        """The complex conjugate, as a lazy view."""
        return self._unary(ops.conj)

    def conj_physical(self) -> Tensor:
        """The complex conjugate, computed at once."""
        return self._unary(ops.conj_physical)

    def conj_physical_(self) -> Tensor:
        """`conj_physical`, in place."""
        return self._update(Raw.conj_physical_)

    def is_conj(self) -> bool:
        """Whether this is a lazy conjugate view."""
        return self.raw.is_conj()

    def is_neg(self) -> bool:
        """Whether this is a lazy negated view."""
        return self.raw.is_neg()

    def resolve_conj(self) -> Tensor:
        """The same values, with a lazy conjugation carried out."""
        return self._unary(ops.resolve_conj)

    def resolve_neg(self) -> Tensor:
        """The same values, with a lazy negation carried out."""
        return self._unary(ops.resolve_neg)

    def view_as_real(self) -> Tensor:
        """A real view with a last axis of size 2: real part, imaginary part."""
        return self._unary(ops.view_as_real)

    def view_as_complex(self) -> Tensor:
        """A complex view of a real tensor whose last axis has size 2."""
        return self._unary(ops.view_as_complex)
