"""Logical and bitwise operations."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor as Raw

from toro._tensor import ops
from toro._tensor.aliases import Operand, TensorLike
from toro._tensor.base import Base

if TYPE_CHECKING:
    from toro._tensor.tensor import Tensor


class Logic(Base):
    """Logical and bitwise operations."""

    __slots__ = ()

    def logical_and(self, other: TensorLike) -> Tensor:
        """Where both elements are non-zero."""
        return self._binary(ops.logical_and, other)

    def logical_and_(self, other: TensorLike) -> Tensor:
        """`logical_and`, in place."""
        return self._update_with(Raw.logical_and_, other)

    def logical_or(self, other: TensorLike) -> Tensor:
        """Where either element is non-zero."""
        return self._binary(ops.logical_or, other)

    def logical_or_(self, other: TensorLike) -> Tensor:
        """`logical_or`, in place."""
        return self._update_with(Raw.logical_or_, other)

    def logical_xor(self, other: TensorLike) -> Tensor:
        """Where exactly one of the two elements is non-zero."""
        return self._binary(ops.logical_xor, other)

    def logical_xor_(self, other: TensorLike) -> Tensor:
        """`logical_xor`, in place."""
        return self._update_with(Raw.logical_xor_, other)

    def logical_not(self) -> Tensor:
        """Where the element is zero."""
        return self._unary(ops.logical_not)

    def logical_not_(self) -> Tensor:
        """`logical_not`, in place."""
        return self._update(Raw.logical_not_)

    def bitwise_and(self, other: Operand) -> Tensor:
        """`x & other`."""
        return self._binary(ops.bitwise_and, other)

    def bitwise_and_(self, other: Operand) -> Tensor:
        """`bitwise_and`, in place."""
        return self._update_with(Raw.bitwise_and_, other)

    def bitwise_or(self, other: Operand) -> Tensor:
        """`x | other`."""
        return self._binary(ops.bitwise_or, other)

    def bitwise_or_(self, other: Operand) -> Tensor:
        """`bitwise_or`, in place."""
        return self._update_with(Raw.bitwise_or_, other)

    def bitwise_xor(self, other: Operand) -> Tensor:
        """`x ^ other`."""
        return self._binary(ops.bitwise_xor, other)

    def bitwise_xor_(self, other: Operand) -> Tensor:
        """`bitwise_xor`, in place."""
        return self._update_with(Raw.bitwise_xor_, other)

    def bitwise_not(self) -> Tensor:
        """`~x`: every bit flipped."""
        return self._unary(ops.bitwise_not)

    def bitwise_not_(self) -> Tensor:
        """`bitwise_not`, in place."""
        return self._update(Raw.bitwise_not_)

    def bitwise_left_shift(self, other: Operand) -> Tensor:
        """`x << other`."""
        return self._binary(ops.bitwise_left_shift, other)

    def bitwise_left_shift_(self, other: Operand) -> Tensor:
        """`bitwise_left_shift`, in place."""
        return self._update_with(Raw.bitwise_left_shift_, other)

    def bitwise_right_shift(self, other: Operand) -> Tensor:
        """`x >> other`."""
        return self._binary(ops.bitwise_right_shift, other)

    def bitwise_right_shift_(self, other: Operand) -> Tensor:
        """`bitwise_right_shift`, in place."""
        return self._update_with(Raw.bitwise_right_shift_, other)
