"""How two tensors, or two files, differ."""

from __future__ import annotations

import contextlib
import pickle
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from toro._core.dtypes import short_name
from toro._core.progress import Progress
from toro._storage.archive import Archive, Stored
from toro._storage.memory import chunks
from toro._storage.names import leaves
from toro._storage.reading import read_tree

_BLOCK = 1 << 20


def same_values(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors of one shape are equal, counting a NaN as equal to itself."""
    if first is second:
        return True
    if first.is_quantized or second.is_quantized:
        return torch.equal(first.dequantize(), second.dequantize())
    if first.layout is not torch.strided or second.layout is not torch.strided:
        first, second = first.to_dense(), second.to_dense()
    if first.dtype != second.dtype:
        wide = torch.complex128 if first.is_complex() or second.is_complex() else torch.float64
        first, second = first.to(wide), second.to(wide)
    pairs = zip(chunks(first.contiguous().cpu()), chunks(second.contiguous().cpu()), strict=True)
    return all(bytes(one) == bytes(other) for one, other in pairs)


def largest_difference(first: torch.Tensor, second: torch.Tensor) -> float:
    """The largest absolute difference: NaN where only one has a NaN, or torch cannot subtract the dtype.

    >>> largest_difference(torch.tensor([1.0, torch.inf]), torch.tensor([3.5, torch.inf]))
    2.5
    """
    wide = torch.complex128 if first.is_complex() or second.is_complex() else torch.float64
    flat = [(t.dequantize() if t.is_quantized else t.to_dense()).reshape(-1) for t in (first, second)]
    largest = torch.zeros((), dtype=torch.float64, device="cpu")
    for one, other in zip(flat[0].split(_BLOCK), flat[1].split(_BLOCK), strict=True):
        try:
            a, b = one.to(wide), other.to(wide)
        except RuntimeError:
            return float("nan")
        gaps = (a - b).abs().masked_fill((a == b) | (a.isnan() & b.isnan()), 0)
        if one.dtype == other.dtype == torch.int64:  # doubles cannot tell large neighbours apart
            gaps = torch.where(gaps < 2**62, (one - other).abs().double(), gaps)
        largest = torch.maximum(largest, gaps.max()) if len(gaps) else largest
    return float(largest)


@dataclass
class Difference:
    """What sets two files apart. Metadata and format do not count."""

    lines: list[str] = field(default_factory=list)
    compared: int = 0
    largest: tuple[float, str] | None = None


def compare(first: Archive, second: Archive) -> Difference:
    """Compare two archives, with one tensor of each in memory at a time."""
    ours, theirs = leaves(first.tree), leaves(second.tree)
    found = Difference(compared=len(ours.keys() | theirs.keys()))
    found.lines += [f"{name}: only in {first.name}" for name in ours if name not in theirs]
    found.lines += [f"{name}: only in {second.name}" for name in theirs if name not in ours]
    shared = {name: getattr(leaf, "nbytes", 0) for name, leaf in ours.items() if name in theirs}
    with Progress("Comparing", first.name, sum(shared.values())) as progress:
        for name, size in shared.items():
            one, other = ours[name], theirs[name]
            if type(one) is Stored and type(other) is Stored:
                _compare_tensors(name, one, other, found)
            elif type(one) is Stored or type(other) is Stored or not _same_plain(one, other):
                found.lines.append(f"{name}: {_brief(one)} and {_brief(other)}")
            progress.advance(size)
    return found


def _compare_tensors(name: str, one: Stored, other: Stored, found: Difference) -> None:
    if tuple(one.shape) != tuple(other.shape):
        found.lines.append(f"{name}: shapes {list(one.shape)} and {list(other.shape)}")
        return
    parts = (
        [] if one.dtype == other.dtype else [f"dtypes {short_name(one.dtype)} and {short_name(other.dtype)}"]
    )
    a, b = read_tree(one, name), read_tree(other, name)
    if parts or not same_values(a, b):
        gap = largest_difference(a, b)
        parts.append(f"largest difference {gap:g}")
        if found.largest is None or gap > found.largest[0] or gap != gap:
            found.largest = gap, name
    found.lines += [f"{name}: {', '.join(parts)}"] if parts else []


def _same_plain(one: Any, other: Any) -> bool:
    if isinstance(one, np.ndarray) or isinstance(other, np.ndarray):
        both_floats = all(isinstance(x, np.ndarray) and x.dtype.kind in "fc" for x in (one, other))
        return np.array_equal(one, other, equal_nan=both_floats)
    # `==` fails on objects that hold arrays, and on NaN.
    with contextlib.suppress(ValueError, RuntimeError):
        if one == other:
            return True
    return pickle.dumps(one) == pickle.dumps(other)


def _brief(value: Any) -> str:
    text = f"{short_name(value.dtype)}{list(value.shape)}" if type(value) is Stored else repr(value)
    return text if len(text) <= 40 else text[:37] + "..."
