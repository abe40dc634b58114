"""From a frame's tensors back to the values that they stand for."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from toro._frame.columns import locate
from toro._frame.matrix import no_such_code
from toro._frame.measuring import Array, Cells, cells_of, target_cells
from toro._frame.schema import Column
from toro._frame.stypes import CODED, stype

if TYPE_CHECKING:
    from toro._frame.frame import TensorFrame


def stored(frame: TensorFrame, names: Iterable[str]) -> Iterator[tuple[Column, Cells]]:
    """Each of the named columns, be it a feature or the target."""
    schema = frame.schema
    for name in names:
        column = schema[name]
        if name == schema.target and frame.y is not None:
            yield column, target_cells(frame.y.raw)
        else:
            kind, place = locate(schema, name)
            yield (
                column,
                cells_of(frame.feat_dict[kind], place, column.width if kind is stype.embedding else None),
            )


def decoded(column: Column, cells: Cells) -> Any:
    """A masked array of the values, or a list of cells with `None` for a missing one."""
    values = cells.values
    if column.stype is stype.timestamp:
        return _instants(values, column.unit)
    if column.stype is stype.embedding:
        gaps: Any = np.isnan(values).all(1)
        return [None if is_gap else vector for vector, is_gap in zip(values, gaps, strict=True)]
    items = _categories(column, values) if column.stype in CODED else _masked(values, np.isnan(values))
    if cells.offsets is None:
        return items
    flat = items.tolist()
    lists = [flat[start:end] for start, end in itertools.pairwise(cells.offsets.tolist())]
    return [None if cell == [None] else cell for cell in lists]


def _masked(values: Array, gaps: Any) -> Any:
    return np.ma.MaskedArray(values, np.broadcast_to(gaps, values.shape).copy())


def _categories(column: Column, codes: Array) -> Any:
    if column.categories is None:
        return _masked(codes, codes == -1)
    if column.verbatim:
        return _masked(codes, -1 not in column.categories and codes == -1)
    if codes.max(initial=-1) >= len(column.categories):
        raise no_such_code("TensorFrame", column, int(codes.max()))
    return _masked(np.array([*column.categories, None], object)[codes.clip(-1)], codes < 0)


def _instants(fields: Array, unit: str | None) -> Any:
    year, month, day, _, hour, minute, second = fields.T
    days = ((year - 1970) * 12 + month).astype("M8[M]").astype("M8[D]") + day.astype("m8[D]")
    seconds = hour * 3600 + minute * 60 + second
    # A schema that was made of dates encodes times as well.
    are_dates = unit == "date" and not (seconds > 0).any()
    return _masked(days if are_dates else days + seconds.astype("m8[s]"), month < 0)
