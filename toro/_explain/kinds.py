"""Which of toro's errors a torch error is. torch tells only through its message."""

from __future__ import annotations

import re

from toro._core.errors import DeviceError, DTypeError, GradError, IndexingError, ShapeError, ToroError

# The first match wins: a message about gradients or devices often mentions a size or a type too.
_RULES: tuple[tuple[type[ToroError], str], ...] = (
    (DTypeError, r"floating point (and complex )?dtype can require gradients"),
    (
        GradError,
        r"requires?[ _]grad|grad_fn|grad can be|leaf|backward|gradient computation|autograd"
        r"|differentia|derivative|modified in-?place",
    ),
    (DeviceError, r"same device|on (the )?(expected )?device|meta tensor|device type tensor|\bcuda:\d"),
    (ShapeError, r"dimension out of range|dimension specified as"),
    (
        IndexingError,
        r"out of bounds|index(es)? (-?\d+ )?(is )?out of range|class values must|too many indices",
    ),
    (
        DTypeError,
        r"dtype|scalar ?type|not implemented for '|can't be cast|(input|result|weight|bias) type"
        r"|floating[ -]point|integral|\bintegers? (tensor|type|input)|to negative integer|longtensor"
        r"|(bool(ean)?|complex|long|float) (tensor|type|input|mask|value|number)|for complex"
        r"|converted to type",
    ),
    (
        ShapeError,
        r"shape|size|dimension|\bdims?\b|\b\d-?d\b|broadcast|elements?\b|numel|matri(x|ces)|square"
        r"|channels|more than one value|with no values|non-empty|k out of range|ax[ie]s",
    ),
)


def kind_of(error: Exception) -> type[ToroError]:
    """The most specific of toro's classes that fits `error`."""
    message = str(error)
    # These quote whole signatures, in which any of the words above may stand.
    if isinstance(error, TypeError) and re.search(r"invalid combination|argument", message):
        return ToroError
    # A singular or indefinite matrix has the right shape and the wrong values.
    if type(error).__name__.endswith("LinAlgError"):
        return ToroError
    for kind, pattern in _RULES:
        if re.search(pattern, message, re.IGNORECASE):
            return kind
    return IndexingError if isinstance(error, IndexError) else ToroError
