"""From an operation's tensors to a step. Call these inside `unobserved()`."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from toro._display.stats import Stats, extent
from toro._display.values import readable
from toro._watch.origin import Origin
from toro._watch.steps import Step


def values_of(tensor: torch.Tensor) -> torch.Tensor | None:
    try:
        return readable(tensor, "watch")
    except RuntimeError:
        return None


def measure(tensor: torch.Tensor) -> Stats:
    """The range and the counts. A tensor whose values cannot be read has no range, and nothing to count."""
    try:
        return extent(readable(tensor, "watch"))
    except RuntimeError:
        return Stats(None, None, None, None, 0, 0, 0, 0)


def shapes(tensors: Sequence[torch.Tensor]) -> tuple[tuple[int, ...], ...]:
    return tuple(() if is_lazy(x) else (x.size(0),) if x.is_nested else tuple(x.shape) for x in tensors)


def clock(tensors: Sequence[torch.Tensor]) -> float:
    """The time once the devices of `tensors` have done their work."""
    for device in {x.device for x in tensors if x.is_cuda}:
        torch.cuda.synchronize(device)
    return time.perf_counter()


def step_of(
    name: str,
    input_shapes: tuple[tuple[int, ...], ...],
    results: Sequence[torch.Tensor],
    seconds: float,
    origin: Origin,
    *,
    read: bool = True,
    **others: Any,
) -> Step:
    found = [measure(x) for x in results] if read else []
    return Step(
        name,
        input_shapes,
        shapes(results),
        results[0].dtype,
        min=found[0].min if found else None,
        max=found[0].max if found else None,
        nan=sum(each.nan for each in found),
        inf=sum(each.posinf + each.neginf for each in found),
        bytes=sum(x.numel() * x.element_size() for x in results if not is_lazy(x)),
        seconds=seconds,
        **origin._asdict(),
        **others,
    )
