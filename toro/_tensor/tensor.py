"""The class, assembled from one mixin a topic."""

from __future__ import annotations

from toro._tensor.base import bind
from toro._tensor.data import to_raw
from toro._tensor.files import Files


class Tensor(Files):
    __slots__ = ()

    def __init__(self, data: object) -> None:
        self.raw = to_raw(data)


bind(Tensor)
