"""Saving and loading frames."""

import datetime
import io
import json
import pathlib
import random

import pytest
import safetensors.torch
import torch

import toro
from tests.frame.support import TABLE, by_hand, column, full
from tests.storage.support import flip_inside, lowered_limit, posix_only
from toro import F64, FormatError, TensorFrame

V1 = pathlib.Path(__file__).parents[1] / "fixtures" / "frame" / "v1.safetensors"
ODD = {"__metadata__": ["é\n", "\0"], "a.b": [0.5, float("inf")], "y": [True, None], "t": [7, -1]}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "frame.safetensors"


@pytest.mark.parametrize(
    "make",
    [
        full,
        by_hand,
        lambda: full()[1:3],
        lambda: full()[:0],
        lambda: full().select(["tags", "colour"]),
        lambda: TensorFrame({}, {}, num_rows=3),
        lambda: TensorFrame.from_table({"size": [1]}, schema=full().select("size").schema),
        lambda: TensorFrame.from_table(ODD, "t", {"a.b": "categorical"}, dtype=F64),
        lambda: TensorFrame(
            {"numerical": torch.ones(2, 1, dtype=torch.bfloat16)}, {"numerical": ["x"]}, torch.eye(2)
        ),
    ],
)
def test_a_round_trip_is_exact(make, path):
    frame = make()
    assert frame.save(path) is frame
    for source in (path, io.BytesIO(path.read_bytes())):
        loaded = TensorFrame.load(source)
        assert (
            loaded.equal(frame)
            and loaded.schema == frame.schema
            and list(loaded.schema) == list(frame.schema)
        )
    assert TensorFrame.load(path, device="meta").device == (frame.device and torch.device("meta"))


def test_the_file_opens_without_toro(path):
    full().save(path)
    assert safetensors.torch.load_file(path)["categorical"].tolist() == [[1], [0], [-1], [1]]
    with safetensors.safe_open(path, "pt") as file:
        assert json.loads(file.metadata()["tensor_frame"])["columns"][1]["categories"] == ["blue", "red"]


def test_version_1_opens():
    frame = TensorFrame.load(V1)
    assert frame.to_table("dict") == TABLE | {
        "price": [1.5, 2000.0, None, 4.0],
        "level": ["low", "high", "low", None],
        "day": [datetime.date(2024, 12, 25), datetime.date(2024, 2, 1), None, None],
        "label": [7, 2, 2, 7],
    }
    assert frame.y.tolist() == [7, 2, 2, 7] and column(frame, "level") == [0, 2, 0, -1]
    assert frame.to_tensor()[:, 0].tolist() == pytest.approx([-(1.5**0.5), 0, 1.5**0.5, 0])
    later = TensorFrame.from_table(
        {"price": ["3,5 €"], "day": ["03/04/2025"]}, schema=frame[["price", "day"]].schema
    )
    assert later.to_table() == {"price": [3.5], "day": [datetime.date(2025, 4, 3)]}
    assert type(frame.to_table()).__module__.startswith("pandas")


@posix_only
def test_a_failed_save_keeps_the_old_file(path):
    full().save(path)
    with lowered_limit("RLIMIT_FSIZE", 10_000), pytest.raises(OSError, match=r"frame\.safetensors"):
        by_hand(1000).save(path)
    assert TensorFrame.load(path).equal(full()) and list(path.parent.iterdir()) == [path]


def test_a_refused_save_writes_nothing(path):
    broken = full()
    broken.y = broken.y[:2]
    for frame, name, message in (
        (full(), "frame.pt", "ends in .safetensors"),
        (broken, path.name, "numbers of rows differ"),
        (full().to("meta"), path.name, "meta"),
    ):
        with pytest.raises(ValueError, match=message):
            frame.save(path.with_name(name))
    assert list(path.parent.iterdir()) == []


def test_a_flipped_bit_names_the_file_and_the_tensor(path):
    frame = by_hand().save(path)
    flip_inside(path, frame.feat_dict["numerical"])
    with pytest.raises(FormatError, match=r"frame\.safetensors is damaged.*'numerical'"):
        TensorFrame.load(path)


def test_any_damage_to_data_or_schema_is_found():
    data, draw = V1.read_bytes(), random.Random(0)
    for _ in range(300):
        at = draw.randrange(len(data))
        flipped = data[:at] + bytes([data[at] ^ 1 << draw.randrange(8)]) + data[at + 1 :]
        with pytest.raises(FormatError):
            TensorFrame.load(io.BytesIO(draw.choice([flipped, flipped, data[:at]])))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version":1', '"version":2', "version 2.*Upgrade toro"),
        ('"version":1', '"version":', "schema is unreadable"),
        ('"rows":4', '"rows":5', "does not match"),
        ('"target":"label"', '"target":"other"', "does not match"),
        ('"stype":"embedding"', '"stype":"numerical"', "does not match"),
        ('"name":"label","stype":"categorical"', '"name":"label","stype":"numerical"', "does not match"),
        ('["blue","red"]', '["blue"]', "does not match"),
        ("[1996.5,", "[", "does not match"),
    ],
)
def test_a_schema_that_does_not_fit_is_refused(path, old, new, message):
    full().save(path)
    toro.save(
        toro.load(path), path, {"tensor_frame": toro.inspect(path).metadata["tensor_frame"].replace(old, new)}
    )
    with pytest.raises(FormatError, match=message):
        TensorFrame.load(path)


def test_weights_are_no_frame(path):
    toro.save({"w": torch.ones(1)}, path)
    with pytest.raises(FormatError, match=r"no TensorFrame. Open it with toro\.load"):
        TensorFrame.load(path)
