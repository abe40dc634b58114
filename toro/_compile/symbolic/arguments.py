"""The arguments of a recorded call, with numbered slots where its operands go."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


@dataclasses.dataclass(frozen=True)
class Slot:
    number: int


def _rebuilt(item: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of `item` with `change` applied to its leaves. Unlike a tree, an argument may be a slice."""
    if isinstance(item, (tuple, list)):
        parts = [_rebuilt(part, change) for part in item]
        return parts if isinstance(item, list) else tuple(parts)
    if type(item) is slice:
        return slice(*_rebuilt((item.start, item.stop, item.step), change))
    return change(item)


def written(item: Any, leaf: Callable[[Any], str]) -> str:
    """An argument as Python source, in which `leaf` writes the leaves.

    >>> written((slice(1, None), [2, (3,)]), repr)
    '(slice(1, None, None), [2, (3,)])'
    """
    if type(item) is list:
        return f"[{', '.join(written(part, leaf) for part in item)}]"
    if type(item) is tuple:
        return f"({', '.join(written(part, leaf) for part in item)}{',' * (len(item) == 1)})"
    if type(item) is slice:
        return "slice" + written((item.start, item.stop, item.step), leaf)
    return leaf(item)


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def mapped(self, change: Callable[[Any], Any]) -> Arguments:
        kwargs = {name: _rebuilt(item, change) for name, item in self.kwargs.items()}
        return Arguments(_rebuilt(self.args, change), kwargs)

    def emptied(self, kinds: tuple[type, ...]) -> tuple[Arguments, list[Any]]:
        """These arguments with a slot for each instance of `kinds`, and the instances, each once."""
        slots: dict[int, Slot] = {}
        operands = []

        def empty(leaf: Any) -> Any:
            if not issubclass(type(leaf), kinds):
                return leaf
            if id(leaf) not in slots:
                slots[id(leaf)] = Slot(len(slots))
                operands.append(leaf)
            return slots[id(leaf)]

        return self.mapped(empty), operands

    def filled(self, operands: Sequence[Any]) -> Arguments:
        return self.mapped(lambda leaf: operands[leaf.number] if type(leaf) is Slot else leaf)

    def written(self, leaf: Callable[[Any], str]) -> list[str]:
        named = [f"{name}={written(item, leaf)}" for name, item in self.kwargs.items()]
        return [*(written(item, leaf) for item in self.args), *named]
