"""Making one tensor of several."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor as Raw

from toro._compat.compiler import new
from toro._explain import explain
from toro._tensor import ops
from toro._tensor.aliases import Operand, TensorLike
from toro._tensor.base import Base, call, combine
from toro._tensor.methods.descriptors import on_the_class

if TYPE_CHECKING:
    from builtins import staticmethod as static_only

    from toro._tensor.tensor import Tensor
else:
    from toro._tensor.methods.descriptors import StaticOnly as static_only


def where(condition: TensorLike, input: Operand, other: Operand) -> Tensor:
    """`input` where `condition` is true, and `other` elsewhere."""
    if type(condition) is not Tensor or type(input) is not Tensor or type(other) is not Tensor:
        return call(ops.where, condition, input, other)
    out = new(Tensor)
    try:
        out.raw = ops.where(condition.raw, input.raw, other.raw)
    except Exception as error:
        raise explain(error, ops.where, (condition.raw, input.raw, other.raw))
    return out


class Combining(Base):
    """Making one tensor of several. The static methods raise if called on an instance."""

    __slots__ = ()

    @on_the_class(where)
    def where(self: Base | torch.Tensor, condition: Operand, other: Operand) -> Tensor:
        """`x` where `cond` is true, else `y`: `x.where(cond, y)`, or statically `Tensor.where(cond, x, y)`."""
        return call(Raw.where, self, condition, other)

    @static_only
    def cat(tensors: Iterable[TensorLike], dim: int = 0) -> Tensor:
        """Join tensors along an existing axis. In a chain, use `cat_with`."""
        return combine(ops.cat, tensors, dim)

    @static_only
    def stack(tensors: Iterable[TensorLike], dim: int = 0) -> Tensor:
        """Join tensors of one shape along a new axis."""
        return combine(ops.stack, tensors, dim)

    @static_only
    def hstack(tensors: Iterable[TensorLike]) -> Tensor:
        """Join tensors along the second axis, or vectors end to end."""
        return combine(ops.hstack, tensors)

    @static_only
    def vstack(tensors: Iterable[TensorLike]) -> Tensor:
        """Join tensors along the first axis, with vectors as rows."""
        return combine(ops.vstack, tensors)

    @static_only
    def dstack(tensors: Iterable[TensorLike]) -> Tensor:
        """Join tensors along the third axis."""
        return combine(ops.dstack, tensors)

    @static_only
    def column_stack(tensors: Iterable[TensorLike]) -> Tensor:
        """Join tensors along the second axis, with vectors as columns."""
        return combine(ops.column_stack, tensors)

    @static_only
    def multi_dot(tensors: Iterable[TensorLike]) -> Tensor:
        """The product of several matrices, taken in the cheapest order."""
        return combine(torch.linalg.multi_dot, tensors)

    @static_only
    def einsum(equation: str, *operands: TensorLike | Sequence[TensorLike]) -> Tensor:
        """Sums of products in Einstein's notation.

        >>> Tensor.einsum("i,i->", Tensor([1, 2]), Tensor([3, 4])).item()
        11
        """
        return call(torch.einsum, equation, *operands)

    @static_only
    def block_diag(*tensors: TensorLike | Sequence[TensorLike]) -> Tensor:
        """A matrix with these matrices along its diagonal."""
        return call(torch.block_diag, *_spread(tensors))

    @static_only
    def cartesian_prod(*tensors: TensorLike | Sequence[TensorLike]) -> Tensor:
        """Every choice of one element from each vector, one a row."""
        return call(torch.cartesian_prod, *_spread(tensors))

    @static_only
    def broadcast_tensors(*tensors: TensorLike | Sequence[TensorLike]) -> tuple[Tensor, ...]:
        """Views of the tensors, all broadcast to one shape."""
        return call(torch.broadcast_tensors, *_spread(tensors))

    @static_only
    def meshgrid(
        *tensors: TensorLike | Sequence[TensorLike], indexing: Literal["ij", "xy"] = "ij"
    ) -> tuple[Tensor, ...]:
        """Grids of coordinates, one for each vector. `"xy"` swaps the first two axes, as plots expect."""
        return call(torch.meshgrid, *_spread(tensors), indexing=indexing)


def _spread(tensors: tuple[Any, ...]) -> Sequence[Any]:
    """The tensors, whether they came one by one or in one list."""
    return tensors[0] if len(tensors) == 1 and isinstance(tensors[0], (list, tuple)) else tensors
