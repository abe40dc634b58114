"""Reading the tensors of an archive, and checking them on the way."""

from __future__ import annotations

import functools
import operator
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from toro._core.devices import Cpu
from toro._core.progress import Progress
from toro._storage.archive import Pieces, Span, Stored, Unreadable
from toro._storage.blob import Blob, DiskBlob
from toro._storage.checksums import crc32, crc32_combine
from toro._storage.failures import damaged, format_error
from toro._storage.formats.zip_reading import ZIP_ERRORS
from toro._storage.memory import CHUNK, bytes_of, prefer_huge_pages
from toro._storage.names import map_leaves

# The share of a span that one thread reads at a time.
_PIECE = 1 << 22
# How much is held in host memory on the way to another device.
_BATCH = 1 << 28
_MOST_THREADS = 4

# Spans, and the tensor that each one fills. Without a tensor it is only checked.
Jobs = dict[Span, torch.Tensor | None]


class Block(NamedTuple):
    """The values of `stored` from `starts` on, and the view that they fill."""

    stored: Stored
    starts: Sequence[int]
    into: torch.Tensor


def read_tree(
    tree: Any, name: str, *, device: torch.device | None = None, mmap: bool = False, verify: bool = True
) -> Any:
    """`tree` with a tensor in place of each `Stored`."""
    wanted = _stored_in(tree)
    tensors: dict[Stored, torch.Tensor] = {}
    moves = device is not None and device.type != "cpu"
    with Progress("Loading", name, sum(stored.nbytes for stored in wanted)) as progress:
        for batch in _batches(wanted) if moves else [wanted]:
            for stored, tensor in zip(batch, _read(batch, mmap, verify, progress), strict=True):
                tensors[stored] = tensor.to(device) if moves else tensor
    return map_leaves(tree, lambda leaf: tensors[leaf] if type(leaf) is Stored else leaf)


def check_tree(tree: Any, name: str) -> None:
    """Raise if the data of a tensor in `tree` does not match its checksum. Nothing is kept in memory."""
    held = [stored.data for stored in _stored_in(tree)]
    held += [piece.data for data in held if isinstance(data, Pieces) for _, piece in data.blocks]
    check_spans({data: None for data in held if isinstance(data, Span)}, name)


def read_into(pairs: Sequence[tuple[Stored, torch.Tensor]], name: str, verify: bool = True) -> None:
    """Fill each tensor from its `Stored`, of the same shape, as `copy_` would.

    The bytes go straight from the file where dtype and layout agree, and otherwise a tensor at a time.
    """
    jobs: Jobs = {}
    with Progress("Loading", name, sum(stored.nbytes for stored, _ in pairs)) as progress, torch.no_grad():
        for stored, into in pairs:
            span = stored.data
            if isinstance(span, Span) and span not in jobs and _takes_bytes(stored, into):
                jobs[span] = into
                torch.autograd.graph.increment_version(into)
            else:
                into.copy_(_read([stored], False, verify, progress)[0])
        _run(jobs, verify, progress)


def _takes_bytes(stored: Stored, into: torch.Tensor) -> bool:
    return (
        type(into) in (torch.Tensor, torch.nn.Parameter)
        and (into.dtype, into.shape, into.layout) == (stored.dtype, tuple(stored.shape), torch.strided)
        and into.is_cpu
        and into.is_contiguous()
        and not (into.is_conj() or into.is_neg() or stored.swapped)
        and stored.strides is None
    )


def window(tensor: torch.Tensor, starts: Sequence[int], sizes: Sequence[int]) -> torch.Tensor:
    return tensor[tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))]


def read_blocks(blocks: list[Block], name: str) -> None:
    with Progress("Loading", name, sum(stored.nbytes for stored in {b.stored for b in blocks})) as progress:
        _fill(blocks, True, progress)


def _fill(blocks: list[Block], verify: bool, progress: Progress) -> None:
    """Each stored tensor is read whole, as its checksum covers all of it, but only a batch is held at a time."""
    uses: dict[Stored, list[Block]] = defaultdict(list)
    for block in blocks:
        uses[block.stored].append(block)
    for batch in _batches(list(uses)):
        for stored, tensor in zip(batch, _read(batch, False, verify, progress), strict=True):
            for _, starts, into in uses[stored]:
                into.copy_(window(tensor, starts, into.shape))


def check_spans(spans: Iterable[Span], name: str) -> None:
    jobs: Jobs = dict.fromkeys(spans)
    with Progress("Checking", name, sum(span.size for span in jobs)) as progress:
        _run(jobs, True, progress)


def _stored_in(tree: Any) -> list[Stored]:
    found: dict[Stored, None] = {}

    def note(leaf: Any) -> None:
        if type(leaf) is Stored:
            found[leaf] = None
        elif type(leaf) is Unreadable:
            raise format_error(leaf.reason)

    map_leaves(tree, note)
    return list(found)


def _batches(wanted: list[Stored]) -> Iterator[list[Stored]]:
    batch: list[Stored] = []
    size = 0
    for stored in wanted:
        batch.append(stored)
        size += stored.nbytes
        if size >= _BATCH:
            yield batch
            batch, size = [], 0
    yield batch


def _read(wanted: list[Stored], mmap: bool, verify: bool, progress: Progress) -> list[torch.Tensor]:
    owners: dict[Span, torch.Tensor] = {}
    jobs: Jobs = {}
    tensors = []
    blocks: list[Block] = []
    for stored in wanted:
        span = stored.data
        if isinstance(span, Pieces):
            tensors.append(torch.empty(stored.shape, dtype=stored.dtype, device=Cpu))
            blocks += [Block(p, [0] * len(at), window(tensors[-1], at, p.shape)) for at, p in span.blocks]
            continue
        if not isinstance(span, Span):
            tensors.append(span if isinstance(span, torch.Tensor) else span())
            continue
        if span not in owners:
            if mmap and (mapped := _mapped(stored, span)) is not None:
                owners[span], jobs[span] = mapped, None
            elif stored.strides is None:
                owners[span] = jobs[span] = torch.empty(stored.shape, dtype=stored.dtype, device=Cpu)
                tensors.append(owners[span])
                continue
            else:
                owners[span] = jobs[span] = torch.empty(span.size, dtype=torch.uint8, device=Cpu)
        view = torch.empty(0, dtype=stored.dtype, device=Cpu)
        storage = owners[span].untyped_storage()
        tensors.append(view.set_(storage, stored.start, stored.shape, stored.strides or ()))
    _run(jobs, verify, progress)
    if blocks:
        _fill(blocks, verify, progress)
    for stored, tensor in zip(wanted, tensors, strict=True):
        if stored.swapped:
            tensor.untyped_storage().byteswap(tensor.dtype)
    return tensors


def _mapped(stored: Stored, span: Span) -> torch.Tensor | None:
    """The span's bytes in place, if they can be computed on where they lie."""
    if not span.size or span.inflate or stored.swapped or span.offset % stored.dtype.itemsize:
        return None
    mapping = span.blob.mapping()
    if mapping is None:
        return None
    return torch.frombuffer(mapping, dtype=torch.uint8, count=span.size, offset=span.offset)


def _run(jobs: Jobs, verify: bool, progress: Progress) -> None:
    by_file: dict[Blob, list[Span]] = defaultdict(list)
    for span in jobs:
        by_file[span.blob].append(span)
    for blob, spans in by_file.items():
        large = []
        # In the file's order: going back costs a disk a seek, and a compressed stream a new start.
        for span in sorted(spans, key=operator.attrgetter("offset")):
            tensor, check = jobs[span], verify and span.crc is not None
            if tensor is None and not check:
                continue
            # An empty tensor has a null address, for which `crc32` forgets its seed.
            view = None if tensor is None or not span.size else bytes_of(tensor)
            if span.inflate:
                _inflate(span, view, progress)
            elif span.size > CHUNK:
                if tensor is not None:
                    prefer_huge_pages(tensor)
                large.append((span, view, check))
            else:
                view = memoryview(bytearray(span.size)) if view is None else view
                blob.read_into(view, span.offset)
                if check and crc32(view, span.seed) != span.crc:
                    raise _mismatch(span)
                progress.advance(span.size)
        if large:
            _read_large(large, _MOST_THREADS if isinstance(blob, DiskBlob) else 1, progress)
        if len(by_file) > 128:
            blob.close()  # a set may have more shards than a process may have open files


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
            if check and crc != span.crc:
                raise _mismatch(span)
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


def _inflate(span: Span, view: memoryview | None, progress: Progress) -> None:
    """Read a compressed span. zipfile checks its CRC on reaching the end."""
    assert span.inflate is not None
    try:
        with span.inflate() as stream:
            stream.read(span.offset)
            for position in range(0, span.size, CHUNK):
                size = min(CHUNK, span.size - position)
                data = stream.read(size)
                if len(data) != size:
                    raise EOFError
                if view is not None:
                    view[position : position + size] = data
                progress.advance(size)
    except ZIP_ERRORS as error:
        raise _mismatch(span) from error


def _mismatch(span: Span) -> Exception:
    return damaged(span.blob.name, f"the data of {span.name!r} does not match its checksum")
