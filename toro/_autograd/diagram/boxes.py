"""Reading the backward graph into boxes that hold no tensor."""

from __future__ import annotations

import re
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch.autograd.graph import Node

from toro._compat.autograd import output_types
from toro._core.backward_nodes import label_of, node_of, reachable
from toro._core.dtypes import short_name
from toro._core.messages import printable

_MOST_SHAPES = 3


@dataclass
class Box:
    """An operation, a leaf, or a fold of many. `inputs` are positions later in the list of boxes."""

    kind: Literal["operation", "leaf", "fold"]
    title: str
    detail: str
    names: list[str] = field(default_factory=list)
    inputs: list[int] = field(default_factory=list)

    @property
    def heading(self) -> str:
        if not self.names:
            return self.title
        return " = ".join(self.names if self.kind == "leaf" else [*self.names, self.title])


def read(root: torch.Tensor, named: list[tuple[str, torch.Tensor]]) -> tuple[list[Box], list[str]]:
    """The boxes, each before its inputs and the root first, and the names that belong to none of them."""
    graph = reachable(node_of(root))
    order = _by_depth(graph)
    position = {node: i for i, node in enumerate(order)}
    boxes = [_box(node, [position[after] for after in graph[node]]) for node in order]
    absent = []
    for path, tensor in named:
        name = printable(path)
        if not tensor.requires_grad:
            absent.append(f"{name} (not tracked)")
        elif (node := node_of(tensor)) in position:
            boxes[position[node]].names.append(name)
        else:
            absent.append(name)
    return boxes, absent


def _by_depth(graph: dict[Node, list[Node]]) -> list[Node]:
    """The nodes by their longest distance from the root, which is the first key."""
    users = Counter(after for inputs in graph.values() for after in inputs)
    order = []
    ready = deque([next(iter(graph))])
    while ready:
        order.append(ready.popleft())
        for after in graph[order[-1]]:
            users[after] -= 1
            if not users[after]:
                ready.append(after)
    return order


def _box(node: Node, inputs: list[int]) -> Box:
    shapes = [f"{short_name(dtype)}{shape}" for dtype, shape in output_types(node)]
    if len(shapes) > 1 and len(set(shapes)) == 1:
        shapes = [f"{len(shapes)} × {shapes[0]}"]
    elif len(shapes) > _MOST_SHAPES:
        shapes[_MOST_SHAPES:] = [f"{len(shapes) - _MOST_SHAPES} more"]
    name = node.name().rpartition("::")[2]
    if name == "AccumulateGrad":
        return Box("leaf", "leaf", ", ".join(shapes))
    title = label_of(node) or re.sub(r"Backward\d*$", "", name)
    return Box("operation", printable(title), ", ".join(shapes), inputs=inputs)
