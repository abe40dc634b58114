"""Writing an uncompressed zip archive in one pass, for `.pt` and `.npz`.

zipfile has no way to use a faster CRC than zlib's. docs/persistence.md has what that costs.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Iterable
from typing import BinaryIO, NamedTuple

from toro._core.progress import Progress
from toro._storage import manifest
from toro._storage.formats.writer import Writer, copy_out
from toro._storage.formats.zip_reading import LOCAL_HEADER, SIZE_FIELD, SIZE_FIELD_ID

_ALIGNMENT = 64  # as torch.save, so that the data can be mapped
_LARGEST_32 = 0xFFFFFFFE
_SEE_ZIP64 = 0xFFFFFFFF
_NEEDS = 45  # the version of zip that has 64-bit sizes
_FLAGS = 0x0808  # UTF-8 names; the CRC follows the data
_DATE = 0x0021  # 1 January 1980: equal tensors give equal files
_UNIX_FILE = 0o100644 << 16


class Member(NamedTuple):
    name: str
    size: int
    chunks: Iterable[bytes | memoryview]


def small_member(name: str, data: bytes) -> Member:
    return Member(name, len(data), [data])


def notes_text(entries: dict[str, str]) -> bytes:
    """Metadata and toro's notes, on one line."""
    return json.dumps({manifest.VERSION: manifest.CURRENT, **entries}).encode()


def prepare(members: list[Member]) -> Writer:
    def write(file: BinaryIO, progress: Progress) -> None:
        directory = []
        position = 0
        for member in members:
            name = member.name.encode()
            header = _local_header(name, member.size, position)
            file.write(header)
            crc = copy_out(member.chunks, file, progress)
            form = "<4sI2Q" if member.size > _LARGEST_32 else "<4sI2I"
            trailer = file.write(struct.pack(form, b"PK\7\x08", crc, member.size, member.size))
            directory.append(_directory_entry(name, member.size, crc, position))
            position += len(header) + member.size + trailer
        file.write(_end(len(members), file.write(b"".join(directory)), position))
        if members:
            total = file.tell()
            file.seek(LOCAL_HEADER.size + len(members[0].name.encode()))
            file.write(SIZE_FIELD.pack(SIZE_FIELD_ID, 8, total))

    return Writer(sum(member.size for member in members), write)


def _local_header(name: bytes, size: int, position: int) -> bytes:
    # The directory is the first thing a truncated archive loses, so its full size is noted at the front.
    extra = SIZE_FIELD.pack(SIZE_FIELD_ID, 8, 0) if position == 0 else b""
    if size > _LARGEST_32:
        extra += struct.pack("<2H2Q", 1, 16, 0, 0)
    padding = -(position + LOCAL_HEADER.size + len(name) + len(extra) + 4) % _ALIGNMENT
    extra += struct.pack("<2sH", b"FB", padding) + bytes(padding)
    return (
        LOCAL_HEADER.pack(b"PK\3\4", _NEEDS, _FLAGS, 0, 0, _DATE, 0, 0, 0, len(name), len(extra))
        + name
        + extra
    )


def _directory_entry(name: bytes, size: int, crc: int, position: int) -> bytes:
    extra = b""
    if size > _LARGEST_32 or position > _LARGEST_32:
        extra = struct.pack("<2H3Q", 1, 24, size, size, position)
        size = position = _SEE_ZIP64
    opening = struct.pack("<4s6H3I", b"PK\1\2", 0x0300 | _NEEDS, _NEEDS, _FLAGS, 0, 0, _DATE, crc, size, size)
    return opening + struct.pack("<5H2I", len(name), len(extra), 0, 0, 0, _UNIX_FILE, position) + name + extra


def _end(count: int, size: int, position: int) -> bytes:
    wide = b""
    if count >= 0xFFFF or position + size > _LARGEST_32:
        wide = struct.pack("<4sQ2H2I4Q", b"PK\6\6", 44, _NEEDS, _NEEDS, 0, 0, count, count, size, position)
        wide += struct.pack("<4sIQI", b"PK\6\7", 0, position + size, 1)
        count, size, position = 0xFFFF, _SEE_ZIP64, _SEE_ZIP64
    return wide + struct.pack("<4s4H2IH", b"PK\5\6", 0, 0, count, count, size, position, 0)
