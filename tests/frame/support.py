"""What the tests of frames share."""

import datetime
import math

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

from toro import Ragged, TensorFrame, stype

NAN = math.nan

LIBRARIES = {
    "dict": dict,
    "pandas": pd.DataFrame,
    "pandas on arrow": lambda data: pa.table(data).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": lambda data: pl.from_arrow(pa.table(data)),
    "pyarrow": pa.table,
}
every_library = pytest.mark.parametrize("make", LIBRARIES.values(), ids=LIBRARIES)
# No test may overlook a warning of from_table's.
strict = pytest.mark.filterwarnings("error:from_table")

# A column of each semantic type, each with a gap.
TABLE = {
    "size": [1.5, None, 4.5, 3.0],
    "colour": ["red", "blue", None, "red"],
    "when": [
        datetime.datetime(2024, 2, 29, 13, 5, 9),
        None,
        datetime.datetime(1969, 12, 31, 23, 59, 59),
        None,
    ],
    "vector": [[1.0, 2.0], [3.0, 4.0], None, [5.0, 6.0]],
    "tags": [["b", "a"], [], None, ["c"]],
    "steps": [[1.0], None, [2.0, 3.0, 6.0], []],
    "label": ["no", "yes", "yes", "no"],
}


def full():
    return TensorFrame.from_table(TABLE, "label")


def cells(rows, seed=0):
    """Two ragged columns, as lists."""
    lengths = torch.randint(4, (rows, 2), generator=torch.Generator().manual_seed(seed)).tolist()
    return [
        [[(row + i + j) % 5 for j in range(n)] for i, n in enumerate(pair)]
        for row, pair in enumerate(lengths)
    ]


def ragged(rows, dtype=torch.int64):
    flat = [cell for row in rows for cell in row]
    offsets = torch.tensor([0, *map(len, flat)]).cumsum(0)
    return Ragged(torch.tensor([item for cell in flat for item in cell], dtype=dtype), offsets, 2)


def by_hand(rows=10):
    feats = {
        stype.numerical: torch.randn(rows, 2),
        stype.categorical: torch.arange(rows * 3).view(rows, 3) % 5,
        stype.multicategorical: ragged(cells(rows)),
    }
    names = {
        stype.numerical: ["n1", "n2"],
        stype.categorical: ["c1", "c2", "c3"],
        "multicategorical": ["m1", "m2"],
    }
    return TensorFrame(feats, names, torch.arange(rows))


def column(frame, name):
    """A column's stored values, with `None` for NaN."""

    def clean(value):
        return [*map(clean, value)] if isinstance(value, list) else None if value != value else value

    return [clean(row[0]) for row in frame[name].tolist()]


def encoded(values, declaration=None, make=dict, **options):
    """The stored values of a table of the one column `x`."""
    stypes = None if declaration is None else {"x": declaration}
    return column(TensorFrame.from_table(make({"x": values}), stypes=stypes, **options), "x")
