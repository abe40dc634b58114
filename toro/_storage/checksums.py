"""CRC-32: zlib-ng's, or the standard library's, which is slower, in a checkout that runs without installing."""

from __future__ import annotations

import zlib
from collections.abc import Callable

__all__ = ["crc32", "crc32_combine"]


def _combine_in_zlib(first: int, second: int, length: int) -> int:
    """The checksum of two runs of bytes, from that of each and the length of the second.

    >>> _combine_in_zlib(zlib.crc32(b"to"), zlib.crc32(b"ro!"), 3) == zlib.crc32(b"toro!")
    True
    """
    # A CRC is linear, so the first run's share is what it does to the checksum of zeros.
    zeros = bytes(length)
    return zlib.crc32(zeros, first) ^ zlib.crc32(zeros) ^ second


crc32: Callable[..., int]
crc32_combine: Callable[[int, int, int], int]
try:
    from zlib_ng.zlib_ng import crc32, crc32_combine
except ImportError:
    crc32, crc32_combine = zlib.crc32, _combine_in_zlib
