"""The format of torch before 1.6: five pickles and then the storages, with no checksums.

torch 2.16 loads it only by running its code. So its main pickle goes to torch's safe unpickler in a zip
archive without data, and each storage is supplied from the file as torch asks for it.
"""

from __future__ import annotations

import io
import pickletools
import zipfile
from typing import Any

import torch

from toro._storage.blob import Blob, Cursor
from toro._storage.failures import damaged, format_error, truncated
from toro._storage.formats import unpickling
from toro._storage.memory import bytes_of

MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"


def load(blob: Blob) -> tuple[Any, str | None]:
    """As `unpickling.with_placeholders`."""
    unpickling.require_known_protocol(blob.read(0, 2), blob.name)
    stream = io.BufferedReader(Cursor(blob))
    try:
        _, _, _, main, last = [(_opcodes(stream), stream.tell()) for _ in range(5)]
        pickled, sizes = _without_views(blob, *main)
    except (ValueError, LookupError, OverflowError, MemoryError):
        raise format_error(
            f"{blob.name} is truncated or damaged: its {blob.size:,} bytes hold no complete list of tensors."
        ) from None
    keys, position = [value for _, value, _ in last[0] if type(value) is str], last[1]
    if sorted(keys) != sorted(sizes):
        raise unpickling.unreadable(
            blob.name, "lists its storages in a way that may be from before torch 0.4"
        )
    offsets = {}
    for key in keys:
        count, size = sizes[key]
        stated = blob.read(position, 8)
        if len(stated) == 8 and int.from_bytes(stated, "little") != count:
            raise damaged(blob.name, "a storage does not have the size that its tensor claims")
        offsets[key], position = position + 8, position + 8 + size
    if position > blob.size:
        raise truncated(blob.name, blob.size, position)
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("archive/data.pkl", pickled)
        archive.writestr("archive/version", "3")

    def attempt() -> Any:
        waiting = [(offsets[key], size) for key, (_, size) in reversed(sizes.items()) if size]

        def supply(blank: torch.UntypedStorage, _: str) -> torch.UntypedStorage:
            if not blank.nbytes():
                return blank
            offset, size = waiting.pop()
            data = torch.empty(size, dtype=torch.uint8, device="cpu")
            blob.read_into(bytes_of(data), offset)
            return data.untyped_storage()

        with torch.serialization.skip_data():
            loaded = unpickling.restricted_load(file, supply)
        if waiting:
            raise damaged(blob.name, "some of its storages belong to no tensor")
        return loaded

    with blob.reading(), unpickling.explained(blob, pickled):
        return unpickling.with_placeholders(attempt, file)


def _opcodes(stream: io.BufferedReader[Any]) -> list[tuple[str, Any, Any]]:
    """The name, value and position of each step of the next pickle. Nothing in it is run."""
    found: list[tuple[str, Any, Any]] = []
    memo = {}
    for opcode, value, position in pickletools.genops(stream):
        if opcode.name.endswith("PUT"):
            memo[value] = found[-1][1]
        else:
            found.append((opcode.name, memo[value] if opcode.name.endswith("GET") else value, position))
    return found


def _without_views(
    blob: Blob, opcodes: list[tuple[str, Any, Any]], end: int
) -> tuple[bytes, dict[str, tuple[int, int]]]:
    """The pickle as the zip format has it, and each storage's items and bytes, in the order of first use.

    The old format ends each storage's description with a `None`, which says that it is no part of another.
    """
    parts, start = [], opcodes[0][2]
    sizes: dict[str, tuple[int, int]] = {}
    for i, (name, _, _) in enumerate(opcodes):
        if name == "BINPERSID":
            match [value for _, value, _ in opcodes[i - 7 : i - 1]]:
                case ["storage", str(kind), str(key), _, int(count), None] if count >= 0:
                    dtype = torch.serialization.StorageType(kind.rpartition(" ")[2]).dtype
                    sizes.setdefault(key, (count, count * dtype.itemsize))
                    parts.append(blob.read(start, opcodes[i - 2][2] - start))
                    start = opcodes[i - 2][2] + 1
    return b"".join([*parts, blob.read(start, end - start)]), sizes
