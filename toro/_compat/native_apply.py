"""Recognising a call of `Function.apply` that leaves no frame, and would drop a Tensor's gradient."""

from __future__ import annotations

import functools
import inspect
import sys
from types import FrameType
from typing import Any, Final

import torch

from toro._compat.bytecode import callee, loaded_so_far

# From torch 2.14, it is written in C.
APPLY_IS_NATIVE: Final = inspect.isbuiltin(torch.autograd.Function.apply)


def calls_native_apply(frame: FrameType) -> bool:
    compiler = sys.modules.get("torch._dynamo.utils")
    if compiler and frame.f_code in getattr(compiler, "orig_code_map", ()):
        # At a graph break the compiler shuffles the stack past telling, but it loads little besides the callee.
        return any(_is_apply(*load) for load in loaded_so_far(frame))
    function, name = callee(frame)
    if function is not isinstance and "map" in frame.f_code.co_names and _maps_apply(frame):
        return True
    return name == "apply" if function is None else _is_apply("", function)


def _maps_apply(frame: FrameType) -> bool:
    """Whether `frame` has made a `map(Fn.apply, ...)`, which calls from C."""
    loads = list(loaded_so_far(frame))
    after_map = [loads[i + 1 : i + 4] for i, (name, _) in enumerate(loads) if name == "map"]
    return any(_is_apply(*load) for names in after_map for load in names)


def _is_apply(name: str, function: Any) -> bool:
    while type(function) in (functools.partial, staticmethod):
        function = function.func if type(function) is functools.partial else function.__func__
    is_native = type(function).__name__ in ("builtin_function_or_method", "classmethod_descriptor")
    return name == "apply" or (is_native and function.__name__ == "apply")
