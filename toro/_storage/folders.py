"""Which file of a folder or a Hub repository is the weights."""

from __future__ import annotations

import re
from collections.abc import Iterable

from toro._core.messages import listing
from toro._storage import index
from toro._storage.failures import format_error

TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
SUFFIXES = (".safetensors", *TORCH_SUFFIXES, ".npy", ".npz")
# In the order of transformers, so that both read the same weights from one folder.
USUAL_NAMES = tuple(
    name + end for name in ("model.safetensors", "pytorch_model.bin") for end in ("", index.SUFFIX)
)

_SHARD = re.compile(r"-\d{5,}-of-\d{5,}\.\w+$")


def choose(names: Iterable[str], place: str) -> str:
    """The entry point among the files of a folder."""
    files = sorted(name for name in names if not name.startswith("."))
    for name in USUAL_NAMES:
        if name in files:
            return name
    # A single file supersedes an index of the same name.
    # transformers' trainer leaves its arguments beside the weights.
    passed_over = {"training_args.bin", *(name + index.SUFFIX for name in files)}
    entries = [name for name in files if name not in passed_over and not _SHARD.search(name)]
    for suffixes in (SUFFIXES[:1], SUFFIXES[1:]):
        found = [name for name in entries if name.removesuffix(index.SUFFIX).lower().endswith(suffixes)]
        if len(found) == 1:
            return found[0]
        if found:
            raise format_error(f"{place} holds several files of weights. Name one of {listing(found)}.")
    if any(map(_SHARD.search, files)):
        raise format_error(f"{place} holds shards, but not the index that lists them.")
    if any(name.endswith(".distcp") for name in files):
        raise format_error(
            f"{place} was written by torch.distributed.checkpoint, whose .metadata is a pickle that could run"
            " code, so toro does not open it. In the program that made it, call toro.save_checkpoint."
        )
    raise format_error(f"{place} holds no file of weights ({', '.join(SUFFIXES)}).")
