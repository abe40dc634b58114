"""Attention and the norms."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor as Raw
from torch.nn.attention import SDPBackend, sdpa_kernel

# The choice of attention kernel is global, and two threads that overlap would not restore it.
_CHOOSING_KERNEL = threading.RLock()


def attention(kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function of torch's that computes attention, and have it use torch's own formula."""
    if torch.compiler.is_dynamo_compiling():
        with sdpa_kernel(SDPBackend.MATH):
            return kernel(*args, **kwargs)
    with _CHOOSING_KERNEL, sdpa_kernel(SDPBackend.MATH):
        return kernel(*args, **kwargs)


def masked_attention(
    kernel: Callable[..., Raw],
    /,
    query: Raw,
    key: Raw,
    value: Raw,
    attn_mask: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """A query that may attend to nothing gives zeros, and in forward mode torch's derivatives of those are NaN."""
    if type(attn_mask) is not Raw:
        return attention(kernel, query, key, value, attn_mask, *args, **kwargs)
    is_bool = attn_mask.dtype is torch.bool
    is_blind = (~attn_mask if is_bool else attn_mask.isneginf()).all(-1, keepdim=True)
    opened = attn_mask.masked_fill(is_blind, is_bool)
    return attention(kernel, query, key, value, opened, *args, **kwargs).masked_fill(is_blind, 0)


def layer_norm(
    input: Raw,
    normalized_shape: Sequence[int] | int,
    weight: Raw | None = None,
    bias: Raw | None = None,
    eps: float | Raw = 1e-5,
    cudnn_enable: bool = True,
) -> Raw:
    count = 1 if isinstance(normalized_shape, int) else len(normalized_shape)
    return _affine(_standardized(input, list(range(-count, 0)), eps), weight, bias)


def channel_norm(input: Raw, weight: Raw | None, bias: Raw | None, eps: float, over_batch: bool) -> Raw:
    """Batch norm in training, or instance norm."""
    axes = ([0] if over_batch else []) + list(range(2, input.dim()))
    shape = [-1] + [1] * (input.dim() - 2)
    weight, bias = [None if each is None else each.reshape(shape) for each in (weight, bias)]
    return _affine(_standardized(input, axes, eps), weight, bias)


def weight_norm(v: Raw, g: Raw, dim: int = 0) -> Raw:
    axes = [axis for axis in range(v.dim()) if dim == -1 or axis != dim % v.dim()]
    squares = wide(v).square()
    return v * (g * (squares.sum(axes, keepdim=True) if axes else squares).rsqrt())


def wide(x: Raw) -> Raw:
    """The fused kernels accumulate in at least float32."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _standardized(x: Raw, axes: list[int], eps: float | Raw) -> Raw:
    x = wide(x)
    centered = x - x.mean(axes, keepdim=True)
    return centered * ((centered * centered).mean(axes, keepdim=True) + eps).rsqrt()


def _affine(x: Raw, weight: Raw | None, bias: Raw | None) -> Raw:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias
