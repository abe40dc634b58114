"""Signs that some rows are no data: empty rows, totals and footnotes."""

from __future__ import annotations

import math
import re
from collections.abc import Collection

import numpy as np
import pyarrow.compute as pc

from toro._frame.failures import bad_value, sample
from toro._frame.measuring import Array
from toro._frame.tables.arrays import Arrow, distinct, gaps, is_blank, is_number, is_text, tally, value_type
from toro._frame.tables.notes import Job, entry, reader_option

_TOTAL = re.compile(
    r"((grand|sub)[ -]?)?(totals?|totaal|totale|sum|summe|gesamt|合計|合计|итого)\W*", re.IGNORECASE
)
# A label that means a total only if the numbers bear it out.
_PERHAPS_TOTAL = re.compile(r"(grand |sub)?(totals?|all|overall)\b.*", re.IGNORECASE)


def check_rows(arrays: dict[str, Arrow], rows: int, declared: Collection[str], job: Job) -> None:
    """Warn of empty rows and a footnote, and refuse a row of totals."""
    if not arrays or not rows:
        return
    last = rows - 1
    if all(array.null_count or is_text(value_type(array)) for array in arrays.values()):
        empty = np.ones(rows, bool)
        for array in arrays.values():
            if empty.any():
                empty &= _empty_cells(array)
        # In a narrow table, a row can be all gaps by chance.
        if empty.any() and sum(not is_blank(array) for array in arrays.values()) > 2:
            job.warnings.append(
                f"{empty.sum():,} of the {rows:,} rows, first row {empty.argmax()}, are empty, and stay as rows of"
                ' missing values. Drop them with dropna(how="all") (pandas) or'
                " filter(~pl.all_horizontal(pl.all().is_null())) (polars)."
            )
        last -= int(empty[::-1].argmin())
    _check_last_row(arrays, last, rows, declared, job)


def _empty_cells(array: Arrow) -> Array:
    if not is_text(value_type(array)):
        return gaps(array)
    texts, places = distinct(array)
    is_empty = pc.equal(pc.utf8_trim_whitespace(texts), "").to_numpy(zero_copy_only=False)
    return np.append(is_empty, True).take(places)


def _check_last_row(
    arrays: dict[str, Arrow], last: int, rows: int, declared: Collection[str], job: Job
) -> None:
    if last < 2:
        return
    texts = {
        name: a[last].as_py() for name, a in arrays.items() if is_text(value_type(a)) and a[last].is_valid
    }
    sums = [
        _is_sum(array, last) for array in arrays.values() if is_number(array.type) and array[last].is_valid
    ]
    label = _labelled(texts, _TOTAL)
    if label is None and last > 3 and any(sums):
        label = _labelled(texts, _PERHAPS_TOTAL)
    cure = f"Drop it with {reader_option('footer', rows - last)}."
    if label is not None and label not in declared:
        fault = f"holds {sample(texts[label])} in row {last}, which"
        if any(sums):
            raise bad_value(f"from_table: column {label!r} {fault} sums up the rows above it. {cure}")
        if tally(arrays[label])[texts[label]] == 1:
            job.warn(
                label, f"{fault} may be a total. {cure} If it is data, pass {entry(label, 'categorical')}."
            )
    elif label is None and last > 3 and len(sums) > 1 and all(sums):
        job.warnings.append(
            f"each number in row {last} is the sum of those above it, so it may be a total. {cure}"
        )
    elif len(arrays) > 2 and sum(array[last].is_valid for array in arrays.values()) == 1:
        name = next(iter(arrays))
        if name in texts and name not in declared and " " in texts[name].strip():
            job.warn(
                name, f"holds {sample(texts[name])} in row {last}, alone, so it may be a footnote. {cure}"
            )


def _labelled(texts: dict[str, str], pattern: re.Pattern[str]) -> str | None:
    return next((name for name, text in texts.items() if pattern.fullmatch(text.strip())), None)


def _is_sum(array: Arrow, last: int) -> bool:
    total = float(array[last].as_py())
    return total != 0 and math.isclose(total, float(pc.sum(array[:last]).as_py() or 0), rel_tol=1e-4)
