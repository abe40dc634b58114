"""The errors that more than one format raises."""

from __future__ import annotations

from toro._core.errors import FormatError, blend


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
