"""Names as messages show them."""

from __future__ import annotations

import difflib
from collections.abc import Collection
from itertools import islice


def listing(names: Collection[object], most: int = 12) -> str:
    """The first few names, quoted.

    >>> listing(["a", "b"])
    "'a', 'b'"
    """
    shown = ", ".join(map(repr, islice(names, most)))
    return shown + (f" and {len(names) - most:,} more" if len(names) > most else "")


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
    r"""`text` with visible escapes for what does not print, so that a file cannot drive a terminal or a page.

    >>> print(printable("größe\x1b[2J\u202e\n"))
    größe\x1b[2J\u202e\n
    """
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
