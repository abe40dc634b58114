"""Watching torch, and computing where nothing watches."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from types import FrameType

import torch
from torch.utils._python_dispatch import _disable_current_modes


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Compute where no mode, transform or autograd sees it, and so on the default of the CPU."""
    with (
        torch.no_grad(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableFuncTorch(),
        _disable_current_modes(),
    ):
        yield


def called_module(frame: FrameType) -> str | None:
    """The class of the module, if `frame` is torch's call of one."""
    if frame.f_code is not torch.nn.Module._call_impl.__code__:
        return None
    return type(frame.f_locals["self"]).__name__
