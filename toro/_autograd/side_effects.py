"""Running a user's function many times without advancing its state."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from toro._core.memory import memory_of
from toro._core.operations import is_in_place
from toro._tensor.trees import Flat

# These update their running statistics, though their names do not say so.
_NORMS = ("batch_norm", "instance_norm")


class WritesUndone(TorchFunctionMode):
    """On leaving, puts back what this thread wrote to tensors from before, such as a batch norm's buffers.

    Autograd does not see the undoing, so a graph that was built inside can still be differentiated.
    """

    def __init__(self) -> None:
        self._new: set[int] = set()
        self._before: dict[torch.UntypedStorage, torch.UntypedStorage] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_in_place(func):
            self._remember(args[0] if args else kwargs)
        elif getattr(func, "__name__", "") in _NORMS:
            self._remember((args[1:5], kwargs))
        if "out" in kwargs:
            self._remember(kwargs["out"])
        result = func(*args, **kwargs)
        # Undoing the writes to a new tensor would spoil a cache or a lazy module that the function fills.
        if isinstance(result, torch.Tensor) and not torch.nn.parameter.is_lazy(result):
            memory = memory_of(result)
            if all(memory is not given for given in _memories((args, kwargs))):
                self._new.add(id(memory))
        return result

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        for memory, before in self._before.items():
            memory.copy_(before)

    def _remember(self, tensors: Any) -> None:
        for memory in _memories(tensors):
            is_old = isinstance(memory, torch.UntypedStorage) and id(memory) not in self._new
            if is_old and memory not in self._before:
                self._before[memory] = memory.clone()


def _memories(tree: Any) -> list[Any]:
    tensors = Flat(tree, integers=True).tensors
    return [memory_of(tensor) for tensor in tensors if not torch.nn.parameter.is_lazy(tensor)]
