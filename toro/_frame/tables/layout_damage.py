"""Signs that a reader misjudged a file's layout: its delimiter, or where its header is."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np

from toro._frame.failures import bad_column, sample
from toro._frame.tables.arrays import Arrow, is_blank, is_number, is_text, value_type
from toro._frame.tables.notes import Job, entry, reader_option
from toro._frame.tables.spelling import plain_number, spelled_number
from toro._frame.tables.text_damage import numbers_among

_HEAD = 100
# What pandas, polars and DuckDB call a column whose heading is empty.
_NAMELESS = re.compile(r"\s*|Unnamed: \d+|_duplicated_\d+")
_NUMBERED = re.compile(r"column_?\d+|C\d+|_\d+")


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
    if is_lone and _are_spaced_fields(name, texts):
        raise bad_column(
            name,
            f"seems to be whole lines that were not split at spaces: it holds {sample(texts[0])}. Read the file with"
            f" {reader_option('spaces')}. If the table is right, pass {entry(name, 'categorical')}.",
        )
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


def _are_spaced_fields(name: str, texts: list[str]) -> bool:
    """Whether each text has a word for each of the name's, and they hold measurements, as no prose does."""
    width, lines = len(name.split()), [text.split() for text in texts]
    if width < 2 or re.search(r"[;\t|,]", name) or not lines or any(len(line) != width for line in lines):
        return False
    numbers = [field for field in zip(*lines, strict=True) if None not in map(plain_number, field)]
    return len(numbers) == width or (width > 2 and any("." in text for field in numbers for text in field))


def _is_year(value: Any) -> bool:
    """A header of years, taken for data, leaves its columns numerical."""
    return (
        isinstance(value, (int, float, np.number))
        and 1800 <= float(value) <= 2100
        and float(value).is_integer()
    )


def _lost_its_name(name: str, array: Arrow) -> bool:
    if _NAMELESS.fullmatch(name):
        return is_text(value_type(array)) or _is_year(array.drop_null()[0].as_py())
    return bool(_NUMBERED.fullmatch(name)) and _heading_over_numbers(_head(array)) is not None


def _index_texts(index: Any) -> list[list[str]]:
    """The head of each level of a pandas index that is text and has no name.

    pandas makes such an index of the first columns when the header has fewer fields than the rows.
    """
    if index is None or any(name is not None for name in index.names):
        return []
    levels = [index[:_HEAD].get_level_values(level) for level in range(index.nlevels)]
    return [texts for level in levels if (texts := [value for value in level if isinstance(value, str)])]


def _heading_in_index(index: Any, arrays: list[Arrow]) -> Any:
    levels = _index_texts(index)
    if not levels:
        return None
    if index.nlevels > 1 and _is_year(index[0][-1]) and arrays[0][0].as_py() == index[0][-1] + 1:
        return levels[0][0]
    # A header among the data makes text of every column that is not named after a year.
    if not all(is_text(value_type(a)) or is_blank(a) or _is_year(a[0].as_py()) for a in arrays):
        return None
    columns = [*levels, *filter(None, map(_head, arrays))]
    # With no numbers to go by, a header is a first row whose every value is unique, where others repeat.
    has_repeats = any(2 * len(set(texts)) <= len(texts) for texts in levels)
    if len(levels) > 1 and has_repeats and all(texts.count(texts[0]) == 1 for texts in columns):
        return levels[0][0]
    return next(filter(None, map(_heading_over_numbers, columns)), None)


def warn_of_odd_columns(arrays: dict[str, Arrow], index: Any, declared: Collection[str], job: Job) -> None:
    """Warn of a column with no heading, and of columns that a trailing delimiter has shifted."""
    nameless = [
        n for n, a in arrays.items() if _NAMELESS.fullmatch(n) and n not in declared and not is_blank(a)
    ]
    if nameless:
        job.warn(
            nameless[0],
            "has no heading, so it may be the row labels, or lie under a title. Drop it, skip the title with"
            f" {reader_option('title')}, or declare it in stypes=.",
        )
    *others, last = arrays or [""]
    # read_csv gives an empty column the dtype float.
    is_empty = len(others) > 1 and is_blank(arrays[last]) and is_number(arrays[last].type)
    if is_empty and (levels := _index_texts(index)):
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
