"""What toro knows of autograd's nodes, and of torch.func."""

from __future__ import annotations

import contextlib
from typing import Final

import torch


def saved_tensors(node: torch.autograd.graph.Node) -> list[tuple[str, torch.Tensor]]:
    """What a running backward node has kept of its forward operation, by name, as far as it will tell."""
    found = []
    for attribute in sorted(dir(node), key=lambda name: name != "_saved_self"):
        if attribute.startswith("_saved_"):
            # A checkpoint hands each of its tensors out only once.
            with contextlib.suppress(RuntimeError):
                if isinstance(value := getattr(node, attribute), torch.Tensor):
                    name = attribute.removeprefix("_saved_")
                    found.append(({"self": "input", "other": "second input"}.get(name, name), value))
    return found


def version(tensor: torch.Tensor) -> int:
    """A counter that every change in place advances."""
    return 0 if tensor.is_inference() else tensor._version


def in_transform() -> bool:
    """Whether a torch.func transform is running."""
    return torch._C._are_functorch_transforms_active()


def output_types(node: torch.autograd.graph.Node) -> list[tuple[torch.dtype, list[int] | str]]:
    """The dtype and shape of each tensor that the operation behind a backward node gave."""
    return [(m.dtype, "[nested]" if m.is_nested_tensor else list(m.shape)) for m in node._input_metadata]


def is_once_differentiable(node: torch.autograd.graph.Node) -> bool:
    """Whether a backward node is known to compute its gradients out of autograd's sight."""
    function = getattr(node, "_forward_cls", None)
    if function is None:
        return False
    # What torch.compile makes of a whole graph, and of a Function inside one.
    if function.__module__.startswith("torch._functorch") and function.__name__ in _COMPILED_FUNCTIONS:
        return True
    marked = torch.autograd.function.once_differentiable(id)
    return getattr(function.backward, "__code__", None) is marked.__code__


_COMPILED_FUNCTIONS: Final = ("CompiledFunction", "ApplyTemplate")
