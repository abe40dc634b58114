"""The format of torch before 1.6: five pickles and then the storages, with no checksums.

Recent releases of torch load it only by running its code. So its main pickle goes to torch's safe loader
in a zip archive without data, and each storage is supplied from the file as torch asks for it.
"""

from __future__ import annotations

import io
import itertools
import zipfile
from typing import Any

import torch

from toro._storage.blob import Blob
from toro._storage.failures import damaged, format_error, truncated
from toro._storage.formats.pt_scanning import Scan, scan
from toro._storage.formats.unpickling import restricted_load
from toro._storage.memory import bytes_of


def locate(blob: Blob) -> tuple[Scan, dict[str, int]]:
    """The main pickle, and where the data of each of its storages starts."""
    pickles, position = [], 0
    for _ in range(5):
        pickle = scan(blob, position)
        if pickle is None:
            raise format_error(
                f"{blob.name} is truncated or damaged: its {blob.size:,} bytes hold no complete list of tensors."
            )
        pickles.append(pickle)
        position += len(pickle.data)
    main, keys = pickles[3], pickles[4].strings
    if sorted(keys) != sorted(main.storages):
        raise format_error(
            f"{blob.name} is damaged, or from before torch 0.4: its lists of storages disagree."
        )
    offsets = {}
    for key in keys:
        count, size = main.storages[key]
        stated = blob.read(position, 8)
        if len(stated) == 8 and int.from_bytes(stated, "little") != count:
            raise damaged(blob.name, "a storage does not have the size that its tensor claims")
        offsets[key] = position + 8
        position += 8 + size
    if position > blob.size:
        raise truncated(blob.name, blob.size, position)
    return main, offsets


def load(blob: Blob, main: Scan, offsets: dict[str, int]) -> Any:
    waiting = [(offsets[key], size) for key, (_, size) in reversed(main.storages.items()) if size]

    def supply(blank: torch.UntypedStorage, _: str) -> torch.UntypedStorage:
        if not blank.nbytes():
            return blank
        offset, size = waiting.pop()
        # torch 2.10 makes the blank too large by the size of an item.
        if blank.nbytes() % size:
            raise ValueError("a storage has two sizes")
        data = torch.empty(size, dtype=torch.uint8, device="cpu")
        blob.read_into(bytes_of(data), offset)
        return data.untyped_storage()

    with torch.serialization.skip_data():
        loaded = restricted_load(_as_zip(main), supply)
    if waiting:
        raise damaged(blob.name, "some of its storages belong to no tensor")
    return loaded


def _as_zip(main: Scan) -> io.BytesIO:
    cuts = itertools.pairwise([-1, *main.view_slots, len(main.data)])
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("archive/data.pkl", b"".join(main.data[start + 1 : end] for start, end in cuts))
        archive.writestr("archive/version", "3")
    file.seek(0)
    return file
