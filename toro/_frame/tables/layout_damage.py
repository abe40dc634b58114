"""Signs that a reader misjudged a file's layout: its delimiter, where its header is, where its data ends."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow.compute as pc

from toro._frame.failures import bad_column, bad_value, sample
from toro._frame.measuring import Array
from toro._frame.tables.arrays import Arrow, distinct, gaps, is_blank, is_number, is_text, tally, value_type
from toro._frame.tables.notes import Job, entry, reader_option
from toro._frame.tables.spelling import spelled_number
from toro._frame.tables.text_damage import numbers_among

_HEAD = 100
# What pandas, polars and DuckDB call a column whose heading is empty.
_NAMELESS = re.compile(r"\s*|Unnamed: \d+|_duplicated_\d+")
_NUMBERED = re.compile(r"column_?\d+|C\d+|_\d+")
_TOTAL = re.compile(
    r"((grand|sub)[ -]?)?(totals?|totaal|totale|sum|summe|gesamt|合計|合计|итого)\W*", re.IGNORECASE
)


def refuse_bad_header(columns: list[tuple[str, Arrow]], index: Any, declared: Collection[str]) -> None:
    """Raise if the delimiter was wrong or a title was taken for the header. Declared columns are trusted."""
    for name, array in columns:
        if name not in declared:
            if "\r" in name and not len(array):
                raise bad_column(
                    name,
                    "has a line end in its name, and there are no rows: the whole file was taken for the header."
                    f" Read it with {reader_option('lines')}.",
                )
            _refuse_unsplit(name, array, len(columns) == 1)
    if not columns or columns[0][0] in declared:
        return
    title = columns[0][0]
    filled = [(name, array) for name, array in columns[1:] if not is_blank(array)]
    nameless = [array for name, array in filled if name not in declared and _lost_its_name(name, array)]
    if nameless and 2 * len(nameless) >= len(filled):
        heading = nameless[0].drop_null()[0].as_py()
    elif (heading := _heading_in_index(index, [array for _, array in columns])) is None:
        return
    raise bad_column(
        title,
        f"seems to be named after a title or an empty row: what looks like the header, with {sample(heading)}, is"
        f" among the data. Give the number of lines above the header as {reader_option('title')}."
        f" If the table is right, declare this column in stypes=.",
    )


def _head(array: Arrow) -> list[str]:
    return array[:_HEAD].drop_null().to_pylist() if is_text(value_type(array)) else []


def _refuse_unsplit(name: str, array: Arrow, is_lone: bool) -> None:
    texts = _head(array) if is_lone or re.search(r"[;\t|]", name) else []
    for mark in ";\t|,":
        marked = [text for text in texts if mark in text]
        usual, times = Counter(text.count(mark) for text in marked).most_common(1)[0] if marked else (0, 0)
        is_full = bool(marked) and times >= 0.8 * len(texts)
        if mark == "," and (not is_lone or all(map(spelled_number, marked))):
            continue
        if mark in name:
            # pandas moves what stands before a decimal comma to the index, so the values may show nothing.
            is_unsplit = is_full or (is_lone and mark != ",") or name.count(mark) > 2
        else:
            is_unsplit = is_lone and is_full and usual > (mark in "|,")
        if is_unsplit:
            example = (marked or array.drop_null()[:1].to_pylist() or [name])[0]
            is_titled = mark not in name or name.startswith("sep=")
            title = f" Skip any lines above the header with {reader_option('title')}." * is_titled
            raise bad_column(
                name,
                f"seems to be whole lines that were not split at {mark!r}: it holds {sample(example)}. Read the file"
                f" with {reader_option('separator', mark)}.{title} If the table is right, declare the column"
                " in stypes=, as categorical or multicategorical.",
            )


def _lost_its_name(name: str, array: Arrow) -> bool:
    if _NAMELESS.fullmatch(name):
        return is_text(value_type(array))
    return bool(_NUMBERED.fullmatch(name)) and _heading_over_numbers(_head(array)) is not None


def _index_texts(index: Any) -> list[list[str]]:
    """The head of each level of a pandas index that is text and has no name.

    pandas makes such an index of the first columns when the header has fewer fields than the rows.
    """
    if index is None or any(name is not None for name in index.names):
        return []
    levels = [index[:_HEAD].get_level_values(level) for level in range(index.nlevels)]
    return [texts for level in levels if (texts := [value for value in level if isinstance(value, str)])]


def _heading_in_index(index: Any, arrays: list[Arrow]) -> str | None:
    levels = _index_texts(index)
    if not levels:
        return None
    columns = [*levels, *filter(None, map(_head, arrays))]
    # With no numbers to go by, a header is a first row whose every value is unique, where others repeat.
    has_repeats = any(2 * len(set(texts)) <= len(texts) for texts in levels)
    if len(levels) > 1 and has_repeats and all(texts.count(texts[0]) == 1 for texts in columns):
        return levels[0][0]
    return next(filter(None, map(_heading_over_numbers, columns)), None)


def warn_of_shifted_columns(arrays: dict[str, Arrow], index: Any, job: Job) -> None:
    *others, last = arrays or [""]
    if len(others) > 1 and is_blank(arrays[last]) and (levels := _index_texts(index)):
        job.warn(
            last,
            f"is empty, and the index holds text such as {sample(levels[0][0])}. If the file's rows end in a"
            " delimiter, every column is under the wrong name: read it with index_col=False.",
        )


def _heading_over_numbers(texts: list[str]) -> str | None:
    start = next((i for i, text in enumerate(texts[:10]) if spelled_number(text)), 0)
    return (
        texts[start - 1]
        if start and len(texts) > start + 1 and numbers_among(Counter(texts[start:]))
        else None
    )


def check_rows(arrays: dict[str, Arrow], rows: int, declared: Collection[str], job: Job) -> None:
    """Warn of empty rows, a footnote and row numbers, and refuse a row of totals."""
    if not arrays or not rows:
        return
    first, last = next(iter(arrays)), rows - 1
    if job.is_fitting and _NAMELESS.fullmatch(first) and first not in declared:
        job.warn(first, "has no heading, so it may be the row labels. Drop it, or declare it in stypes=.")
    if all(array.null_count or is_text(value_type(array)) for array in arrays.values()):
        empty = np.ones(rows, bool)
        for array in arrays.values():
            if empty.any():
                empty &= _empty_cells(array)
        # In a narrow table, a row can be all gaps by chance.
        if empty.any() and len(arrays) > 2:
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
    label = next((name for name, text in texts.items() if _TOTAL.fullmatch(text.strip())), None)
    sums = [
        _is_sum(array, last) for array in arrays.values() if is_number(array.type) and array[last].is_valid
    ]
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


def _is_sum(array: Arrow, last: int) -> bool:
    total = float(array[last].as_py())
    return total != 0 and math.isclose(total, float(pc.sum(array[:last]).as_py() or 0), rel_tol=1e-4)
