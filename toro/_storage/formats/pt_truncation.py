"""How much is missing from a truncated file of `torch.save`, going by the storages that its pickle lists."""

from __future__ import annotations

import io
import pickletools
import zipfile

import torch

from toro._errors import FormatError
from toro._storage.blob import Blob, Cursor
from toro._storage.failures import format_error, truncated
from toro._storage.formats.unpickling import restricted_load

_LARGEST_PICKLE = 1 << 26


def of_zip(blob: Blob) -> FormatError:
    """The error for a zip archive without a directory."""
    start = 30 + int.from_bytes(blob.read(26, 2), "little") + int.from_bytes(blob.read(28, 2), "little")
    data = blob.read(start, _LARGEST_PICKLE)
    length = _length_of_pickles(data, 1)
    if length:
        hollow = io.BytesIO()
        with zipfile.ZipFile(hollow, "w") as archive:
            archive.writestr("archive/data.pkl", data[:length])
            archive.writestr("archive/version", "3")
        hollow.seek(0)
        needs = start + length + sum(_storage_sizes(hollow))
        if needs > blob.size:
            return truncated(blob.name, blob.size, needs, exactly=False)
    return format_error(
        f"{blob.name} is truncated: it stops after {blob.size:,} bytes, and at least the zip directory that"
        " belongs at its end is missing."
    )


def of_legacy(blob: Blob) -> FormatError | None:
    """The error for a file in the old format, if it is too short."""
    data = blob.read(0, _LARGEST_PICKLE)
    length = _length_of_pickles(data, 5)
    if not length:
        cut = (
            f"{blob.name} is truncated or damaged: its {blob.size:,} bytes hold no complete list of tensors."
        )
        return format_error(cut) if len(data) == blob.size else None
    needs = length + sum(8 + size for size in _storage_sizes(io.BufferedReader(Cursor(blob))))
    return truncated(blob.name, blob.size, needs) if needs > blob.size else None


def _length_of_pickles(data: bytes, count: int) -> int:
    """Where the first `count` pickles end, or 0. They are only scanned, not run."""
    stream = io.BytesIO(data)
    try:
        for _ in range(count):
            for _ in pickletools.genops(stream):
                pass
    except ValueError:
        return 0
    return stream.tell()


def _storage_sizes(file: io.BufferedIOBase) -> list[int]:
    sizes = []

    def note(storage: torch.UntypedStorage, _: str) -> torch.UntypedStorage:
        sizes.append(storage.nbytes())
        return storage

    try:
        with torch.serialization.skip_data():
            restricted_load(file, note)
    except Exception:  # an error is on its way in any case
        return []
    return sizes
