"""What `Module`, `capture` and `patch` know of the insides of `nn.Module`, and of who is calling it."""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Callable
from typing import Any, Final, TypeVar

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from toro._compat.callers import module_of

_Function = TypeVar("_Function", bound=Callable[..., Any])

# The keys under which a module's `__dict__` holds what is registered.
PARAMETERS: Final = "_parameters"
BUFFERS: Final = "_buffers"
CHILDREN: Final = "_modules"

_TOOLS = ("torch.nn.", "torch.distributed.")


def make_parameter(leaf: torch.Tensor) -> None:
    """Turn `leaf` itself into a parameter.

    `nn.Parameter(leaf)` is another leaf, so whoever holds this one, an optimizer say, would see no gradient.
    """
    if type(leaf) is torch.Tensor:
        leaf.__class__ = nn.Parameter
    else:
        leaf._is_param = True


def is_computing(module: nn.Module) -> bool:
    """Whether an assignment to `module` comes from a forward or backward pass, and not from its `__init__`.

    Without this, a kept activation would be saved as a buffer. A flag would tell too, but at a cost to
    each call, and for all threads at once.
    """
    if is_dynamo_compiling():
        return True
    for frame, _ in traceback.walk_stack(sys._getframe()):
        name, home = frame.f_code.co_name, module_of(frame)
        if name == "__init__" and frame.f_locals.get("self") is module:
            return False
        if home == "toro._training.border" or (home, name) == ("torch.nn.modules.module", "_call_impl"):
            return True
    return in_backward()


def in_backward() -> bool:
    """Whether this thread runs a backward pass, in which a checkpoint calls its modules a second time."""
    return bool(getattr(torch._C, "_current_graph_task_id", lambda: -1)() != -1)


def in_checkpoint() -> bool:
    """Whether `torch.utils.checkpoint` is among the callers, and will run them again, with the hooks of then."""
    frames = traceback.walk_stack(sys._getframe())
    return any(module_of(frame) == "torch.utils.checkpoint" for frame, _ in frames)


def own_names(model: nn.Module) -> dict[str, nn.Module]:
    """Each module under each of its names, as if no part of `model` were compiled."""
    return {
        ".".join(part for part in name.split(".") if part != "_orig_mod"): module
        for name, module in model.named_modules(remove_duplicate=False)
    }


def is_read_by_torch() -> bool:
    """Whether the caller's caller is one of torch's tools, which takes an attribute for the parameter itself.

    Given a Tensor, a parent's `get_parameter` would deny the parameter, and FSDP would take it for the shard.
    """
    return not is_dynamo_compiling() and sys._getframe(2).f_globals.get("__name__", "").startswith(_TOOLS)


def compiled_only_inside(f: _Function) -> _Function:
    """Make torch.compile start at what `f` calls, as it does for `nn.Module.__call__`.

    All classes share `f`, and the compiler gives up on a function once it has met eight kinds of argument.
    """
    with contextlib.suppress(AttributeError):
        frames = torch._C._dynamo.eval_frame
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(f.__code__, strategy)
    return f


def compiled_apart(f: Callable[..., Any], owner: type) -> None:
    """Give the `forward` of `owner` code of its own, since the compiler counts kinds and sizes by code."""
    f.__code__ = f.__code__.replace(co_name=f"{owner.__name__}.forward")
