"""Sorting, searching and distinct values."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, overload

import torch
from torch import Tensor as Raw

from toro._tensor import ops, results
from toro._tensor.aliases import Ints, Operand, TensorLike
from toro._tensor.base import Base, call

if TYPE_CHECKING:
    from toro._tensor.tensor import Tensor


class Sorting(Base):
    """Sorting, searching and distinct values."""

    __slots__ = ()

    def sort(
        self, dim: int = -1, descending: bool = False, *, stable: bool = False, axis: int | None = None
    ) -> results.ValuesIndices:
        """The elements in order along `dim`, and where each came from."""
        dim = dim if axis is None else axis
        if stable:
            return call(ops.sort, self, stable=True, dim=dim, descending=descending)
        return self._ternary(ops.sort, dim, descending)

    def argsort(
        self, dim: int = -1, descending: bool = False, *, stable: bool = False, axis: int | None = None
    ) -> Tensor:
        """The indices that put the elements in order along `dim`."""
        dim = dim if axis is None else axis
        if stable:
            return call(ops.argsort, self, stable=True, dim=dim, descending=descending)
        return self._ternary(ops.argsort, dim, descending)

    def msort(self) -> Tensor:
        """The elements in order along the first axis."""
        return self._unary(ops.msort)

    @overload
    def unique(
        self,
        sorted: bool = True,
        return_inverse: Literal[False] = False,
        return_counts: Literal[False] = False,
        dim: int | None = None,
    ) -> Tensor: ...
    @overload
    def unique(
        self,
        sorted: bool = True,
        return_inverse: bool = False,
        return_counts: bool = False,
        dim: int | None = None,
    ) -> tuple[Tensor, ...]: ...
    def unique(
        self,
        sorted: bool = True,
        return_inverse: bool = False,
        return_counts: bool = False,
        dim: int | None = None,
    ) -> Tensor | tuple[Tensor, ...]:
        """The distinct values; on request also each element's place among them, and their counts."""
        return call(Raw.unique, self, sorted, return_inverse, return_counts, dim)

    @overload
    def unique_consecutive(
        self,
        return_inverse: Literal[False] = False,
        return_counts: Literal[False] = False,
        dim: int | None = None,
    ) -> Tensor: ...
    @overload
    def unique_consecutive(
        self, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
    ) -> tuple[Tensor, ...]: ...
    def unique_consecutive(
        self, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
    ) -> Tensor | tuple[Tensor, ...]:
        """Like `unique`, but merging only equal neighbours."""
        return call(Raw.unique_consecutive, self, return_inverse, return_counts, dim)

    @overload
    def nonzero(self, *, as_tuple: Literal[False] = False) -> Tensor: ...
    @overload
    def nonzero(self, *, as_tuple: Literal[True]) -> tuple[Tensor, ...]: ...
    def nonzero(self, *, as_tuple: bool = False) -> Tensor | tuple[Tensor, ...]:
        """The indices of the non-zero elements: one row each, or with `as_tuple` one tensor an axis."""
        return call(Raw.nonzero, self, as_tuple=as_tuple)

    def nonzero_static(self, *, size: int, fill_value: int = -1) -> Tensor:
        """`nonzero`, cut or padded to exactly `size` rows."""
        return call(Raw.nonzero_static, self, size=size, fill_value=fill_value)

    def argwhere(self) -> Tensor:
        """The indices of the non-zero elements, one row each."""
        return self._unary(ops.argwhere)

    def searchsorted(
        self,
        input: Operand,
        *,
        out_int32: bool = False,
        right: bool = False,
        side: str | None = None,
        sorter: TensorLike | None = None,
    ) -> Tensor:
        """Where each value of `input` would go in this tensor, which is sorted along its last axis."""
        return call(ops.searchsorted, self, input, out_int32=out_int32, right=right, side=side, sorter=sorter)

    def bucketize(self, boundaries: TensorLike, *, out_int32: bool = False, right: bool = False) -> Tensor:
        """The number of the bucket that each element falls in, between sorted `boundaries`."""
        return call(ops.bucketize, self, boundaries, out_int32=out_int32, right=right)

    def unravel_index(self, shape: Ints) -> tuple[Tensor, ...]:
        """From flat indices to coordinates in `shape`, one tensor an axis."""
        return self._binary(torch.unravel_index, shape)

    def combinations(self, r: int = 2, with_replacement: bool = False) -> Tensor:
        """Every choice of `r` of a vector's elements, one a row."""
        return self._ternary(ops.combinations, r, with_replacement)
