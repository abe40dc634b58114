"""What a load must check when its model is distributed."""

from __future__ import annotations

from typing import Any

import torch
from zlib_ng.zlib_ng import crc32

from toro._distributed.parts import is_distributed, is_one_block, is_partial, spread
from toro._storage import manifest
from toro._storage.archive import Archive, Span, Stored
from toro._storage.failures import format_error
from toro._storage.names import leaves


def fingerprint(archive: Archive) -> object:
    """Differs between two saves, as far as their checksums tell, and needs no data read."""
    spans = [leaf.data for leaf in leaves(archive.tree).values() if type(leaf) is Stored]
    sums = [(span.size, span.crc) for span in spans if isinstance(span, Span)]
    return archive.notes.get(manifest.SAVE_ID), crc32(repr(sums).encode())


def require_one_version(opened: list[Any], operation: str) -> None:
    """Raise unless each rank's file, given with its fingerprint, is the same save."""
    for rank, file in enumerate(opened):
        if file and opened[0] and file[1] != opened[0][1]:
            raise format_error(
                f"{operation}: {opened[0][0]} on rank 0 and {file[0]} on rank {rank} are different saves."
                " Nothing was changed."
            )


def misplacement(name: str, slot: torch.Tensor, entry: Any) -> str | None:
    """Why this rank cannot fill its part of `slot` from `entry` without the help of the others."""
    if is_distributed(entry):
        if is_distributed(slot) and (slot.device_mesh, slot.placements) == (
            entry.device_mesh,
            entry.placements,
        ):
            return None
        return f"the source's {name} is {spread(entry)}, and the model's is not. Call .unshard() on it"
    if is_distributed(slot) and (is_partial(slot) or not is_one_block(slot)):
        return f"{name} is {spread(slot)}, in parts that are not slices of it. Call .shard() or .replicate() on it"
    return None
