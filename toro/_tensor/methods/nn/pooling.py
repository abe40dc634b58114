"""Averages and norms over windows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch.nn.functional as F

from toro._tensor.aliases import Ints
from toro._tensor.base import Base, call

if TYPE_CHECKING:
    from toro._tensor.tensor import Tensor


class Pooling(Base):
    """Averages and norms over windows."""

    __slots__ = ()

    def avg_pool1d(
        self,
        kernel_size: Ints,
        stride: Ints = (),
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> Tensor:
        """The mean of each window of `[N, C, L]`. The stride defaults to the window's size."""
        return self._query(F.avg_pool1d, kernel_size, stride, padding, ceil_mode, count_include_pad)

    def avg_pool2d(
        self,
        kernel_size: Ints,
        stride: Ints = (),
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        """The mean of each window of `[N, C, H, W]`. The stride defaults to the window's size."""
        return self._query(
            F.avg_pool2d, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
        )

    def avg_pool3d(
        self,
        kernel_size: Ints,
        stride: Ints = (),
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        """The mean of each window of `[N, C, D, H, W]`. The stride defaults to the window's size."""
        return self._query(
            F.avg_pool3d, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
        )

    def adaptive_avg_pool1d(self, output_size: Ints) -> Tensor:
        """`avg_pool1d` with windows chosen to give `output_size`."""
        return self._binary(F.adaptive_avg_pool1d, output_size)

    def adaptive_avg_pool2d(self, output_size: int | Sequence[int | None]) -> Tensor:
        """`avg_pool2d` with windows chosen to give `output_size`."""
        return self._binary(F.adaptive_avg_pool2d, output_size)

    def adaptive_avg_pool3d(self, output_size: int | Sequence[int | None]) -> Tensor:
        """`avg_pool3d` with windows chosen to give `output_size`."""
        return self._binary(F.adaptive_avg_pool3d, output_size)

    def lp_pool1d(
        self, norm_type: float, kernel_size: int, stride: Ints | None = None, ceil_mode: bool = False
    ) -> Tensor:
        """The `norm_type`-norm of each window of `[N, C, L]`."""
        return call(F.lp_pool1d, self, norm_type, kernel_size, stride, ceil_mode)

    def lp_pool2d(
        self, norm_type: float, kernel_size: Ints, stride: Ints | None = None, ceil_mode: bool = False
    ) -> Tensor:
        """The `norm_type`-norm of each window of `[N, C, H, W]`."""
        return call(F.lp_pool2d, self, norm_type, kernel_size, stride, ceil_mode)

    def lp_pool3d(
        self, norm_type: float, kernel_size: Ints, stride: Ints | None = None, ceil_mode: bool = False
    ) -> Tensor:
        """The `norm_type`-norm of each window of `[N, C, D, H, W]`."""
        return call(F.lp_pool3d, self, norm_type, kernel_size, stride, ceil_mode)
