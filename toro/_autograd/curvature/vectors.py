"""What the iterations know of an operator, and lengths that stay accurate for long vectors."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

# Takes vectors as the rows of a matrix, and gives the operator's product with each.
Product = Callable[[torch.Tensor], torch.Tensor]


def dot(a: torch.Tensor, b: torch.Tensor) -> float:
    """`sum` adds pairwise, while the error of `torch.dot` and `torch.norm` grows with the length."""
    return float((a * b).sum())


def norm(vector: torch.Tensor) -> float:
    """The Euclidean length, also where the squares of the elements would underflow or overflow."""
    length = math.sqrt(dot(vector, vector))
    if 1e-12 < length < math.inf:
        return length
    peak = float(vector.abs().max())
    return peak and peak * math.sqrt(dot(vector / peak, vector / peak))
