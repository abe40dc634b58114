"""Shrinking a large graph to what a reader can take in."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter

from toro._autograd.diagram.boxes import Box

SMALLEST_LIMIT = 8
_MOST_KINDS = 3


def fold(boxes: list[Box], limit: int) -> list[Box]:
    """At most `limit` boxes: both ends of the graph and what has a name, with the rest in folds."""
    if len(boxes) <= limit:
        return boxes
    share = limit // SMALLEST_LIMIT
    operations = [i for i, box in enumerate(boxes) if box.kind == "operation"]
    named = [i for i in operations[share:-share] if boxes[i].names]
    shown = {*operations[:share], *operations[-share:], *named[:share]}

    # A run of this order has no path that leaves it and comes back, so folding makes no cycle.
    groups: list[list[int]] = []
    for is_shown, run in itertools.groupby(operations, shown.__contains__):
        members = list(run)
        groups += [[i] for i in members] if is_shown else [members]

    beside_shown = {after for i in shown for after in boxes[i].inputs}
    leaves = [i for i, box in enumerate(boxes) if box.kind == "leaf"]
    leaves.sort(key=lambda i: (not _is_keyword(boxes[i]), i not in beside_shown, not boxes[i].names))
    # A leaf that hangs from a fold tells little, unless the user asked for it.
    count = min(2 * share, sum(_is_keyword(boxes[i]) or i in beside_shown for i in leaves))
    groups += [[i] for i in leaves[:count]]
    if rest := leaves[count:]:
        groups.append(rest)

    group_of = {i: g for g, group in enumerate(groups) for i in group}
    folded = []
    for g, group in enumerate(groups):
        inputs = dict.fromkeys(group_of[after] for i in group for after in boxes[i].inputs)
        box = boxes[group[0]] if len(group) == 1 else _summary([boxes[i] for i in group])
        folded.append(dataclasses.replace(box, inputs=[after for after in inputs if after != g]))
    return folded


def _is_keyword(box: Box) -> bool:
    """Whether the user named this very tensor, and not a model that holds it."""
    return any(name.isidentifier() for name in box.names)


def _summary(boxes: list[Box]) -> Box:
    are_leaves = boxes[0].kind == "leaf"
    kinds = Counter(box.detail if are_leaves else box.title for box in boxes)
    parts = [f"{count:,} {kind}" for kind, count in kinds.most_common(_MOST_KINDS)]
    if len(kinds) > _MOST_KINDS:
        parts.append("...")
    return Box(
        "fold", f"{len(boxes):,} {'more leaves' if are_leaves else 'operations'}", f"({', '.join(parts)})"
    )
