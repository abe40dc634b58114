"""Finding the members of a zip archive, and refusing one whose two accounts of them disagree.

zipfile parses the directory and inflates. Plain members are read by offset, straight into their tensors.
"""

from __future__ import annotations

import functools
import json
import struct
import zipfile
import zlib

from toro._storage import manifest
from toro._storage.archive import Span
from toro._storage.blob import Blob, Cursor
from toro._storage.checksums import crc32
from toro._storage.failures import damaged, format_error, truncated

LOCAL_HEADER = struct.Struct("<4s5H3I2H")
SIZE_FIELD = struct.Struct("<2sHQ")
SIZE_FIELD_ID = b"to"
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, UnicodeError, struct.error)

_END = b"PK\5\6"
_END_SIZE = 22
_BEST_DEFLATE_RATIO = 1032
_FOLDER_ATTRIBUTE = 0x10
_LOCKED_FLAGS = 0x61
_UTF8_FLAG = 0x800


class NoDirectory(Exception):
    """The archive stops short of its directory, and does not say how long it should be."""


class Zip:
    """The members of an archive, each as the `Span` of its contents."""

    def __init__(self, blob: Blob) -> None:
        self.blob = blob
        count = self._declared_count()
        try:
            file = zipfile.ZipFile(Cursor(blob))
        except (*ZIP_ERRORS, OSError, ValueError, OverflowError) as error:
            if isinstance(error, OSError) and error.errno:
                raise
            raise damaged(blob.name, f"its zip directory is unreadable ({error})") from None
        infos = file.infolist()
        if count != 0xFFFF and count != len(infos) & 0xFFFF:
            raise damaged(blob.name, f"its zip directory lists {len(infos):,} of {count:,} members")
        self.members: dict[str, Span] = {}
        for info in infos:
            span = self._locate(file, info)
            if not span.name.endswith("/") and self.members.setdefault(span.name, span) is not span:
                raise damaged(blob.name, f"it holds {span.name!r} twice")
        if sum(info.compress_size for info in infos) > blob.size:
            raise damaged(blob.name, "its members claim more data than it has")

    def _declared_count(self) -> int:
        blob = self.blob
        for reach in (_END_SIZE, _END_SIZE + 0xFFFF):  # a comment may follow the last record
            tail = blob.read(max(0, blob.size - reach), reach)
            at = tail.rfind(_END)
            if 0 <= at <= len(tail) - _END_SIZE:
                return int.from_bytes(tail[at + 10 : at + 12], "little")
        field = blob.read(LOCAL_HEADER.size + int.from_bytes(blob.read(26, 2), "little"), SIZE_FIELD.size)
        if len(field) < SIZE_FIELD.size or not field.startswith(SIZE_FIELD_ID):
            raise NoDirectory
        size = SIZE_FIELD.unpack(field)[2]
        if size > blob.size:
            raise truncated(blob.name, blob.size, size)
        raise damaged(blob.name, "its zip directory is missing")

    def _locate(self, file: zipfile.ZipFile, info: zipfile.ZipInfo) -> Span:
        blob, name, size = self.blob, info.orig_filename, info.file_size
        encoded = name.encode("utf-8" if info.flag_bits & _UTF8_FLAG else "cp437")
        header = blob.read(info.header_offset, 30 + len(encoded)) if info.header_offset >= 0 else b""
        if header[:4] != b"PK\3\4" or header[30:] != encoded or len(header) < 30:
            raise damaged(blob.name, f"{name!r} is not where its zip directory says")
        name_size, extra_size = struct.unpack_from("<2H", header, 26)
        start = info.header_offset + 30 + name_size + extra_size
        if start + info.compress_size > blob.size:
            raise damaged(blob.name, f"{name!r} claims {info.compress_size:,} bytes, more than the file has")
        # torch leaves a member that is marked as a folder unread, and says nothing.
        if name_size != len(encoded) or (size and info.external_attr & _FOLDER_ATTRIBUTE):
            raise damaged(blob.name, f"the zip entry of {name!r} is malformed")
        if info.flag_bits & _LOCKED_FLAGS or info.compress_type not in (0, zipfile.ZIP_DEFLATED):
            raise format_error(
                f"{blob.name}: {name!r} is encrypted, damaged or compressed in an unknown way."
            )
        if not info.compress_type and size == info.compress_size:
            return Span(blob, start, size, name, info.CRC)
        if not info.compress_type or size > info.compress_size * _BEST_DEFLATE_RATIO:
            raise damaged(blob.name, f"{name!r} claims {size:,} bytes, and has {info.compress_size:,}")
        return Span(blob, 0, size, name, info.CRC, inflate=functools.partial(file.open, info))

    def first(self, span: Span, count: int) -> bytes:
        """The first `count` bytes of a member."""
        if span.inflate is None:
            return self.blob.read(span.offset, min(count, span.size))
        try:
            with span.inflate() as stream:
                return stream.read(count)
        except ZIP_ERRORS as error:
            raise damaged(self.blob.name, f"{span.name!r} does not decompress ({error})") from None

    def read(self, member: str, verify: bool) -> bytes:
        """All of a small member."""
        span = self.members[member]
        data = self.first(span, span.size)
        if verify and span.crc is not None and crc32(data) != span.crc:
            raise damaged(self.blob.name, f"its record {member!r} does not match its checksum")
        return data

    def notes(self, member: str, verify: bool) -> tuple[dict[str, str], dict[str, str]]:
        """The user's metadata and toro's notes, which are the last line of `member`, if that is there."""
        if member not in self.members:
            return {}, {}
        text = self.read(member, verify).rpartition(b"\n")[2]
        try:
            entries = json.loads(text)
        except (ValueError, RecursionError):
            entries = None
        return manifest.split_notes(entries, self.blob.name)
