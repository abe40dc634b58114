"""numpy's `.npz` format: a zip archive of `.npy` files."""

from __future__ import annotations

import functools
import io
from typing import Any

import numpy as np

from toro._storage import manifest
from toro._storage.archive import Archive, Unreadable
from toro._storage.failures import Unsavable
from toro._storage.formats import npy, zip_writing
from toro._storage.formats.writer import Writer
from toro._storage.formats.zip_reading import Zip

# The notes are an array of bytes, since those who loop over a `.npz` expect only arrays.
_NOTES = manifest.NOTES_MEMBER + ".npy"


def prepare(flat: manifest.Flat, metadata: dict[str, str], fortran_order: bool) -> Writer:
    members = []
    for name, tensor in flat.tensors.items():
        manifest.require_utf8(name, "key")
        if "\0" in name or len(name.encode()) > 65_000:
            raise Unsavable(f"a zip archive cannot hold the key {name[:80]!r}. Save to .safetensors or .pt")
        header = npy.header_for(name, tensor, fortran_order)
        size = len(header) + tensor.nbytes
        members.append(zip_writing.Member(name + ".npy", size, npy.contents(header, tensor, fortran_order)))
    if entries := flat.notes | metadata:
        notes = io.BytesIO()
        np.save(notes, np.frombuffer(zip_writing.notes_text(entries), np.uint8))
        members.append(zip_writing.small_member(_NOTES, notes.getvalue()))
    return zip_writing.prepare(members)


def read(archive: Zip, verify: bool) -> Archive:
    file = archive.blob.name
    entries: dict[str, Any] = {}
    for member, span in archive.members.items():
        if member == _NOTES:
            continue
        if member.endswith(".npy"):
            span.name = name = member.removesuffix(".npy")
            entries[name] = npy.locate(span, f"{name!r} in {file}", functools.partial(archive.first, span))
        else:
            entries[member] = Unreadable(f"{member!r} in {file} is not an array. Leave it out with keys=.")
    metadata, notes = archive.notes(_NOTES, verify)
    tree = manifest.unflatten(entries, notes, file)
    return Archive(file, "npz", tree, [archive.blob], True, metadata, notes)
