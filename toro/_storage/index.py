"""Hugging Face's shard index: a JSON file that says which shard holds each tensor."""

from __future__ import annotations

import json
import ntpath
import os
import posixpath
from dataclasses import dataclass

from zlib_ng.zlib_ng import crc32

from toro._storage import manifest
from toro._storage.blob import Blob
from toro._storage.failures import damaged, format_error

SUFFIX = ".index.json"
_LIMIT = 100_000_000


def path_for(path: str) -> str:
    """The index of a sharded save to `path`. Hugging Face names that of a variant otherwise, if it wrote one."""
    stem, suffix = os.path.splitext(path)
    stem, variant = os.path.splitext(stem)
    theirs = f"{stem}{suffix}.index{variant}.json"
    return theirs if os.path.exists(theirs) else path + SUFFIX


@dataclass
class Index:
    weight_map: dict[str, str]
    notes: dict[str, str]

    @property
    def shards(self) -> list[str]:
        return list(dict.fromkeys(self.weight_map.values()))

    def _checksum(self) -> str:
        """It covers content, not spelling, so that an index may be reformatted and its shards renamed."""
        parts = [self.notes.get(manifest.SAVE_ID), self.notes.get(manifest.LAYOUT), *self.weight_map]
        return f"{crc32(json.dumps(parts).encode()):08x}"

    def encode(self, total_size: int) -> bytes:
        notes = {manifest.VERSION: manifest.CURRENT, **self.notes, manifest.HEADER_CHECKSUM: self._checksum()}
        content = {"metadata": {"total_size": total_size, **notes}, "weight_map": self.weight_map}
        return json.dumps(content, indent=2).encode() + b"\n"

    @classmethod
    def read(cls, blob: Blob, verify: bool) -> Index:
        if blob.size > _LIMIT:
            raise format_error(
                f"{blob.name} is {blob.size:,} bytes of JSON, and a shard index may have 100 MB."
            )
        try:
            content = json.loads(blob.read(0, blob.size))
        except (ValueError, RecursionError) as error:
            raise format_error(
                f"{blob.name} is truncated or damaged: it is not valid JSON ({error})."
            ) from None
        weight_map = content.get("weight_map") if isinstance(content, dict) else None
        if not isinstance(weight_map, dict):
            raise format_error(f"{blob.name} is JSON, but not a shard index: it has no weight_map.")
        for shard in weight_map.values():
            if type(shard) is not str:
                raise damaged(blob.name, f"it gives {shard!r} as the name of a shard")
        metadata = content.get("metadata")
        entries = metadata.items() if isinstance(metadata, dict) else ()
        _, notes = manifest.split_notes(
            {k: v for k, v in entries if k.startswith(manifest.PREFIX)}, blob.name
        )
        index = cls(weight_map, notes)
        for shard in index.shards:
            if not _stays_inside(shard):
                raise format_error(f"{blob.name} names the shard {shard!r}, which is not inside its folder.")
        if verify and notes and notes.get(manifest.HEADER_CHECKSUM) != index._checksum():
            raise damaged(blob.name, "it does not match its checksum")
        return index


def _stays_inside(name: str) -> bool:
    """Judged by the name alone, since the Hub's cache links each shard to a file in another folder."""
    parts = name.replace("\\", "/").split("/")
    escapes = ".." in parts or "" in parts or ntpath.splitdrive(name)[0] or posixpath.normpath(name) == "."
    return not escapes and name.isprintable()
