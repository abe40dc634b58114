"""Walking torch's backward graph."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.autograd.graph import Node


def node_of(tensor: torch.Tensor) -> Node:
    """The node that receives the gradient of a tracked tensor, which may be a leaf."""
    return tensor.grad_fn or torch.autograd.graph.get_gradient_edge(tensor).node


def inputs_of(node: Node) -> list[Node]:
    """The nodes to which `node` hands gradients, each once."""
    return list(dict.fromkeys(after for after, _ in node.next_functions if after is not None))


def reachable(root: Node, follow: Callable[[Node], list[Node]] = inputs_of) -> dict[Node, list[Node]]:
    """Each node that `root` leads to, with those that follow it. A graph may be of any depth."""
    graph: dict[Node, list[Node]] = {}
    waiting = [root]
    while waiting:
        node = waiting.pop()
        if node not in graph:
            graph[node] = follow(node)
            waiting += reversed(graph[node])
    return graph
