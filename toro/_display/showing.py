"""Displaying a tensor from the middle of a chain."""

from __future__ import annotations

import sys

import torch

from toro._display.html import render
from toro._display.summary import represent


def html_or_none(tensor: torch.Tensor, label: str | None = None) -> str | None:
    """A notebook falls back on the text where there is no HTML."""
    try:
        return render(tensor, label)
    except RuntimeError:  # a layout and dtype for which torch lacks some operation
        return None


def show(tensor: torch.Tensor, label: str | None) -> None:
    text = represent(tensor) if label is None else f"{label} = {represent(tensor)}"
    ipython = sys.modules.get("IPython")
    # Only a notebook's shell has a kernel.
    if ipython and hasattr(ipython.get_ipython(), "kernel") and (html := html_or_none(tensor, label)):
        ipython.display.display({"text/plain": text, "text/html": html}, raw=True)
    else:
        print(text)
