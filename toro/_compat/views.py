"""Which tensor torch holds another to be a view of.

Without it, a write to a slice of a sharded DTensor would change a copy, and be lost in silence.
"""

from __future__ import annotations

import torch

from toro._compat.missing import needs_torch


@needs_torch("Computing on distributed tensors")
def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base
