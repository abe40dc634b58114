"""Writing torch's zip format.

`torch.save` writes the whole storage behind a view, so each view would have to be copied before it starts.
Here the pickle describes compact tensors, and their values are streamed after it.
docs/persistence.md has the measurements.
"""

from __future__ import annotations

import functools
import io
import pickle
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch

from toro._core.dtypes import short_name
from toro._core.memory import tie_of
from toro._core.progress import Progress
from toro._storage.archive import LONE_NAME
from toro._storage.failures import Unsavable
from toro._storage.formats import zip_writing
from toro._storage.formats.unpickling import refused_name, restricted_load
from toro._storage.formats.writer import Writer
from toro._storage.formats.zip_writing import Member, small_member
from toro._storage.manifest import NOTES_MEMBER
from toro._storage.memory import chunks, require_values
from toro._storage.names import branches

_FOLDER = "archive/"
_QUANTIZED = {torch.qint8: "QInt8Storage", torch.quint8: "QUInt8Storage", torch.qint32: "QInt32Storage"}


@dataclass(slots=True)
class _Record:
    """Stands for a storage in the pickle."""

    key: str
    kind: type
    count: int


@functools.cache
def _recipe(dtype: torch.dtype) -> tuple[Any, Any] | None:
    """The function that rebuilds a tensor of `dtype`, and its class of storage; `None` if torch has none."""
    try:
        specimen = torch.empty(0, dtype=torch.uint8, device="cpu").view(dtype)
        rebuild, arguments = specimen.__reduce_ex__(2)[:2]
    except (RuntimeError, KeyError):
        return None
    if arguments[-1] is dtype:
        return rebuild, torch.UntypedStorage
    kind = getattr(torch, specimen.type().removeprefix("torch.").replace("Tensor", "Storage"), None)
    return kind and (rebuild, kind)


class _Pickler(pickle.Pickler):
    """Pickles tensors as `torch.save` does, and collects the values that belong in records."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=2)
        self.values: list[torch.Tensor] = []
        self._records: dict[Hashable, _Record] = {}

    def persistent_id(self, obj: Any) -> Any:
        return ("storage", obj.kind, obj.key, "cpu", obj.count) if type(obj) is _Record else None

    def reducer_override(self, obj: Any) -> Any:
        if not isinstance(obj, torch.Tensor):
            return NotImplemented
        if obj.layout is not torch.strided:
            return obj.detach().__reduce_ex__(2)  # its indices and values come back here
        if obj.is_quantized:
            compact = obj.cpu().contiguous()
            rebuild, (_, _, *rest) = compact.__reduce_ex__(2)[:2]
            record = self._record(compact.int_repr(), getattr(torch, _QUANTIZED[obj.dtype]))
            return rebuild, (record, 0, *rest)
        recipe = _recipe(obj.dtype)
        assert recipe is not None
        rebuild, kind = recipe
        strides, step = [], 1
        for size in reversed(obj.shape):
            strides.append(step)
            step *= size or 1
        arguments: Any = (
            self._record(obj, kind),
            0,
            tuple(obj.shape),
            tuple(strides[::-1]),
            False,
            OrderedDict(),
        )
        return rebuild, (*arguments, obj.dtype) if kind is torch.UntypedStorage else arguments

    def _record(self, tensor: torch.Tensor, kind: type) -> _Record:
        count = tensor.nbytes if kind is torch.UntypedStorage else tensor.numel()
        fresh = _Record(str(len(self.values)), kind, count)
        record = self._records.setdefault(tie_of(tensor), fresh)
        if record is fresh:
            self.values.append(tensor)
        return record


def prepare(tree: Any, entries: dict[str, str]) -> Writer:
    """`tree` is a tensor or a dict; `entries` are metadata and notes."""
    _require_loadable(tree, "")
    return _archive(tree, entries)


def _archive(tree: Any, entries: dict[str, str]) -> Writer:
    pickled = io.BytesIO()
    pickler = _Pickler(pickled)
    pickler.dump(tree)
    members = [
        small_member(_FOLDER + "data.pkl", pickled.getvalue()),
        small_member(_FOLDER + "byteorder", b"little"),
    ]
    members += [
        Member(f"{_FOLDER}data/{i}", value.nbytes, chunks(value)) for i, value in enumerate(pickler.values)
    ]
    members.append(small_member(_FOLDER + "version", b"3\n"))
    if entries:
        members.append(small_member(_FOLDER + NOTES_MEMBER, zip_writing.notes_text(entries)))
    return zip_writing.prepare(members)


def _is_plain(value: Any) -> bool:
    kind = type(value)
    if kind is list or kind is tuple or kind is dict:
        return all(map(_is_plain, value)) and not (kind is dict and value)
    # torch's safe loader reads integers of up to 255 bytes.
    return value is None or kind in (str, float, bool) or (kind is int and value.bit_length() < 2000)


def _require_loadable(node: Any, name: str) -> None:
    if isinstance(node, torch.Tensor):
        _require_storable(name or LONE_NAME, node)
    elif (items := branches(node)) is not None:
        if type(node) is OrderedDict and vars(node):
            _require_loadable(vars(node), name)
        for key, item in items:
            inner = f"{name}.{key}" if name else str(key)
            if not _is_plain(key):
                _try_loading(key, inner)
            _require_loadable(item, inner)
    elif not _is_plain(node):
        _try_loading(node, name)


def _require_storable(name: str, tensor: torch.Tensor) -> None:
    require_values(name, tensor)
    if tensor.dtype not in _QUANTIZED and (tensor.is_quantized or _recipe(tensor.dtype) is None):
        raise Unsavable(f"{name!r} is {short_name(tensor.dtype)}, which no format can hold")


def tensors_within(value: Any) -> list[Any]:
    """The dense tensors and storages that pickling `value` meets."""
    found = []

    class Finder(pickle.Pickler):
        def persistent_id(self, obj: Any) -> int | None:
            if torch.is_storage(obj) or (isinstance(obj, torch.Tensor) and obj.layout is torch.strided):
                found.append(obj)
                return 0
            return None

    Finder(io.BytesIO(), protocol=4).dump(value)
    return found


def _try_loading(value: Any, name: str) -> None:
    """Save `value` to memory and load it again, so that a save refuses exactly what a load would."""
    try:
        for tensor in tensors_within(value):
            _require_storable(name, tensor)
        buffer = io.BytesIO()
        with Progress("Checking", name, 0) as progress:
            _archive(value, {}).write(buffer, progress)
        buffer.seek(0)
        restricted_load(buffer, "cpu")
    except (Unsavable, MemoryError):
        raise
    except Exception as error:
        needs = refused_name(error)
        cause = f"loading it would have to run {needs}" if needs else "it could not be loaded again safely"
        cure = "Save its state_dict()" if hasattr(value, "state_dict") else "Convert it to plain values"
        raise Unsavable(f"{name!r} is of type {type(value).__name__}, and {cause}. {cure}") from None
