import pytest
import torch

import toro
from tests.storage.support import MAPPING_FORMATS, weights

W = torch.zeros(30, 10, dtype=torch.float16)
TREE = {"enc": {"w": W, "n": torch.tensor(1)}, "out": W, "step": 3}


@pytest.mark.parametrize(("suffix", "shard"), [*((s, None) for s in MAPPING_FORMATS), (".safetensors", 100)])
def test_names_shapes_dtypes_sizes_and_metadata(tmp_path, suffix, shard):
    toro.save(TREE, tmp_path / f"w{suffix}", {"by": "a test"}, shard)
    found = toro.inspect(tmp_path / f"w{suffix}")
    assert [(name, t.shape, t.dtype, t.nbytes, t.tied_to) for name, t in found.tensors.items()] == [
        ("enc.w", (30, 10), torch.float16, 600, None),
        ("enc.n", (), torch.int64, 8, None),
        ("out", (30, 10), torch.float16, 600, "enc.w"),
    ]
    assert (found.format, found.nbytes, found.checksums) == (suffix[1:], 608, True)
    assert (found.metadata, found.others, len(found.files)) == (
        {"by": "a test"},
        {"step": "int"},
        2 if shard else 1,
    )


def test_it_prints_as_a_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    toro.save(TREE, "w.safetensors", {"by": "\x1b[2Ja test"})
    assert repr(toro.inspect("w.safetensors")).splitlines() == [
        "w.safetensors: safetensors, with checksums",
        "3 tensors, 301 values, 608 B",
        "  enc.w  f16[30, 10]  600 B",
        "  enc.n  i64[]        8 B",
        "  out    f16[30, 10]         tied to enc.w",
        "  step   int",
        "metadata:",
        r"  by: \x1b[2Ja test",
    ]


def test_a_long_table_is_cut_unless_it_is_printed(tmp_path):
    toro.save(weights(0, count=100, size=1), tmp_path / "w.pt")
    found = toro.inspect(tmp_path / "w.pt")
    assert "and 80 more" in repr(found)
    assert "w99" in str(found)
