"""Convolutions, and resampling of images."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch.nn.functional as F

from toro._tensor.aliases import Ints, TensorLike
from toro._tensor.base import Base, call

if TYPE_CHECKING:
    from toro._tensor.tensor import Tensor


class Convolution(Base):
    """Convolutions, and resampling of images."""

    __slots__ = ()

    def conv1d(
        self,
        weight: TensorLike,
        bias: TensorLike | None = None,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
    ) -> Tensor:
        """Convolve `[N, C, L]` with `weight` of `[out, C / groups, k]`."""
        return call(F.conv1d, self, weight, bias, stride, padding, dilation, groups)

    def conv2d(
        self,
        weight: TensorLike,
        bias: TensorLike | None = None,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
    ) -> Tensor:
        """Convolve `[N, C, H, W]` with `weight` of `[out, C / groups, kH, kW]`."""
        return call(F.conv2d, self, weight, bias, stride, padding, dilation, groups)

    def conv3d(
        self,
        weight: TensorLike,
        bias: TensorLike | None = None,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
    ) -> Tensor:
        """Convolve `[N, C, D, H, W]` with `weight` of `[out, C / groups, kD, kH, kW]`."""
        return call(F.conv3d, self, weight, bias, stride, padding, dilation, groups)

    def conv_transpose1d(
        self,
        weight: TensorLike,
        bias: TensorLike | None = None,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        dilation: Ints = 1,
    ) -> Tensor:
        """The transpose of `conv1d`, with `weight` of `[C, out / groups, k]`."""
        return call(F.conv_transpose1d, self, weight, bias, stride, padding, output_padding, groups, dilation)

    def conv_transpose2d(
        self,
        weight: TensorLike,
        bias: TensorLike | None = None,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        dilation: Ints = 1,
    ) -> Tensor:
        """The transpose of `conv2d`, with `weight` of `[C, out / groups, kH, kW]`."""
        return call(F.conv_transpose2d, self, weight, bias, stride, padding, output_padding, groups, dilation)

    def conv_transpose3d(
        self,
        weight: TensorLike,
        bias: TensorLike | None = None,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        dilation: Ints = 1,
    ) -> Tensor:
        """The transpose of `conv3d`, with `weight` of `[C, out / groups, kD, kH, kW]`."""
        return call(F.conv_transpose3d, self, weight, bias, stride, padding, output_padding, groups, dilation)

    def conv_tbc(self, weight: TensorLike, bias: TensorLike, pad: int = 0) -> Tensor:
        """Convolve `[time, batch, C]` along time, with `weight` of `[k, C, out]`."""
        return call(F.conv_tbc, self, weight, bias, pad)

    def nn_unfold(self, kernel_size: Ints, dilation: Ints = 1, padding: Ints = 0, stride: Ints = 1) -> Tensor:
        """Every patch of `[N, C, H, W]`, as a column of `[N, C * kH * kW, patches]`."""
        return self._query(F.unfold, kernel_size, dilation, padding, stride)

    def fold(
        self, output_size: Ints, kernel_size: Ints, dilation: Ints = 1, padding: Ints = 0, stride: Ints = 1
    ) -> Tensor:
        """Sum columns of patches back into images: the transpose of `nn_unfold`."""
        return self._query(F.fold, output_size, kernel_size, dilation, padding, stride)

    def interpolate(
        self,
        size: Ints | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
        antialias: bool = False,
    ) -> Tensor:
        """Resize the axes after `[N, C]` to `size`, or by `scale_factor`."""
        return call(
            F.interpolate, self, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
        )

    def grid_sample(
        self,
        grid: TensorLike,
        mode: str = "bilinear",
        padding_mode: str = "zeros",
        align_corners: bool | None = None,
    ) -> Tensor:
        """Sample images at the coordinates in `grid`, which run from -1 to 1."""
        return call(F.grid_sample, self, grid, mode, padding_mode, align_corners)

    def affine_grid(self, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
        """The grid for `grid_sample` that these affine matrices describe."""
        return self._ternary(F.affine_grid, size, align_corners)

    def pixel_shuffle(self, upscale_factor: int) -> Tensor:
        """Trade channels for resolution: `[C * r * r, H, W]` to `[C, H * r, W * r]`."""
        return self._binary(F.pixel_shuffle, upscale_factor)

    def pixel_unshuffle(self, downscale_factor: int) -> Tensor:
        """The inverse of `pixel_shuffle`."""
        return self._binary(F.pixel_unshuffle, downscale_factor)

    def channel_shuffle(self, groups: int) -> Tensor:
        """Interleave the channels of `groups` groups."""
        return self._binary(F.channel_shuffle, groups)

    def native_channel_shuffle(self, groups: int) -> Tensor:
        """`channel_shuffle`, always by torch's own kernel."""
        return self._binary(F.native_channel_shuffle, groups)
