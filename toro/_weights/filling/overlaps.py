"""Tensors of a model that are different views of the same memory, such as a weight and its transpose."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch

from toro._core.memory import tie_of
from toro._distributed.parts import is_distributed
from toro._storage.memory import extent
from toro._weights.comparing import same_values
from toro._weights.filling.copying import copy_values


def storage_address(leaf: object) -> int:
    """Where the memory behind a dense tensor starts, and 0 for anything else."""
    if not isinstance(leaf, torch.Tensor) or torch.nn.parameter.is_lazy(leaf) or is_distributed(leaf):
        return 0
    return int(leaf.untyped_storage().data_ptr()) if leaf.layout is torch.strided else 0


def agree(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> bool:
    """Whether overlapping slots can all hold their values, found by trying on other memory."""
    memory = torch.UntypedStorage(max(extent(slot) for slot, _ in pairs), device="cpu")
    together = [(_view_like(slot, memory), value) for slot, value in pairs]
    for view, value in together:
        copy_values(view, value)
    return all(same_values(view, copy_values(torch.empty_like(view), value)) for view, value in together)


def _view_like(slot: torch.Tensor, memory: torch.UntypedStorage) -> torch.Tensor:
    view = torch.empty(0, dtype=slot.dtype, device="cpu")
    return view.set_(memory, slot.storage_offset(), slot.shape, slot.stride())


def overlapping(slots: Mapping[str, torch.Tensor]) -> Iterator[list[str]]:
    """Groups of distinct views whose ranges of memory meet."""
    by_storage: dict[object, dict[object, str]] = defaultdict(dict)
    for name, slot in slots.items():
        if (address := storage_address(slot)) and slot.numel() and not slot.is_quantized:
            by_storage[slot.device, address].setdefault(tie_of(slot), name)
    for views in by_storage.values():
        groups: list[list[str]] = []
        end = 0
        for name in sorted(views.values(), key=lambda name: slots[name].data_ptr()):
            if slots[name].storage_offset() * slots[name].itemsize >= end:
                groups.append([])
            groups[-1].append(name)
            end = max(end, extent(slots[name]))
        yield from (group for group in groups if len(group) > 1)
