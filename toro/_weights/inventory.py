"""What `toro.inspect` returns."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch

from toro._core.dtypes import short_name
from toro._core.messages import printable
from toro._core.progress import human_size
from toro._storage.archive import Archive, Stored, Unreadable
from toro._storage.names import leaves

_MOST_ROWS = 40


@dataclass(frozen=True)
class TensorInfo:
    """One tensor in a file."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int
    tied_to: str | None
    """An earlier name of the same tensor."""


@dataclass(frozen=True, repr=False)
class Inventory:
    """The contents of a file or a set of shards. It prints as a table."""

    source: str
    format: str
    files: list[str]
    tensors: dict[str, TensorInfo]
    """By dotted name, in the file's order."""
    others: dict[str, str]
    """The type of each entry that is not a tensor."""
    metadata: dict[str, str]
    nbytes: int
    """The size of all tensors, with tied ones counted once."""
    checksums: bool
    """Whether damage to the data can be found."""

    def __repr__(self) -> str:
        return render(self, _MOST_ROWS)

    def __str__(self) -> str:
        return render(self, None)


def take_inventory(archive: Archive) -> Inventory:
    tensors, others = {}, {}
    first_names: dict[Stored, str] = {}
    for name, leaf in leaves(archive.tree).items():
        if type(leaf) is Stored:
            first = first_names.setdefault(leaf, name)
            tensors[name] = TensorInfo(
                tuple(leaf.shape), leaf.dtype, leaf.nbytes, None if first == name else first
            )
        else:
            others[name] = "unreadable" if type(leaf) is Unreadable else type(leaf).__name__
    files = [blob.name for blob in archive.blobs]
    total = sum(stored.nbytes for stored in first_names)
    return Inventory(
        archive.name, archive.format, files, tensors, others, archive.metadata, total, archive.checksums
    )


def render(inventory: Inventory, most_rows: int | None) -> str:
    tensors = inventory.tensors
    values = sum(math.prod(info.shape) for info in tensors.values() if info.tied_to is None)
    shards = f" in {len(inventory.files)} shards" if len(inventory.files) > 1 else ""
    checksums = "with checksums" if inventory.checksums else "no checksums"
    count = f"{len(tensors):,} tensor{'s' * (len(tensors) != 1)}"
    lines = [
        f"{inventory.source}: {inventory.format}{shards}, {checksums}",
        f"{count}, {values:,} values, {human_size(inventory.nbytes)}",
    ]
    rows = [
        (
            printable(name),
            f"{short_name(info.dtype)}{list(info.shape)}",
            human_size(info.nbytes) if info.tied_to is None else f"tied to {printable(info.tied_to)}",
        )
        for name, info in tensors.items()
    ]
    rows += [(printable(name), kind, "") for name, kind in inventory.others.items()]
    shown = rows[:most_rows]
    names, kinds = (max((len(row[column]) for row in shown), default=0) for column in (0, 1))
    lines += [f"  {name:<{names}}  {kind:<{kinds}}  {size}".rstrip() for name, kind, size in shown]
    lines += [f"  and {len(rows) - len(shown):,} more; print() shows all"] if len(shown) < len(rows) else []
    lines += ["metadata:"] if inventory.metadata else []
    lines += [printable(f"  {key}: {value}") for key, value in inventory.metadata.items()]
    return "\n".join(lines)


def as_json(inventory: Inventory) -> dict[str, Any]:
    tensors = {
        name: {**vars(info), "dtype": str(info.dtype).removeprefix("torch.")}
        for name, info in inventory.tensors.items()
    }
    return {**vars(inventory), "tensors": tensors}
