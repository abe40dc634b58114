"""`Weights`: a model's tensors by name, with the fluency of one Tensor."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import torch

from toro._compat.autograd import in_transform
from toro._compat.registries import pytree
from toro._core.errors import ToroError, blend
from toro._core.memory import tie_of
from toro._core.trees import Tying, children, rebuild, refilled, with_versions
from toro._tensor.base import Base, wrap_one
from toro._tensor.trees import Flat, sketch
from toro._weights.state import plain


class Weights(Tying):
    """A dict from names to Tensors, which chains as one Tensor does."""

    __module__ = "toro"

    def __init__(
        self, source: Mapping[Any, Any] | Iterable[tuple[Any, Any]] | torch.nn.Module = (), /, **named: Any
    ) -> None:
        if type(source) is tuple and not source and not named:
            return
        untracked = isinstance(source, torch.nn.Module)
        state = plain(source, "Weights") if untracked else source
        try:
            items = dict(state, **named)
        except (TypeError, ValueError):
            raise blend(ToroError, TypeError)(
                f"Weights: expected a mapping of tensors or an nn.Module, not {sketch(source)}."
            ) from None
        self.update(_adopted(items, {}, untracked))
        with_versions(self, state)

    def copy(self) -> Weights:
        """A new Weights of the same Tensors."""
        return refilled(self, self)

    def __or__(self, other: Any) -> Weights:
        if not isinstance(other, dict):
            return NotImplemented
        return with_versions(Weights({**self, **other}), self)

    def __ror__(self, other: Any) -> Weights:
        if not isinstance(other, dict):
            return NotImplemented
        return with_versions(Weights({**other, **self}), other)


def _adopted(node: Any, ties: dict[Hashable, Base], untracked: bool) -> Any:
    """`node` with one Tensor for each tie, and a Weights for each dict of tensors."""
    if isinstance(node, (Base, torch.Tensor)):
        raw = node.raw if isinstance(node, Base) else node
        # A tracked tensor and its detached twin share memory, but are different variables.
        by_identity = (
            torch.compiler.is_dynamo_compiling() or in_transform() or (raw.requires_grad and not untracked)
        )
        tie = raw if by_identity else tie_of(raw)
        if tie not in ties:
            ties[tie] = node if isinstance(node, Base) else wrap_one(raw.detach() if untracked else raw)
        return ties[tie]
    items = children(node)
    if items is None or not Flat(node, integers=True).tensors:
        return node
    changed = {key: _adopted(item, ties, untracked) for key, item in items}
    if type(node) is dict or type(node) is OrderedDict:
        return with_versions(refilled(Weights(), changed), node)
    return rebuild(node, changed)


def _flatten(weights: Weights) -> tuple[list[Any], Any]:
    firsts: dict[Any, Any] = {}
    names = []
    for name, item in weights.items():
        is_tensor = isinstance(item, Base) and isinstance(item.raw, torch.Tensor)
        key = item.raw if is_tensor else name
        names.append((name, firsts.setdefault(key, name)))
    return [weights[name] for name in firsts.values()], names


def _unflatten(items: Iterable[Any], names: Any) -> Weights:
    held = dict(zip([name for name, first in names if name == first], items, strict=True))
    return refilled(Weights(), {name: held[first] for name, first in names})


def _flatten_with_keys(weights: Weights) -> tuple[list[tuple[Any, Any]], Any]:
    names = _flatten(weights)[1]
    return [(pytree.MappingKey(name), weights[name]) for name, first in names if name == first], names


# A tie is one leaf, so that torch.func gives it one whole gradient.
pytree.register_pytree_node(
    Weights,
    _flatten,
    _unflatten,
    serialized_type_name="toro.Weights",
    flatten_with_keys_fn=_flatten_with_keys,
)
