"""A tiny `toro.Module`, `toro.batches` and an epoch of the digits demo, each beside idiomatic torch."""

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


class Reader(toro.Module):
    """The network of the digits demo."""

    def __init__(self, width=64):
        super().__init__()
        self.weight = Tensor.randn(width, 64).mul(64**-0.5).with_grad()
        self.bias = Tensor.zeros(width).with_grad()
        self.out = nn.Linear(width, 10)

    def forward(self, x):
        return x.linear(self.weight, self.bias).relu().through(self.out)


class TorchReader(TorchLayer):
    def __init__(self, width=64):
        super().__init__(64, width)
        self.out = nn.Linear(width, 10)

    def forward(self, x):
        return self.out(F.linear(x, self.weight, self.bias).relu())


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
    yield row("The same, with backward", "theirs(raw).sum().backward()", "ours(x).sum().backward()", names=names)


def digits():
    table = load_digits()
    images, labels = torch.tensor(table.data / 16).float(), torch.tensor(table.target)
    loader = DataLoader(TensorDataset(images, labels), BATCH, shuffle=True)
    data = toro.batches((images, labels), BATCH, shuffle=True)
    yield row("The batches of an epoch, against `DataLoader`", lambda: list(loader), lambda: list(data))

    ours, theirs = Reader(), TorchReader()
    theirs.load_state_dict(ours.state_dict())
    our_optimizer, their_optimizer = (torch.optim.AdamW(m.parameters(), lr=0.01) for m in (ours, theirs))

    def our_epoch():
        for x, y in data:
            ours(x).cross_entropy(y).minimize(our_optimizer, clip=1.0)

    def their_epoch(batches):
        for x, y in batches:
            their_optimizer.zero_grad()
            F.cross_entropy(theirs(x), y).backward()
            nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
            their_optimizer.step()

    def indexed():
        return ((images[rows], labels[rows]) for rows in torch.randperm(len(images)).split(BATCH))

    yield row("An epoch of the digits demo, against `DataLoader`", lambda: their_epoch(loader), our_epoch)
    yield row("The same, against indexing by hand", lambda: their_epoch(indexed()), our_epoch)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print_table(["Task", "torch", "toro", "Ratio"], [*tiny_module(), *digits()])
