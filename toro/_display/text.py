"""A tensor's values as nested, aligned text."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

_EDGE = 3
_LINE = 100


def shown_shape(shape: Sequence[int], max_entries: int) -> list[int]:
    return [size if size <= max(max_entries, 2 * _EDGE) else 2 * _EDGE for size in shape]


def values_text(values: torch.Tensor, max_entries: int, flattened: bool = False) -> str:
    """The values, with each axis longer than `max_entries` cut to its first and last three."""
    if not values.numel():
        return "[]"
    kept = _edges(values, shown_shape(values.shape, max_entries))
    cells = _cells(kept.reshape(-1).tolist())
    width = 0 if flattened else max(map(len, cells))
    axes = list(zip(kept.shape, values.shape, strict=True))
    return _nest((cell.rjust(width) for cell in cells), axes, None if flattened else 1)


def _edges(values: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """The corners of `values` that make up `shape`."""
    cut = [axis for axis, size in enumerate(shape) if size < values.shape[axis]]
    if values.is_sparse:
        for axis in cut:
            ends = [*range(_EDGE), *range(values.shape[axis] - _EDGE, values.shape[axis])]
            values = values.index_select(axis, torch.tensor(ends, device=values.device))
        return values.to_dense()
    # Two windows an axis make a view of the corners, so that nothing else is copied.
    for axis in cut:
        values = values.unfold(axis, _EDGE, values.shape[axis] - _EDGE)
    order = [[axis, len(shape) + cut.index(axis)] if axis in cut else [axis] for axis in range(len(shape))]
    return values.permute(list(itertools.chain(*order))).reshape(shape)


def _cells(values: list[Any]) -> list[str]:
    if isinstance(values[0], complex):
        parts = _cells([part for value in values for part in (value.real, value.imag)])
        return [f"{a}{'' if b[0] == '-' else '+'}{b}j" for a, b in zip(parts[::2], parts[1::2], strict=True)]
    if not isinstance(values[0], float):
        return list(map(str, values))
    sizes = [abs(value) for value in values if value and math.isfinite(value)]
    if sizes and not 1e-2 <= max(sizes) < 1e8:
        return [f"{value:.3e}" for value in values]
    # As many decimals as any value needs, up to four. One that would round to zero must not pass for it.
    places = max((len(f"{size:.4f}".rstrip("0").partition(".")[2]) for size in sizes), default=0)
    return [f"{value:.0e}" if 0 < abs(value) < 5e-5 else f"{value:#.{places}f}" for value in values]


def _nest(cells: Iterator[str], axes: Sequence[tuple[int, int]], indent: int | None) -> str:
    """Brackets around the next cells. An axis is its shown and its real size; no `indent` means one line."""
    if not axes:
        return next(cells)
    (shown, size), inner = axes[0], axes[1:]
    items = [_nest(cells, inner, indent and indent + 1) for _ in range(shown)]
    if shown < size:
        items.insert(_EDGE, "...")
    if indent is None:
        return f"[{', '.join(items)}]"
    each_line = 1 if inner else max(1, (_LINE - indent) // (len(items[0]) + 2))
    lines = [", ".join(items[i : i + each_line]) for i in range(0, len(items), each_line)]
    return "[" + (",\n" + "\n" * (len(inner) > 1) + " " * indent).join(lines) + "]"
