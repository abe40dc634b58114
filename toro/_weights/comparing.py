"""Whether two tensors of one shape are equal, and how far apart they are, in bounded memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from toro._core.memory import parts_of
from toro._distributed.parts import is_distributed
from toro._storage.memory import chunks

_PART = 1 << 17


class Gap(NamedTuple):
    largest: float
    """The largest absolute difference: NaN or inf where only one tensor has such a value."""
    distance: float
    """The norm of the finite differences."""
    size: float
    """The norm of the first tensor's finite values."""


def same_values(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether the two are equal, counting a NaN as equal to itself."""
    if first is second:
        return True
    if is_distributed(first) or is_distributed(second):
        return torch.equal(first, second)
    for one, other in _parts(first, second):
        if one.dtype != other.dtype:
            one, other = _widened(one, other)
        pairs = zip(chunks(one.contiguous()), chunks(other.contiguous()), strict=True)
        if not all(bytes(a) == bytes(b) for a, b in pairs):
            return False
    return True


def gap_between(first: torch.Tensor, second: torch.Tensor) -> Gap:
    """How far `second` is from `first`.

    >>> gap_between(torch.tensor([4.0, torch.inf]), torch.tensor([6.5, torch.inf]))
    Gap(largest=2.5, distance=2.5, size=4.0)
    """
    largest = distance = size = 0.0
    for one, other in _parts(first, second):
        a, b = _widened(one, other)
        gaps = (a - b).abs()
        if one.dtype == other.dtype == torch.int64:  # doubles cannot tell large neighbours apart
            gaps = torch.where(gaps < 2**62, (one - other).abs().double(), gaps)
        most = float(gaps.max())
        if not math.isfinite(most):
            most = float(gaps.masked_fill((a == b) | (a.isnan() & b.isnan()), 0).max())
            gaps, a = gaps[gaps.isfinite()], a[a.isfinite()]
        largest = most if math.isnan(most) or most > largest else largest
        distance = math.hypot(distance, torch.linalg.vector_norm(gaps))
        size = math.hypot(size, torch.linalg.vector_norm(a))
    return Gap(largest, distance, size)


def _widened(first: torch.Tensor, second: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    wide = torch.complex128 if first.is_complex() or second.is_complex() else torch.float64
    return first.to(wide), second.to(wide)


def _parts(first: torch.Tensor, second: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Matching dense parts on the CPU. Of two sparse tensors, they hold only the places that either fills."""
    pair = [tensor.dequantize() if tensor.is_quantized else tensor.detach() for tensor in (first, second)]
    if any(tensor.layout is torch.strided for tensor in pair):
        pair = [tensor.to_dense() for tensor in pair]
    else:
        (here, ours), (there, theirs) = map(_entries, pair)
        places, numbers = torch.cat([here, there]).unique(return_inverse=True)
        pair = [ours.new_zeros(len(places)), theirs.new_zeros(len(places))]
        pair[0][numbers[: len(here)]], pair[1][numbers[len(here) :]] = ours, theirs
    for one, other in zip(parts_of(pair[0], _PART), parts_of(pair[1], _PART), strict=True):
        yield one.cpu(), other.cpu()


def _entries(sparse: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The row-major position and the value of each element that a sparse tensor stores."""
    coo = sparse.cpu().to_sparse_coo().coalesce()
    values, places = coo.values(), torch.zeros(len(coo.values()), dtype=torch.int64, device="cpu")
    for size, indices in zip(coo.shape, coo.indices(), strict=False):
        places = places * size + indices
    block = math.prod(values.shape[1:])
    return (places[:, None] * block + torch.arange(block, device="cpu")).flatten(), values.flatten()
