"""The one line that sums a tensor up. It is ASCII, so that any terminal and any log can take it."""

from __future__ import annotations

import torch

from toro._display.stats import Stats
from toro._distributed.parts import is_distributed, spread


def number(value: float) -> str:
    """An int in full, and a float to four digits."""
    return str(value) if isinstance(value, int) else f"{value + 0.0:.4g}"  # adding zero turns -0 into 0


def figures(found: Stats, dtype: torch.dtype) -> list[str]:
    """The range, mean and deviation."""
    if found.min is None or found.max is None or found.mean is None:
        return [] if found.numel else ["empty"]
    if dtype == torch.bool:
        return [f"{round(found.mean * found.numel)} of {found.numel} true"]
    of = "abs " if dtype.is_complex else ""
    if found.min == found.max:
        return [f"{of}{'otherwise' if faults(found) else 'all'} {number(found.min)}"]
    spread = [f"{of}range [{number(found.min)}, {number(found.max)}]"]
    return [*spread, f"mean {number(found.mean)}", f"std {number(found.std or 0.0)}"]


def faults(found: Stats) -> list[str]:
    counts = {"NaN": found.nan, "+inf": found.posinf, "-inf": found.neginf}
    return [f"{count} {name}" for name, count in counts.items() if count]


def kind(tensor: torch.Tensor) -> list[str]:
    """What sets the tensor apart from a plain dense one."""
    words = []
    if tensor.layout != torch.strided:
        words.append(str(tensor.layout).removeprefix("torch.").strip("_").replace("_", " "))
    if is_distributed(tensor):
        words.append(spread(tensor))
    elif type(tensor) is not torch.Tensor and not tensor.is_nested:
        words.append(type(tensor).__name__)
    return words


def tracking(tensor: torch.Tensor) -> list[str]:
    if not tensor.requires_grad:
        return []
    try:
        node = tensor.grad_fn
    except RuntimeError:  # a view whose base was changed where autograd could not follow
        return ["tracked"]
    if node is not None:
        return [f"tracked by {node.name()}"]
    return ["tracked" if tensor.grad is None else "tracked, has grad"]
