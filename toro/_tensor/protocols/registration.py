"""Entering `Tensor` in the registries that torch and einops keep for other tensor types."""

from __future__ import annotations

from torch.nn.modules.module import register_module_buffer_registration_hook
from torch.utils.data import default_collate

from toro._compat.registries import enter_in_collation, enter_in_einops, enter_in_pytree
from toro._tensor.base import Base, call, wrap_one


def register(cls: type[Base]) -> None:
    # Not `cls(...)`: torch also rebuilds trees around axis numbers and other stand-ins for tensors.
    enter_in_pytree(cls, wrap_one)
    enter_in_collation(cls, lambda batch: call(default_collate, batch))
    enter_in_einops(cls)
    # A module takes a Tensor as a buffer, and would put the wrapper in its state dict.
    register_module_buffer_registration_hook(
        lambda _, name, value: value.raw if type(value) is cls else None  # type: ignore[arg-type]
    )
