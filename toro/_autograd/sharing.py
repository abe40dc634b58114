"""Tensors that share memory."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from toro._core.memory import memory_of


def separate(gradients: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """`gradients`, with a copy of each that shares memory with an earlier one.

    torch gives both terms of a sum the very same gradient. An update in place would change it twice, and a
    `Weights` would take it for a tie.
    """
    gradients = list(gradients)
    if len(gradients) == 1:
        return gradients
    is_compiling = torch.compiler.is_compiling()
    seen: dict[object, None] = {}
    separated = []
    for gradient in gradients:
        memory = gradient if is_compiling else memory_of(gradient)
        separated.append(gradient.clone() if memory in seen else gradient)
        seen[memory] = None
    return separated
