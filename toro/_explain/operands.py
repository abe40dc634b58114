"""How messages write operands."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from toro._core.dtypes import short_name

_MOST_LISTED = 8


def describe(tensor: torch.Tensor) -> str:
    """Dtype and shape, and the device if it is not the CPU.

    >>> describe(torch.zeros(2, 3)), describe(torch.zeros((), dtype=torch.int64, device="meta"))
    ('f32[2, 3]', 'i64[] on meta')
    """
    if tensor.is_nested or is_lazy(tensor):
        sizes = "nested" if tensor.is_nested else "uninitialised"
    else:
        sizes = ", ".join(map(str, tensor.shape))
    place = "" if tensor.device.type == "cpu" else f" on {tensor.device}"
    return f"{short_name(tensor.dtype)}[{sizes}]{place}"


def tensors_in(arguments: Iterable[Any]) -> list[torch.Tensor]:
    """The tensors among a call's arguments, those in lists included."""
    found = []
    for argument in arguments:
        if isinstance(argument, torch.Tensor):
            found.append(argument)
        elif isinstance(argument, (list, tuple)):
            found += tensors_in(argument)
    return found


def list_operands(tensors: list[torch.Tensor]) -> str:
    """`f32[2], f32[3] and i64[]`."""
    parts = [describe(tensor) for tensor in tensors[:_MOST_LISTED]]
    if len(tensors) > _MOST_LISTED:
        parts.append(f"{len(tensors) - _MOST_LISTED} more")
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))
