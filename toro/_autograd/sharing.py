"""Tensors that share memory."""

from __future__ import annotations

from typing import Any

import torch

from toro._compat.autograd import in_transform
from toro._core.memory import memory_of
from toro._core.trees import replace


def separate(gradients: Any) -> Any:
    """The tree with a copy of each tensor that shares memory with an earlier one.

    torch gives both terms of a sum the very same gradient, which an update in place would change twice.
    """
    if (
        torch.compiler.is_compiling()
        or isinstance(gradients, torch.Tensor)
        or _is_plainly_separate(gradients)
    ):
        return gradients
    seen: dict[int, object] = {}

    def own(tensor: torch.Tensor) -> torch.Tensor:
        memory = memory_of(tensor)
        if id(memory) in seen:
            return tensor.clone()
        seen[id(memory)] = memory
        return tensor

    return replace(gradients, torch.Tensor, own)


def _is_plainly_separate(gradients: Any) -> bool:
    """A quick look at the usual results, which are tuples and dicts of tensors outside any transform."""
    if in_transform():
        return False
    items, addresses = [gradients], []
    for item in items:
        if type(item) is torch.Tensor and item.layout is torch.strided:
            addresses.append(item.data_ptr() - item.storage_offset() * item.itemsize)
        elif type(item) is tuple or type(item) is dict:
            items += item.values() if type(item) is dict else item
        else:
            return False
    return len(set(addresses)) == len(addresses)
