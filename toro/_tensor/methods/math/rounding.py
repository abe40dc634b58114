"""Rounding, and keeping values within bounds."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor as Raw

from toro._tensor import ops
from toro._tensor.aliases import Operand, TensorLike
from toro._tensor.base import Base, call

if TYPE_CHECKING:
    from toro._tensor.tensor import Tensor


class Rounding(Base):
    """Rounding, and keeping values within bounds."""

    __slots__ = ()

    def round(self, *, decimals: int = 0) -> Tensor:
        """Round to `decimals` places, with ties going to the even digit."""
        # torch refuses `decimals=0` for integers.
        return call(ops.round, self, decimals=decimals) if decimals else self._unary(ops.round)

    def round_(self, *, decimals: int = 0) -> Tensor:
        """`round`, in place."""
        return self._update(Raw.round_, decimals=decimals) if decimals else self._update(Raw.round_)

    def floor(self) -> Tensor:
        """Round down."""
        return self._unary(ops.floor)

    def floor_(self) -> Tensor:
        """`floor`, in place."""
        return self._update(Raw.floor_)

    def ceil(self) -> Tensor:
        """Round up."""
        return self._unary(ops.ceil)

    def ceil_(self) -> Tensor:
        """`ceil`, in place."""
        return self._update(Raw.ceil_)

    def trunc(self) -> Tensor:
        """Round towards zero."""
        return self._unary(ops.trunc)

    def trunc_(self) -> Tensor:
        """`trunc`, in place."""
        return self._update(Raw.trunc_)

    def fix(self) -> Tensor:
        """Another name for `trunc`."""
        return self._unary(ops.fix)

    def fix_(self) -> Tensor:
        """`fix`, in place."""
        return self._update(Raw.fix_)

    def frac(self) -> Tensor:
        """The part after the decimal point, with the sign of `x`."""
        return self._unary(ops.frac)

    def frac_(self) -> Tensor:
        """`frac`, in place."""
        return self._update(Raw.frac_)

    def clamp(self, min: Operand | None = None, max: Operand | None = None) -> Tensor:
        """Limit each element to `[min, max]`. Either bound may be left out."""
        return self._ternary(ops.clamp, min, max)

    def clamp_(self, min: Operand | None = None, max: Operand | None = None) -> Tensor:
        """`clamp`, in place."""
        return self._update(Raw.clamp_, min, max)

    def clip(self, min: Operand | None = None, max: Operand | None = None) -> Tensor:
        """Another name for `clamp`."""
        return self._ternary(ops.clip, min, max)

    def clip_(self, min: Operand | None = None, max: Operand | None = None) -> Tensor:
        """`clip`, in place."""
        return self._update(Raw.clip_, min, max)

    def clamp_min(self, min: Operand) -> Tensor:
        """Raise each element that is below `min` to it."""
        return self._binary(ops.clamp_min, min)

    def clamp_min_(self, min: Operand) -> Tensor:
        """`clamp_min`, in place."""
        return self._update_with(Raw.clamp_min_, min)

    def clamp_max(self, max: Operand) -> Tensor:
        """Lower each element that is above `max` to it."""
        return self._binary(ops.clamp_max, max)

    def clamp_max_(self, max: Operand) -> Tensor:
        """`clamp_max`, in place."""
        return self._update_with(Raw.clamp_max_, max)

    def nan_to_num(
        self, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
    ) -> Tensor:
        """Replace NaN (by default with 0) and infinities (with the dtype's extremes)."""
        return call(Raw.nan_to_num, self, nan, posinf, neginf)

    def nan_to_num_(
        self, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
    ) -> Tensor:
        """`nan_to_num`, in place."""
        return self._update(Raw.nan_to_num_, nan, posinf, neginf)

    def nextafter(self, other: TensorLike) -> Tensor:
        """The next representable number in the direction of `other`."""
        return self._binary(ops.nextafter, other)

    def nextafter_(self, other: TensorLike) -> Tensor:
        """`nextafter`, in place."""
        return self._update_with(Raw.nextafter_, other)

    def heaviside(self, values: TensorLike) -> Tensor:
        """The step function: 0 below zero, 1 above, and `values` at zero."""
        return self._binary(ops.heaviside, values)

    def heaviside_(self, values: TensorLike) -> Tensor:
        """`heaviside`, in place."""
        return self._update_with(Raw.heaviside_, values)
