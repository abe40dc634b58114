"""Telling toro's own calls of torch from the user's, for `watch`."""

from __future__ import annotations

import sys

from toro._compat.callers import module_of

_HOUSEKEEPERS = (
    "toro._core.subscripts",
    "toro._exchange",
    "toro._autograd.gradient_edits",
    "toro._autograd.sharing",
    "toro._watch.hooks",
)


def is_housekeeping() -> bool:
    """Whether the caller's caller is toro at work on values that the user never sees, as in checking an index.

    Otherwise a watch would list steps that nobody wrote, and could blame a NaN on one of them.
    """
    caller = sys._getframe(1).f_back
    return caller is not None and module_of(caller).startswith(_HOUSEKEEPERS)
