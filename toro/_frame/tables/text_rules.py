"""The rules for a column of text: it is categories, unless it may well be numbers."""

from __future__ import annotations

import re
import unicodedata

from toro._core.messages import listing
from toro._frame.failures import bad_column, sample
from toro._frame.schema import Column
from toro._frame.tables.arrays import Arrow, is_text, tally, value_type
from toro._frame.tables.notes import Job, entry, reader_option
from toro._frame.tables.spelling import MARKERS, SCALES, Spelled, is_gap, plain_number, spelled_number

_NEARLY_ALL, _FEW, _MANY = 0.8, 12, 1000
_DIGITS = re.compile(r"\+?[0-9]+")
_LABEL = re.compile(r"[0-9]+\s?[^\W\d_]*")
_ORDINAL_OR_SEAT = re.compile(r"[0-9]+(st|nd|rd|th|[A-F])")


def refuse_numbers_in_text(arrays: dict[str, Arrow]) -> None:
    """Raise for the first column whose text may be numbers, and name the others."""
    texts = {name: array for name, array in arrays.items() if is_text(value_type(array))}
    suspects = [
        name for name, array in texts.items() if any(map(spelled_number, array.dictionary.to_pylist()))
    ]
    if faults := {name: fault for name in suspects if (fault := _doubt(name, tally(arrays[name])))}:
        name, *others = faults
        also = f" The same goes for {listing(others)}." if others else ""
        raise bad_column(
            name, f"{faults[name]} If it is categories, pass {entry(name, 'categorical')}.{also}"
        )


def _doubt(name: str, counts: dict[str, int]) -> str | None:
    """The cell that keeps this column from being read as numbers, and how to read it so. `None` for categories."""
    markers = [text for text in counts if is_gap(text)]
    counts = {text: count for text, count in counts.items() if not is_gap(text)}
    numbers = {
        text: n for text in counts if (n := spelled_number(text)) and not _ORDINAL_OR_SEAT.fullmatch(text)
    }
    odd, rows = [text for text in counts if text not in numbers], sum(counts.values())
    share = max(len(numbers) / len(counts), sum(counts[text] for text in numbers) / rows) if numbers else 0
    is_few = len(counts) <= min(_FEW, max(_FEW // 2, rows // 2))
    if share < _NEARLY_ALL or _are_labels(numbers, is_few) or _are_codes(list(numbers), odd, markers, is_few):
        return None
    spelled = [text for text in numbers if plain_number(text) is None]
    spaced = [text for text in numbers if text != text.strip()]
    if odd:
        cell, cure = odd[0], "correct that cell, or leave out its row if that is a second header or a note"
        if cell == next(iter(counts)):
            cure += f". If it is the header, skip the lines above it with {reader_option('title')}"
    elif spelled:
        cell, cure = spelled[0], _spelling_cure(name, numbers)
    else:
        cell, cure = [*markers, *spaced, *numbers][0], f"pass {entry(name, 'numerical')}"
        cure += f", or read the file with {reader_option('gaps', markers)}" * bool(markers)
    example = next((text for text in numbers if text != cell), cell)
    space = ", with a space" * (cell in spaced)
    return (
        f"is text, but nearly all numbers, such as {sample(example)}. It holds {sample(cell)}{space}."
        f" If it is numbers, {cure}."
    )


def _are_labels(numbers: dict[str, Spelled], is_few: bool) -> bool:
    """Whether these are a few whole numbers, of which most have a word: `36 months`, `64GB`."""
    worded = sum(bool(number.unit) for number in numbers.values())
    return is_few and 2 * worded > len(numbers) and all(_LABEL.fullmatch(text.strip()) for text in numbers)


def _are_codes(numbers: list[str], odd: list[str], markers: list[str], is_few: bool) -> bool:
    """Whether these are digits that stand for something: postcodes, grades up to `5+`, chromosomes."""
    if not all(_DIGITS.fullmatch(text.strip()) for text in numbers):
        return False
    if any(len(text) > 1 and text[0] == "0" for text in numbers):
        return True
    lengths = set(map(len, numbers))
    # A reader keeps a whole column as text for one marker or one space. polars does for a quoted empty cell too.
    if (
        any(map(str.strip, markers))
        or (markers and len(lengths) > 1)
        or not all(map(_DIGITS.fullmatch, numbers))
    ):
        return False
    if len(lengths) == 1 and min(lengths) >= 5:
        return all(re.fullmatch(r"[A-Z0-9-]+", text) for text in odd)
    is_short = max(map(int, numbers)) <= 30
    return all((is_few and re.search(r"\d", t)) or (is_short and re.fullmatch("[A-Z]{1,2}", t)) for t in odd)


def _spelling_cure(name: str, numbers: dict[str, Spelled]) -> str:
    units = list(dict.fromkeys(number.unit for number in numbers.values() if number.unit))
    marks = [mark for mark in ".," if all(mark in number.values for number in numbers.values())]
    has_bare = any(not number.unit and any(number.values.values()) for number in numbers.values())
    if len(units) > 1 or (has_bare and not SCALES.isdisjoint(units)):
        return f"convert it to one unit, from {listing(units)}{' and none' * has_bare}"
    if not marks:
        return "convert it to one decimal mark, from a point and a comma"
    point, comma = (entry(name, ("numerical", mark)) for mark in ".,")
    comma += f", or read the file with {reader_option('decimal')}" * all(
        re.fullmatch(r"-?[\d,]+", text) for text in numbers
    )
    if len(marks) == 2 and any(number.values["."] != number.values[","] for number in numbers.values()):
        return f"and a comma sets off thousands, pass {point}. If the comma is the decimal mark, pass {comma}"
    return f"pass {point if marks[0] == '.' else comma}" + "".join(
        f", which drops {unit!r}" for unit in units
    )


def warn_of_odd_categories(column: Column, is_declared: bool, rows: int, job: Job) -> None:
    name, texts = column.name, [value for value in column.categories or () if isinstance(value, str)]
    spellings: dict[str, str] = {}
    for text in texts:
        other = spellings.setdefault(unicodedata.normalize("NFKC", text).strip().casefold(), text)
        if other != text:
            job.warn(
                name,
                f"has categories that differ only by case, outer spaces or Unicode form, such as {sample(other)} and"
                f" {sample(text)}. They get different codes.",
            )
            break
    if is_declared or column.ordered:
        return
    keep = f"If that is meant, pass {entry(name, str(column.stype))}."
    if markers := [text for text in texts if text.strip() in MARKERS]:
        gap = f"If it is a gap, read the file with {reader_option('gaps', markers)}."
        job.warn(name, f"has the category {markers[0]!r}. {gap} {keep}")
    is_unique = len(texts) >= max(_MANY, rows / 2)
    if is_unique and not (all(map(_DIGITS.fullmatch, texts)) and len(set(map(len, texts))) == 1):
        job.warn(
            name,
            f"has {len(texts):,} categories in {rows:,} rows, such as {sample(texts[0])}. {keep} Otherwise drop"
            " it, or declare what it is.",
        )
