"""Checking values inside a compiled graph, where Python cannot look at them."""

from __future__ import annotations

import torch


def check_when_run(condition: torch.Tensor, message: str) -> None:
    """Make the graph fail unless `condition` holds.

    Without it, compiled arithmetic on two quantised models would keep the left one's integers in silence.
    """
    torch._assert_async(condition, message)
