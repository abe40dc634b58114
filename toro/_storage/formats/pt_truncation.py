"""How much is missing from a truncated file of `torch.save`, going by the storages that its pickle lists."""

from __future__ import annotations

from toro._core.errors import FormatError
from toro._storage.blob import Blob
from toro._storage.failures import format_error, truncated
from toro._storage.formats.pt_scanning import scan


def of_zip(blob: Blob) -> FormatError:
    """The error for a zip archive without a directory."""
    start = 30 + int.from_bytes(blob.read(26, 2), "little") + int.from_bytes(blob.read(28, 2), "little")
    if pickle := scan(blob, start):
        needs = start + len(pickle.data) + sum(size for _, size in pickle.storages.values())
        if needs > blob.size:
            return truncated(blob.name, blob.size, needs, exactly=False)
    return format_error(
        f"{blob.name} is truncated: it stops after {blob.size:,} bytes, and at least the zip directory that"
        " belongs at its end is missing."
    )
