"""The slot, wrapping and unwrapping, and the helpers through which every method calls torch.

Each helper calls, catches and wraps in one frame: a shared inner function would cost a tenth of a
small operation. `_unary`, `_binary` and `_ternary` are `_call` for a fixed number of arguments.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, overload

import torch
from torch import Tensor as Raw

from toro._explain import explain
from toro._trees import replace

if TYPE_CHECKING:
    from toro._tensor.tensor import Tensor

# Stands for whatever the calling method declares that it returns.
Result = TypeVar("Result")
TorchFn = Callable[..., Any]

_new = object.__new__
_PLAIN = frozenset({int, float, bool, str, type(None), Raw, torch.dtype, torch.device})


def bind(cls: type[Tensor]) -> None:
    """Say which class results are wrapped in. It is assembled from mixins that build on this module."""
    globals()["Tensor"] = cls


class Base:
    """One `torch.Tensor`, and the ways to call torch on it."""

    __slots__ = ("__weakref__", "raw")

    raw: torch.Tensor
    """The torch tensor that this wraps."""

    def _unary(self, fn: TorchFn) -> Result:  # type: ignore[type-var]
        try:
            result = fn(self.raw)
        except Exception as error:
            raise explain(error, fn, (self.raw,))
        if type(result) is not Raw:
            return wrap_result(result)
        out: Any = _new(Tensor)
        out.raw = result
        return out  # type: ignore[no-any-return]

    def _binary(self, fn: TorchFn, other: Any) -> Result:  # type: ignore[type-var]
        """`fn(raw, other)`. A Tensor inside a list is left to `__torch_function__`, so prefer `_call`."""
        if type(other) is Tensor:
            other = other.raw
        try:
            result = fn(self.raw, other)
        except Exception as error:
            raise explain(error, fn, (self.raw, unwrap(other)))
        if type(result) is not Raw:
            return wrap_result(result)
        out: Any = _new(Tensor)
        out.raw = result
        return out  # type: ignore[no-any-return]

    def _ternary(self, fn: TorchFn, first: Any, second: Any) -> Result:  # type: ignore[type-var]
        if type(first) is Tensor:
            first = first.raw
        if type(second) is Tensor:
            second = second.raw
        try:
            result = fn(self.raw, first, second)
        except Exception as error:
            raise explain(error, fn, (self.raw, unwrap(first), unwrap(second)))
        if type(result) is not Raw:
            return wrap_result(result)
        out: Any = _new(Tensor)
        out.raw = result
        return out  # type: ignore[no-any-return]

    def _call(self, fn: TorchFn, /, *args: Any, **kwargs: Any) -> Result:  # type: ignore[type-var]
        return call(fn, self.raw, *args, **kwargs)

    def _update(self, fn: TorchFn, /, *args: Any, **kwargs: Any) -> Tensor:
        """Call `fn` for its effect, and return this very wrapper."""
        call(fn, self.raw, *args, **kwargs)
        return self  # type: ignore[return-value]


def call(fn: TorchFn, /, *args: Any, **kwargs: Any) -> Result:  # type: ignore[type-var]
    """Call `fn` on unwrapped arguments, explain its failure and wrap its result."""
    plain = []
    for arg in args:
        kind = type(arg)
        plain.append(arg.raw if kind is Tensor else arg if kind in _PLAIN else unwrap(arg))
    for name in kwargs:
        if type(kwargs[name]) not in _PLAIN:
            kwargs[name] = unwrap(kwargs[name])
    try:
        result = fn(*plain, **kwargs)
    except Exception as error:
        raise explain(error, fn, plain, kwargs)
    if type(result) is not Raw:
        return wrap_result(result)
    out: Any = _new(Tensor)
    out.raw = result
    return out  # type: ignore[no-any-return]


def wrap_one(raw: torch.Tensor) -> Tensor:
    """`Tensor(raw)` without the checks."""
    out = _new(Tensor)
    out.raw = raw
    return out


def wrap_result(result: Any) -> Result:  # type: ignore[type-var]
    """`wrap`, with a short cut for the flat tuples of tensors that torch returns."""
    kind = type(result)
    if kind is tuple or kind.__module__ == "torch.return_types":
        return kind([wrap_one(item) if type(item) is Raw else wrap(item) for item in result])  # type: ignore[no-any-return]
    return replace(result, Raw, wrap_one)  # type: ignore[no-any-return]


def _raw_of(tensor: Base) -> torch.Tensor:
    return tensor.raw


@overload
def wrap(tree: torch.Tensor) -> Tensor: ...
@overload
def wrap(tree: Any) -> Any: ...
def wrap(tree: Any) -> Any:
    """Wrap each torch tensor in `tree`, which may nest sequences, dicts and dataclasses.

    Containers keep their classes, and nothing is copied or detached.

    >>> wrap({"w": [torch.ones(1)], "name": "layer"})
    {'w': [Tensor([1.])], 'name': 'layer'}
    """
    return replace(tree, Raw, wrap_one)


@overload
def unwrap(tree: Base) -> torch.Tensor: ...
@overload
def unwrap(tree: Any) -> Any: ...
def unwrap(tree: Any) -> Any:
    """Replace each `Tensor` in `tree` with the torch tensor it holds: the reverse of `wrap`."""
    return replace(tree, Base, _raw_of)
