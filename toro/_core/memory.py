"""How tensors share memory, and cutting one into parts of bounded size."""

from __future__ import annotations

from collections.abc import Hashable

import torch


def tie_of(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that are the same view of the same memory."""
    if (
        tensor.layout is not torch.strided
        or tensor.is_quantized
        or tensor.is_nested
        or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__  # such as a DTensor
    ):
        return id(tensor)
    address = tensor.data_ptr()
    if not address:
        return id(tensor)
    flags = tensor.is_conj(), tensor.is_neg()
    return address, tensor.shape, tensor.stride(), tensor.dtype, tensor.device, flags


def memory_of(tensor: torch.Tensor) -> object:
    """One object for all views of the same memory."""
    plain = torch.func.debug_unwrap(tensor)
    return plain.untyped_storage() if plain.layout == torch.strided else plain
