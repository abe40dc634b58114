"""The errors that more than one format raises."""

from __future__ import annotations

import difflib
from collections.abc import Collection
from itertools import islice

from toro._core.errors import FormatError, blend

_MOST_LISTED = 12


def format_error(message: str) -> FormatError:
    """A `FormatError` that is also a `ValueError`."""
    return blend(FormatError, ValueError)(message)


def damaged(file: str, cause: str) -> FormatError:
    return format_error(f"{file} is damaged: {cause}.")


def truncated(file: str, has: int, needs: int, *, exactly: bool = True) -> FormatError:
    bound = "" if exactly else "at least "
    return format_error(
        f"{file} is truncated: it has {has:,} bytes and needs {bound}{needs:,}, so {bound}{needs - has:,}"
        f" {'is' if needs - has == 1 else 'are'} missing."
    )


class Unsavable(Exception):
    """Why a value does not fit a format. `saving` adds the file's name and raises a `FormatError`."""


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
