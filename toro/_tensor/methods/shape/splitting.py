"""Views of parts of a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor as Raw

from toro._tensor import ops
from toro._tensor.aliases import Ints, TensorLike
from toro._tensor.base import Base, call

if TYPE_CHECKING:
    from toro._tensor.tensor import Tensor


class Splitting(Base):
    """Views of parts of a tensor."""

    __slots__ = ()

    def select(self, dim: int, index: int) -> Tensor:
        """The slice at `index` along `dim`, without that axis."""
        return self._ternary(ops.select, dim, index)

    def narrow(self, dim: int, start: TensorLike | int, length: int) -> Tensor:
        """`length` slices from `start` along `dim`."""
        return call(Raw.narrow, self, dim, start, length)

    def narrow_copy(self, dim: int, start: int, length: int) -> Tensor:
        """`narrow`, as a copy."""
        return self._query(Raw.narrow_copy, dim, start, length)

    def unbind(self, dim: int = 0) -> tuple[Tensor, ...]:
        """Every slice along `dim`, without that axis."""
        return self._binary(Raw.unbind, dim)

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
        """At most `chunks` parts along `dim`, of one size but for the last."""
        return self._ternary(ops.chunk, chunks, dim)

    def split(self, split_size: Ints, dim: int = 0) -> tuple[Tensor, ...]:
        """Parts of `split_size` along `dim`, or one part for each size in a list."""
        return self._ternary(Raw.split, split_size, dim)

    def split_with_sizes(self, split_sizes: Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
        """One part for each of `split_sizes` along `dim`."""
        return self._ternary(ops.split_with_sizes, split_sizes, dim)

    def tensor_split(
        self, sections: Ints | TensorLike | None = None, dim: int = 0, *, indices: Sequence[int] | None = None
    ) -> tuple[Tensor, ...]:
        """Exactly `sections` parts of nearly one size along `dim`, or parts cut at a list of indices."""
        return self._ternary(ops.tensor_split, sections if indices is None else indices, dim)

    def vsplit(
        self, sections: Ints | None = None, *more: int, indices: Sequence[int] | None = None
    ) -> tuple[Tensor, ...]:
        """`tensor_split` along the first axis, where equal parts must come out even."""
        return call(Raw.vsplit, self, sections if indices is None else indices, *more)

    def hsplit(
        self, sections: Ints | None = None, *more: int, indices: Sequence[int] | None = None
    ) -> tuple[Tensor, ...]:
        """`tensor_split` along the second axis, where equal parts must come out even."""
        return call(Raw.hsplit, self, sections if indices is None else indices, *more)

    def dsplit(
        self, sections: Ints | None = None, *more: int, indices: Sequence[int] | None = None
    ) -> tuple[Tensor, ...]:
        """`tensor_split` along the third axis, where equal parts must come out even."""
        return call(Raw.dsplit, self, sections if indices is None else indices, *more)

    def unfold(self, dimension: int, size: int, step: int) -> Tensor:
        """Sliding windows of `size` along `dimension`, as a new last axis. See also `nn_unfold`."""
        return self._query(Raw.unfold, dimension, size, step)

    def unsafe_chunk(self, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
        """`chunk`, without autograd's check on changes made in place."""
        return self._ternary(ops.unsafe_chunk, chunks, dim)

    def unsafe_split(self, split_size: int, dim: int = 0) -> tuple[Tensor, ...]:
        """`split`, without autograd's check on changes made in place."""
        return self._ternary(ops.unsafe_split, split_size, dim)

    def unsafe_split_with_sizes(self, split_sizes: Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
        """`split_with_sizes`, without autograd's check on changes made in place."""
        return self._ternary(ops.unsafe_split_with_sizes, split_sizes, dim)
