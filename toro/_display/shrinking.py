"""Shrinking a tensor to the size of a picture, without losing its peaks, NaNs or infinities."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from toro._display.values import piece_size, real

_MOST_SLICES = 144
LONGEST_SIDE = 400


def block_shape(shape: Sequence[int], most_cells: int) -> list[int]:
    """How many elements along each axis one cell must stand for. The last two axes make a slice."""
    block = [-(-size // LONGEST_SIDE) for size in shape]
    while True:
        cells = [-(-size // step) for size, step in zip(shape, block, strict=True)]
        too_many_slices = math.prod(cells[:-2]) > _MOST_SLICES
        # The gaps between the slices take room too.
        if not too_many_slices and math.prod(cells[:-2]) * math.prod(n + 1 for n in cells[-2:]) <= most_cells:
            return block
        longest = max(range(len(shape) - 2 * too_many_slices), key=cells.__getitem__)
        block[longest] = -(-shape[longest] // (cells[longest] - 1))


def shrink(values: torch.Tensor, block: Sequence[int]) -> torch.Tensor:
    """For each block, its NaN if it has one, and otherwise its value furthest from zero."""
    low, high = _sparse_bounds(values, block) if values.is_sparse else _bounds(values, block)
    return torch.where(high >= -low, high, low).cpu()


def _bounds(values: torch.Tensor, block: Sequence[int]) -> tuple[torch.Tensor, torch.Tensor]:
    if values.numel() > 4 * piece_size(values):  # nothing is widened to float64 here, so more fits
        # Halve it between cells if it has several, and otherwise within its one cell.
        several = [axis for axis, size in enumerate(values.shape) if size > block[axis]]
        axis = max(several, key=values.stride) if several else values.shape.index(max(values.shape))
        step = block[axis] if several else 1
        halves = values.tensor_split([-(-values.shape[axis] // step) // 2 * step], axis)
        lows, highs = (
            torch.cat(ends, axis) for ends in zip(*(_bounds(half, block) for half in halves), strict=True)
        )
        return (lows, highs) if several else (lows.amin(axis, True), highs.amax(axis, True))
    low = high = real(values)
    # torch reduces an outer axis quickest, and that leaves little for the inner ones.
    for axis in sorted(range(low.dim()), key=low.stride, reverse=True):
        if block[axis] > 1:
            low = torch.cat([part.amin(axis + 1) for part in _blocks(low, axis, block[axis])], axis)
            high = torch.cat([part.amax(axis + 1) for part in _blocks(high, axis, block[axis])], axis)
    return low.double(), high.double()


def _blocks(values: torch.Tensor, axis: int, step: int) -> list[torch.Tensor]:
    """`axis` split in two, as blocks of `step`, and again for a shorter last block."""
    parts = values.tensor_split([values.shape[axis] // step * step], axis)
    return [part.unflatten(axis, (-1, min(step, part.shape[axis]))) for part in parts if part.shape[axis]]


def _sparse_bounds(values: torch.Tensor, block: Sequence[int]) -> tuple[torch.Tensor, torch.Tensor]:
    shape = [-(-size // step) for size, step in zip(values.shape, block, strict=True)]
    outer, entries = values.sparse_dim(), values.values()
    if not entries.numel():
        return torch.zeros(shape, dtype=torch.float64), torch.zeros(shape, dtype=torch.float64)
    low, high = _bounds(entries, [1, *block[outer:]])
    cells = low.new_zeros([math.prod(shape[:outer]), *shape[outer:]])
    index = torch.zeros(len(entries), dtype=torch.int64, device=cells.device)
    for positions, size, step in zip(values.indices(), shape, block, strict=False):
        index = index * size + positions // step
    index = index.view([-1] + [1] * values.dense_dim()).expand_as(low)
    low, high = cells.scatter_reduce(0, index, low, "amin"), cells.scatter_reduce(0, index, high, "amax")
    return low.view(shape), high.view(shape)
