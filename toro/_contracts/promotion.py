"""The narrowest dtype that holds the values of several others.

torch's own promotion takes int64 and float16 to float16, in which 2049 becomes 2048.
"""

from __future__ import annotations

import math
from collections.abc import Collection

import torch

_NARROWEST_FIRST = (
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
)


def common_dtype(dtypes: Collection[torch.dtype]) -> torch.dtype:
    """For 64-bit integers beside floats or the other sign there is none, and it gives the widest of the kind."""
    for candidate in (*dtypes, *_NARROWEST_FIRST):
        if all(holds(candidate, dtype) for dtype in dtypes):
            return candidate
    if any(dtype.is_complex for dtype in dtypes):
        return torch.complex128
    return torch.float64 if any(dtype.is_floating_point for dtype in dtypes) else torch.int64


def holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether every value of `narrow` is one of `wide`."""
    if wide == narrow or narrow == torch.bool:
        return True
    if _kind(wide) < _kind(narrow) or wide.itemsize <= narrow.itemsize:
        return False
    if _kind(wide) == 1:
        return wide.is_signed or not narrow.is_signed
    if _kind(narrow) == 1:
        return 1 - math.log2(torch.finfo(wide).eps) >= 8 * narrow.itemsize
    ours, theirs = torch.finfo(wide), torch.finfo(narrow)
    return ours.eps <= theirs.eps and ours.max >= theirs.max


def _kind(dtype: torch.dtype) -> int:
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype != torch.bool)
