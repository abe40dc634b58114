"""Running a user's function many times without advancing its state."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakSet

import torch
from torch.overrides import TorchFunctionMode

from toro._core.memory import memory_of
from toro._core.operations import is_in_place
from toro._tensor.trees import Flat

# These update their running statistics, though their names do not say so.
_NORMS = ("batch_norm", "instance_norm")


class WritesUndone(TorchFunctionMode):
    """On leaving, puts back what this thread wrote to tensors from before, such as a batch norm's buffers.

    A result or a graph may refer to such memory, and autograd does not see the undoing. So copy the results
    before leaving, and run each backward pass inside `redone`.
    """

    def __init__(self) -> None:
        self._new: WeakSet[torch.UntypedStorage] = WeakSet()
        self._other_values: dict[torch.UntypedStorage, torch.UntypedStorage] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if is_in_place(func):
            self._remember(args[0] if args else kwargs)
        elif name in _NORMS:
            self._remember((args[1:5], kwargs))
        if "out" in kwargs:
            self._remember(kwargs["out"])
        result = func(*args, **kwargs)
        # Undoing the writes to a new tensor would spoil a cache or a lazy module that the function fills.
        # An attribute, such as `grad`, was there before.
        if name != "__get__" and (returned := _storages(result)):
            self._new |= returned - _storages((args, kwargs))
        return result

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        self._swap()

    @contextlib.contextmanager
    def redone(self) -> Iterator[None]:
        """Inside, memory is as the function left it."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for memory, values in self._other_values.items():
            self._other_values[memory] = memory.clone()
            memory.copy_(values)

    def _remember(self, tensors: Any) -> None:
        for memory in _storages(tensors):
            if memory not in self._new and memory not in self._other_values:
                self._other_values[memory] = memory.clone()


def _storages(tree: Any) -> set[torch.UntypedStorage]:
    tensors = Flat(tree, integers=True).tensors
    memories = [memory_of(tensor) for tensor in tensors if not torch.nn.parameter.is_lazy(tensor)]
    return {memory for memory in memories if isinstance(memory, torch.UntypedStorage)}
