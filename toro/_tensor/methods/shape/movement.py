"""Repeating, reversing, shifting and padding elements, and diagonals."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor as Raw

from toro._tensor import ops
from toro._tensor.aliases import Ints, TensorLike
from toro._tensor.base import Base, call

if TYPE_CHECKING:
    from toro._tensor.tensor import Tensor


class Movement(Base):
    """Repeating, reversing, shifting and padding elements, and diagonals."""

    __slots__ = ()

    def repeat(self, repeats: Ints, *more: int) -> Tensor:
        """Copies of the whole tensor, side by side, with one count for each axis."""
        return self._with_sizes(Raw.repeat, repeats, more)

    def tile(self, dims: Ints, *more: int) -> Tensor:
        """`repeat`, where counts missing for the leading axes are 1."""
        return self._with_sizes(Raw.tile, dims, more)

    def repeat_interleave(
        self, repeats: TensorLike | int, dim: int | None = None, *, output_size: int | None = None
    ) -> Tensor:
        """Repeat each element where it stands, along `dim` or in the flattened tensor."""
        if output_size is None:
            return self._ternary(ops.repeat_interleave, repeats, dim)
        return call(ops.repeat_interleave, self, repeats, dim, output_size=output_size)

    def flip(self, dims: Ints, *more: int) -> Tensor:
        """A copy with the axes `dims` reversed."""
        return self._with_sizes(Raw.flip, dims, more)

    def fliplr(self) -> Tensor:
        """A copy with the second axis reversed."""
        return self._unary(ops.fliplr)

    def flipud(self) -> Tensor:
        """A copy with the first axis reversed."""
        return self._unary(ops.flipud)

    def roll(self, shifts: Ints, dims: Ints = ()) -> Tensor:
        """Shift elements along `dims`; those that fall off one end return at the other."""
        return self._ternary(ops.roll, shifts, dims)

    def rot90(self, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
        """Turn by `k` right angles, from the first of `dims` towards the second."""
        return self._ternary(ops.rot90, k, dims)

    def pad(self, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
        """Pad by `(before, after)` amounts, given for the last axis first."""
        return call(F.pad, self, pad, mode, value)

    def tril(self, diagonal: int = 0) -> Tensor:
        """Keep the elements on and below `diagonal`, and zero the rest."""
        return self._binary(ops.tril, diagonal)

    def tril_(self, diagonal: int = 0) -> Tensor:
        """`tril`, in place."""
        return self._update_with(Raw.tril_, diagonal)

    def triu(self, diagonal: int = 0) -> Tensor:
        """Keep the elements on and above `diagonal`, and zero the rest."""
        return self._binary(ops.triu, diagonal)

    def triu_(self, diagonal: int = 0) -> Tensor:
        """`triu`, in place."""
        return self._update_with(Raw.triu_, diagonal)

    def diag(self, diagonal: int = 0) -> Tensor:
        """A vector as a diagonal matrix, or a matrix's diagonal as a vector."""
        return self._binary(ops.diag, diagonal)

    def diag_embed(self, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
        """Diagonal matrices whose diagonals are the last axis."""
        return self._query(Raw.diag_embed, offset, dim1, dim2)

    def diagflat(self, offset: int = 0) -> Tensor:
        """A diagonal matrix of all the elements."""
        return self._binary(ops.diagflat, offset)

    def diagonal(self, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
        """A view of the diagonal of `dim1` and `dim2`, as the last axis."""
        return self._query(Raw.diagonal, offset, dim1, dim2)

    def linalg_diagonal(self, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
        """`diagonal`, by default of the last two axes."""
        return call(torch.linalg.diagonal, self, offset=offset, dim1=dim1, dim2=dim2)
