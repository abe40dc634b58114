"""The safetensors format, with checksums and the layout in its metadata.

The safetensors library needs a contiguous copy of every view before it writes, and reads neither file
objects nor in threads, so toro writes and reads the format's three parts directly: a length, a header, data.
docs/persistence.md has the measurements.
"""

from __future__ import annotations

import json
import math
from typing import Any, BinaryIO

import torch

from toro._core.dtypes import short_name
from toro._core.errors import FormatError
from toro._core.progress import Progress
from toro._storage import manifest
from toro._storage.archive import Archive, Span, Stored
from toro._storage.blob import Blob
from toro._storage.checksums import crc32
from toro._storage.failures import Unsavable, damaged, format_error, truncated
from toro._storage.formats.writer import Writer, copy_out
from toro._storage.memory import chunks

HEADER_LIMIT = 100_000_000

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F4": torch.float4_e2m1fn_x2,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}

# The header opens with its own checksum, which covers everything after it.
_OPENING = f'{{"__metadata__":{{"{manifest.HEADER_CHECKSUM}":"'.encode()
_DIGITS = 8


def prepare(flat: manifest.Flat, metadata: dict[str, str]) -> Writer:
    tensors = flat.tensors
    # Wide types come first, so that each tensor is aligned with no gap, which the format forbids.
    order = sorted(tensors, key=lambda name: -tensors[name].itemsize)
    entries: dict[str, Any] = dict.fromkeys(tensors)
    end = 0
    for name in order:
        start, end = end, end + _size(name, tensors[name])
        entries[name] = _entry(name, tensors[name], start, end)
    notes = {
        manifest.HEADER_CHECKSUM: "0" * _DIGITS,
        manifest.CHECKSUMS: "0" * _DIGITS * len(tensors),
        manifest.VERSION: manifest.CURRENT,
        **flat.notes,
    }
    if "format" not in metadata:  # transformers asks for it
        notes |= {"format": "pt", manifest.IMPLIED: "format"}
    text = json.dumps(
        {"__metadata__": notes | metadata, **entries}, separators=(",", ":"), ensure_ascii=False
    )
    header = bytearray(text.encode())
    header += b" " * (-len(header) % 8)
    if len(header) > HEADER_LIMIT:
        raise Unsavable(f"its header would take {len(header):,} bytes, and safetensors allows 100 MB")

    def write(file: BinaryIO, progress: Progress) -> None:
        # The header is written last, so an unfinished file starts with zeros that no reader accepts.
        file.seek(8 + len(header))
        sums = {name: copy_out(chunks(tensors[name]), file, progress) for name in order}
        digits = "".join([f"{sums[name]:08x}" for name in tensors]).encode()
        label = f'"{manifest.CHECKSUMS}":"'.encode()
        at = header.index(label) + len(label)
        header[at : at + len(digits)] = digits
        header[len(_OPENING) : len(_OPENING) + _DIGITS] = _checksum(header)
        file.seek(0)
        file.write(len(header).to_bytes(8, "little") + header)

    return Writer(end, write)


def _size(name: str, tensor: torch.Tensor) -> int:
    if tensor.layout is not torch.strided:
        raise Unsavable(f"{name!r} is sparse, which safetensors cannot hold. Save to .pt, or call to_dense()")
    if tensor.dtype not in _CODES:
        raise Unsavable(f"{name!r} is {short_name(tensor.dtype)}, which safetensors cannot hold. Save to .pt")
    return tensor.nbytes


def _entry(name: str, tensor: torch.Tensor, start: int, end: int) -> dict[str, Any]:
    manifest.require_utf8(name, "key")
    code, shape = _CODES[tensor.dtype], list(tensor.shape)
    if code == "F4":  # torch counts pairs of values, and safetensors single ones
        if not shape:
            raise Unsavable(f"{name!r} is a 0-d pair of 4-bit floats, which safetensors cannot hold")
        shape[-1] *= 2
    return {"dtype": code, "shape": shape, "data_offsets": (start, end)}


def _checksum(header: bytes | bytearray) -> bytes:
    return b"%08x" % crc32(memoryview(header)[len(_OPENING) + _DIGITS :])


def read(blob: Blob, verify: bool) -> Archive:
    raw = _header_bytes(blob)
    try:
        header = json.loads(raw.decode(), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise damaged(blob.name, f"its header is not valid JSON ({error})") from None
    entries = header.pop("__metadata__", None)
    metadata, notes = manifest.split_notes({} if entries is None else entries, blob.name)
    intact = raw.startswith(_OPENING + _checksum(raw))
    if notes and verify and not intact:
        raise format_error(
            f"{blob.name} is damaged: its header does not match its checksum. If another program edited it"
            " on purpose, toro.load(..., verify=False) opens it."
        )
    stored = {name: _stored(blob, name, entry, 8 + len(raw)) for name, entry in header.items()}
    spans = [item.data for item in stored.values() if isinstance(item.data, Span)]
    _require_exact_cover(blob, spans, 8 + len(raw))
    if intact:
        _attach_checksums(blob, spans, notes.get(manifest.CHECKSUMS, ""))
    try:
        tree = manifest.unflatten(stored, notes, blob.name)
    except FormatError:
        if intact:
            raise
        tree = stored  # another program changed the tensors and kept toro's notes
    return Archive(blob.name, "safetensors", tree, [blob], intact, metadata, notes)


def _header_bytes(blob: Blob) -> bytes:
    length = int.from_bytes(blob.read(0, 8), "little")
    if length > HEADER_LIMIT:
        raise damaged(blob.name, f"it claims a header of {length:,} bytes, and safetensors allows 100 MB")
    if 8 + length > blob.size:
        raise truncated(blob.name, blob.size, 8 + length, exactly=False)
    return blob.read(8, length)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) != len(pairs):
        raise ValueError("a name appears twice")
    return entries


def _stored(blob: Blob, name: str, entry: Any, base: int) -> Stored:
    try:
        code, shape, (start, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
        dtype = _DTYPES.get(code)
        valid = all(type(n) is int and 0 <= n < 1 << 63 for n in [start, end, *shape]) and type(shape) is list
    except (KeyError, TypeError, ValueError):
        valid = False
    if not valid or (0 in shape and math.prod(filter(None, shape)) >= 1 << 59):
        raise damaged(blob.name, f"its header's entry for {name!r} is malformed")
    if dtype is None or (code == "F4" and (not shape or shape[-1] % 2)):
        raise format_error(f"{blob.name}: {name!r} has the dtype {code!r}, in a form that torch cannot hold.")
    if code == "F4":
        shape[-1] //= 2
    stored = Stored(dtype, shape, Span(blob, base + start, end - start, name))
    if stored.nbytes != end - start:
        raise damaged(
            blob.name,
            f"{name!r} needs {stored.nbytes:,} bytes for its shape {shape}, and has {end - start:,}",
        )
    return stored


def _require_exact_cover(blob: Blob, spans: list[Span], position: int) -> None:
    for offset, size, name in sorted([(span.offset, span.size, span.name) for span in spans]):
        if offset != position:
            raise damaged(blob.name, f"the data of {name!r} does not start where the data before it ends")
        position += size
    if position > blob.size:
        raise truncated(blob.name, blob.size, position)
    if position < blob.size:
        raise damaged(blob.name, f"{blob.size - position:,} stray bytes follow its last tensor")


def _attach_checksums(blob: Blob, spans: list[Span], digits: str) -> None:
    try:
        for span, at in zip(spans, range(0, len(digits), _DIGITS), strict=True):
            span.crc = int(digits[at : at + _DIGITS], 16)
    except ValueError:
        raise damaged(blob.name, "it does not have one checksum for each tensor") from None
