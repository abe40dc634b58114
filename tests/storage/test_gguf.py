"""GGUF files, read through the gguf package."""

import io
import sys

import numpy as np
import pytest
import torch

import toro
from tests.storage.support import same
from toro import FormatError

gguf = pytest.importorskip("gguf")

KINDS = gguf.GGMLQuantizationType
VALUES = np.linspace(-1, 1, 3 * 64, dtype=np.float32).reshape(3, 64)


def write(path, parts=None):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(2)
    writer.add_token_list(["a", "é"])
    if parts:
        writer.add_uint16("split.count", parts)
    writer.add_tensor("norm.weight", VALUES[0])
    writer.add_tensor("ids", np.arange(3, dtype=np.int32))
    for name in ("F16", "BF16", "Q8_0", "Q4_0"):
        writer.add_tensor(name, gguf.quantize(VALUES, KINDS[name]), raw_dtype=KINDS[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_tensors_come_dequantised_under_their_own_names(tmp_path):
    path, values = write(tmp_path / "m.gguf"), torch.from_numpy(VALUES)
    expected = {"norm.weight": values[0], "ids": torch.arange(3, dtype=torch.int32)}
    expected |= {"F16": values.half(), "BF16": values.bfloat16()}
    for name in ("Q8_0", "Q4_0"):
        expected[name] = torch.from_numpy(gguf.dequantize(gguf.quantize(VALUES, KINDS[name]), KINDS[name]))
    for source in (path, tmp_path, io.BytesIO(path.read_bytes())):
        assert same(toro.load(source), expected)
    assert (expected["Q8_0"] - values).abs().max() < 0.01


def test_inspect_gives_shapes_and_metadata(tmp_path):
    found = toro.inspect(write(tmp_path / "m.gguf"))
    assert (found.format, found.tensors["Q4_0"].shape) == ("gguf", (3, 64))
    assert found.metadata == {
        "general.architecture": "llama",
        "llama.block_count": "2",
        "tokenizer.ggml.tokens": '["a", "é"]',
    }


def test_a_truncated_file_is_called_that(tmp_path):
    data = write(tmp_path / "m.gguf").read_bytes()
    for size in range(10, len(data) - 32, 97):
        with pytest.raises(FormatError, match="truncated"):
            toro.load(io.BytesIO(data[:size]))


def test_what_toro_cannot_do_is_named(tmp_path, monkeypatch):
    with pytest.raises(FormatError, match="one of the 3 parts"):
        toro.load(write(tmp_path / "m.gguf", parts=3))
    with pytest.raises(FormatError, match="suffix"):
        toro.save(torch.ones(1), tmp_path / "w.gguf")
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(ImportError, match="`gguf` extra"):
        toro.load(tmp_path / "m.gguf")
