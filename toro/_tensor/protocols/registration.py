"""Entering `Tensor` in the registries that torch and einops keep for other tensor types."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch.utils.data import default_collate

from toro._compat.registries import EinopsTorchBackend, default_collate_fn_map, pytree
from toro._tensor.base import Base, call, wrap_one

if TYPE_CHECKING:
    from toro._tensor.tensor import Tensor


class _EinopsBackend(EinopsTorchBackend):
    """einops finds this among the subclasses. Its torch backend needs only methods that a Tensor has."""

    framework_name = "toro"

    def is_appropriate_type(self, tensor: Any) -> bool:
        return isinstance(tensor, Base)


def _collate(batch: list[Any], *, collate_fn_map: Any = None) -> Tensor:
    return call(default_collate, batch)


def register(cls: type[Tensor]) -> None:
    pytree.register_pytree_node(
        cls,
        lambda tensor: ([tensor.raw], None),
        # Not `cls(...)`: torch also rebuilds trees around axis numbers and other stand-ins for tensors.
        lambda leaves, _: wrap_one(*leaves),
        serialized_type_name="toro.Tensor",
        flatten_with_keys_fn=lambda tensor: ([(pytree.GetAttrKey("raw"), tensor.raw)], None),
    )
    default_collate_fn_map[cls] = _collate
