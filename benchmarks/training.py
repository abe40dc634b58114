"""A tiny `toro.Module` and `toro.batches`, each beside idiomatic torch."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import toro
from benchmarks.timing import interleaved, print_table
from toro import Tensor

BATCH = 64


class Layer(toro.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = Tensor.randn(outputs, inputs).mul(inputs**-0.5).with_grad()
        self.bias = Tensor.zeros(outputs).with_grad()

    def forward(self, x):
        return x.linear(self.weight, self.bias).relu()


class TorchLayer(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.bias = nn.Parameter(torch.empty(outputs))

    def forward(self, x):
        return F.linear(x, self.weight, self.bias).relu()


def row(label, theirs, ours, **options):
    seconds = interleaved({"torch": theirs, "toro": ours}, **options)
    figures = [f"{1e6 * value:,.1f} µs" for value in seconds.values()]
    return label, *figures, f"{seconds['toro'] / seconds['torch']:.3g}×"


def tiny_module():
    ours, theirs, x = Layer(8, 8), TorchLayer(8, 8), Tensor.randn(4, 8)
    theirs.load_state_dict(ours.state_dict())
    assert ours(x).equal(theirs(x.raw))
    names = {"ours": ours, "theirs": theirs, "x": x, "raw": x.raw}
    yield row("A tiny module's forward pass", "theirs(raw)", "ours(x)", names=names)
    with torch.no_grad():
        yield row("The same, without gradients", "theirs(raw)", "ours(x)", names=names)
    yield row(
        "The same, with backward", "theirs(raw).sum().backward()", "ours(x).sum().backward()", names=names
    )


def digits():
    table = load_digits()
    images, labels = torch.tensor(table.data / 16).float(), torch.tensor(table.target)
    loader = DataLoader(TensorDataset(images, labels), BATCH, shuffle=True)
    data = toro.batches((images, labels), BATCH, shuffle=True)
    yield row("The batches of an epoch, against `DataLoader`", lambda: list(loader), lambda: list(data))


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print_table(["Task", "torch", "toro", "Ratio"], [*tiny_module(), *digits()])
