"""Finding what killed saves left in a folder, and never what a running save needs."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import time
from collections import defaultdict
from pathlib import Path

from toro._storage import atomic, folders

# Locks do not reach other machines on every file system. A save that has written nothing for so long is dead.
_SILENT_SECONDS = 24 * 3600
# Listing a folder at each save would make saving many small files into it quadratic.
_MOST_LISTED = 1000


def of_dead_saves(path: str, known: set[str], is_locked: bool, thorough: bool) -> list[str]:
    """Temporary files beside `path`, and its shards that no index lists, other than the `known` ones.

    `is_locked` says that the caller holds the folder's lock. Only a `thorough` search reads a large folder.
    """
    # The save has succeeded, so a folder that cannot be read is no reason to raise.
    with contextlib.suppress(OSError):
        with os.scandir(os.path.dirname(path)) as entries:
            files = list(itertools.islice(entries, None if thorough else _MOST_LISTED))
        if thorough or len(files) < _MOST_LISTED:
            saves: dict[str, list[str]] = defaultdict(list)
            for file in files:
                if match := atomic.PARTIAL.fullmatch(file.name):
                    saves[match[1]].append(file.path)
            dead = [partials for token, partials in saves.items() if _is_dead(token, partials, is_locked)]
            # A running save may have named its shards, and not yet its index.
            shards = _unlisted_shards(path, files, known) if len(dead) == len(saves) else []
            return [*itertools.chain(*dead), *shards]
    return []


def _is_dead(token: str, partials: list[str], is_locked: bool) -> bool:
    held = set(map(atomic.is_held, partials))
    if held == {False} and is_locked and token.startswith(atomic.this_machine()):
        return True
    return True not in held and time.time() - max(map(os.path.getmtime, partials)) > _SILENT_SECONDS


def _unlisted_shards(path: str, files: list[os.DirEntry[str]], known: set[str]) -> list[str]:
    stem, suffix = map(re.escape, (folders.shard_stem(path), os.path.splitext(path)[1].lower()))
    pattern = re.compile(rf"{stem}-([0-9a-f]{{16}})-\d{{5,}}-of-\d{{5,}}{suffix}")
    ids = {f.path: match[1] for f in files if f.path not in known and (match := pattern.fullmatch(f.name))}
    # An index may have been renamed, and may be of a later version, but it holds the id of its save.
    for index in {path + ".index.json", *(file.path for file in files if ".json" in file.name)}:
        if ids and os.path.isfile(index):
            text = Path(index).read_bytes()
            ids = {shard: save for shard, save in ids.items() if save.encode() not in text}
    return list(ids)
