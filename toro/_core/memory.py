"""How tensors share memory, and cutting one into parts of bounded size."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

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


def parts_of(tensor: torch.Tensor, most: int) -> Iterator[torch.Tensor]:
    """The elements in row-major order, in parts of at most `most`. The parts of a dense tensor are views.

    >>> [list(part.shape) for part in parts_of(torch.zeros(3, 2), 4)]
    [[2, 2], [1, 2]]
    """
    count = tensor.numel()
    if count <= most:
        if count:
            yield tensor
    elif rows := most * len(tensor) // count:
        narrow = tensor.narrow_copy if tensor.is_sparse else tensor.narrow
        for start in range(0, len(tensor), rows):
            yield narrow(0, start, min(rows, len(tensor) - start))
    else:
        for row in range(len(tensor)):
            yield from parts_of(tensor.select(0, row), most)
