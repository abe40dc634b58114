"""Putting a new file, or a new set of shards, in the place of the old."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import BinaryIO

from toro._core.errors import FormatError
from toro._core.progress import Progress
from toro._storage import atomic, folders, index, leftovers
from toro._storage.blob import DiskBlob
from toro._storage.formats.writer import Writer


def existing_status(path: str) -> os.stat_result | None:
    """The status of the file or index that a save to `path` replaces. Raises where an ordinary write would."""
    existing = [atomic.replaceable(file) for file in (path, index.path_for(path)) if os.path.exists(file)]
    return existing[0] if existing else None


def publish(
    path: str, files: dict[str, Writer], index_text: bytes | None = None, ready: dict[str, str] | None = None
) -> None:
    """Write the one file `path`, or shards beside it and their index. `path` is absolute and has no links.

    Readers prefer `path` to its index, so at each step one whole version is in force.
    `ready` has further shards, which other processes have staged, each with its temporary path.
    """
    folder, index_path = os.path.dirname(path), index.path_for(path)
    entry = path if index_text is None else index_path
    like = existing_status(path)
    total = sum(writer.nbytes for writer in files.values())
    with atomic.Staging(folder) as staging, Progress("Saving", path, total) as progress:
        staged = {
            os.path.join(folder, name): staging.stage(functools.partial(_write, writer, progress), like)
            for name, writer in files.items()
        }
        staged |= {os.path.join(folder, name): partial for name, partial in (ready or {}).items()}
        new = staged.pop(path) if index_text is None else staging.stage(lambda f: f.write(index_text), like)
        with atomic.locked(folder) as is_locked:
            old_shards = _named_by(index_path)
            _switch(staged, new, entry, path)
            if entry == path and old_shards is not None:
                os.unlink(index_path)
                atomic.sync_folder(folder)
            known = {*staged, *(old_shards or ())}
            dead = leftovers.of_dead_saves(path, known, is_locked, thorough=bool(known))
        if old_shards:
            _remove_unused(old_shards - {entry, *staged}, folder)
        for file in dead:
            with contextlib.suppress(OSError):
                os.unlink(file)


def _write(writer: Writer, progress: Progress, file: BinaryIO) -> None:
    writer.write(file, progress)


def _switch(shards: dict[str, str], new: str, entry: str, single: str) -> None:
    """Rename the shards and then `new`. An index is not in force until the `single` file has gone."""
    folder = os.path.dirname(entry)
    overruled = entry != single and os.path.lexists(single)
    try:
        for shard, partial in shards.items():
            os.replace(partial, shard)
        if shards:
            atomic.sync_folder(folder)  # the index must never reach the disk before its shards
        os.replace(new, entry)
        atomic.sync_folder(folder)
        if overruled:
            os.unlink(single)
            atomic.sync_folder(folder)
    except BaseException:
        # An interrupt can arrive just after a step, so only the folder can say how far it got.
        renamed = not os.path.exists(new)
        if not renamed or (overruled and os.path.lexists(single)):
            for file in [entry, *shards] if renamed else shards:
                with contextlib.suppress(OSError):
                    os.unlink(file)
        raise


def _named_by(index_path: str) -> set[str] | None:
    """The shards of an index: none if it is unreadable, and `None` if it is not there."""
    if not os.path.isfile(index_path):
        return None
    try:
        with contextlib.closing(DiskBlob(index_path, index_path)) as blob:
            shards = index.Index.read(blob, verify=False).shards
    except (OSError, FormatError):
        return set()
    return {os.path.normpath(os.path.join(os.path.dirname(index_path), shard)) for shard in shards}


def _remove_unused(shards: set[str], folder: str) -> None:
    # The save has succeeded, so a shard that cannot be removed is no reason to raise.
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            if ".index." in name:  # a copy of the old index keeps its shards
                shards -= _named_by(os.path.join(folder, name)) or set()
        for shard in shards:
            inside = os.path.realpath(os.path.dirname(shard)) == os.path.dirname(shard)
            if inside and shard.lower().endswith(folders.WRITABLE):
                with contextlib.suppress(OSError):
                    os.unlink(shard)
