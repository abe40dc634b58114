"""numpy's `.npy` format: a header and one array."""

from __future__ import annotations

import functools
import io
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import numpy as np
import torch
from numpy.lib import format as numpy_format

from toro._core.dtypes import short_name
from toro._core.progress import Progress
from toro._storage.archive import LONE_NAME, Archive, Span, Stored, Unreadable
from toro._storage.blob import Blob
from toro._storage.checksums import crc32
from toro._storage.failures import Unsavable, damaged, format_error, truncated
from toro._storage.formats.writer import Writer, copy_out
from toro._storage.memory import chunks, require_values

MAGIC = b"\x93NUMPY"
HEADER_LIMIT = 10_000  # numpy's own
_MOST_AXES = 32 if np.__version__.startswith("1.") else 64

_DTYPES = {
    "b1": torch.bool,
    "u1": torch.uint8,
    "u2": torch.uint16,
    "u4": torch.uint32,
    "u8": torch.uint64,
    "i1": torch.int8,
    "i2": torch.int16,
    "i4": torch.int32,
    "i8": torch.int64,
    "f2": torch.float16,
    "f4": torch.float32,
    "f8": torch.float64,
    "c8": torch.complex64,
    "c16": torch.complex128,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def header_for(name: str, tensor: torch.Tensor, fortran_order: bool) -> bytes:
    """The header of `tensor`, or a refusal."""
    if tensor.layout is not torch.strided:
        raise Unsavable(f"{name!r} is sparse, which numpy cannot hold. Save to .pt, or call to_dense()")
    if tensor.dtype not in _CODES:
        raise Unsavable(f"{name!r} is {short_name(tensor.dtype)}, which numpy cannot hold. Save to .pt")
    if tensor.ndim > _MOST_AXES:
        raise Unsavable(f"{name!r} has {tensor.ndim} axes, and numpy allows {_MOST_AXES}. Save to .pt")
    return _header(_CODES[tensor.dtype], tuple(tensor.shape), fortran_order)


@functools.lru_cache(256)
def _header(code: str, shape: tuple[int, ...], fortran_order: bool) -> bytes:
    buffer = io.BytesIO()
    fields = {"descr": np.dtype("<" + code).str, "fortran_order": fortran_order, "shape": shape}
    numpy_format.write_array_header_1_0(buffer, fields)
    return buffer.getvalue()


def contents(header: bytes, tensor: torch.Tensor, fortran_order: bool) -> Iterator[bytes | memoryview]:
    yield header
    yield from chunks(tensor.detach().permute(tuple(range(tensor.ndim))[::-1]) if fortran_order else tensor)


def prepare(tensor: torch.Tensor, fortran_order: bool) -> Writer:
    require_values(LONE_NAME, tensor)
    header = header_for(LONE_NAME, tensor, fortran_order)

    def write(file: BinaryIO, progress: Progress) -> None:
        copy_out(contents(header, tensor, fortran_order), file, progress)

    return Writer(tensor.nbytes, write)


def read(blob: Blob) -> Archive:
    entry = locate(Span(blob, 0, blob.size, LONE_NAME), blob.name, functools.partial(blob.read, 0))
    if isinstance(entry, Unreadable):
        raise format_error(entry.reason)
    return Archive(blob.name, "npy", {LONE_NAME: entry}, [blob], checksums=False, lone=True)


def locate(whole: Span, label: str, first: Callable[[int], bytes]) -> Stored | Unreadable:
    """The array in the bytes of `whole`, of which `first(n)` gives the first `n`."""
    opening = first(12)
    if len(opening) < 12:
        raise truncated(label, whole.size, 64, exactly=False)
    if opening[:6] != MAGIC or opening[6:8] not in (b"\1\0", b"\2\0", b"\3\0"):
        raise damaged(label, "it does not start like any known version of .npy")
    start = 10 if opening[6] == 1 else 12
    length = int.from_bytes(opening[8:start], "little")
    if length > HEADER_LIMIT:
        raise damaged(label, f"it claims a header of {length:,} bytes, and numpy allows {HEADER_LIMIT:,}")
    start += length
    if start > whole.size:
        raise truncated(label, whole.size, start, exactly=False)
    header = first(start)
    parsed = _parse(header)
    if parsed is None:
        raise damaged(label, "its header is malformed")
    shape, fortran_order, dtype = parsed
    if dtype.str[1:] not in _DTYPES:
        what = "pickled Python objects, which toro never unpickles" if dtype.hasobject else f"{dtype} values"
        return Unreadable(f"{label} holds {what}. A tensor holds only numbers and booleans.")
    size = math.prod(shape) * dtype.itemsize
    if start + size > whole.size:
        raise truncated(label, whole.size, start + size)
    if start + size < whole.size:
        raise damaged(label, f"{whole.size - start - size:,} stray bytes follow its array")
    span = Span(whole.blob, whole.offset + start, size, whole.name, whole.crc, crc32(header), whole.inflate)
    strides = [math.prod(shape[:axis]) for axis in range(len(shape))] if fortran_order and size else None
    return Stored(_DTYPES[dtype.str[1:]], shape, span, strides, swapped=dtype.str[0] == ">")


@functools.lru_cache(256)
def _parse(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]] | None:
    parse = numpy_format.read_array_header_1_0 if header[6] == 1 else numpy_format.read_array_header_2_0
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about Python 2 spellings, which are read correctly
            shape, fortran_order, dtype = parse(io.BytesIO(header[8:]))
    except Exception:  # it comes from Python's parser, its tokenizer or numpy
        return None
    if any(type(n) is not int or n < 0 for n in shape) or math.prod(filter(None, shape)) >= 1 << 59:
        return None
    return shape, fortran_order, dtype
