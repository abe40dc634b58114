"""Watching torch, and computing where nothing watches."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from types import FrameType

import torch

from toro._compat.missing import needs_torch


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Compute where no mode, transform or autograd sees it, and so on the default of the CPU.

    Messages and displays use this, so it does without any switch that this torch lacks.
    """
    switches = (
        getattr(torch._C, "DisableTorchFunction", None),
        getattr(torch._C, "_DisableFuncTorch", None),
        getattr(getattr(torch.utils, "_python_dispatch", None), "_disable_current_modes", None),
    )
    with torch.no_grad(), contextlib.ExitStack() as stack:
        for switch in filter(None, switches):
            stack.enter_context(switch())
        yield


@needs_torch("checkpoint")
def function_modes() -> list[torch.overrides.TorchFunctionMode]:
    """The modes in force on this thread. A checkpoint would recompute without them, and so differently."""
    return torch.overrides._get_current_function_mode_stack()  # type: ignore[no-any-return]


@needs_torch("watch")
def called_module(frame: FrameType) -> str | None:
    """The class of the module, if `frame` is torch's call of one."""
    if frame.f_code is not torch.nn.Module._call_impl.__code__:
        return None
    return type(frame.f_locals["self"]).__name__
