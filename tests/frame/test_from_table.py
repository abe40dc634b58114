"""Tables of every library, and their numbers, categories and targets."""

import datetime
import decimal
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

from tests.frame.support import NAN, TABLE, column, encoded, every_library, full, strict
from toro import F16, F64, Tensor, TensorFrame, ToroError, stype

pytestmark = strict
from_table = TensorFrame.from_table


@every_library
def test_every_library_gives_the_same_frame(make):
    tf = from_table(make(TABLE), target="label")
    assert {name: column(tf, name) for name in TABLE if name != "label"} == {
        "size": [1.5, None, 4.5, 3.0],
        "colour": [1, 0, -1, 1],
        "when": [[2024, 1, 28, 3, 13, 5, 9], [-1] * 7, [1969, 11, 30, 2, 23, 59, 59], [-1] * 7],
        "vector": [[1, 2], [3, 4], [None, None], [5, 6]],
        "tags": [[1, 0], [], [-1], [2]],
        "steps": [[1], [None], [2, 3, 6], []],
    }
    assert tf.y.tolist() == [0, 1, 1, 0] and tf.stypes == list(stype)
    floats = {kind for kind, feat in tf.feat_dict.items() if feat.dtype != torch.int64}
    assert floats == {"numerical", "embedding", "sequence_numerical"}
    assert tf.equal(full()) and tf.schema == full().schema


@pytest.mark.parametrize(
    "reshape",
    [
        lambda table: pa.concat_tables([table[:1], table[1:1], table[1:]]),
        lambda table: pa.concat_tables([table, table]).combine_chunks()[4:],
        lambda table: table.to_batches()[0],
        lambda table: pl.from_arrow(table).lazy(),
        lambda table: pl.concat([pl.from_arrow(table[:2]), pl.from_arrow(table[2:])], rechunk=False),
        lambda table: table.to_pandas().set_axis([7, 7, 0, 3]),
        lambda table: table.to_pandas().set_axis(pd.MultiIndex.from_product([["a", "b"], [2, 1]])),
        lambda table: table.to_pandas().convert_dtypes(),
        lambda table: pa.Table.from_pandas(table.to_pandas().set_axis([9, 2, 5, 1])),
        lambda table: dict(table.to_pandas().set_axis([9, 2, 5, 1])),
        lambda table: pl.from_arrow(table).to_dict(),
    ],
)
def test_chunks_slices_and_indexes_change_nothing(reshape):
    assert from_table(reshape(pa.table(TABLE)), "label").equal(full())


def test_a_dict_takes_arrays_and_tensors_and_copies_them():
    numbers = np.array([1, 2], np.float32)
    data = {
        "a": numbers,
        "b": Tensor([1, 2]),
        "c": torch.tensor([1, 2], dtype=torch.bfloat16),
        "d": range(1, 3),
        "e": np.array([1, 2], np.float16),
        "f": [decimal.Decimal("1.0"), decimal.Decimal(2)],
        "g": pd.Series([1, 2], dtype="Sparse[int]"),
        "h": np.array([1, 2], ">f8"),
        "i": pl.Series([1, 2], dtype=pl.Object),
        "y": numbers,
    }
    tf = from_table(data, "y")
    numbers[:] = 0
    assert tf.feat_dict[stype.numerical].tolist() == [[1] * 9, [2] * 9] and tf.y.tolist() == [1, 2]
    assert encoded(np.ma.MaskedArray([1, 2], [True, False])) == [None, 2]
    assert encoded(np.array(["b", "a"])) == [1, 0]


def test_names_that_are_not_strings_become_strings():
    tf = from_table(pd.DataFrame([[1, 2, 3]]), target=2, stypes={0: "categorical"})
    assert tf.col_names_dict == {"numerical": ["1"], "categorical": ["0"]} and tf.y.tolist() == [3]


def test_long_columns_land_in_their_rows():
    random = np.random.default_rng(0)
    numbers, codes = random.normal(1e4, 3, 70_000).astype(np.float32), random.integers(40_000, size=70_000)
    tf = from_table(
        {"n": numbers, "m": -numbers, "c": codes, "d": codes % 200}, stypes=dict.fromkeys("cd", "categorical")
    )
    assert np.array_equal(tf.feat_dict[stype.numerical].numpy(), np.stack([numbers, -numbers], 1))
    assert np.array_equal(tf["c"].numpy()[:, 0], np.unique(codes, return_inverse=True)[1])
    assert tf.schema["d"].counts == tuple(np.bincount(codes % 200))
    wide = numbers.astype(np.float64)
    assert (tf.schema["n"].mean, tf.schema["n"].std) == pytest.approx((wide.mean(), wide.std()), rel=1e-12)


@every_library
@pytest.mark.parametrize("stypes", [None, {"t": "categorical"}])
@pytest.mark.parametrize("labels", [[2, 2, 2, 0, 0, 1], [70_000, 5, 5], [-1, 1, 1]])
def test_integer_labels_are_unchanged(make, stypes, labels):
    tf = from_table(make({"t": labels}), "t", stypes)
    assert (tf.y.tolist(), tf.y.dtype, tf.to_table("dict")) == (labels, torch.int64, {"t": labels})


@every_library
def test_a_missing_label_is_minus_one_unless_that_is_a_label(make):
    assert from_table(make({"t": [3, None]}), "t", {"t": "categorical"}).y.tolist() == [3, -1]
    with pytest.raises(ValueError, match="'t' has the label -1 and gaps"):
        from_table(make({"t": [-1, None]}), "t", {"t": "categorical"})


def test_targets_of_other_kinds():
    assert from_table({"t": [True, False]}, "t").y.tolist() == [1, 0]
    assert from_table({"t": [3, 4]}, "t", {"t": "numerical"}).y.dtype == torch.float32
    assert from_table({"t": [[1, 2], [3, 4]]}, "t").y.tolist() == [[1, 2], [3, 4]]


@every_library
def test_codes_follow_sorted_order_whatever_the_rows(make):
    assert encoded(["b", "c", "c", "a"], make=make) == [1, 2, 2, 0]
    assert encoded(["c", "a", "b", "a"], make=make) == [2, 0, 1, 0]
    assert encoded([10, None, 9, 100], "categorical", make) == [1, -1, 0, 2]
    assert encoded([0.5, -1.5], "categorical", make) == [1, 0]
    assert encoded([datetime.date(2024, 10, 1), datetime.date(2024, 2, 1)], "categorical", make) == [1, 0]


@every_library
def test_booleans_are_zero_and_one(make):
    assert encoded([True, None, False], make=make) == [1, -1, 0]
    assert encoded([True, True], make=make) == [1, 1]
    assert encoded([True, None, False], "numerical", make) == [1, None, 0]


LEVELS = ["low", "mid", "high"]


@pytest.mark.parametrize(
    "values",
    [
        pd.Series(pd.Categorical(["high", None, "low"], LEVELS, ordered=True)),
        pd.Categorical(["high", None, "low"], LEVELS, ordered=True),
        pl.Series(["high", None, "low"], dtype=pl.Enum(LEVELS)),
        pa.DictionaryArray.from_arrays(pa.array([2, None, 0]), LEVELS, ordered=True),
    ],
)
def test_a_declared_order_is_kept_with_its_unused_categories(values):
    tf = from_table({"x": values})
    assert (column(tf, "x"), tf.schema["x"].categories) == ([2, -1, 0], tuple(LEVELS))
    for backend in ("pandas", "polars", "pyarrow"):
        assert from_table(tf.to_table(backend)).schema == tf.schema


@pytest.mark.parametrize(
    "values",
    [
        pd.Series(pd.Categorical(["mid", None, "high"], LEVELS)),
        pd.Series(pd.Categorical([5, None, 2], [9, 5, 2])),
        pl.Series(["mid", None, "high"], dtype=pl.Categorical),
        pa.array(["mid", None, "high"]).dictionary_encode(null_encoding="encode"),
        pa.chunked_array([pa.array(part).dictionary_encode() for part in (["mid", None], ["high"])]),
        pa.array(["mid", None, "high"], pa.string_view()),
        pa.DictionaryArray.from_arrays(pa.array([0, None, 1]), pa.array(["mid", "high"], pa.string_view())),
    ],
)
def test_categories_without_an_order_are_sorted(values):
    assert encoded(values) == [1, -1, 0]


def test_bins_keep_their_order():
    tf = from_table(pd.DataFrame({"x": pd.cut([50, 3, 7], [0, 5, 10, 100])}))
    assert (column(tf, "x"), tf.schema["x"].categories) == ([2, 0, 1], ("(0, 5]", "(5, 10]", "(10, 100]"))


@pytest.mark.parametrize("gap", [None, NAN, pd.NA, "", " ", "nan", "NaN"])
def test_a_gap_among_strings_is_no_category(gap):
    for make in (dict, pd.DataFrame):
        assert encoded(["b", gap, "a"], make=make) == [1, -1, 0]


@every_library
@pytest.mark.parametrize(
    ("declaration", "gap"),
    [
        *{None: None, "categorical": -1, "timestamp": [-1] * 7, "embedding": []}.items(),
        *{"multicategorical": [-1], "sequence_numerical": [None]}.items(),
    ],
)
def test_a_column_of_nulls_does_not_vanish(make, declaration, gap):
    tf = from_table(make({"x": [None, None]}), stypes=declaration and {"x": declaration})
    assert column(tf, "x") == [gap, gap] and tf.schema["x"].missing == 2
    assert tf.to_table("dict") == {"x": [None, None]} and not tf.to_tensor().any()


@every_library
def test_a_table_without_rows_keeps_its_columns(make):
    tf = from_table(make({"a": [], "b": []}), stypes={"b": "categorical"})
    assert (len(tf), tf.col_names_dict) == (0, {"numerical": ["a"], "categorical": ["b"]})


@every_library
def test_large_integers_warn_and_fit_in_float64(make):
    values = [2**24 + 1, None, 3]
    with pytest.warns(
        UserWarning, match=r"'x' holds integers as large as 16,777,217.*dtype=toro.F64"
    ) as caught:
        encoded(values, make=make)
    assert [warning.filename.endswith("support.py") for warning in caught] == [True]
    assert encoded(values, make=make, dtype=F64) == values
    assert encoded([2**24, -(2**24)], make=make) == [2**24, -(2**24)]
    assert encoded([2**30 + 0.5, float("inf")], make=make) == [2**30, float("inf")]
    with pytest.warns(UserWarning, match=r"above 2\*\*53"):
        encoded([-(2**53) - 1], make=make, dtype=F64)
    with pytest.warns(UserWarning, match="16,777,217"):
        encoded([[2**24 + 1]], make=make)


@every_library
def test_strings_are_categories_whatever_they_look_like(make):
    tf = from_table(make({"a": ["May", "June"], "b": ["1001", "1002"], "c": ["01/02/2024", "a|b"]}))
    assert tf.col_names_dict == {"categorical": ["a", "b", "c"]}


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ("data.csv", {}, "not str. Read the file first"),
        ([[1, 2]], {}, "not list"),
        ({"x": 1}, {}, "'x' is of type int, not a list"),
        ({"x": "abc"}, {}, "'x' is of type str"),
        ({"x": [1], "z": [1, 2]}, {}, "'z' has 2 rows, and 'x' has 1"),
        ({1: [1], "1": [2]}, {}, "2 columns are called '1'"),
        (pd.DataFrame([[1, 2]], columns=["x", "x"]), {}, "2 columns are called 'x'"),
        ({"x": [1, "a"]}, {}, "'x' mixes numbers, such as 1, with text, such as 'a'"),
        ({"x": [1.234, "2,5"]}, {"stypes": {"x": ("numerical", ",")}}, "mixes numbers"),
        (
            {"x": pd.Series([1, 2]), "z": pd.Series([2, 1], index=[1, 0])},
            {},
            "'x' and 'z' have different indexes",
        ),
        ({"x": [1.5, True]}, {}, "mixes numbers.*booleans"),
        ({"x": ["a", b"a"]}, {}, "mixes text.*bytes"),
        ({"x": [2**70]}, {}, "'x' cannot be converted"),
        ({"x": np.zeros((1, 2, 2))}, {}, "'x' cannot be converted"),
        ({"x": [1e300]}, {}, "1e.300, which is too large for float32"),
        ({"x": [datetime.timedelta(1)]}, {}, "'x' holds duration.*no semantic type"),
        ({"x": [{"a": 1}]}, {}, "no semantic type"),
        ({"x": torch.ones(2, requires_grad=True)}, {}, "tracks gradients"),
        ({"x": [[1]]}, {"stypes": {"x": "numerical"}}, "is numerical, but holds list"),
        ({"x": [[1]]}, {"stypes": {"x": "categorical"}}, "is categorical, but holds list"),
        ({"x": np.array([2**63], np.uint64)}, {"target": "x"}, "too large for int64"),
        ({"x": [["a"]]}, {"target": "x"}, "a target is numerical, categorical or an embedding"),
        ({"label": [1]}, {"target": "Label "}, "Did you mean 'label'"),
        ({"label": [1]}, {"target": ["label"]}, "name of one column"),
        ({"label": [1]}, {"stypes": {"lable": "numerical"}}, "stypes: there is no column 'lable'"),
        ({"x": [1]}, {"stypes": ["x"]}, "stypes is a dict"),
        ({"x": [1]}, {"stypes": {"x": "number"}}, "'number' is not a semantic type"),
        ({"x": [1]}, {"stypes": {"x": ("categorical", "|")}}, "takes no format"),
        ({"x": [1]}, {"stypes": {"x": ("numerical", ";")}}, "takes a decimal mark"),
        ({"x": [1]}, {"stypes": {"x": ("timestamp", "dd/mm")}}, "takes a format of strptime"),
        ({"x": [1]}, {"stypes": {"x": ("timestamp", "%H %Z")}}, "without %Z"),
        ({"x": [1]}, {"unseen": "ignore"}, "unseen is"),
        ({"x": [1]}, {"dtype": F16}, "dtype is toro.F32 or"),
        ({"x": [1]}, {"schema": {}}, "schema is another frame's"),
    ],
)
def test_bad_input_is_refused_by_name(table, options, message):
    with pytest.raises(ToroError, match=message):
        from_table(table, **options)


def test_only_tables_need_the_extra(tmp_path):
    full().save(tmp_path / "f.safetensors")
    code = f"""
import sys
sys.modules["narwhals"] = sys.modules["pyarrow"] = None
import toro
frame = toro.TensorFrame.load({str(tmp_path / "f.safetensors")!r})
print(frame, frame.schema, frame[1:].to_tensor().shape)
toro.TensorFrame.from_table({{}})
"""
    result = subprocess.run([sys.executable, "-X", "utf8", "-c", code], capture_output=True, encoding="utf-8")
    assert "blue" in result.stdout and "its `frame` extra" in result.stderr


@pytest.mark.parametrize("make", [dict, pd.DataFrame])
def test_numbers_beside_text_are_read_once_declared(make):
    with pytest.raises(ValueError, match=r"stypes=\{'x': 'numerical'\}"):
        encoded([1.5, "NA"], make=make)
    assert encoded([1.5, "NA", 2, None, NAN, "3"], "numerical", make) == [1.5, None, 2, None, None, 3]
    frame = from_table(make({"x": [1, "1", 1.0, "a", None]}), stypes={"x": "categorical"})
    assert (column(frame, "x"), frame.schema["x"].categories) == ([0, 0, 0, 1, -1], ("1", "a"))
    assert encoded(["a", 1], make=make, schema=frame.schema) == [1, 0]


def test_decimals_may_stand_beside_integers():
    assert encoded([decimal.Decimal("1.5"), 2]) == [1.5, 2]
