"""How a tensor's finite values are spread."""

from __future__ import annotations

import math

import torch

from toro._display.values import pieces, real, stored


def histogram(values: torch.Tensor, low: float, high: float, bins: int, stride: int = 1) -> torch.Tensor:
    """The count in each of `bins` equal bins from `low` to `high`, taken from one value in `stride`."""
    dense, repeats, zeros = stored(values)
    counts = torch.zeros(bins + 1, dtype=torch.float64)

    def count(piece: torch.Tensor) -> torch.Tensor:
        # Halved first, since the range of float64 values can itself overflow.
        place = (piece.double() / 2 - low / 2) / (high / 2 - low / 2 or 1.0) * bins
        place = place.nan_to_num_(-1, -1, -1).clamp_(max=bins - 1).add_(1)
        return place.long().bincount(minlength=bins + 1).cpu()

    for piece in pieces(dense):
        counts += count(real(piece.reshape(-1)[::stride])).double() * (repeats * stride)
    if zeros:
        counts += count(torch.zeros(1)).double() * zeros
    return counts[1:]


def sampling_stride(values: torch.Tensor, most: int) -> int:
    """A stride that takes at most `most` values. It shares no factor with an axis, so no column is favoured."""
    dense = stored(values)[0]
    stride = max(1, -(-dense.numel() // most))
    while math.gcd(stride, dense.numel()) > 1:
        stride += 1
    return stride


def bin_range(values: torch.Tensor, low: float, high: float, most: int) -> tuple[float, float, int]:
    """The ends and the number of the bins. Integers get a whole number of values to a bin."""
    if values.is_floating_point() or values.is_complex():
        return low, high, most
    width = -(-int(high - low + 1) // most)
    bins = -(-int(high - low + 1) // width)
    return low - 0.5, low - 0.5 + bins * width, bins
