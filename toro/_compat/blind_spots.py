"""The places where torch would pass a Tensor over in silence, and how to spot them from a frame."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any, Final

import torch

from toro._compat.callers import callee, loaded_so_far, module_of

# From torch 2.14, `Function.apply` is written in C, and leaves no frame of its own.
APPLY_IS_NATIVE: Final = inspect.isbuiltin(torch.autograd.Function.apply)

# The places where torch asks `isinstance(x, torch.Tensor)` and, on a no, carries on wrongly
# or fails without saying why.
BLIND_SPOTS: Final = {
    ("torch.autograd.function", "apply"): "Function.apply",
    ("torch._functorch.autograd_function", "custom_function_call_grad"): "Function.apply",
    ("torch.nn.utils.clip_grad", "clip_grad_norm_"): "clipping",
    ("torch.nn.utils.clip_grad", "clip_grad_value_"): "clipping",
    ("torch.nn.utils.clip_grad", "_clip_grads_with_norm_"): "clipping",
    ("torch.utils._foreach_utils", "_group_tensors_by_device_and_dtype"): "a list of parameters",
    ("torch.utils.hooks", "_apply_on_tensors"): "backward hooks",
    ("torch.nn.modules.container", "__setitem__"): "parameter container",
    ("torch.nn.parallel.scatter_gather", "scatter_map"): "DataParallel",
    ("torch.nn.parallel.distributed", "_find_tensors"): "DistributedDataParallel",
    ("torch.amp.grad_scaler", "scale"): "GradScaler",
    ("torch.optim.optimizer", "_cast"): "optimizer state",
    ("torch.nn.functional", "_none_or_dtype"): "attention mask",
    ("torch.utils.checkpoint", "save_inputs"): "checkpoint saves",
    ("torch.utils.checkpoint", "get_inputs"): "checkpoint restores",
}
_SPOT_MODULES: Final = frozenset(module for module, _ in BLIND_SPOTS)


def blind_spot(frame: FrameType) -> tuple[str, FrameType] | None:
    """The blind spot that `frame` is in, if any, and the frame that holds its variables."""
    module = module_of(frame)
    if module in _SPOT_MODULES:
        # Before Python 3.12, a comprehension has a frame of its own.
        if frame.f_code.co_name == "<listcomp>" and frame.f_back is not None:
            frame = frame.f_back
        if spot := BLIND_SPOTS.get((module, frame.f_code.co_name)):
            return spot, frame
    if APPLY_IS_NATIVE and torch.is_grad_enabled() and _calls_native_apply(frame):
        return "Function.apply", frame
    return None


def _calls_native_apply(frame: FrameType) -> bool:
    compiler = sys.modules.get("torch._dynamo.utils")
    if compiler and frame.f_code in getattr(compiler, "orig_code_map", ()):
        # At a graph break the compiler shuffles the stack past telling, but it loads little besides the callee.
        return any(name == "apply" or _is_native_apply(value) for name, value in loaded_so_far(frame))
    function, name = callee(frame)
    return name == "apply" if function is None else _is_native_apply(function)


def _is_native_apply(function: Any) -> bool:
    while type(function) in (functools.partial, staticmethod):
        function = function.func if type(function) is functools.partial else function.__func__
    kind = type(function).__name__
    return kind in ("builtin_function_or_method", "classmethod_descriptor") and function.__name__ == "apply"


def apply_arguments(frame: FrameType) -> Sequence[Any] | None:
    """The arguments of the `Function.apply` that `frame` is in, or `None` where they cannot be seen."""
    if APPLY_IS_NATIVE or frame.f_code.co_name != "apply":
        return None
    # Up to torch 2.10, checkpointing holds its inputs in a Function that no gradient passes through.
    return () if frame.f_locals["cls"].__name__ == "_NoopSaveInputs" else frame.f_locals["args"]
