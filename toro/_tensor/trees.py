"""Trees of tensors, with a path to each leaf for messages and reports."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, ValuesView
from typing import Any

import torch

from toro._core.errors import ShapeError, ToroError, blend
from toro._core.messages import listing
from toro._core.trees import Tying, children, rebuild
from toro._explain import describe
from toro._tensor.base import Base, unwrap, wrap, wrap_one
from toro._tensor.hidden_tensors import refuse_hidden_tensors

_MOST_KEYS = 4


def tree_map(f: Callable[..., Any], /, *trees: Any) -> Any:
    """Call `f` with the matching leaves of `trees`, and return the results in the shape of the first.

    A tree nests sequences, dicts and dataclasses. Dicts are matched by key, and a place that holds
    `None` in every tree stays `None`.

    >>> params, grads = {"w": Tensor([1.0, 2.0])}, {"w": Tensor([4.0, 4.0])}
    >>> tree_map(lambda p, g: p - 0.5 * g, params, grads)["w"].tolist()
    [-1.0, 0.0]
    """
    if not trees or not callable(f):
        raise blend(ToroError, TypeError)("tree_map: give a function and then at least one tree.")

    def visit(path: str, leaf: Any, *others: Any) -> Any:
        if leaf is None and all(other is None for other in others):
            return None
        return wrap(f(wrap(leaf), *wrap(others)))

    return map_paths(visit, "tree_map", "tree", *trees)


def map_paths(
    f: Callable[..., Any],
    operation: str,
    path: str,
    tree: Any,
    *others: Any,
    mismatch: type[ToroError] = ShapeError,
) -> Any:
    """`tree` with each leaf replaced by `f(its path, leaf, *what the others hold there)`."""
    items = _branches(tree)
    if items is None:
        return f(path, tree, *others)
    matched = []
    for other in others:
        theirs = _branches(other)
        if theirs is None or theirs.keys() != items.keys():
            raise blend(mismatch, ValueError)(
                f"{operation}: the structures differ at {path}: {_contrast(tree, other)}"
            )
        matched.append(theirs)
    changed = {}
    for key, item in items.items():
        beside = [theirs[key] for theirs in matched]
        changed[key] = map_paths(f, operation, _step(path, key), item, *beside, mismatch=mismatch)
    return rebuild(tree, changed)


def leaves(tree: Any, path: str = "") -> list[tuple[str, Any]]:
    """The `(path, leaf)` pairs of `tree`, in the order in which `map_paths` visits them."""
    return [(where, leaf) for where, leaf, _ in _owned_leaves(tree, path, None)]


def _owned_leaves(tree: Any, path: str, owner: str | None) -> list[tuple[str, Any, str | None]]:
    """Each leaf with its path, and the path of the outermost `Weights` around it."""
    items = _branches(tree)
    if items is None:
        return [(path, tree, owner)]
    if owner is None and isinstance(tree, Tying):
        owner = path
    return [found for key, item in items.items() for found in _owned_leaves(item, _step(path, key), owner)]


class Flat:
    """The variables of a tree as a flat list of torch tensors, and the way back.

    In a `Weights`, a tie is one variable, and integer and boolean tensors are none unless `integers` is
    set. Elsewhere each tensor is its own variable. Leaves may be Tensors or torch tensors.

    >>> w = Tensor([1.0])
    >>> len(Flat({"a": w, "b": w}).tensors), len(Flat(toro.Weights(a=w, b=w)).tensors)
    (2, 1)
    """

    def __init__(self, tree: Any, path: str = "", integers: bool = False) -> None:
        self.tree = tree
        self.tensors: list[torch.Tensor] = []
        self.paths: list[str] = []
        self._slots: list[int | None] = []
        ties: dict[tuple[str, torch.Tensor], int] = {}
        for where, leaf, owner in _owned_leaves(tree, path, None):
            raw = leaf.raw if isinstance(leaf, Base) else leaf
            slot: int | None = len(self.tensors)
            if not isinstance(raw, torch.Tensor):
                slot = None
            elif owner is not None:
                varies = integers or raw.is_floating_point() or raw.is_complex()
                slot = ties.setdefault((owner, raw), len(self.tensors)) if varies else None
            if slot == len(self.tensors):
                self.tensors.append(raw)
                self.paths.append(where)
            self._slots.append(slot)

    def fill(self, values: Iterable[Any]) -> Any:
        """The tree with `values`, wrapped, in place of its variables. Its other leaves stay."""
        wrapped = [wrap_one(value) if isinstance(value, torch.Tensor) else wrap(value) for value in values]
        slots = iter(self._slots)

        def place(path: str, leaf: Any) -> Any:
            slot = next(slots)
            return wrap(leaf) if slot is None else wrapped[slot]

        return map_paths(place, "", "", self.tree)

    def beside(self, other: Any, operation: str, path: str) -> list[Any]:
        """What the tree `other` holds at each variable, unwrapped. For a tie, that is under its first name."""
        held: list[Any] = []
        map_paths(lambda where, leaf, theirs: held.append(theirs), operation, path, self.tree, other)
        found: list[Any] = []
        for slot, theirs in zip(self._slots, held, strict=True):
            if slot == len(found):
                found.append(unwrap(theirs))
        return found


class _Slot:
    """Where a tensor stood in a tree."""


def tensors_of(tree: Any) -> list[torch.Tensor]:
    """The torch tensors among the leaves of `tree`."""
    return [leaf for _, leaf in leaves(tree) if isinstance(leaf, torch.Tensor)]


def emptied(tree: Any) -> Any:
    """The containers and other leaves of `tree`, without its torch tensors, for `filled` to complete."""
    return map_paths(lambda path, leaf: _Slot() if isinstance(leaf, torch.Tensor) else leaf, "", "", tree)


def filled(tree: Any, tensors: Iterable[torch.Tensor]) -> Any:
    """`tree` with `tensors`, in order, where it has or had torch tensors."""
    remaining = iter(tensors)

    def fill(path: str, leaf: Any) -> Any:
        return next(remaining) if isinstance(leaf, (torch.Tensor, _Slot)) else leaf

    return map_paths(fill, "", "", tree)


def named_tensors(tree: Any, path: str, operation: str) -> list[tuple[str, torch.Tensor]]:
    """The tensors in `tree` with their paths, those of modules and iterators included."""
    if isinstance(tree, (Iterator, ValuesView)):
        tree = list(tree)
        if all(type(item) is tuple and len(item) == 2 and type(item[0]) is str for item in tree):
            tree = dict(tree)  # from named_parameters()
    found: list[tuple[str, torch.Tensor]] = []
    for where, leaf in leaves(unwrap(tree), path):
        if isinstance(leaf, torch.nn.Module):
            refuse_hidden_tensors(leaf, operation)
            found += [(_step(where, name), parameter) for name, parameter in leaf.named_parameters()]
        elif isinstance(leaf, torch.Tensor):
            found.append((where, leaf))
    return found


def sketch(value: Any) -> str:
    """A few words for a tensor, for the top level of a container, or for anything else."""
    if isinstance(value, (Base, torch.Tensor)):
        return describe(value.raw if isinstance(value, Base) else value)
    if value is None:
        return "None"
    kind = type(value).__name__
    kind = f"an {kind}" if kind[0] in "aeiouAEIOU" else f"a {kind}"
    items = _branches(value)
    if items is None:
        return kind
    if list(items) == list(range(len(items))):
        return f"{kind} of {len(items)}"
    return f"{kind} of {listing(items, _MOST_KEYS)}"


def _contrast(first: Any, second: Any) -> str:
    ours, theirs = _branches(first), _branches(second)
    text = f"{sketch(first)} against {sketch(second)}."
    if ours is None or theirs is None or max(len(ours), len(theirs)) <= _MOST_KEYS:
        return text
    if not isinstance(first, Mapping) or not isinstance(second, Mapping):
        return text
    lines = [f"they have {len(ours):,} and {len(theirs):,} keys."]
    for side, keys, lacking in (("first", ours, theirs), ("second", theirs, ours)):
        if extra := [key for key in keys if key not in lacking]:
            lines.append(f"Only the {side} has {listing(extra, _MOST_KEYS)}.")
    return "\n".join(lines)


def _branches(tree: Any) -> dict[Any, Any] | None:
    if isinstance(tree, (Base, torch.Tensor, torch.Size)):
        return None
    items = children(tree)
    return None if items is None else dict(items)


def _step(path: str, key: Any) -> str:
    if isinstance(key, str):
        return f"{path}.{key}" if path else key
    return f"{path}[{key!r}]"
