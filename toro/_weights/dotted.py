"""The leaves of a nested `Weights` by dotted name, as files name them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Final, TypeVar

import torch

from toro._core.trees import Tying, children, rebuild, refilled
from toro._storage.archive import Stored
from toro._tensor.base import Base

_Tree = TypeVar("_Tree", bound=Mapping[Any, Any])
DROPPED: Final = object()
_SCALARS = (type(None), bool, int, float, str)


def map_named(change: Callable[[str, Any], Any], tree: _Tree) -> _Tree:
    """`tree` with `change(name, leaf)` for each leaf, and without those for which it gives `DROPPED`."""
    taken: set[str] = set()

    def visit(node: Any, name: str, prefix: str) -> Any:
        items = _branches(node) if prefix else list(node.items())
        if items is None:
            unique, count = name, 1
            while unique in taken:  # {"a.b": ..., "a": {"b": ...}}
                count += 1
                unique = f"{name}~{count}"
            taken.add(unique)
            return change(unique, node)
        changed = {key: visit(item, f"{prefix}{key}", f"{prefix}{key}.") for key, item in items}
        kept = {key: item for key, item in changed.items() if item is not DROPPED}
        if len(kept) == len(changed):
            return rebuild(node, kept)
        if prefix and not kept:
            return DROPPED
        # Part of a list becomes a dict, so that its items keep their numbers.
        return refilled(node, kept) if isinstance(node, Tying) else kept

    return visit(tree, "", "")  # type: ignore[no-any-return]


def by_name(tree: Any) -> dict[str, Any]:
    """Each leaf by its dotted name, with torch tensors for Tensors.

    >>> by_name({"a": {"b": 1, 0: [2, 3]}, "a.b": 4})
    {'a.b': 1, 'a.0': [2, 3], 'a.b~2': 4}
    """
    found = {}

    def note(name: str, leaf: Any) -> Any:
        found[name] = leaf.raw if isinstance(leaf, Base) else leaf
        return leaf

    map_named(note, tree)
    return found


def tensors_by_name(tree: Any) -> dict[str, Any]:
    """The tensors of `by_name`, in memory or still in their file."""
    return {name: leaf for name, leaf in by_name(tree).items() if is_tensor(leaf)}


def is_tensor(leaf: object) -> bool:
    return isinstance(leaf, (torch.Tensor, Stored))


def _branches(node: Any) -> list[tuple[Any, Any]] | None:
    """An empty container, or a list of numbers, is a leaf."""
    if isinstance(node, (Base, torch.Tensor, Stored)):
        return None
    found = children(node)
    items = [] if found is None else list(found)
    if not isinstance(node, Mapping) and all(type(item) in _SCALARS for _, item in items):
        return None
    return items or None
