"""The public functions. Each imports its machinery on first use, to keep `import toro` quick."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from toro._core.devices import DeviceLike
from toro._storage.aliases import PathLike, Source
from toro._tensor.aliases import TensorLike
from toro._weights.filling.report import LoadReport

if TYPE_CHECKING:
    from toro._training.checkpoints.contents import Stateful
    from toro._weights.inventory import Inventory


def save(
    obj: TensorLike | Mapping[Any, Any] | torch.nn.Module,
    path: PathLike,
    metadata: Mapping[str, str] | None = None,
    max_shard_size: int | str | None = None,
    *,
    fortran_order: bool = False,
) -> None:
    """Save a tensor, a nested mapping of tensors, or a module's state.

    The save is exact or refused, and if it fails or is killed, what was at `path` stays whole.

    Args:
        obj: What to save. A mapping may also hold numbers, strings, lists and modules.
        path: Its suffix picks the format: `.safetensors`; `.pt`, `.pth`, `.bin` or `.ckpt`; `.npy`; `.npz`.
        metadata: Strings to keep with the tensors, which `toro.inspect` shows.
        max_shard_size: Split into shards of at most this many bytes, or a size such as `"5GB"`.
        fortran_order: Write column-major arrays, in `.npy` and `.npz`.

    Raises:
        FormatError: The format cannot hold something exactly. Nothing has been written.
    """
    from toro._storage.saving import save_tree
    from toro._weights.state import savable

    save_tree(savable(obj), path, metadata, max_shard_size, fortran_order)


def load(
    source: Source,
    device: DeviceLike | None = None,
    keys: Iterable[str] | None = None,
    mmap: bool = False,
    verify: bool = True,
) -> dict[Any, Any]:
    """Load a dict of Tensors, with the nesting and order it was saved with. No code from the file runs.

    Args:
        source: A file, a folder, a shard index, a binary file object, or
            `hf://owner/name[@revision][/file]`. The format is told from the content.
        device: Where the tensors go. The default is the CPU, wherever they were saved from.
        keys: Read only these dotted names, and whatever is nested under them.
        mmap: Share memory with the file instead of copying it, where its format allows.
        verify: Compare the data with the file's checksums.

    Raises:
        FormatError: The file is damaged, is not weights, or could only be loaded by running code.
    """
    from toro._storage.loading import load_tree
    from toro._weights.state import wrapped

    return wrapped(load_tree(source, device, keys, mmap, verify))


def load_into(
    model: torch.nn.Module | Mapping[Any, Any],
    source: Source | Mapping[Any, Any],
    rename: Mapping[str, str] | None = None,
    ignore: str | Iterable[str] = (),
    strict: bool = True,
) -> LoadReport:
    """Copy saved weights into a module, or a mapping of Tensors: all of them, or on any error none.

    It sees through `{"state_dict": ...}`, `{"model": ...}` and the prefixes `module.` and `_orig_mod.`.
    If the model holds a DTensor, every rank calls this.

    Args:
        model: What to fill. Its tensors keep their identity, dtype and device.
        source: Anything that `toro.load` opens, or a mapping that is already in memory.
        rename: Patterns from the file's names to the model's: `{"h.{n}.{rest}": "blocks.{n}.{rest}"}`.
        ignore: Globs of names, the file's or the model's, that are neither loaded nor missed.
        strict: Raise on missing keys, unexpected keys and wrong shapes, instead of reporting them.
    """
    from toro._weights.filling.fill import fill

    return fill(model, source, rename, ignore, strict)


def save_checkpoint(
    path: PathLike,
    model: torch.nn.Module | Mapping[Any, Any] | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    scheduler: Stateful | None = None,
    **extra: Any,
) -> None:
    """Save what training needs to resume exactly: the three objects, the random state, and `extra`.

    An extra that `load_checkpoint` could not load safely is refused before anything is written.
    If the state holds a DTensor, every rank calls this and writes its own parts.
    """
    from toro._training.checkpoints.contents import write

    write(path, model, optimizer, scheduler, extra)


def load_checkpoint(
    path: Source,
    model: torch.nn.Module | Mapping[Any, Any] | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    scheduler: Stateful | None = None,
) -> dict[str, Any]:
    """Restore the given objects and the random state, all or nothing, and return the checkpoint's extras.

    The extras hold Tensors: `toro.unwrap` them for a generator's `set_state` or another optimizer.

    If the objects hold a DTensor, every rank calls this. The checkpoint may be of any number of ranks.
    """
    from toro._training.checkpoints.contents import restore

    return restore(path, model, optimizer, scheduler)


def inspect(source: Source) -> Inventory:
    """List the names, shapes, dtypes, sizes and metadata in `source`, without reading its data."""
    from toro._storage.sources import open_source
    from toro._weights.inventory import take_inventory

    with open_source(source, headers_only=True, lone_shard=True) as archive:
        return take_inventory(archive)
