"""The digits network of the notebook, trained data-parallel."""

import pytest
import torch
import torch.nn.functional as F

import toro
from tests.distributed.ranks import launch
from toro import Tensor

EPOCHS, BATCH = 3, 64


def _start():
    shapes = {"w1": (64, 64), "b1": (64,), "w2": (10, 64), "b2": (10,)}
    return {name: torch.randn(shape, dtype=torch.float64) / 8 for name, shape in shapes.items()}


def _train_in_parallel(folder):
    data = toro.load(folder / "start.pt")
    w = {name: tensor.replicate().with_grad() for name, tensor in data["weights"].items()}
    optimizer = torch.optim.AdamW(toro.parameters(w), lr=0.01)
    for batch in data["batches"]:
        hidden = data["images"][batch].shard(0).linear(w["w1"], w["b1"]).relu()
        assert len(hidden.raw.to_local()) < len(batch)
        loss = hidden.linear(w["w2"], w["b2"]).cross_entropy(data["labels"][batch].shard(0), reduction="sum")
        loss.div(len(batch)).minimize(optimizer)
    toro.save(
        {name: tensor.unshard() for name, tensor in w.items()}, folder / f"{torch.distributed.get_rank()}.pt"
    )


def test_two_ranks_reach_the_weights_of_one_process(tmp_path):
    digits = pytest.importorskip("sklearn.datasets").load_digits()
    images, labels = torch.tensor(digits.data) / 16, torch.tensor(digits.target)
    # Each epoch ends in a batch of five, which the ranks cannot share evenly.
    batches = [batch for _ in range(EPOCHS) for batch in torch.randperm(len(images)).split(BATCH)]
    w = _start()
    toro.save({"weights": w, "images": images, "labels": labels, "batches": batches}, tmp_path / "start.pt")

    def network(x):
        return F.linear(F.linear(x, w["w1"], w["b1"]).relu(), w["w2"], w["b2"])

    optimizer = torch.optim.AdamW([tensor.requires_grad_() for tensor in w.values()], lr=0.01)
    for batch in batches:
        optimizer.zero_grad()
        F.cross_entropy(network(images[batch]), labels[batch]).backward()
        optimizer.step()
    assert Tensor(network(images)).accuracy(labels).item() > 0.9

    launch(2, _train_in_parallel, tmp_path)
    for rank in (0, 1):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), w, rtol=0, atol=1e-10)
