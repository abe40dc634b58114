"""Files that format version 1 wrote open in every release."""

import collections
import math
import pathlib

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
