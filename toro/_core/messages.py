"""Names as messages show them."""

from __future__ import annotations

import difflib
from collections.abc import Collection
from itertools import islice

_MOST_LISTED = 12


def listing(names: Collection[str]) -> str:
    """The first few names, quoted.

    >>> listing(["a", "b"])
    "'a', 'b'"
    """
    shown = ", ".join(map(repr, islice(names, _MOST_LISTED)))
    return shown + (f" and {len(names) - _MOST_LISTED:,} more" if len(names) > _MOST_LISTED else "")


def nearest(name: str, names: Collection[str]) -> str | None:
    """The one of `names` that was probably meant: the same but for a prefix, or else spelled alike.

    >>> nearest("stages.1.conv.weight", ["conv.weight", "layer1.conv.weight"]), nearest("encoder.w", ["w"])
    ('layer1.conv.weight', 'w')
    """
    for other in names:
        if other.endswith("." + name):
            return other
    alike = difflib.get_close_matches(name, islice(names, 2000), n=1, cutoff=0.7)
    return max(alike or (other for other in names if name.endswith("." + other)), key=len, default=None)


def printable(text: str) -> str:
    """`text` with control characters escaped, so that a file cannot drive the terminal."""
    return text if text.isprintable() else repr(text)[1:-1]
