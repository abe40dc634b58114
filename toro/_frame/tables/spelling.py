"""Numbers and gaps as people write them."""

from __future__ import annotations

import re
from typing import NamedTuple

# Text that readers leave behind for a gap, and that is no one's category.
BLANKS = frozenset({"", "nan", "NaN"})
# Text that stands for a gap more often than for a category.
MARKERS = frozenset({"NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null"})
_GAPS = {text.casefold() for text in BLANKS | MARKERS} | {
    *("none", "nat", "nil", "missing", "unknown", "n.a.", "n/d", "\\n", "?", ".", "..", "-", "--", "–", "—"),
    *("#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"),
}

# Units that multiply a number, so that one without them is on another scale.
SCALES = frozenset({"k", "K", "m", "M", "mn", "B", "bn", "T", "%", "‰", "thousand", "million", "billion"})

_PLAIN = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)", re.ASCII | re.IGNORECASE)
_SPELLED = re.compile(
    r"(?P<sign>[-+−]?)(?P<before>[A-Z]{0,2}[$€£¥₹]|(USD|EUR|GBP|CHF)(?=\s))?\s?(?P<inner>[-−]?)"
    r"(?P<digits>[.,]?[0-9]([0-9.,'’\s]*[0-9])?)(?P<power>[eE][-+]?[0-9]+)?"
    r"\s?(?P<after>[%‰$€£¥₹]|°?[^\W\d_]{1,12}(/[^\W\d_]{1,4})?[²³]?|°)?"
)
_DIGITS = {
    mark: re.compile(
        rf"(?P<whole>\d*|[1-9]\d{{0,2}}(?P<by>[{other}'’\s])(\d\d(?P=by))*\d{{3}}((?P=by)\d{{3}})*)"
        rf"(\{mark}(?P<part>\d+))?"
    )
    for mark, other in (".,", ",.")
}


class Spelled(NamedTuple):
    """A number's value for each decimal mark that can read it, and its unit."""

    values: dict[str, float]
    unit: str


def is_gap(text: str) -> bool:
    """Whether `text`, in a column of numbers or dates, stands for a missing value."""
    return text.strip().casefold() in _GAPS


def plain_number(text: str) -> float | None:
    text = text.strip()
    return float(text) if _PLAIN.fullmatch(text) else None


def spelled_number(text: str) -> Spelled | None:
    """Read thousands separators, either decimal mark, a unit, and an accountant's brackets.

    >>> spelled_number("(1.234,5 €)")
    Spelled(values={',': -1234.5}, unit='€')
    >>> spelled_number("1,234").values
    {'.': 1234.0, ',': 1.234}
    """
    text = text.strip()
    if text[:1] == "(" and text[-1:] == ")":
        text = "-" + text[1:-1]
    match = _SPELLED.fullmatch(text)
    if match is None or (match["sign"] and match["inner"]):
        return None
    sign = "-" if match["sign"] + match["inner"] in ("-", "−") else ""
    values = {}
    for mark, pattern in _DIGITS.items():
        if digits := pattern.fullmatch(match["digits"]):
            whole = digits["whole"].replace(digits["by"], "") if digits["by"] else digits["whole"]
            values[mark] = float(f"{sign}{whole}.{digits['part'] or 0}{match['power'] or ''}")
    before, after = match["before"] or "", match["after"] or ""
    return Spelled(values, before + after) if values else None
