"""Trees of tensors, with a path to each leaf for messages and reports."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, ValuesView
from typing import Any

import torch

from toro._core.errors import ShapeError, ToroError, blend
from toro._core.trees import children, rebuild
from toro._explain import describe
from toro._tensor.base import Base, unwrap, wrap
from toro._tensor.hidden_tensors import refuse_hidden_tensors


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
                f"{operation}: the structures differ at {path}: {sketch(tree)} against {sketch(other)}."
            )
        matched.append(theirs)
    changed = {}
    for key, item in items.items():
        beside = [theirs[key] for theirs in matched]
        changed[key] = map_paths(f, operation, _step(path, key), item, *beside, mismatch=mismatch)
    return rebuild(tree, changed)


def leaves(tree: Any, path: str = "") -> list[tuple[str, Any]]:
    """The `(path, leaf)` pairs of `tree`, in the order in which `map_paths` visits them."""
    items = _branches(tree)
    if items is None:
        return [(path, tree)]
    return [pair for key, item in items.items() for pair in leaves(item, _step(path, key))]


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
    return f"{kind} of {', '.join(map(repr, items))}"


def _branches(tree: Any) -> dict[Any, Any] | None:
    if isinstance(tree, (Base, torch.Tensor, torch.Size)):
        return None
    items = children(tree)
    return None if items is None else dict(items)


def _step(path: str, key: Any) -> str:
    if isinstance(key, str):
        return f"{path}.{key}" if path else key
    return f"{path}[{key!r}]"
