"""A failure inside one of torch's own modules, as the call that its layer made."""

from __future__ import annotations

import traceback
from typing import Any

import torch.nn.functional as F
from torch import nn

from toro._explain.failure import explain, is_foreign

# What each layer calls, and the attributes or variables that it passes after its input.
_CALLS: dict[type, tuple[Any, ...]] = {
    nn.Linear: (F.linear, "weight", "bias"),
    nn.Conv1d: (F.conv1d, "weight", "bias"),
    nn.Conv2d: (F.conv2d, "weight", "bias"),
    nn.Conv3d: (F.conv3d, "weight", "bias"),
    nn.Embedding: (F.embedding, "weight"),
    nn.CrossEntropyLoss: (F.cross_entropy, "target"),
}


def explain_in_module(error: Exception, module: Any, args: list[Any]) -> Exception:
    """`explain` for `module(*args)`. Anything that is not a module keeps its own error."""
    if not isinstance(module, nn.Module) or is_foreign(error):
        return error
    for frame, _ in traceback.walk_tb(error.__traceback__):
        variables = frame.f_locals
        layer = variables.get("self")
        if type(layer) in _CALLS and frame.f_code.co_name == "forward":
            function, *names = _CALLS[type(layer)]
            others = [variables[name] if name in variables else getattr(layer, name) for name in names]
            options = {"ignore_index": layer.ignore_index} if isinstance(layer, nn.CrossEntropyLoss) else {}
            return explain(error, function, [variables["input"], *others], options, type(layer).__name__)
    return explain(error, module, args, name=type(module).__name__)
