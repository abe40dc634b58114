"""Reading runs of bytes from files in threads, and checking them on the way."""

from __future__ import annotations

import functools
import operator
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import torch
from zlib_ng.zlib_ng import crc32, crc32_combine

from toro._core.progress import Progress
from toro._storage.archive import Span
from toro._storage.blob import Blob, DiskBlob
from toro._storage.failures import mismatch
from toro._storage.memory import CHUNK, bytes_of, prefer_huge_pages

# The share of a span that one thread reads at a time.
_PIECE = 1 << 22
_MOST_THREADS = 4

# Spans, and the tensor that each one fills. Without a tensor it is only checked.
Jobs = dict[Span, torch.Tensor | None]


def check_spans(spans: Iterable[Span], name: str) -> None:
    jobs: Jobs = dict.fromkeys(spans)
    with Progress("Checking", name, sum(span.size for span in jobs)) as progress:
        read_spans(jobs, True, progress)


def read_spans(jobs: Jobs, verify: bool, progress: Progress) -> None:
    by_file: dict[Blob, list[Span]] = defaultdict(list)
    for span in jobs:
        by_file[span.blob].append(span)
    for blob, spans in by_file.items():
        large = []
        with blob.reading():
            # In the file's order: going back costs a disk a seek, and a compressed stream a new start.
            for span in sorted(spans, key=operator.attrgetter("offset")):
                tensor, check = jobs[span], verify and span.crc is not None
                if tensor is None and not check:
                    continue
                # An empty tensor has a null address, for which `crc32` forgets its seed.
                view = None if tensor is None or not span.size else bytes_of(tensor)
                if span.size > CHUNK:
                    if tensor is not None:
                        prefer_huge_pages(tensor)
                    large.append((span, view, check))
                    continue
                view = memoryview(bytearray(span.size)) if view is None else view
                blob.read_into(view, span.offset)
                if check:
                    _require_match(span, crc32(view, span.seed))
                progress.advance(span.size)
            if large:
                _read_large(large, _MOST_THREADS if isinstance(blob, DiskBlob) else 1, progress)


def _read_large(jobs: list[tuple[Span, memoryview | None, bool]], threads: int, progress: Progress) -> None:
    """Read in threads: page faults and checksums, not the disk, limit a single one."""
    pool = ThreadPoolExecutor(min(threads, os.cpu_count() or 1))
    try:
        started = [
            [
                (size, _start(pool, functools.partial(_read_piece, span, view, check, start, size)))
                for start in range(0, span.size, _PIECE)
                for size in [min(_PIECE, span.size - start)]
            ]
            for span, view, check in jobs
        ]
        for (span, _, check), pieces in zip(jobs, started, strict=True):
            crc = span.seed
            for size, piece in pieces:
                crc = crc32_combine(crc, piece(), size)
                progress.advance(size)
            if check:
                _require_match(span, crc)
    finally:
        pool.shutdown(cancel_futures=True)


def _start(pool: ThreadPoolExecutor, work: Callable[[], int]) -> Callable[[], int]:
    """A function that gives the result of `work`."""
    try:
        return pool.submit(work).result
    except RuntimeError:  # there are no threads to be had, as when Python is exiting
        return work


def _read_piece(span: Span, view: memoryview | None, check: bool, start: int, size: int) -> int:
    crc = 0
    scratch = memoryview(bytearray(min(size, CHUNK))) if view is None else view
    for position in range(start, start + size, CHUNK):
        end = min(position + CHUNK, start + size)
        chunk = scratch[: end - position] if view is None else view[position:end]
        span.blob.read_into(chunk, span.offset + position)
        if check:
            crc = crc32(chunk, crc)
    return crc


def _require_match(span: Span, crc: int) -> None:
    if crc != span.crc and not (isinstance(span.crc, frozenset) and crc in span.crc):
        raise mismatch(span.blob.name, f"the data of {span.name!r}")
