"""Files that format version 1 wrote open in every release."""

import collections
import json
import math
import pathlib
import shutil
import zipfile
import zlib

import numpy as np
import pytest
import torch

import toro
from tests.storage.support import same

V1 = pathlib.Path(__file__).parents[1] / "fixtures" / "v1"

WEIGHT = torch.tensor([[0.0, 0.5, 1.0], [1.5, 2.0, 2.5]])
FLAT = {"weight": WEIGHT, "steps": torch.tensor(7)}
NESTED = {
    "encoder": {"weight": WEIGHT, "mask": torch.tensor([True, False])},
    "encoder.weight": torch.tensor([-1, 1], dtype=torch.int8),
    "tied": WEIGHT,
    "__metadata__": torch.zeros(0, 2, dtype=torch.float16),
    3: [torch.tensor(1 + 2j), (None, True, "é", math.inf), collections.Counter({4: 1})],
}
METADATA = {"about": "format version 1"}


@pytest.mark.parametrize("name", ["flat.safetensors", "flat.pt", "flat.npz"])
def test_flat_files(name):
    assert same(toro.load(V1 / name), FLAT)
    found = toro.inspect(V1 / name)
    assert (found.metadata, found.checksums) == ({}, True)


@pytest.mark.parametrize("name", ["nested.safetensors", "nested.pt", "nested.npz", "shards", "torch_shards"])
def test_nesting_ties_and_metadata(name):
    loaded = toro.load(V1 / name)
    assert same(loaded, NESTED)
    assert loaded["tied"] is loaded["encoder"]["weight"]
    found = toro.inspect(V1 / name)
    assert (found.metadata, found.checksums) == (METADATA, True)


@pytest.mark.parametrize("name", ["tensor.npy", "tensor.pt", "tensor.safetensors"])
def test_one_tensor(name):
    assert same(toro.Tensor.load(V1 / name), WEIGHT)


@pytest.mark.parametrize("name", ["checkpoint.pt", "checkpoint.safetensors"])
def test_checkpoint(name):
    """It was saved after one step with a gradient of ones, and then `torch.manual_seed(5)`."""
    model = torch.nn.Linear(3, 2, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    assert toro.load_checkpoint(V1 / name, model, optimizer, scheduler) == {"epoch": 1}
    assert same(model.weight, WEIGHT - 0.25)
    assert same(optimizer.state[model.weight]["momentum_buffer"], torch.ones(2, 3))
    assert (optimizer.param_groups[0]["lr"], scheduler.last_epoch) == (0.125, 1)
    assert same(torch.rand(2), torch.rand(2, generator=torch.Generator().manual_seed(5)))


def test_a_note_that_a_later_release_adds_to_version_1_is_passed_over(tmp_path):
    path = shutil.copy(V1 / "flat.npz", tmp_path)
    text = json.dumps({"toro.version": "1", "toro.later": "x", **METADATA})
    with zipfile.ZipFile(path, "a") as archive, archive.open("__toro__.json.npy", "w") as member:
        np.save(member, np.frombuffer(text.encode(), np.uint8))
    assert same(toro.load(path), FLAT)
    assert toro.inspect(path).metadata == METADATA


def test_the_checksums_are_as_the_manual_specifies_them(tmp_path):
    toro.save(NESTED, tmp_path / "model.safetensors", max_shard_size=30)
    for folder in (V1 / "shards", tmp_path):
        index = json.loads((folder / "model.safetensors.index.json").read_text())
        notes = index["metadata"]
        covered = json.dumps([notes["toro.id"], notes["toro.layout"], *index["weight_map"]])
        assert notes["toro.header_crc32"] == f"{zlib.crc32(covered.encode()):08x}"
        for shard in set(index["weight_map"].values()):
            content = (folder / shard).read_bytes()
            end = 8 + int.from_bytes(content[:8], "little")
            text, data = content[8:end], content[end:]
            assert text[:46] == b'{"__metadata__":{"toro.header_crc32":"%08x' % zlib.crc32(text[46:])
            header = json.loads(text)
            sums = header.pop("__metadata__")["toro.crc32"]
            assert sums == "".join(
                f"{zlib.crc32(data[slice(*e['data_offsets'])]):08x}" for e in header.values()
            )
