"""An opened file: what it holds and where, with the tensors still unread."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import IO, Any

import torch

from toro._storage.blob import Blob

# What a file calls its one tensor when it gives it no name.
LONE_NAME = "tensor"


@dataclass(slots=True, eq=False)
class Span:
    """A run of bytes in a file."""

    blob: Blob
    offset: int
    size: int
    name: str
    """The tensor that an error blames."""
    crc: int | None = None
    seed: int = 0
    """The CRC of the bytes before the span that `crc` also covers."""
    inflate: Callable[[], IO[bytes]] | None = None
    """For compressed bytes: opens a stream of them, in which `offset` counts."""


@dataclass(slots=True, eq=False)
class Stored:
    """A tensor in a file. Tied names share one `Stored`, and views of one storage share one `Span`."""

    dtype: torch.dtype
    shape: Sequence[int]
    data: Span | Pieces | torch.Tensor | Callable[[], torch.Tensor]
    """Where it lies, or the tensor itself, or a function that computes it when it is read or saved."""
    strides: Sequence[int] | None = None
    """`None` when it is row-major and fills its span."""
    start: int = 0
    swapped: bool = False
    """Whether its bytes are big-endian."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(slots=True, eq=False)
class Pieces:
    """The blocks in which several processes saved one tensor, each after the position of its first value."""

    blocks: list[tuple[tuple[int, ...], Stored]]


@dataclass(slots=True)
class Unreadable:
    """An entry that cannot be loaded, in a file whose other entries can."""

    reason: str


@dataclass
class Archive:
    """The contents of a file or a set of shards. Close it when its tensors have been read."""

    name: str
    format: str
    tree: dict[Any, Any]
    """Nested as it was saved, with a `Stored` for each tensor."""
    blobs: list[Blob]
    checksums: bool
    metadata: dict[str, str] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    """toro's own metadata, which `manifest` describes."""
    lone: bool = False
    """Whether the file holds a bare tensor, which `tree` has under `LONE_NAME`."""

    def rewritten(self) -> str | None:
        """The name of a file that was written to since it was opened. Replacing it does not count."""
        return next((blob.name for blob in self.blobs if blob.is_rewritten()), None)

    def __enter__(self) -> Archive:
        return self

    def __exit__(self, *_: object) -> None:
        for blob in self.blobs:
            blob.close()
