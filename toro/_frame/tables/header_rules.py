"""The rules for a table's header: which columns count, and when a reader has misjudged the file's layout."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np

from toro._frame.failures import bad_column, sample
from toro._frame.tables.arrays import Arrow, empty_cells, is_blank, is_number, is_text, value_type
from toro._frame.tables.notes import Job, entry, reader_option
from toro._frame.tables.spelling import plain_number, spelled_number

_HEAD = 100
# What pandas and polars call a column whose heading is empty.
_NAMELESS = re.compile(r"\s*|Unnamed: \d+|_duplicated_\d+")


def respelled(names: list[str], wanted: Collection[str]) -> list[str]:
    """`names`, with each that differs from one of `wanted` only by case or outer spaces spelled as there."""
    lacking = [name for name in wanted if name not in names]
    spare = [name for name in names if name not in wanted]
    meant = {_folded(name): name for name in lacking}
    theirs, ours = Counter(map(_folded, lacking)), Counter(map(_folded, spare))
    matches = {name: meant[key] for name in spare if theirs[key := _folded(name)] == ours[key] == 1}
    return [matches.get(name, name) for name in names]


def _folded(name: str) -> str:
    return name.strip().casefold()


def is_filler(name: str, array: Arrow) -> bool:
    """Whether this is what a delimiter at the end of each line leaves: no name, and no value."""
    return bool(_NAMELESS.fullmatch(name) and empty_cells(array).all())


def check_header(columns: list[tuple[str, Arrow]], index: Any, declared: Collection[str], job: Job) -> None:
    """Raise if lines were not split, or if a title was taken for the header. Declared columns are trusted."""
    undeclared = [(name, array) for name, array in columns if name not in declared]
    for name, array in undeclared:
        if option := _unsplit(name, array, len(columns) == 1):
            example = next(iter(array.drop_null()[:1].to_pylist()), name)
            raise bad_column(
                name,
                f"seems to be whole lines that were not split: it holds {sample(example)}. Read the file with"
                f" {option}, and skip any lines above the header with {reader_option('title')}. If the table is"
                " right, declare the column in stypes=, as categorical or multicategorical.",
            )
    nameless = [(name, array) for name, array in undeclared if _NAMELESS.fullmatch(name) and len(array)]
    headings = [value for _, array in nameless if _is_heading(value := array.drop_null()[0].as_py())]
    # Where the header has fewer fields than the rows, pandas makes an index of the first columns.
    is_unnamed = index is not None and len(index) and not any(index.names)
    if is_unnamed and index.nlevels > len(columns) == 1:
        first_row = [*index[0], columns[0][1][0].as_py()]
        headings = first_row if all(map(_is_heading, first_row)) else []
    if headings and 2 * len(headings) >= len(columns) - 1 and columns[0][0] not in declared:
        raise bad_column(
            columns[0][0],
            f"seems to be named after a title or an empty row: what looks like the header, with"
            f" {sample(headings[0])}, is among the data. Give the number of lines above the header as"
            f" {reader_option('title')}. If the table is right, declare this column in stypes=.",
        )
    for name, array in undeclared[-1:] if is_unnamed and len(columns) > 1 else ():
        if name == columns[-1][0] and is_blank(array) and is_number(array.type) and not _counts_rows(index):
            raise bad_column(
                name,
                f"is empty, and the index holds {sample(index[:1].tolist()[0])}. If the file's rows end in a"
                " delimiter, every column is under the wrong name: read it with index_col=False. If the table is"
                f" right, drop the column, or pass {entry(name, 'numerical')}.",
            )
    for name, _ in nameless[:1]:
        job.warn(name, "has no heading, so it may be the row labels. Drop it, or declare it in stypes=.")


def _counts_rows(index: Any) -> bool:
    return bool(np.array_equal(index, np.arange(len(index))))


def _is_heading(value: Any) -> bool:
    return isinstance(value, str) or value in range(1800, 2100)


def _unsplit(name: str, array: Arrow, is_lone: bool) -> str | None:
    """The reader's option that splits this column, if its name and its cells are whole lines."""
    if "\r" in name and not len(array):
        return reader_option("lines")
    texts = array[:_HEAD].drop_null().to_pylist() if is_text(value_type(array)) else []
    for mark in ";\t|":
        # pandas moves what stands before a decimal comma to the index, so the cells may show nothing.
        if name.count(mark) > (0 if is_lone else 2):
            return reader_option("separator", mark)
    for mark in ";\t|," if is_lone else ";\t|":
        # Under a title, the name shows nothing. Tags and names have a bar or a comma too, but seldom many.
        fewest = name.count(mark) or (1 + (mark in "|,") if is_lone else 0)
        counts = Counter(text.count(mark) for text in texts if not spelled_number(text))
        if fewest and any(n >= fewest and times >= 0.8 * len(texts) for n, times in counts.items()):
            return reader_option("separator", mark)
    lines = [text.split() for text in texts] if is_lone else []
    if {len(line) for line in lines} == {width := len(name.split())} and width > 1:
        numbers = [field for field in zip(*lines, strict=True) if None not in map(plain_number, field)]
        # Dates and addresses hold numbers too, but no fractions.
        if len(numbers) == width or (width > 2 and any("." in text for field in numbers for text in field)):
            return reader_option("spaces")
    return None
