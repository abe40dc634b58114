"""The border of a `toro.Module`: torch's tensors outside of `forward`, and Tensors inside."""

from __future__ import annotations

import functools
from collections.abc import Callable, MutableMapping, MutableSequence
from typing import Any, Final

from torch import Tensor as Raw

from toro._compat.compiler import never_compiled_alone, new
from toro._compat.modules import compiled_apart
from toro._core.trees import children, replace
from toro._tensor.base import unwrap, wrap
from toro._tensor.tensor import Tensor
from toro._tensor.trees import leaves

# Arguments that hold no tensor. Calls with only these and tensors, as most are, need no `Crossing`.
SETTINGS: Final = frozenset({int, float, bool, str, type(None)})


def with_border(f: Callable[..., Any], owner: type) -> Callable[..., Any]:
    """A `forward` that shows `f` only Tensors, and returns Tensors only to a caller that passed any."""

    # What a decorator has noted on `f` is not copied: torch.compile's notes would lead past the border.
    @functools.wraps(f, updated=())
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        wrapped = [self]
        for arg in args:
            kind = type(arg)
            if kind is Raw:
                tensor = new(Tensor)
                tensor.raw = arg
                wrapped.append(tensor)
            elif kind in SETTINGS:
                wrapped.append(arg)
            else:
                break
        else:
            if not kwargs:
                result = f(*wrapped)
                return result.raw if type(result) is Tensor else _bare(result)
        crossing = Crossing(args, kwargs, inward=True)
        return crossing.back(f(self, *crossing.args, **crossing.kwargs))

    compiled_apart(forward, owner)
    return forward


class Crossing:
    """The arguments of one call, with their tensors wrapped (`inward`) or unwrapped, and the way back."""

    @never_compiled_alone
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], inward: bool) -> None:
        self._has_tensors, self._inward = False, inward
        self._containers: list[tuple[Any, Any, list[tuple[str, Any]]]] = []
        self.args = [self._cross(arg) for arg in args]
        self.kwargs = {name: self._cross(arg) for name, arg in kwargs.items()}

    @never_compiled_alone
    def back(self, result: Any) -> Any:
        """`result` in the caller's kind of tensor."""
        convert: Callable[[Any], Any] = wrap if self._has_tensors else _bare
        for given, crossed, before in self._containers:
            # Crossing copies a container, so a cache that `forward` fills would stay as it was.
            if _differ(before, leaves(crossed)):
                _refill(given, convert(crossed))
        return convert(result)

    def _cross(self, arg: Any) -> Any:
        kind = type(arg)
        if kind in SETTINGS:
            return arg
        if kind is Raw:
            return wrap(arg) if self._inward else arg
        crossed = replace(arg, Tensor, self._unwrap)
        if self._inward:
            crossed = wrap(arg)
        if kind is not Tensor and children(arg) is not None:
            self._containers.append((arg, crossed, leaves(crossed)))
        return crossed

    def _unwrap(self, tensor: Tensor) -> Raw:
        self._has_tensors = True
        return tensor.raw


def _bare(tree: Any) -> Any:
    """`unwrap`, but a `Weights` stays one."""
    return replace(tree, Tensor, unwrap)


def _differ(before: list[tuple[str, Any]], after: list[tuple[str, Any]]) -> bool:
    return len(before) != len(after) or any(
        old[0] != now[0] or old[1] is not now[1] for old, now in zip(before, after, strict=True)
    )


def _refill(given: Any, changed: Any) -> None:
    # Copies, since both may be the same container.
    if isinstance(given, MutableMapping):
        items = dict(changed)
        given.clear()
        given.update(items)
    elif isinstance(given, MutableSequence):
        values = list(changed)
        given.clear()
        given.extend(values)
    elif isinstance(given, tuple):
        for item, changed_item in zip(given, changed, strict=True):
            _refill(item, changed_item)
    else:
        for name, item in list(children(changed) or ()):
            object.__setattr__(given, name, item)
