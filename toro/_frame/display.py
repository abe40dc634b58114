"""Frames and schemas as tables, for a terminal and for a notebook."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from toro._core.messages import printable
from toro._display.table import Table
from toro._frame.columns import names_of
from toro._frame.decoding import decoded, stored
from toro._frame.measuring import Cells
from toro._frame.schema import Column, Schema
from toro._frame.stypes import CODED, stype

if TYPE_CHECKING:
    from toro._frame.frame import TensorFrame

_ROWS, _COLUMNS, _SCHEMA_ROWS, _ITEMS, _LETTERS = 10, 10, 60, 3, 28
_MORE, _GAP = "…", "–"


class FrameTable(Table):
    """The first and the last rows and columns, decoded."""

    def __init__(self, frame: TensorFrame) -> None:
        self._frame = frame
        schema, names = frame.schema, _ends(names_of(frame), _COLUMNS)
        is_meta = frame.device is not None and frame.device.type == "meta"
        rows = [] if is_meta else _ends(range(len(frame)), _ROWS)
        shown = frame if is_meta else frame[[row for row in rows if row is not None]]
        self._headings = ("", *(_MORE if name is None else _heading(name, schema) for name in names))
        self._columns = [["", *(_MORE if row is None else str(row) for row in rows)]]
        for name in names:
            if name is None:
                self._columns.append([_MORE] * (len(rows) + 1))
                continue
            texts = iter(() if is_meta else _texts(*next(stored(shown, [name]))))
            self._columns.append(
                [str(schema[name].stype), *(_MORE if r is None else next(texts) for r in rows)]
            )

    def _cells(self) -> list[tuple[tuple[str, ...], bool]]:
        return [(row, False) for row in zip(*self._columns, strict=True)]

    def _summary(self) -> str:
        frame = self._frame
        target = "" if frame.y is None else " and a target"
        place = "" if frame.device is None else f", on {frame.device}"
        return f"TensorFrame: {_count(len(frame), 'row')}, {_count(frame.num_cols, 'feature')}{target}{place}"


class SchemaTable(Table):
    """A line for each column."""

    _headings = ("column", "stype", "missing", "mean", "std", "values")

    def __init__(self, schema: Schema) -> None:
        self._schema = schema

    def _cells(self) -> list[tuple[tuple[str, ...], bool]]:
        columns = _ends(list(self._schema.values()), _SCHEMA_ROWS)
        return [((_MORE,) * 6 if column is None else self._line(column), False) for column in columns]

    def _line(self, column: Column) -> tuple[str, ...]:
        moments = [f"{value:.6g}" if isinstance(value, float) else "" for value in (column.mean, column.std)]
        return (
            _heading(column.name, self._schema),
            str(column.stype),
            f"{column.missing:,}",
            *moments,
            _range(column),
        )

    def _summary(self) -> str:
        return f"Schema: {_count(len(self._schema), 'column')}"


def _range(column: Column) -> str:
    if column.categories is not None:
        return f"{len(column.categories):,}: {_text(column.categories)}"
    if column.stype in CODED:
        return _count(column.width or 0, "code")
    if column.stype is stype.embedding:
        return f"{column.width} wide"
    return (column.unit or "") if column.min is None else f"{_text(column.min)} to {_text(column.max)}"


def _ends(items: Sequence[Any], most: int) -> list[Any]:
    """`items`, with `None` in place of the middle ones if they are too many."""
    return list(items) if len(items) <= most else [*items[: most // 2], None, *items[-(most // 2) :]]


def _heading(name: str, schema: Schema) -> str:
    return _text(name) + (" (y)" if name == schema.target else "")


def _texts(column: Column, cells: Cells) -> list[str]:
    # Showing must not fail, so codes that the vocabulary lacks stand for themselves.
    if column.categories is not None and cells.values.max(initial=-1) >= len(column.categories):
        column = column if column.verbatim else dataclasses.replace(column, categories=None)
    values = decoded(column, cells)
    zone = "Z" if column.stype is stype.timestamp and column.unit == "utc" else ""
    return [
        _GAP if v is None else _text(v) + zone for v in (values if type(values) is list else values.tolist())
    ]


def _text(value: Any) -> str:
    if isinstance(value, (list, tuple, np.ndarray)):
        return f"[{', '.join([*map(_text, value[:_ITEMS]), *[_MORE] * (len(value) > _ITEMS)])}]"
    if isinstance(value, (float, np.floating)):
        return f"{value:.6g}"
    text = _GAP if value is None else printable(str(value))
    return text if len(text) <= _LETTERS else text[: _LETTERS - 1] + _MORE


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
