"""Tensors that share memory."""

from __future__ import annotations

from typing import Any

import torch

from toro._trees import replace


def memory_of(tensor: torch.Tensor) -> object:
    """One object for all views of the same memory."""
    plain = torch.func.debug_unwrap(tensor)
    return plain.untyped_storage() if plain.layout == torch.strided else plain


def separate(gradients: Any) -> Any:
    """The tree with a copy of each tensor that shares memory with an earlier one.

    torch gives both terms of a sum the very same gradient, which an update in place would change twice.
    """
    if torch.compiler.is_compiling() or isinstance(gradients, torch.Tensor):
        return gradients
    seen: dict[int, object] = {}

    def own(tensor: torch.Tensor) -> torch.Tensor:
        memory = memory_of(tensor)
        if id(memory) in seen:
            return tensor.clone()
        seen[id(memory)] = memory
        return tensor

    return replace(gradients, torch.Tensor, own)
