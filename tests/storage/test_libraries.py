"""toro reads a file as the format's own library does."""

import io
import json
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

import toro
from tests.storage.support import raw_safetensors, same
from toro import FormatError, Tensor

BYTE = {"w": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}}


@pytest.mark.parametrize("padding", [b" ", b"\n\t ", b" " * 1000])
def test_a_safetensors_header_may_start_with_spaces(padding):
    header = padding + json.dumps(BYTE).encode()
    content = len(header).to_bytes(8, "little") + header + b"\7"
    assert same(toro.load(io.BytesIO(content)), safetensors.torch.load(content))


def test_a_dtype_that_torch_lacks_blocks_only_its_own_tensor():
    six = {"six": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [1, 4]}}
    file = io.BytesIO(raw_safetensors(BYTE | six, b"\7abc"))
    assert toro.load(file, keys=["w"])["w"].tolist() == [7]
    assert list(toro.inspect(file).tensors) == ["w"]
    with pytest.raises(FormatError, match=r"'six' in .* is F6_E2M3\[4\].*keys="):
        toro.load(file)


def test_a_file_of_two_np_save_calls_gives_its_first_array(tmp_path):
    with open(tmp_path / "a.npy", "wb") as file:
        np.save(file, np.arange(3))
        np.save(file, np.ones(2))
    assert Tensor.load(tmp_path / "a.npy").tolist() == np.load(tmp_path / "a.npy").tolist()


@pytest.mark.parametrize("rows", [slice(None), slice(1, 3)], ids=["whole", "slice"])
def test_a_pt_file_keeps_channels_last(tmp_path, rows):
    weight = torch.randn(4, 3, 2, 2).to(memory_format=torch.channels_last)[rows]
    toro.save({"w": weight}, tmp_path / "w.pt")
    for loaded in (torch.load(tmp_path / "w.pt")["w"], toro.load(tmp_path / "w.pt")["w"].raw):
        assert torch.equal(loaded, weight)
        assert (loaded.stride(), loaded.untyped_storage().nbytes()) == (weight.stride(), weight.nbytes)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_text_in_an_npz_comes_back_as_text(tmp_path, save):
    path = tmp_path / "a.npz"
    save(path, w=np.ones(2, "f4"), format=b"csr", names=np.array(["a", "é"]), title="one")
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("README", "read me")
    expected = {"w": torch.ones(2), "format": "csr", "names": ["a", "é"], "title": "one", "README": "read me"}
    assert same(toro.load(path), expected)
    assert same(Tensor.load(path), torch.ones(2))
