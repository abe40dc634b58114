"""The one definition of a tree: `children` takes a container apart, and `rebuild` puts it together."""

from __future__ import annotations

import copy
import dataclasses
from collections import OrderedDict, UserDict, UserList, deque
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType, SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

_ATOMS = (int, float, bool, str, type(None), torch.dtype, torch.device, torch.Size, np.ndarray)


class Tying(dict[Any, Any]):
    """The base of `Weights`: a dict in which one tensor under several names is one variable."""


_Dict = TypeVar("_Dict", bound=dict[Any, Any])
_Weights = TypeVar("_Weights", bound=Tying)


def children(tree: Any) -> Iterable[tuple[Any, Any]] | None:
    """The `(key, item)` pairs of a container, or `None` for anything else."""
    # Each `isinstance` that fails on a Tensor would call its `__class__` property.
    cls = type(tree)
    if issubclass(cls, (list, tuple, deque, UserList)):
        return enumerate(tree)
    if issubclass(cls, (dict, Mapping)):
        return tree.items()  # type: ignore[no-any-return]
    if issubclass(cls, SimpleNamespace):
        return vars(tree).items()  # type: ignore[no-any-return]
    if dataclasses.is_dataclass(cls) and not issubclass(cls, torch.nn.Module):
        return [(field.name, getattr(tree, field.name, None)) for field in dataclasses.fields(tree)]
    return None


def replace(
    tree: Any, kind: type, change: Callable[[Any], Any], parents: tuple[Any, ...] = (), standard: bool = False
) -> Any:
    """`tree` with `change` applied to each instance of `kind`.

    Containers keep their classes and are never modified. One that holds no `kind` is returned itself.
    With `standard`, each `Weights` becomes a mapping that needs no toro.
    """
    cls = type(tree)
    if issubclass(cls, kind):
        return change(tree)
    if cls in _ATOMS:
        return tree
    if cls is tuple or cls is list:
        items: Iterable[tuple[Any, Any]] | None = enumerate(tree)
    else:
        items = children(tree)
        # A record that points back at its parent must not be followed for ever.
        if parents and not is_dynamo_compiling() and any(tree is parent for parent in parents):
            return tree
        parents = (*parents, tree)
    if items is None:
        return tree
    changed = {}
    for key, item in items:
        new = replace(item, kind, change, parents, standard)
        # torch.compile cannot compare containers by identity.
        if is_dynamo_compiling() or new is not item:
            changed[key] = new
    if standard and isinstance(tree, Tying):
        merged = {**tree, **changed}
        return with_versions(OrderedDict(merged), tree) if hasattr(tree, "_metadata") else merged
    return rebuild(tree, changed) if changed else tree


def rebuild(tree: Any, changed: dict[Any, Any]) -> Any:
    """A container like `tree`, with new items under the keys of `changed`."""
    cls = type(tree)
    if cls is list or isinstance(tree, tuple):
        items = [changed.get(i, item) for i, item in enumerate(tree)]
        return cls._make(items) if hasattr(cls, "_make") else cls(items)
    if cls is dict or cls is MappingProxyType:
        return cls({**tree, **changed})
    if isinstance(tree, Tying):
        return refilled(tree, {**tree, **changed})
    if isinstance(tree, Mapping) and not isinstance(tree, (dict, UserDict)):
        return {**tree, **changed}  # a copy of any other mapping may share its items with the original
    rebuilt = copy.copy(tree)
    for key, item in changed.items():
        if isinstance(tree, (list, deque, UserList, Mapping)):
            rebuilt[key] = item
        else:
            object.__setattr__(rebuilt, key, item)  # frozen dataclasses too
    return rebuilt


def refilled(weights: _Weights, items: Any) -> _Weights:
    """A `Weights` like `weights` that holds `items` as they are."""
    made = type(weights)()
    made.update(items)
    return with_versions(made, weights)


def with_versions(mapping: _Dict, state: Any) -> _Dict:
    """`mapping`, given the `_metadata` in which the state dict `state` keeps its modules' versions."""
    if hasattr(state, "_metadata"):
        mapping._metadata = state._metadata  # type: ignore[attr-defined]
    return mapping
