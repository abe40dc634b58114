"""What every format's writer is."""

from __future__ import annotations

import ctypes
import io
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import BinaryIO

from toro._core.progress import Progress
from toro._storage.checksums import crc32

_WRITEBACK = 1 << 23
_SYNC_FILE_RANGE_WRITE = 2


@dataclass
class Writer:
    """A file that has passed every check and only remains to be written."""

    nbytes: int
    """The size of the tensors' data."""
    write: Callable[[BinaryIO, Progress], None]


def copy_out(chunks: Iterable[bytes | memoryview], file: BinaryIO, progress: Progress) -> int:
    """Write `chunks`, and return their CRC-32."""
    crc = waiting = 0
    for chunk in chunks:
        # Another thread may be training. The checksum and the file must see the same bytes.
        snapshot = bytes(chunk)
        crc = crc32(snapshot, crc)
        progress.advance(file.write(snapshot))
        if (waiting := waiting + len(snapshot)) >= _WRITEBACK:
            _start_writeback(file)
            waiting = 0
    return crc


def _start_writeback(file: BinaryIO) -> None:
    """Have Linux write to the disk meanwhile, so that the final fsync has less to wait for. That reports any error."""
    if sys.platform == "linux" and isinstance(file, io.BufferedRandom):
        start = getattr(ctypes.CDLL(None), "sync_file_range", None)
        if start is not None:
            start(file.fileno(), ctypes.c_int64(0), ctypes.c_int64(0), _SYNC_FILE_RANGE_WRITE)
