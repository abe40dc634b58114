"""Encoding numbers."""

from __future__ import annotations

import dataclasses
import math

import numpy as np
import pyarrow as pa

from toro._frame.failures import bad_column, sample
from toro._frame.measuring import Array, Cells
from toro._frame.schema import Column
from toro._frame.tables.arrays import Arrow, distinct, is_blank, is_number, is_text, plain, tally, value_type
from toro._frame.tables.notes import Job, entry
from toro._frame.tables.spelling import SCALES, is_gap, plain_number, spelled_number


def encode_numbers(column: Column, array: Arrow, job: Job) -> tuple[Column, Cells]:
    if is_text(value_type(array)):
        column, values = _parsed(column, array, job)
        return column, Cells(_narrowed(column.name, values, job))
    return column, Cells(floats(column, array, job))


def floats(column: Column, array: Arrow, job: Job) -> Array:
    """An array of numbers or booleans in the job's dtype, with NaN for gaps."""
    if is_blank(array):
        return np.full(len(array), np.nan, job.floats)
    array = plain(array)
    if not is_number(array.type) and not pa.types.is_boolean(array.type):
        raise bad_column(
            column.name, f"is {column.stype}, but holds {array.type} values. Convert them to numbers."
        )
    if pa.types.is_decimal(array.type):  # Arrow's own cast is not correctly rounded
        array = array.cast(pa.string())
    if not pa.types.is_floating(array.type):
        array = array.cast(pa.float64(), safe=False)
    return _narrowed(column.name, array.to_numpy(zero_copy_only=False), job)


def _narrowed(name: str, values: Array, job: Job) -> Array:
    with np.errstate(over="ignore"):
        narrow = values.astype(job.floats, copy=False)
    is_single = narrow.dtype == np.float32
    # An integer just above 2**53 has been rounded down to it already.
    limit = 2**24 if is_single else 2**53 - 1
    if values.dtype == np.float32 or not _reaches(narrow, limit):
        return narrow
    finite = values[np.isfinite(values)]
    largest = finite[np.abs(finite).argmax()] if len(finite) else 0
    if np.isinf(narrow).sum() > np.isinf(values).sum():
        raise bad_column(name, f"holds {largest:g}, which is too large for float32. Pass dtype=toro.F64.")
    # pandas turns integers with gaps into floats, so the values tell, and not the dtype.
    if limit < abs(largest) <= 2**64 and (finite == np.rint(finite)).all():
        cure = "Pass dtype=toro.F64, or" if is_single else "To tell them apart, pass"
        job.warn(
            name,
            f"holds integers as large as {largest:,.0f}, and {narrow.dtype} rounds those above"
            f" 2**{24 if is_single else 53}. {cure} {entry(name, 'categorical')} if they are identifiers.",
        )
    return narrow


def _reaches(values: Array, limit: int) -> bool:
    return bool(np.fmax.reduce(values, initial=0) >= limit or np.fmin.reduce(values, initial=0) <= -limit)


def _parsed(column: Column, array: Arrow, job: Job) -> tuple[Column, Array]:
    numbers: dict[str, float] = {}
    units: dict[str, str] = {}
    for text in tally(array):
        if is_gap(text):
            continue
        if column.format is None:
            number = plain_number(text)
        elif spelled := spelled_number(text):
            number = spelled.values.get(column.format)
            if spelled.unit or number:
                units.setdefault(spelled.unit, text)
        else:
            number = None
        if number is None:
            raise _not_a_number(column, text)
        numbers[text] = number
    if SCALES.isdisjoint([*units, column.unit]):
        units.pop("", None)
    if len(units) > 1:
        first, second, *_ = map(sample, units.values())
        raise bad_column(column.name, f"mixes units, as in {first} and {second}. Convert it to one.")
    unit = next(iter(units), None)
    if job.is_fitting:
        column = dataclasses.replace(column, unit=unit)
    elif unit is not None and unit != column.unit and (column.unit or unit in SCALES):
        theirs = "the schema has no unit" if column.unit is None else f"the schema's unit is {column.unit!r}"
        raise bad_column(column.name, f"holds {sample(units[unit])}, and {theirs}.")
    texts, places = distinct(array)
    return column, np.array([*(numbers.get(text, math.nan) for text in texts.to_pylist()), math.nan])[places]


def _not_a_number(column: Column, text: str) -> Exception:
    spelled = spelled_number(text)
    if spelled is None:
        cure = "Correct it, or encode the column as categorical."
        if column.missing and column.mean is None:
            cure = f"It was all gaps in the schema's table, so encode that with {entry(column.name, 'categorical')}."
    else:
        cure = f"Give its decimal mark: {' or '.join(entry(column.name, ('numerical', m)) for m in spelled.values)}."
    mark = "" if column.format is None else f" with the decimal mark {column.format!r}"
    return bad_column(
        column.name, f"is numerical, but holds {sample(text)}, which is no number{mark}. {cure}"
    )
