"""Reading torch's zip format, and its old format, through torch's safe unpickler.

A file of ordinary tensors is unpickled without its data, which leaves a description of each tensor that is
read and checked later like any other. Anything else is checked first and then loaded whole.
"""

from __future__ import annotations

import contextlib
import ctypes
import re
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
import torch

from toro._core.errors import FormatError
from toro._core.memory import tie_of
from toro._storage.archive import LONE_NAME, Archive, Span, Stored
from toro._storage.blob import Blob, Cursor
from toro._storage.failures import damaged, format_error
from toro._storage.formats import pt_legacy, unpickling
from toro._storage.formats.pt_writing import tensors_within
from toro._storage.formats.zip_reading import Zip
from toro._storage.manifest import NOTES_MEMBER
from toro._storage.names import SCALARS, branches, leaves, like, map_leaves
from toro._storage.reading import check_spans

# Names that a pickle can use without looking at any tensor's values.
_IGNORES_DATA = re.compile(
    r"c*(torch\.\w+|collections\.\w+|_codecs\.encode|(__builtin__|builtins)\.\w+|torch\.storage\.UntypedStorage"
    r"|torch\._utils\._rebuild_(tensor|tensor_v2|tensor_v3|parameter))"
)


class _NeedsData(Exception):
    """The file cannot be described without reading it."""


class _Tap(Cursor):
    """The file as torch reads it. It notes the address that each record goes to, and can leave it unread."""

    def __init__(self, blob: Blob, records: list[Span], skip: bool) -> None:
        super().__init__(blob)
        self._starts = {span.offset: span for span in records if span.size and not span.inflate}
        self._skip = skip
        self.placed: dict[int, Span] = {}

    def readinto(self, buffer: Any) -> int:
        span = self._starts.get(self.position)
        if span is not None and span.size == len(buffer):
            self.placed[ctypes.addressof(ctypes.c_char.from_buffer(buffer))] = span
            if self._skip:
                self.position += span.size
                return span.size
        return super().readinto(buffer)


def read_zip(archive: Zip, folder: str, verify: bool) -> Archive:
    blob, members = archive.blob, archive.members
    if folder + "constants.pkl" in members:
        raise format_error(
            f"{blob.name} is a TorchScript archive, which holds a program as well as weights, and toro never"
            f" runs code from a file. {unpickling.EXPORT_ADVICE}"
        )
    # torch.save can be told to leave the CRCs out.
    checksums = any(span.crc for span in members.values())
    records, small = [], {}
    for name, span in members.items():
        span.crc = span.crc if checksums else None
        if name.startswith(folder + "data/"):
            records.append(span)
        else:
            small[name.removeprefix(folder)] = archive.read(name, verify)
    pickled = small["data.pkl"]
    unpickling.require_known_protocol(pickled, blob.name)
    try:
        if small.get("byteorder") == b"big" or not _ignores_data(pickled):
            raise _NeedsData
        tree, lone = _describe(blob, records, pickled)
    except _NeedsData:
        tree, lone = _load_whole(blob, records, pickled, verify)
    return Archive(
        blob.name, "pt", tree, [blob], checksums, *archive.notes(folder + NOTES_MEMBER, verify), lone=lone
    )


def read_legacy(blob: Blob) -> Archive:
    unpickling.require_known_protocol(blob.read(0, 2), blob.name)
    main, offsets = pt_legacy.locate(blob)
    with _explained(blob, main.data):
        loaded = pt_legacy.load(blob, main, offsets)
    tree, lone = _in_memory(loaded, blob.name)
    return Archive(blob.name, "pt (legacy)", tree, [blob], checksums=False, lone=lone)


def _ignores_data(pickled: bytes) -> bool:
    """Whether all names are known to be such. Text that only looks like a name costs time, not safety."""
    names = {b".".join(match).decode() for match in re.findall(rb"c([A-Za-z_][\w.]*)\n([\w.]+)\n", pickled)}
    return all(name in unpickling.HARMLESS or _IGNORES_DATA.fullmatch(name) for name in names)


@contextlib.contextmanager
def _explained(blob: Blob, pickled: bytes) -> Iterator[None]:
    try:
        yield
    except (FormatError, _NeedsData):
        raise
    except Exception as error:
        wanted = re.search(r"allocate (\d+) bytes", str(error))
        if (wanted and int(wanted[1]) <= blob.size) or (isinstance(error, OSError) and error.errno):
            raise  # the machine's trouble, not the file's
        raise unpickling.explain_failure(error, blob.name, pickled) from None


def _describe(blob: Blob, records: list[Span], pickled: bytes) -> tuple[dict[Any, Any], bool]:
    tap = _Tap(blob, records, skip=True)
    spans: dict[int, Span] = {}
    ties: dict[Hashable, Stored] = {}
    storages = []  # kept, so that no address is used twice

    def place(storage: torch.UntypedStorage, _: str) -> torch.UntypedStorage:
        if storage.nbytes():
            address = storage.data_ptr()
            if address not in tap.placed:
                raise _NeedsData
            spans[address] = tap.placed.pop(address)
            storages.append(storage)
        return storage

    def describe(tensor: torch.Tensor) -> Stored:
        dtype, shape = tensor.dtype, tuple(tensor.shape)
        if 0 in shape:
            return Stored(dtype, shape, torch.empty(shape, dtype=dtype, device="cpu"))
        start = int(tensor.storage_offset())
        span = spans.get(tensor.data_ptr() - start * dtype.itemsize)
        if span is None or tensor.is_conj() or tensor.is_neg():
            raise _NeedsData
        strides = None if tensor.nbytes == span.size and tensor.is_contiguous() else tensor.stride()
        stored = Stored(dtype, shape, span, strides, start)
        return ties.setdefault((span.offset, dtype, shape, strides, start), stored)

    with _explained(blob, pickled):
        loaded = unpickling.restricted_load(tap, place)
        if tap.placed:
            raise _NeedsData
        tree, lone = _with_tensors_stored(loaded, blob.name, describe)
        _name_spans(tree)
    return tree, lone


def _name_spans(node: Any, name: str = "") -> None:
    """Name each span after a tensor in it, and make sure that no unread tensor hides in another object."""
    if type(node) is Stored:
        if isinstance(node.data, Span):
            node.data.name = name[1:]
    elif (items := branches(node)) is not None:
        if isinstance(node, OrderedDict) and tensors_within(vars(node)):
            raise _NeedsData
        for key, item in reversed(list(items)):  # the first of tied names is set last
            if type(key) not in SCALARS and tensors_within(key):
                raise _NeedsData
            _name_spans(item, f"{name}.{key}")
    elif type(node) not in SCALARS and not isinstance(node, np.ndarray) and tensors_within(node):
        raise _NeedsData


def _load_whole(blob: Blob, records: list[Span], pickled: bytes, verify: bool) -> tuple[dict[Any, Any], bool]:
    if verify:
        try:
            check_spans(records, blob.name)
        except FormatError:
            _name_records(blob, records)
            check_spans(records, blob.name)
            raise
    with _explained(blob, pickled):
        loaded = unpickling.restricted_load(Cursor(blob), "cpu")
        return _in_memory(loaded, blob.name)


def _name_records(blob: Blob, records: list[Span]) -> None:
    """Name the records after their tensors, if the damage lets the file load."""
    tap = _Tap(blob, records, skip=False)
    with contextlib.suppress(Exception):
        for name, leaf in leaves(_as_dict(unpickling.restricted_load(tap, "cpu"))).items():
            for tensor in tensors_within(leaf):
                if span := tap.placed.get(tensor.untyped_storage().data_ptr()):
                    span.name = name


def _in_memory(loaded: Any, file: str) -> tuple[dict[Any, Any], bool]:
    ties: dict[Hashable, Stored] = {}

    def store(tensor: torch.Tensor) -> Stored:
        if tensor.is_nested:
            raise format_error(f"{file} holds a nested tensor, which toro does not load.")
        if tensor.layout is not torch.strided:
            _require_valid_indices(tensor, file)
        return ties.setdefault(tie_of(tensor), Stored(tensor.dtype, tensor.shape, tensor.detach()))

    return _with_tensors_stored(loaded, file, store)


def _require_valid_indices(sparse: torch.Tensor, file: str) -> None:
    """torch trusts a sparse tensor's indices, and reads or writes wherever they point."""
    parts = tensors_within(sparse.detach())
    try:
        if sparse.is_sparse:
            torch.sparse_coo_tensor(parts[0], parts[1], sparse.shape, check_invariants=True)
        else:
            torch.sparse_compressed_tensor(
                parts[0], parts[1], parts[2], sparse.shape, layout=sparse.layout, check_invariants=True
            )
    except RuntimeError as error:
        raise damaged(file, f"a sparse tensor in it has invalid indices ({error})") from None


def _as_dict(loaded: Any) -> dict[Any, Any]:
    if isinstance(loaded, dict):
        return like(loaded, dict(loaded))
    if isinstance(loaded, (list, tuple)):
        return {str(i): item for i, item in enumerate(loaded)}
    return {LONE_NAME if isinstance(loaded, torch.Tensor) else "value": loaded}


def _with_tensors_stored(
    loaded: Any, file: str, store: Callable[[torch.Tensor], Stored]
) -> tuple[dict[Any, Any], bool]:
    """What torch loaded as an archive's tree, and whether it was a bare tensor."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return store(leaf)
        if isinstance(leaf, torch.nn.Module):  # the user's own allow-list let it through
            raise unpickling.whole_module(file, type(leaf).__name__)
        return leaf

    try:
        return map_leaves(_as_dict(loaded), convert), isinstance(loaded, torch.Tensor)
    except RecursionError:
        raise format_error(f"{file} holds a container that contains itself.") from None
