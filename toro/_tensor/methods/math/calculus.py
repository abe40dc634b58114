"""Differences and integrals of sampled values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor as Raw

from toro._tensor import ops
from toro._tensor.aliases import Ints, TensorLike
from toro._tensor.base import Base, call, given

if TYPE_CHECKING:
    from toro._tensor.tensor import Tensor


class Calculus(Base):
    """Differences and integrals of sampled values."""

    __slots__ = ()

    def diff(
        self, n: int = 1, dim: int = -1, prepend: TensorLike | None = None, append: TensorLike | None = None
    ) -> Tensor:
        """The differences between neighbours along `dim`, taken `n` times."""
        return call(Raw.diff, self, n, dim, prepend, append)

    def gradient(
        self,
        *,
        spacing: float | Sequence[float] | Sequence[TensorLike] | None = None,
        dim: Ints | None = None,
        edge_order: int = 1,
    ) -> tuple[Tensor, ...]:
        """Slopes along each axis in `dim`, by central differences. For autograd's gradient, see `grad`."""
        return call(ops.gradient, self, edge_order=edge_order, **given(spacing=spacing, dim=dim))

    def trapezoid(self, x: TensorLike | None = None, *, dx: float | None = None, dim: int = -1) -> Tensor:
        """The integral along `dim` by the trapezoid rule, over the points `x` or with the step `dx`."""
        return call(ops.trapezoid, self, dim=dim, **given(x=x, dx=dx))

    def cumulative_trapezoid(
        self, x: TensorLike | None = None, *, dx: float | None = None, dim: int = -1
    ) -> Tensor:
        """The running `trapezoid` integral along `dim`, which comes out one shorter."""
        return call(ops.cumulative_trapezoid, self, dim=dim, **given(x=x, dx=dx))
