"""Where in the user's program an operation was called."""

from __future__ import annotations

import linecache
import sys
import traceback
from pathlib import PurePath
from typing import NamedTuple

from toro._compat.callers import module_of
from toro._compat.modes import called_module
from toro._core.messages import printable

_PLUMBING = frozenset({"toro", "torch", "einops", "contextlib"})


class Origin(NamedTuple):
    file: str
    line: int
    source: str
    module: str | None
    """The class of the innermost `nn.Module` that was running."""

    def __str__(self) -> str:
        inside = f", inside {self.module}" if self.module else ""
        place = f"line {self.line} of its cell" if _is_cell(self.file) else f"{self.file}, line {self.line}"
        return printable(place + inside + (f": {self.source}" if self.source else ""))


def here() -> Origin:
    """The innermost line that is not in an installed package, or failing that, not in torch or toro."""
    module, place = None, None
    for frame, line in traceback.walk_stack(sys._getframe()):
        module = module or called_module(frame)
        file = frame.f_code.co_filename
        if module_of(frame).partition(".")[0] in _PLUMBING:
            continue
        is_installed = "site-packages" in file or "dist-packages" in file
        if place is None or not is_installed:
            place = (file, line)
        if not is_installed:
            break
    file, line = place or ("", 0)
    return Origin(file, line, linecache.getline(file, line).strip(), module)


def short_place(file: str, line: int) -> str:
    return f"{'cell' if _is_cell(file) else PurePath(file).name}:{line}"


def _is_cell(file: str) -> bool:
    """A notebook's cells have files with meaningless names."""
    return "ipykernel_" in file or "<ipython" in file
