"""Tables: `from_table` beside encodings written by hand, and row selection beside pytorch-frame.

The table has 10 float64 columns with gaps, and 10 text columns of 5 to 1,000 categories. A polars table
is encoded by hand in polars, and the others in pyarrow.
"""

import multiprocessing
import sys

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import torch

from benchmarks.memory import added_memory
from benchmarks.timing import interleaved, print_table
from toro import Ragged, TensorFrame, stype

ROWS = 1_000_000
CATEGORIES = [5, 5, 10, 10, 20, 50, 100, 200, 500, 1000]
LIBRARIES = {"pyarrow": lambda table: table, "polars": pl.from_arrow, "pandas": pa.Table.to_pandas}


def make(rows):
    random = np.random.default_rng(0)
    columns = {
        f"n{i}": pa.array(random.normal(size=rows), mask=random.random(rows) < 0.01) for i in range(10)
    }
    for i, size in enumerate(CATEGORIES):
        columns[f"c{i}"] = pa.array([f"kind_{k}" for k in range(size)]).take(random.integers(size, size=rows))
    return pa.table(columns)


def with_pyarrow(table):
    """Float32 numbers and sorted codes, with no statistics and no checks."""
    numbers, codes = np.empty((len(table), 10), np.float32), np.empty((len(table), 10), np.int64)
    for i in range(10):
        numbers[:, i] = table[f"n{i}"].to_numpy()
        encoded = pc.dictionary_encode(table[f"c{i}"]).chunk(0)
        ranks = pc.rank(encoded.dictionary).to_numpy().astype(np.int64) - 1
        codes[:, i] = ranks[encoded.indices.to_numpy()]
    return torch.from_numpy(numbers), torch.from_numpy(codes)


def from_pandas(table):
    return with_pyarrow(pa.Table.from_pandas(table, nthreads=1))


def with_polars(table):
    """As `with_pyarrow`."""
    numbers = table.select(pl.col(pl.Float64).cast(pl.Float32)).to_numpy(order="c")
    texts = table.select(pl.col(pl.String))
    codes = texts.select(
        pl.col(c.name).cast(pl.Enum(c.unique().sort())).to_physical().cast(pl.Int64) for c in texts
    )
    return torch.from_numpy(numbers), torch.from_numpy(codes.to_numpy(order="c"))


def peak_memory(library):
    """What `from_table` adds to the resident memory at its peak, relative to its result."""
    TensorFrame.from_table(LIBRARIES[library](make(2000)))
    table = LIBRARIES[library](make(ROWS))
    pa.default_memory_pool().release_unused()
    frames = []
    added = added_memory(lambda: frames.append(TensorFrame.from_table(table)))
    return added / sum(feat.nbytes for feat in frames[0].feat_dict.values())


def conversion_row(library, large, small):
    table, tenth = LIBRARIES[library](large), LIBRARIES[library](small)
    hand = {"pyarrow": with_pyarrow, "polars": with_polars, "pandas": from_pandas}[library]
    frame, expected = TensorFrame.from_table(tenth), hand(tenth)
    torch.testing.assert_close([feat.raw for feat in frame.feat_dict.values()], expected, equal_nan=True)
    seconds = interleaved(
        {
            "hand": lambda: hand(table),
            "toro": lambda: TensorFrame.from_table(table),
            "tenth": lambda: TensorFrame.from_table(tenth),
        },
        rounds=12,
    )
    memory = "not measured"
    if sys.platform == "linux":
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            memory = f"{pool.apply(peak_memory, (library,)):.2f}×"
    ratios = f"{seconds['toro'] / seconds['hand']:.2f}×", memory, f"{seconds['toro'] / seconds['tenth']:.1f}×"
    return [library, f"{seconds['hand'] * 1e3:,.0f} ms", f"{seconds['toro'] * 1e3:,.0f} ms", *ratios]


def selection_rows(large):
    import torch_frame
    from torch_frame.data import MultiNestedTensor

    dense = TensorFrame.from_table(large)
    offsets = torch.cat([torch.zeros(1, dtype=torch.int64), torch.randint(6, (2 * ROWS,)).cumsum(0)])
    tags = torch.randint(50, (int(offsets[-1]),))
    index = torch.randint(ROWS, (256,))
    for label, is_ragged in (("", False), (", with 2 ragged columns", True)):
        feats, names = {kind: feat.raw for kind, feat in dense.feat_dict.items()}, dict(dense.col_names_dict)
        peer_feats = dict(feats)
        if is_ragged:
            names[stype.multicategorical] = ["t0", "t1"]
            feats[stype.multicategorical] = Ragged(tags, offsets, 2)
            peer_feats[stype.multicategorical] = MultiNestedTensor(ROWS, 2, tags, offsets)
        y = torch.zeros(ROWS)
        peer_parts = (
            {torch_frame.stype(kind.value): v for kind, v in part.items()} for part in (peer_feats, names)
        )
        frames = {"peer": torch_frame.TensorFrame(*peer_parts, y), "ours": TensorFrame(feats, names, y)}
        for form, rows in (("index tensor", index), ("list", index.tolist()), ("slice", slice(1000, 1256))):
            seconds = interleaved({name: f"{name}[rows]" for name in frames}, names=frames | {"rows": rows})
            yield [
                form + label,
                f"{seconds['peer'] * 1e6:.0f} µs",
                f"{seconds['ours'] / seconds['peer']:.2f}×",
            ]


def main():
    torch.set_num_threads(1)
    large, small = make(ROWS), make(ROWS // 10)
    header = [
        "A million rows",
        "By hand",
        "from_table",
        "Ratio",
        "Peak memory",
        "Against a tenth of the rows",
    ]
    print_table(header, [conversion_row(library, large, small) for library in LIBRARIES])
    print_table(["256 rows by", "pytorch-frame", "toro"], list(selection_rows(large)))


if __name__ == "__main__":
    main()
