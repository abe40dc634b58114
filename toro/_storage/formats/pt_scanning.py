"""The storages that a pickle of `torch.save` lists, found by scanning it. Nothing in it is run."""

from __future__ import annotations

import io
import pickletools
from dataclasses import dataclass, field
from typing import Any

from toro._storage.blob import Blob

_FIRST_READ = 1 << 20
_ITEM_SIZES = {
    f"{name}Storage": size
    for size, names in {
        2: ["Half", "BFloat16", "Short"],
        4: ["Float", "Int", "QInt32"],
        8: ["Double", "Long", "ComplexFloat"],
        16: ["ComplexDouble"],
    }.items()
    for name in names
}


@dataclass
class Scan:
    """One pickle."""

    data: bytes = b""
    storages: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The number of items and of bytes under each key, in the order of first use."""
    strings: list[str] = field(default_factory=list)
    view_slots: list[int] = field(default_factory=list)
    """Where in `data` the old format says, with `None`, that a storage is not part of another."""


def scan(blob: Blob, start: int) -> Scan | None:
    """The pickle at `start`, or `None` if there is no whole one."""
    size = _FIRST_READ
    while True:
        data = blob.read(start, size)
        try:
            return _scan(data)
        except (ValueError, KeyError, IndexError, OverflowError):
            if len(data) < size or not data.startswith(b"\x80"):
                return None
            size *= 16


def _scan(data: bytes) -> Scan:
    found, stream = Scan(), io.BytesIO(data)
    memo: dict[Any, Any] = {}
    # The last few opcodes: a storage is a tuple of literals, and then BINPERSID.
    recent: list[tuple[Any, Any]] = []
    for opcode, value, position in pickletools.genops(stream):
        if opcode.name.endswith("PUT"):
            memo[value] = recent[-1][0]
            continue
        if opcode.name.endswith("GET"):
            value = memo[value]
        if opcode.name == "BINPERSID":
            _note_storage(found, recent[:-1])
        elif type(value) is str:
            found.strings.append(value)
        recent = [*recent[-6:], (value, position)]
    found.data = data[: stream.tell()]
    return found


def _note_storage(found: Scan, fields: list[tuple[Any, Any]]) -> None:
    match [value for value, _ in fields]:
        case ["storage", str(kind), str(key), _, int(count), None] if count >= 0:
            found.view_slots.append(fields[-1][1])
        case [_, "storage", str(kind), str(key), _, int(count)] if count >= 0:
            pass
        case _:
            return
    found.storages.setdefault(key, (count, count * _ITEM_SIZES.get(kind.rpartition(" ")[2], 1)))
