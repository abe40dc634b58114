"""How the entries of a plain index line up with a tensor's axes, by torch's rules.

An entry is an int, a bool, a slice, `None`, `...` or a torch tensor.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch


def is_mask(entry: Any) -> bool:
    return isinstance(entry, torch.Tensor) and entry.dtype in (torch.bool, torch.uint8)


def axes_taken(entry: Any) -> int:
    """How many axes `entry` indexes. `...` counts for none."""
    if entry is None or entry is ... or isinstance(entry, bool):
        return 0
    return int(entry.dim()) if is_mask(entry) else 1


def first_axes(entries: Sequence[Any], rank: int) -> list[int]:
    """The axis at which each entry starts, and last the axis after them all."""
    spare = max(rank - sum([axes_taken(entry) for entry in entries]), 0)
    axes = [0]
    for entry in entries:
        axes.append(axes[-1] + (spare if entry is ... else axes_taken(entry)))
    return axes


def is_backwards(entry: Any) -> bool:
    return isinstance(entry, slice) and entry.step is not None and bool(entry.step < 0)


def forwards(entries: Sequence[Any], shape: Sequence[int]) -> tuple[tuple[Any, ...], list[int]]:
    """The index with its negative steps turned round, and the axes of its result to flip afterwards.

    Those axes count from the end, so that they also fit a value that is broadcast to the result.

    >>> forwards([slice(None, None, -2), 0], [4, 3, 5])
    ((slice(1, 4, 2), 0), [-2])
    """
    axes = first_axes(entries, len(shape))
    turned = list(entries)
    # One item an axis of the result: whether to flip it, or None where an index tensor stands.
    result: list[bool | None] = []
    picked_rank = 0
    for i, entry in enumerate(entries):
        if is_backwards(entry) and entry.start is entry.stop is None and entry.step == -1:
            turned[i] = slice(None)  # whatever the size, which a graph may not know
            result.append(True)
        elif is_backwards(entry) and axes[i] < len(shape):
            steps = range(shape[axes[i]])[entry]
            turned[i] = slice(steps[-1], steps[0] + 1, -steps.step) if len(steps) else slice(0, 0)
            result.append(True)
        elif entry is ...:
            result += [False] * (axes[i + 1] - axes[i])
        elif entry is None or isinstance(entry, slice):
            result.append(False)
        elif isinstance(entry, bool) or is_mask(entry):
            result.append(None)
            picked_rank = max(picked_rank, 1)
        elif isinstance(entry, torch.Tensor) and entry.dim():
            result.append(None)
            picked_rank = max(picked_rank, entry.dim())
    result += [False] * (len(shape) - axes[-1])

    # Index tensors broadcast to one block of axes, in their place if they are neighbours, else in front.
    picks = [i for i, item in enumerate(result) if item is None]
    place = picks[0] if picks and picks[-1] - picks[0] == len(picks) - 1 else 0
    kept = [item for item in result if item is not None]
    flips = kept[:place] + [False] * picked_rank + kept[place:]
    return tuple(turned), [i - len(flips) for i, flip in enumerate(flips) if flip]


def out_of_range(positions: torch.Tensor, size: int) -> int | None:
    """A position that an axis of `size` does not have, if one can be found without waiting for a GPU or a rank."""
    if not positions.is_cpu or not positions.numel() or hasattr(positions, "full_tensor"):
        return None
    try:
        low, high = (int(bound) for bound in positions.aminmax())
    except RuntimeError:  # the values are not to be had inside vmap or a trace
        return None
    return low if low < -size else high if high >= size else None
