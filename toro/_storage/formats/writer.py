"""What every format's writer is."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import BinaryIO

from toro._storage.checksums import crc32
from toro._storage.progress import Progress


@dataclass
class Writer:
    """A file that has passed every check and only remains to be written."""

    nbytes: int
    """The size of the tensors' data."""
    write: Callable[[BinaryIO, Progress], None]


def copy_out(chunks: Iterable[bytes | memoryview], file: BinaryIO, progress: Progress) -> int:
    """Write `chunks`, and return their CRC-32."""
    crc = 0
    for chunk in chunks:
        # Another thread may be training. The checksum and the file must see the same bytes.
        snapshot = bytes(chunk)
        crc = crc32(snapshot, crc)
        progress.advance(file.write(snapshot))
    return crc
