"""Measuring peak memory, on Linux."""

import re
from pathlib import Path


def _resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def added_memory(work):
    """The bytes that `work` adds to the resident memory of this process, at its peak."""
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident("VmRSS")
    work()
    return _resident("VmHWM") - before
