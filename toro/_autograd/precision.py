"""Running a function in double precision, whatever tensors it closes over or creates."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from toro._core.memory import memory_of
from toro._core.operations import is_in_place
from toro._core.trees import replace
from toro._tensor.base import Base, unwrap, wrap_one

_WIDER = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex32: torch.complex128,
    torch.complex64: torch.complex128,
}
_WIDER_CASTS: dict[Any, Any] = {
    torch.Tensor.half: torch.Tensor.double,
    torch.Tensor.bfloat16: torch.Tensor.double,
    torch.Tensor.float: torch.Tensor.double,
    torch.Tensor.cfloat: torch.Tensor.cdouble,  # type: ignore[attr-defined]
}


def widen(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` as f64 or c128, if it is of a narrower floating-point or complex dtype."""
    return tensor.to(_WIDER[tensor.dtype]) if tensor.dtype in _WIDER else tensor


class DoublePrecision(TorchFunctionMode):
    """While this is entered, on this thread, an operation that meets a wide tensor is wide throughout.

    New tensors are wide too, so that a wide value written into one is not rounded. Narrow ones claim to
    be wide, for code that compares an input's dtype with a weight's.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        tensors: list[torch.Tensor] = []
        replace(unwrap((args, kwargs)), torch.Tensor, tensors.append)
        if any(tensor.dtype in _WIDER.values() for tensor in tensors):
            # What is written to must stay the tensor that the caller holds.
            kept = 1 if _writes_to_first(func) else 0
            args = (*args[:kept], *map(_widened, args[kept:]))
            kwargs = {name: value if name == "out" else _widened(value) for name, value in kwargs.items()}
            func = _WIDER_CASTS.get(func, func)
        result = func(*args, **kwargs)
        if getattr(func, "__name__", "") == "__get__":
            return _WIDER.get(result, result) if isinstance(result, torch.dtype) else result
        if isinstance(result, torch.Tensor) and result.dtype in _WIDER and _is_new(result, tensors):
            is_tracked_leaf = result.requires_grad and result.is_leaf
            return widen(result.detach()).requires_grad_() if is_tracked_leaf else widen(result)
        return result


def _is_new(result: torch.Tensor, arguments: list[torch.Tensor]) -> bool:
    """Whether `result` is neither an argument nor a view of one, through which a write must go."""
    return not any(memory_of(result) is memory_of(argument) for argument in arguments)


def _widened(argument: Any) -> Any:
    if isinstance(argument, torch.dtype):
        return _WIDER.get(argument, argument)
    argument = replace(argument, Base, lambda tensor: wrap_one(widen(tensor.raw)))
    return replace(argument, torch.Tensor, widen)


def _writes_to_first(func: Callable[..., Any]) -> bool:
    return is_in_place(func) or getattr(func, "__name__", "") == "__set__"
