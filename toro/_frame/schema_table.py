"""A schema as a table, and the text of a cell."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from toro._core.messages import printable
from toro._display.table import Table
from toro._frame.stypes import CODED, stype

if TYPE_CHECKING:
    from toro._frame.schema import Column, Schema

_SCHEMA_ROWS, _ITEMS, _LETTERS = 60, 3, 28
MORE, GAP = "…", "–"


class SchemaTable(Table):
    """A line for each column."""

    _headings = ("column", "stype", "missing", "mean", "std", "values")

    def __init__(self, schema: Schema) -> None:
        self._schema = schema

    def _cells(self) -> list[tuple[tuple[str, ...], bool]]:
        columns = ends(list(self._schema.values()), _SCHEMA_ROWS)
        return [((MORE,) * 6 if column is None else self._line(column), False) for column in columns]

    def _line(self, column: Column) -> tuple[str, ...]:
        moments = [f"{value:.6g}" if isinstance(value, float) else "" for value in (column.mean, column.std)]
        return (
            heading(column.name, self._schema),
            str(column.stype),
            f"{column.missing:,}",
            *moments,
            _range(column),
        )

    def _summary(self) -> str:
        return f"Schema: {counted(len(self._schema), 'column')}"


def _range(column: Column) -> str:
    if column.categories is not None:
        return f"{len(column.categories):,}: {cell_text(column.categories)}"
    if column.stype in CODED:
        return counted(column.width or 0, "code")
    if column.stype is stype.embedding:
        return f"{column.width} wide"
    return (
        (column.unit or "") if column.min is None else f"{cell_text(column.min)} to {cell_text(column.max)}"
    )


def ends(items: Sequence[Any], most: int) -> list[Any]:
    """`items`, with `None` in place of the middle ones if they are too many."""
    return list(items) if len(items) <= most else [*items[: most // 2], None, *items[-(most // 2) :]]


def heading(name: str, schema: Schema) -> str:
    return cell_text(name) + (" (y)" if name == schema.target else "")


def cell_text(value: Any) -> str:
    if isinstance(value, (list, tuple, np.ndarray)):
        return f"[{', '.join([*map(cell_text, value[:_ITEMS]), *[MORE] * (len(value) > _ITEMS)])}]"
    if isinstance(value, (float, np.floating)):
        return f"{value:.6g}"
    text = GAP if value is None else printable(str(value))
    return text if len(text) <= _LETTERS else text[: _LETTERS - 1] + MORE


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
