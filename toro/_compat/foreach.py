"""torch's kernels for whole lists of tensors, which save a third of the time on small ones."""

from __future__ import annotations

from typing import Any

import torch


def for_each(name: str, *operands: Any) -> list[torch.Tensor] | None:
    """The operation `name` on lists of tensors and numbers, or `None` if it must go a tensor at a time.

    Tracked tensors must: one backward node would serve all results, so that a backward pass through one
    would free the graph of the others. Transforms have no rules for these kernels.
    """
    try:
        if (
            torch.compiler.is_dynamo_compiling()
            or torch._C._are_functorch_transforms_active()
            or (torch.is_grad_enabled() and torch._C._any_requires_grad(*operands))
        ):
            return None
        return getattr(torch, f"_foreach_{name}")(*operands)  # type: ignore[no-any-return]
    except (AttributeError, RuntimeError, TypeError):  # a tensor at a time, an error can name its tensor
        return None
