"""The largest and smallest elements, and where they are."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, overload

from torch import Tensor as Raw

from toro._tensor import ops, results
from toro._tensor.aliases import Ints, TensorLike
from toro._tensor.base import Base, call

if TYPE_CHECKING:
    from toro._tensor.tensor import Tensor


class Extremes(Base):
    """The largest and smallest elements, and where they are."""

    __slots__ = ()

    @overload
    def max(self) -> Tensor: ...
    @overload
    def max(self, dim: int, keepdim: bool = False, *, keepdims: bool = False) -> results.ValuesIndices: ...
    @overload
    def max(self, *, axis: int, keepdim: bool = False, keepdims: bool = False) -> results.ValuesIndices: ...
    @overload
    def max(self, dim: TensorLike, /) -> Tensor: ...
    @overload
    def max(self, *, other: TensorLike) -> Tensor: ...
    def max(
        self,
        dim: int | TensorLike | None = None,
        keepdim: bool = False,
        *,
        other: TensorLike | None = None,
        axis: int | None = None,
        keepdims: bool = False,
    ) -> Tensor | results.ValuesIndices:
        """The largest element; with `dim`, the `(values, indices)` along it; with a tensor, `maximum`."""
        return self._extreme(ops.max, dim if axis is None else axis, keepdim or keepdims, other)

    @overload
    def min(self) -> Tensor: ...
    @overload
    def min(self, dim: int, keepdim: bool = False, *, keepdims: bool = False) -> results.ValuesIndices: ...
    @overload
    def min(self, *, axis: int, keepdim: bool = False, keepdims: bool = False) -> results.ValuesIndices: ...
    @overload
    def min(self, dim: TensorLike, /) -> Tensor: ...
    @overload
    def min(self, *, other: TensorLike) -> Tensor: ...
    def min(
        self,
        dim: int | TensorLike | None = None,
        keepdim: bool = False,
        *,
        other: TensorLike | None = None,
        axis: int | None = None,
        keepdims: bool = False,
    ) -> Tensor | results.ValuesIndices:
        """The smallest element; with `dim`, the `(values, indices)` along it; with a tensor, `minimum`."""
        return self._extreme(ops.min, dim if axis is None else axis, keepdim or keepdims, other)

    @overload
    def median(self) -> Tensor: ...
    @overload
    def median(self, dim: int, keepdim: bool = False, *, keepdims: bool = False) -> results.ValuesIndices: ...
    @overload
    def median(
        self, *, axis: int, keepdim: bool = False, keepdims: bool = False
    ) -> results.ValuesIndices: ...
    def median(
        self,
        dim: int | None = None,
        keepdim: bool = False,
        *,
        axis: int | None = None,
        keepdims: bool = False,
    ) -> Tensor | results.ValuesIndices:
        """The middle element, or the lower of the middle two; with `dim`, `(values, indices)` along it."""
        return self._extreme(ops.median, dim if axis is None else axis, keepdim or keepdims, None)

    @overload
    def nanmedian(self) -> Tensor: ...
    @overload
    def nanmedian(
        self, dim: int, keepdim: bool = False, *, keepdims: bool = False
    ) -> results.ValuesIndices: ...
    @overload
    def nanmedian(
        self, *, axis: int, keepdim: bool = False, keepdims: bool = False
    ) -> results.ValuesIndices: ...
    def nanmedian(
        self,
        dim: int | None = None,
        keepdim: bool = False,
        *,
        axis: int | None = None,
        keepdims: bool = False,
    ) -> Tensor | results.ValuesIndices:
        """`median` of the elements that are not NaN."""
        return self._extreme(ops.nanmedian, dim if axis is None else axis, keepdim or keepdims, None)

    def _extreme(
        self, fn: Callable[..., Any], dim: Any, keepdim: bool, other: TensorLike | None
    ) -> Tensor | results.ValuesIndices:
        # What torch returns depends on which arguments it is given, so defaults are left out.
        if other is not None:
            return self._binary(fn, other) if dim is None else self._ternary(fn, dim, other)
        if keepdim:
            return self._ternary(fn, dim, keepdim)
        return self._unary(fn) if dim is None else self._binary(fn, dim)

    def amax(
        self, dim: Ints = (), keepdim: bool = False, *, axis: Ints | None = None, keepdims: bool = False
    ) -> Tensor:
        """The largest values along `dim`, without their indices."""
        return self._ternary(ops.amax, dim if axis is None else axis, keepdim or keepdims)

    def amin(
        self, dim: Ints = (), keepdim: bool = False, *, axis: Ints | None = None, keepdims: bool = False
    ) -> Tensor:
        """The smallest values along `dim`, without their indices."""
        return self._ternary(ops.amin, dim if axis is None else axis, keepdim or keepdims)

    def aminmax(self, *, dim: int | None = None, keepdim: bool = False) -> results.MinMax:
        """The smallest and the largest values, in one pass."""
        return call(Raw.aminmax, self, dim=dim, keepdim=keepdim)

    def argmax(
        self,
        dim: int | None = None,
        keepdim: bool = False,
        *,
        axis: int | None = None,
        keepdims: bool = False,
    ) -> Tensor:
        """The index of the largest element along `dim`, or in the flattened tensor."""
        return self._ternary(ops.argmax, dim if axis is None else axis, keepdim or keepdims)

    def argmin(
        self,
        dim: int | None = None,
        keepdim: bool = False,
        *,
        axis: int | None = None,
        keepdims: bool = False,
    ) -> Tensor:
        """The index of the smallest element along `dim`, or in the flattened tensor."""
        return self._ternary(ops.argmin, dim if axis is None else axis, keepdim or keepdims)

    def cummax(self, dim: int) -> results.ValuesIndices:
        """The running maximum along `dim`, and where it was reached."""
        return self._binary(ops.cummax, dim)

    def cummin(self, dim: int) -> results.ValuesIndices:
        """The running minimum along `dim`, and where it was reached."""
        return self._binary(ops.cummin, dim)

    def kthvalue(self, k: int, dim: int = -1, keepdim: bool = False) -> results.ValuesIndices:
        """The `k`-th smallest element along `dim`, counting from 1."""
        return self._query(Raw.kthvalue, k, dim, keepdim)

    def topk(self, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> results.ValuesIndices:
        """The `k` largest elements along `dim`, or the smallest, with their indices."""
        if dim == -1 and largest and sorted:
            return self._binary(ops.topk, k)
        return self._query(ops.topk, k, dim, largest, sorted)
