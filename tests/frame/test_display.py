"""Frames and schemas in a terminal and in a notebook."""

import re

from tests.frame.support import by_hand, full
from toro import TensorFrame


def grid(text):
    return [re.split(r"\s{2,}", line.strip()) for line in text.splitlines()]


def test_a_frame_shows_its_decoded_values():
    assert grid(repr(full()[:3])) == [
        ["size", "colour", "when", "vector", "tags", "steps", "label (y)"],
        [
            "numerical",
            "categorical",
            "timestamp",
            "embedding",
            "multicategorical",
            "sequence_numerical",
            "categorical",
        ],
        ["0", "1.5", "red", "2024-02-29 13:05:09", "[1, 2]", "[b, a]", "[1]", "no"],
        ["1", "–", "blue", "–", "[3, 4]", "[]", "–", "yes"],
        ["2", "4.5", "–", "1969-12-31 23:59:59", "–", "–", "[2, 3, 6]", "yes"],
        ["TensorFrame: 3 rows, 6 features and a target, on cpu"],
    ]


def test_a_large_frame_shows_its_corners():
    lines = grid(repr(TensorFrame.from_table({f"c{i}": range(i, 5000 + i) for i in range(100)})))
    assert lines[0] == ["c0", "c1", "c2", "c3", "c4", "…", "c95", "c96", "c97", "c98", "c99"]
    assert [line[0] for line in lines[2:-1]] == [*"01234…", "4995", "4996", "4997", "4998", "4999"]
    assert lines[-2][-1] == "5098"


def test_long_cells_are_cut():
    line = grid(repr(TensorFrame.from_table({"a": ["x" * 99], "b": [list(range(99))]})))[2]
    assert line == ["0", "x" * 27 + "…", "[0, 1, 2, …]"]


def test_names_and_values_are_escaped():
    tf = TensorFrame.from_table({"<b>\x1b[2J": ["<script>\n"], "tags": [["<i>\x07"]]})
    for shown in (tf, tf.schema):
        page, text = shown._repr_html_(), repr(shown)
        assert (
            set(re.findall(r"</?(\w+)", page)) == {"div", "table", "tr", "th", "td", "p"}
            and "&lt;script&gt;" in page
        )
        assert text.replace("\n", "").isprintable() and r"<b>\x1b[2J" in text and r"<script>\n" in text


def test_frames_without_values_show_what_they_have():
    assert repr(TensorFrame({}, {})).strip() == "TensorFrame: 0 rows, 0 features"
    assert grid(repr(full().to("meta")))[2:] == [["TensorFrame: 4 rows, 6 features and a target, on meta"]]


def test_a_schema_shows_a_line_for_each_column():
    assert grid(repr(full().schema))[1:5] == [
        ["size", "numerical", "1", "3", "1.22474", "1.5 to 4.5"],
        ["colour", "categorical", "1", "2: [blue, red]"],
        ["when", "timestamp", "2", "naive"],
        ["vector", "embedding", "1", "2 wide"],
    ]
    assert ["c1", "categorical", "0", "5 codes"] in grid(repr(by_hand().schema))
