"""A hash of dtype, shape and values. Users store these, so the definition must never change."""

from __future__ import annotations

import hashlib

import torch

from toro._exchange.blocks import blocks, copy_of

_BLOCK = 1 << 16
# These floats have one zero and one NaN at most, or two values to a byte.
_TAKEN_AS_THEY_ARE = ("fnuz", "fnu", "_x2")
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def fingerprint(raw: torch.Tensor) -> str:
    """SHA-256 of a header such as `float32[2,3]`, followed by the values' bytes in row-major order."""
    parts = blocks("fingerprint", raw, _BLOCK)
    name = str(raw.dtype).removeprefix("torch.")
    digest = hashlib.sha256(f"{name}[{','.join(map(str, raw.shape))}]".encode())
    for block in parts:
        values = copy_of(block)
        bits = values.view(_BITS[values.itemsize]).numpy()
        # `equal` takes -0.0 for 0.0, and devices differ in the bits that they give a NaN.
        if values.is_floating_point() and not name.endswith(_TAKEN_AS_THEY_ARE):
            exact = (values if values.itemsize > 2 else values.float()).numpy()
            nans = exact != exact
            bits[bits == -(1 << 8 * values.itemsize - 1)] = 0
            bits[nans] = -1
        digest.update(bits.data)
    return digest.hexdigest()
