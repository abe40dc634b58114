"""The cases of an index: small immutable values for `t.at(...)` and `t[...]`."""

from __future__ import annotations

import contextlib
import enum
import operator
from dataclasses import dataclass
from typing import Any, Final

import numpy as np
import torch

from toro._core.errors import IndexingError, ToroError, blend


class Case:
    """One entry of an index."""

    __slots__ = ()

    def _plain(self) -> Any:
        """What stands for this case between square brackets."""
        raise NotImplementedError

    def _whole_numbers(self, *fields: str) -> None:
        for field in fields:
            value = getattr(self, field)
            if isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool):
                continue
            if hasattr(value, "is_unknown_size"):
                continue
            try:
                if isinstance(value, bool) or getattr(value, "dtype", None) is torch.bool:
                    raise TypeError("a bool is a mask, not a position")
                object.__setattr__(self, field, operator.index(value))
            except TypeError as error:
                raise blend(IndexingError, TypeError)(
                    f"{type(self).__name__}: {field} must be a whole number, not {value!r}."
                ) from error


@dataclass(frozen=True, slots=True, repr=False)
class I(Case):
    """One position, counted from the end if negative. Its axis goes: `t[index]`."""

    index: int

    def __post_init__(self) -> None:
        self._whole_numbers("index")

    def __repr__(self) -> str:
        return f"I({self.index})"

    def _plain(self) -> int:
        return self.index


@dataclass(frozen=True, slots=True, repr=False)
class S(Case):
    """From `start` up to, but not including, `stop`: `t[start:stop:step]`. `None` leaves an end open."""

    start: int | None
    stop: int | None
    step: int = 1

    def __post_init__(self) -> None:
        self._whole_numbers("step", *(end for end in ("start", "stop") if getattr(self, end) is not None))
        if self.step == 0:
            raise blend(IndexingError, ValueError)(f"{self!r}: the step cannot be zero.")

    def __repr__(self) -> str:
        return f"S({self.start}, {self.stop}{'' if self.step == 1 else f', {self.step}'})"

    def _plain(self) -> slice:
        return slice(self.start, self.stop, self.step)


@dataclass(frozen=True, slots=True, repr=False)
class Sf(Case):
    """From `start` to the end: `t[start:]`."""

    start: int

    def __post_init__(self) -> None:
        self._whole_numbers("start")

    def __repr__(self) -> str:
        return f"Sf({self.start})"

    def _plain(self) -> slice:
        return slice(self.start, None)


@dataclass(frozen=True, slots=True, repr=False)
class St(Case):
    """From the beginning up to, but not including, `stop`: `t[:stop]`."""

    stop: int

    def __post_init__(self) -> None:
        self._whole_numbers("stop")

    def __repr__(self) -> str:
        return f"St({self.stop})"

    def _plain(self) -> slice:
        return slice(None, self.stop)


@dataclass(frozen=True, slots=True, repr=False, eq=False)
class T(Case):
    """Positions, or a Bool mask, in a tensor, an array or a list: `t[index]`.

    A list is copied; a tensor or array is held as it is. Two cases are equal if their values are.
    """

    index: Any

    def __post_init__(self) -> None:
        if isinstance(self.index, list):
            object.__setattr__(self, "index", _copy_rows(self.index))
        elif not isinstance(self.index, (tuple, range)) and not hasattr(self.index, "shape"):
            raise blend(IndexingError, TypeError)(
                f"T: the index must be a tensor, an array or a list, not {self.index!r}. For one position, use I."
            )

    def __repr__(self) -> str:
        if summarize := getattr(self.index, "summarize", None):
            with contextlib.suppress(ToroError):  # it may have no values
                return f"T(Tensor({summarize(flattened=True, include_info=False)}))"
        return f"T({self.index!r})"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, T):
            return NotImplemented
        ours, theirs = self._values(), other._values()
        return (ours.dtype == bool) == (theirs.dtype == bool) and np.array_equal(ours, theirs)

    def __hash__(self) -> int:
        # Not the values, which the tensor's owner can change.
        return hash(self._values().shape)

    def _values(self) -> np.ndarray[Any, Any]:
        return np.asarray(self.index.tolist() if hasattr(self.index, "tolist") else self.index)

    def _plain(self) -> Any:
        return list(self.index) if isinstance(self.index, (tuple, range)) else self.index


def _copy_rows(rows: list[Any]) -> list[Any]:
    return [_copy_rows(row) if isinstance(row, list) else row for row in rows]


class _Marker(Case, enum.Enum):
    A = "A"
    E = "E"
    N = "N"

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__

    def _plain(self) -> Any:
        return {"A": slice(None), "E": ..., "N": None}[self.name]


A: Final = _Marker.A
"""A whole axis: `t[:]`."""
E: Final = _Marker.E
"""As many whole axes as are left over: `t[...]`."""
N: Final = _Marker.N
"""A new axis of size 1: `t[None]`."""
