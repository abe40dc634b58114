"""A frame as a table, for a terminal and for a notebook."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from toro._display.table import Table
from toro._frame.columns import names_of
from toro._frame.decoding import decoded, stored
from toro._frame.measuring import Cells
from toro._frame.schema import Column
from toro._frame.schema_table import GAP, MORE, cell_text, counted, ends, heading
from toro._frame.stypes import stype

if TYPE_CHECKING:
    from toro._frame.frame import TensorFrame

_ROWS, _COLUMNS = 10, 10


class FrameTable(Table):
    """The first and the last rows and columns, decoded."""

    def __init__(self, frame: TensorFrame) -> None:
        self._frame = frame
        schema, names = frame.schema, ends(names_of(frame), _COLUMNS)
        is_meta = frame.device is not None and frame.device.type == "meta"
        rows = [] if is_meta else ends(range(len(frame)), _ROWS)
        shown = frame if is_meta else frame[[row for row in rows if row is not None]]
        self._headings = ("", *(MORE if name is None else heading(name, schema) for name in names))
        self._columns = [["", *(MORE if row is None else str(row) for row in rows)]]
        for name in names:
            if name is None:
                self._columns.append([MORE] * (len(rows) + 1))
                continue
            texts = iter(() if is_meta else _texts(*next(stored(shown, [name]))))
            self._columns.append(
                [str(schema[name].stype), *(MORE if r is None else next(texts) for r in rows)]
            )

    def _cells(self) -> list[tuple[tuple[str, ...], bool]]:
        return [(row, False) for row in zip(*self._columns, strict=True)]

    def _summary(self) -> str:
        frame = self._frame
        target = "" if frame.y is None else " and a target"
        place = "" if frame.device is None else f", on {frame.device}"
        return (
            f"TensorFrame: {counted(len(frame), 'row')}, {counted(frame.num_cols, 'feature')}{target}{place}"
        )


def _texts(column: Column, cells: Cells) -> list[str]:
    # Showing must not fail, so codes that the vocabulary lacks stand for themselves.
    if column.categories is not None and cells.values.max(initial=-1) >= len(column.categories):
        column = column if column.verbatim else dataclasses.replace(column, categories=None)
    values = decoded(column, cells)
    zone = "Z" if column.stype is stype.timestamp and column.unit == "utc" else ""
    return [
        GAP if v is None else cell_text(v) + zone
        for v in (values if type(values) is list else values.tolist())
    ]
