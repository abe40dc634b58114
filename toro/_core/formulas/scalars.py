"""Products, scans and special functions, whose derivatives in torch divide by a value that may be zero."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor as Raw

from toro._core.formulas.layers import wide


def prod(
    input: Raw, dim: int | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Raw:
    x = wide(input.to(dtype=dtype))
    x = x.flatten() if dim is None or not x.dim() else x.movedim(dim, 0)
    while len(x) > 1:
        half = len(x) // 2
        x = torch.cat([x[:half] * x[half : 2 * half], x[2 * half :]])
    product = x[0] if len(x) else x.prod(0)
    return product.unsqueeze(dim) if keepdim and dim is not None and input.dim() else product


def cumprod(input: Raw, dim: int, *, dtype: torch.dtype | None = None) -> Raw:
    return _scan(torch.mul, input.to(dtype=dtype), dim)


def logcumsumexp(input: Raw, dim: int) -> Raw:
    # The second derivative of `logaddexp` overflows where its operands are far apart.
    return _scan(lambda a, b: torch.stack([a, b]).logsumexp(0), input, dim)


def _scan(combine: Callable[[Raw, Raw], Raw], input: Raw, dim: int) -> Raw:
    """Each round doubles the number of earlier elements that each element has taken in."""
    x, reach = torch.atleast_1d(wide(input)).movedim(dim, 0), 1
    while reach < len(x):
        x = torch.cat([x[:reach], combine(x[:-reach], x[reach:])])
        reach *= 2
    return x.movedim(0, dim).reshape(input.shape).clone()  # type: ignore[no-any-return]


def sinc(input: Raw) -> Raw:
    terms = [(-1) ** k * math.pi ** (2 * k) / math.factorial(2 * k + 1) for k in range(8)]
    return _series_near_zero(torch.sinc, input, lambda x: _polynomial(terms, x * x))


def i1(input: Raw) -> Raw:
    terms = [1 / (2 * 4**k * math.factorial(k) * math.factorial(k + 1)) for k in range(8)]
    return _series_near_zero(torch.special.i1, input, lambda x: x * _polynomial(terms, x * x))


def _series_near_zero(kernel: Callable[[Raw], Raw], x: Raw, series: Callable[[Raw], Raw]) -> Raw:
    is_near = x.detach().abs() < 0.1
    return series(x.where(is_near, 0)).where(is_near, kernel(x.where(~is_near, 1)))


def _polynomial(terms: list[float], x: Raw) -> Raw:
    total = torch.zeros_like(x)
    for term in reversed(terms):
        total = total * x + term
    return total
