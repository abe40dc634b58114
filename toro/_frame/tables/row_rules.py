"""The rules for rows that are no data: lines of spaces, empty rows, totals and footnotes."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from toro._frame.failures import bad_value, sample
from toro._frame.tables.arrays import (
    Arrow,
    empty_cells,
    gaps,
    is_blank,
    is_number,
    is_text,
    plain,
    value_type,
)
from toro._frame.tables.notes import Job, entry, reader_option

_TOTAL = re.compile(
    r"(grand |sub)?(total\w*|totaal|sum|summe|gesamt|all|overall|合計|合计|итого)\b", re.IGNORECASE
)


def without_lines_of_spaces(first: Arrow, others: list[Arrow]) -> Arrow:
    """The first column as it would have been read if each line of spaces were empty."""
    if not others or not is_text(value_type(first)) or not all(array.null_count for array in others):
        return first
    is_spaces = np.logical_and.reduce([empty_cells(first), ~gaps(first), *map(gaps, others)])
    if not is_spaces.any():
        return first
    texts = pc.if_else(is_spaces, None, plain(first))
    for kind in (pa.int64(), pa.float64(), pa.bool_()):
        with contextlib.suppress(pa.ArrowInvalid):
            return texts.cast(kind)
    return first


def check_rows(arrays: dict[str, Arrow], rows: int, declared: Collection[str], job: Job) -> None:
    """Warn of empty rows and a footnote, and refuse a row of totals."""
    if not arrays or not rows:
        return
    last = rows - 1
    if all(array.null_count or is_text(value_type(array)) for array in arrays.values()):
        empty = np.ones(rows, bool)
        for array in arrays.values():
            if empty.any():
                empty &= empty_cells(array)
        # In a narrow table, a row can be all gaps by chance.
        if empty.any() and sum(not is_blank(array) for array in arrays.values()) > 2:
            job.warnings.append(
                f"{empty.sum():,} of the {rows:,} rows, first row {empty.argmax()}, are empty, and stay as rows of"
                " missing values. To be rid of them, delete them from the file."
            )
        last -= int(empty[::-1].argmin())
    if last > 1:
        cure = f"Drop it with {reader_option('footer', rows - last)}."
        _check_last_row({name: array[: last + 1] for name, array in arrays.items()}, cure, declared, job)


def _check_last_row(arrays: dict[str, Arrow], cure: str, declared: Collection[str], job: Job) -> None:
    filled = {name: array for name, array in arrays.items() if array[-1].is_valid}
    sums = [_ends_in_its_sum(array) for array in filled.values() if is_number(array.type)]
    texts = {name: array[-1].as_py() for name, array in filled.items() if is_text(value_type(array))}
    row = len(next(iter(arrays.values()))) - 1
    for name, text in texts.items():
        fault = f"holds {sample(text)} in row {row}"
        if name in declared:
            return
        if _TOTAL.match(text.strip()) and any(sums):
            raise bad_value(
                f"from_table: column {name!r} {fault}, which sums up the rows above it. {cure} If it is data, pass"
                f" {entry(name, 'categorical')}."
            )
        if _TOTAL.fullmatch(text.strip(" :")) and not pc.any(pc.equal(arrays[name][:-1], text)).as_py():
            return job.warn(name, f"{fault}, which may be a total. {cure}")
        if len(filled) == 1 < len(arrays) - 1 and " " in text.strip():
            return job.warn(name, f"{fault}, alone, so it may be a footnote. {cure}")
    if row > 3 and len(sums) > 1 and all(sums):
        job.warnings.append(
            f"each number in row {row} is the sum of those above it, so it may be a total. {cure}"
        )


def _ends_in_its_sum(array: Arrow) -> bool:
    total = float(array[-1].as_py())
    return total != 0 and math.isclose(total, float(pc.sum(array[:-1]).as_py() or 0), rel_tol=1e-4)
