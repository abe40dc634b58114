"""`wrap` and `unwrap`, with a short cut for what transforms mostly pass: tuples, and flat dicts of weights.

A transform crosses four times a call, and the general walk would cost a tenth of a small network's gradient.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor as Raw

from toro._tensor import base
from toro._tensor.base import wrap_one
from toro._tensor.tensor import Tensor

_ALL_PLAIN, _ALL_WRAPPED = {Raw}, {Tensor}


def wrap(tree: Any) -> Any:
    kind = type(tree)
    if kind is Raw:
        return wrap_one(tree)
    if kind is tuple:
        return tuple([wrap(item) for item in tree])
    if kind is dict and {type(item) for item in tree.values()} == _ALL_PLAIN:
        return {key: wrap_one(item) for key, item in tree.items()}
    return base.wrap(tree)


def unwrap(tree: Any) -> Any:
    kind = type(tree)
    if kind is Tensor:
        return tree.raw
    if kind is tuple:
        return tuple([unwrap(item) for item in tree])
    if kind is dict and {type(item) for item in tree.values()} == _ALL_WRAPPED:
        return {key: item.raw for key, item in tree.items()}
    return base.unwrap(tree)
