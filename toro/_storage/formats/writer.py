"""What every format's writer is."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import IO, BinaryIO

import torch
from zlib_ng.zlib_ng import crc32

from toro._core.progress import Progress
from toro._storage.archive import Stored
from toro._storage.memory import objects_within


@dataclass
class Writer:
    """A file that has passed every check and only remains to be written."""

    nbytes: int
    """The size of the tensors' data."""
    write: Callable[[BinaryIO, Progress], None]


def is_sparse(tensor: torch.Tensor | Stored) -> bool:
    return isinstance(tensor, torch.Tensor) and tensor.layout is not torch.strided


def size_of(tensor: torch.Tensor | Stored) -> int:
    """The bytes of its values, and of a sparse tensor's indices."""
    if isinstance(tensor, Stored) or not is_sparse(tensor):
        return tensor.nbytes
    return sum(part.nbytes for part in sparse_parts(tensor))


def sparse_parts(sparse: torch.Tensor) -> list[torch.Tensor]:
    """The indices and then the values, as a file holds them."""
    return objects_within(sparse.detach().__reduce_ex__(2), torch.Tensor)


def copy_out(chunks: Iterable[bytes | memoryview], file: IO[bytes], progress: Progress) -> int:
    """Write `chunks`, and return their CRC-32."""
    crc = 0
    for chunk in chunks:
        # Another thread may be training. The checksum and the file must see the same bytes.
        snapshot = bytes(chunk)
        crc = crc32(snapshot, crc)
        progress.advance(file.write(snapshot))
    return crc
