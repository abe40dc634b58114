"""Signs that a column of text is not the categories that it seems to be."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

from toro._core.messages import listing
from toro._frame.failures import bad_column, sample
from toro._frame.schema import Column
from toro._frame.tables.arrays import Arrow, is_text, tally, value_type
from toro._frame.tables.notes import Job, entry, reader_option
from toro._frame.tables.spelling import MARKERS, SCALES, Spelled, is_gap, plain_number, spelled_number

_NEARLY_ALL = 0.8
_MANY = 1000
# More distinct numbers than this are no list of grades, seats or ranks.
_FEW = 30
_CODE = re.compile(r"\+?[0-9]+")
_INITIALS = re.compile(r"[A-Z]{1,2}")
# Other letters that touch a few digits make a code, as in 12A, 2nd or 4G.
_UNITS = re.compile(
    "[mck]?m|in|ft|mi|[mk]?g|t|lbs?|oz|m?l|mL|cc|ms|sec|min|h|[hy]rs?|k|[kKMGT]B|[kMG]?Hz|kWh?|hp|[mk]ph|px|sqft"
    "|kcal|bpm"
)


def refuse_numbers_in_text(arrays: dict[str, Arrow]) -> None:
    """Raise for the first column whose text is nearly all numbers, and name the others."""
    suspects = [name for name, array in arrays.items() if _has_a_number(array)]
    faults = {name: fault for name in suspects if (fault := _diagnosis(name, tally(arrays[name])))}
    if faults:
        name, *others = faults
        also = f" These columns are numbers in text too: {listing(others)}." if others else ""
        raise bad_column(name, f"{faults[name]} To keep it as text, pass {entry(name, 'categorical')}.{also}")


def _has_a_number(array: Arrow) -> bool:
    if not is_text(value_type(array)):
        return False
    return any(map(spelled_number, array.dictionary.to_pylist()))


def numbers_among(counts: dict[str, int]) -> dict[str, Spelled]:
    """The texts that are numbers, if nearly all are, gaps aside. A few words must not hide many numbers."""
    texts = [text for text in counts if not is_gap(text)]
    numbers = {text: spelled for text in texts if (spelled := spelled_number(text))}
    units = Counter(spelled.unit for spelled in numbers.values() if spelled.unit)
    usual, times = units.most_common(1)[0] if units else ("", 0)
    is_measure = times > _FEW and usual != "th"
    numbers = {
        text: spelled
        for text, spelled in numbers.items()
        if not spelled.unit.isalpha()
        or _UNITS.fullmatch(spelled.unit)
        or (spelled.unit == usual and (is_measure or not spelled.is_attached))
    }
    by_row = sum(counts[text] for text in numbers) >= _NEARLY_ALL * sum(counts[text] for text in texts)
    return numbers if by_row or len(numbers) >= _NEARLY_ALL * len(texts) else {}


def _diagnosis(name: str, counts: dict[str, int]) -> str | None:
    numbers = numbers_among(counts)
    tokens = [text for text in counts if is_gap(text)]
    strays = [text for text in counts if text not in numbers and not is_gap(text)]
    if not numbers or _are_codes(numbers, tokens, strays):
        return None
    odd = [text for text in numbers if plain_number(text) is None]
    seen = f"is text, but nearly all numbers, such as {sample((odd or list(numbers))[0])}."
    if odd:
        return f"{seen} {_spelling_cure(name, numbers, odd[0])}"
    if strays:
        return (
            f"{seen} It also holds {sample(strays[0])}. If that is a gap, read the file with"
            f" {reader_option('gaps', [*tokens, *strays][:5])}. If it is part of a title, skip that with"
            f" {reader_option('title')}; if of a total or a second header, drop its row."
        )
    if tokens:
        return (
            f"{seen} The reader did not take {sample(tokens[0])} for a gap. Read the file with"
            f" {reader_option('gaps', tokens)}, or pass {entry(name, 'numerical')}."
        )
    is_spaced = any(text.startswith(" ") for text in numbers)
    cure = "Read the file with skipinitialspace=True (pandas)" if is_spaced else "Convert it"
    return f"{seen} {cure}, or pass {entry(name, 'numerical')}."


def _are_codes(numbers: dict[str, Spelled], tokens: list[str], strays: list[str]) -> bool:
    """Whether these are plain digits that no reader would have failed to convert, or that are padded with 0."""
    if not all(_CODE.fullmatch(text.strip()) for text in numbers):
        return False
    if any(len(text) > 1 and text[0] == "0" for text in numbers):
        return True
    is_padded = sum(text != text.strip() for text in numbers) >= _NEARLY_ALL * len(numbers)
    # polars keeps a quoted empty cell as text, and its whole column too. Codes are told by their one length.
    has_gaps = any(map(str.strip, tokens)) or (bool(tokens) and not _are_even(numbers))
    return not has_gaps and not is_padded and _go_with_codes(strays, len(numbers))


def _go_with_codes(strays: list[str], numbers: int) -> bool:
    """Whether the texts among `numbers` distinct digits are codes too: 5+, 85123A, or the chromosomes X and Y."""
    words = [text for text in strays if not re.search(r"\d", text)]
    return 5 * len(words) <= len(strays) or (numbers <= _FEW and all(map(_INITIALS.fullmatch, words)))


def _are_even(texts: Iterable[str]) -> bool:
    return len(set(map(len, texts))) == 1


def _spelling_cure(name: str, numbers: dict[str, Spelled], example: str) -> str:
    units = list(dict.fromkeys(spelled.unit for spelled in numbers.values() if spelled.unit))
    marks = [mark for mark in ".," if all(mark in spelled.values for spelled in numbers.values())]
    bare = [text for text, spelled in numbers.items() if not spelled.unit and any(spelled.values.values())]
    if len(units) == 1 and units[0] in SCALES and bare:
        return f"Some have the unit {units[0]!r} and some none, such as {sample(bare[0])}. Convert it to one."
    if len(units) > 1:
        return f"Its units differ: {listing(units)}. Convert it to one."
    if not marks:
        return "Some have a decimal point and some a decimal comma. Convert it to one."
    point, comma = (entry(name, ("numerical", mark)) for mark in ".,")
    if len(marks) == 2 and any(spelled.values["."] != spelled.values[","] for spelled in numbers.values()):
        return (
            f"If a comma sets off thousands, pass {point}. If it is the decimal mark, pass {comma}, or read the"
            f" file with {reader_option('decimal')}."
        )
    chosen = point if marks[0] == "." else comma
    if units:
        return f"To read them without the unit {units[0]!r}, pass {chosen}."
    if marks[0] == ".":
        grouping = re.search(r"\d([,'’\s])\d", example)
        return f"Pass {chosen}" + (
            f", or read the file with thousands={grouping[1]!r} (pandas)." if grouping else "."
        )
    if any(re.search(r"\d[.'’\s]\d", text) for text in numbers):
        return f"They have decimal commas and thousands separators. Pass {chosen}."
    return f"They have decimal commas. Read the file with {reader_option('decimal')}, or pass {chosen}."


def warn_of_odd_categories(column: Column, is_declared: bool, rows: int, job: Job) -> None:
    texts = [value for value in column.categories or () if isinstance(value, str)]
    name = column.name
    spellings: dict[str, str] = {}
    for text in texts:
        if (
            other := spellings.setdefault(unicodedata.normalize("NFKC", text).strip().casefold(), text)
        ) != text:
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
        job.warn(
            name,
            f"has the category {markers[0]!r}. If it is a gap, read the file with"
            f" {reader_option('gaps', markers)}. {keep}",
        )
    if _are_too_many(texts, rows):
        job.warn(
            name,
            f"has {len(texts):,} categories in {rows:,} rows, such as {sample(texts[0])}. {keep} Otherwise drop"
            " it, or declare what it is.",
        )


def _are_too_many(texts: list[str], rows: int) -> bool:
    """Whether there are thousands of categories that hardly repeat, or that are numbers and not plain digits."""
    if len(texts) < _MANY:
        return False
    if all(map(_CODE.fullmatch, texts)):
        return 2 * len(texts) > rows and not _are_even(texts)
    some = texts[:: len(texts) // _MANY]
    return 2 * len(texts) > rows or 2 * sum(spelled_number(text) is not None for text in some) > len(some)
