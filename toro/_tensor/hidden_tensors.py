"""Finding Tensors that an `nn.Module` holds but cannot see."""

from __future__ import annotations

import torch

from toro._core.errors import GradError, blend
from toro._core.trees import replace
from toro._tensor.base import Base


def refuse_hidden_tensors(module: torch.nn.Module, operation: str) -> None:
    """Raise if `module` holds a trainable Tensor that `parameters()` and `state_dict()` would leave out."""
    registered = {id(parameter) for parameter in module.parameters()}
    for prefix, part in module.named_modules():
        for name, value in vars(part).items():
            held: list[Base] = []
            replace(value, Base, held.append)
            # A non-leaf is a stored activation, which nobody expects to be trained or saved.
            if any(t.raw.requires_grad and t.raw.is_leaf and id(t.raw) not in registered for t in held):
                raise blend(GradError, TypeError)(
                    f"{operation}: {type(module).__name__}.{prefix + '.' if prefix else ''}{name} holds a"
                    " tracked Tensor, which nn.Module does not register, so it would be neither trained"
                    " nor saved. Store `torch.nn.Parameter(tensor.raw)` instead."
                )
