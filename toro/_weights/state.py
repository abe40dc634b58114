"""Between the user's objects and the plain trees that files hold."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import torch

from toro._core.errors import ToroError, blend
from toro._storage.names import map_leaves, plain_containers
from toro._tensor.base import Base, wrap_one
from toro._tensor.hidden_tensors import refuse_hidden_tensors


def plain(tree: Any, operation: str) -> Any:
    """`tree` with torch tensors for Tensors, and state dicts for modules. No tensor is copied."""

    def change(node: Any) -> Any:
        if isinstance(node, Base):
            return node.raw
        if isinstance(node, torch.nn.Module):
            refuse_hidden_tensors(node, operation)
            return node.state_dict(keep_vars=True)
        return node

    return plain_containers(tree, change)


def savable(obj: Any) -> Any:
    if not isinstance(obj, (Base, torch.Tensor, Mapping, torch.nn.Module)):
        hint = " The path comes second." if isinstance(obj, (str, os.PathLike)) else ""
        raise blend(ToroError, TypeError)(
            f"save: expected a tensor, a mapping of tensors or an nn.Module, not {type(obj).__name__}.{hint}"
        )
    return plain(obj, "save")


def wrapped(tree: dict[Any, Any]) -> dict[Any, Any]:
    """`tree` with a Tensor for each torch tensor, and one Tensor for tied names."""
    wrappers: dict[int, Base] = {}

    def change(leaf: Any) -> Any:
        return wrappers.setdefault(id(leaf), wrap_one(leaf)) if isinstance(leaf, torch.Tensor) else leaf

    return map_leaves(tree, change)  # type: ignore[no-any-return]
