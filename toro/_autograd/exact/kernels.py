"""Swapping faulty kernels for their formulas while a function runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from toro._autograd.exact import formulas


class ExactKernels(TorchFunctionMode):
    """What this thread computes inside `with ExactKernels():` has right derivatives of any order."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention or func is F.multi_head_attention_forward:
            with sdpa_kernel(SDPBackend.MATH):
                return func(*args, **kwargs)
        if func is F.layer_norm and type(args[0]) is torch.Tensor:
            return formulas.layer_norm(*args, **kwargs)
        if func is torch._weight_norm:
            return formulas.weight_norm(*args, **kwargs)
        return func(*args, **kwargs)
