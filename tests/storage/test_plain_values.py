"""What checkpoints hold beside their tensors, and what other programs make of toro's notes."""

import collections

import numpy as np
import pytest
import torch

import toro
from tests.storage.support import MAPPING_FORMATS, same


@pytest.mark.parametrize("suffix", MAPPING_FORMATS)
def test_numpy_scalars_and_sizes_come_back_as_they_were(tmp_path, suffix):
    values = {"lr": np.cos(0.1), "small": np.float16(0.1), "flag": np.True_, "shape": torch.Size([2, 3])}
    values["milestones"] = collections.Counter(np.array([3, 12]))
    toro.save({"w": torch.ones(1), **values}, tmp_path / f"c{suffix}")
    loaded = toro.load(tmp_path / f"c{suffix}")
    assert [repr(loaded[name]) for name in values] == list(map(repr, values.values()))


@pytest.mark.parametrize("factory", [list, int, float, dict, None])
def test_a_defaultdict_opens_as_a_dict(tmp_path, factory):
    history = collections.defaultdict(factory, loss=[0.5])
    torch.save({"w": torch.ones(1), "history": history}, tmp_path / "c.pt")
    assert same(toro.load(tmp_path / "c.pt"), {"w": torch.ones(1), "history": {"loss": [0.5]}})


def test_numpy_sees_only_arrays_and_can_save_them_again(tmp_path):
    tree = {"layer": {"w": torch.ones(2)}}
    toro.save(tree, tmp_path / "a.npz", {"about": "two\nlines"})
    with np.load(tmp_path / "a.npz") as arrays:
        assert all(isinstance(array, np.ndarray) for array in arrays.values())
        np.savez(tmp_path / "b.npz", **arrays)
    assert same(toro.load(tmp_path / "b.npz"), tree)
    assert toro.inspect(tmp_path / "b.npz").metadata == {"about": "two\nlines"}


def test_a_trainers_arguments_are_not_taken_for_weights(tmp_path):
    torch.save({"w": torch.ones(1)}, tmp_path / "adapter_model.bin")
    torch.save({"epochs": 3}, tmp_path / "training_args.bin")
    assert list(toro.load(tmp_path)) == ["w"]


def test_a_failed_load_prints_plainly(tmp_path):
    toro.save({"w": torch.ones(1)}, tmp_path / "a.pt")
    with pytest.raises(KeyError) as caught:
        toro.load(tmp_path / "a.pt", keys=["b"])
    assert str(caught.value).startswith(str(tmp_path))
