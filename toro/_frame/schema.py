"""What a frame knows of its columns: types, vocabularies and statistics."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from toro._frame.failures import no_such_column
from toro._frame.schema_table import SchemaTable
from toro._frame.stypes import stype, target_stype

if TYPE_CHECKING:
    from toro._frame.frame import TensorFrame


@dataclass(frozen=True)
class Column:
    """How one column is encoded, and its statistics. Those leave out gaps and infinities."""

    name: str
    stype: stype
    categories: tuple[Any, ...] | None = field(default=None, repr=False)
    """The value that each code stands for. Codes that were given as tensors have none."""
    ordered: bool = False
    """Whether the table declared the order of the categories."""
    verbatim: bool = False
    """Whether the categories are stored as they are, not as codes: so are a target's integer labels."""
    format: str | None = None
    """How text is read: a date's format, a list's separator or a number's decimal mark."""
    unit: str | None = None
    """The unit that numbers in text had. For a timestamp it is `date`, `naive` or `utc`."""
    width: int | None = None
    """The number of codes, the size of an embedding, or the length of the longest sequence."""
    missing: int = 0
    counts: tuple[int, ...] | None = field(default=None, repr=False)
    mean: Any = None
    """A float, or for a timestamp one for each field, as is `std`."""
    std: Any = None
    min: float | None = None
    max: float | None = None


class Schema(Mapping[str, Column]):
    """Each column by name, in the table's order, with the target among them."""

    def __init__(self, columns: Iterable[Column], target: str | None, dtype: torch.dtype) -> None:
        self._columns = {column.name: column for column in columns}
        self.target = target
        self.dtype = dtype
        self._target_stype = None if target is None else self._columns[target].stype
        self._features: dict[stype, list[str]] = {}
        self._places: dict[str, tuple[stype, int]] = {}
        for name, column in self._columns.items():
            if name != target:
                block = self._features.setdefault(column.stype, [])
                self._places[name] = column.stype, len(block)
                block.append(name)
        embeddings = self._features.get(stype.embedding, ())
        self._widest = max((self._columns[name].width or 0 for name in embeddings), default=None)

    def _describes(self, frame: TensorFrame) -> bool:
        """Whether the frame has these features and, if it has a target, one of this kind."""
        if self._features != frame.col_names_dict:
            return False
        if self._widest is not None and frame.feat_dict[stype.embedding].shape[2:] != (self._widest,):
            return False
        return frame.y is None or self._target_stype is target_stype(frame.y.raw)

    def __getitem__(self, name: str) -> Column:
        if name not in self._columns:
            raise no_such_column("schema", name, self._columns)
        return self._columns[name]

    def __contains__(self, name: object) -> bool:
        return name in self._columns

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Schema):
            return NotImplemented
        return self is other or vars(self) == vars(other)

    def __repr__(self) -> str:
        return repr(SchemaTable(self))

    def _repr_html_(self) -> str:
        return SchemaTable(self)._repr_html_()
