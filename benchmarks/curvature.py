"""The Hessian's top eigenvalues beside curvlinops with scipy, and the Laplacian beside a Hessian's trace."""

import copy

import numpy as np
import torch
from curvlinops import HessianLinearOperator
from scipy.sparse.linalg import eigsh
from sklearn.datasets import load_digits
from torch import func, nn

import toro
from benchmarks.timing import interleaved, print_table

K = 5
POINTS = 256


def trained_network(x, y):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(50):
        toro.wrap(model(x)).cross_entropy(y).minimize(optimizer)
    return model


def with_toro(model, data):
    apply, params = toro.functional(model)
    operator = toro.hessian_operator(lambda p, x, y: apply(p, x).cross_entropy(y), params, data)
    return operator.eigh(K)[0].to_numpy()


def with_curvlinops(model, data, tol):
    """The peer at its quickest: without its check for determinism, though toro makes its own."""
    params = list(model.parameters())
    operator = HessianLinearOperator(model, nn.CrossEntropyLoss(), params, data, check_deterministic=False)
    start = np.random.default_rng(0).standard_normal(operator.shape[0])
    dtype = params[0].detach().numpy().dtype
    return eigsh(operator.to_scipy(dtype), K, which="LA", tol=tol, v0=start.astype(dtype))[0][::-1]


def eigenvalues():
    digits = load_digits()
    x, y = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)
    model = trained_network(x, y)
    exact = with_curvlinops(copy.deepcopy(model).double(), [(x.double(), y)], 1e-6)

    def error(values):
        return np.abs(values / exact - 1).max()

    def row(size):
        data = list(zip(x.split(size), y.split(size), strict=True))
        ours = error(with_toro(model, data))
        # The loosest tolerance at which the peer is as accurate, down to the rounding of float32.
        for tol in (1e-2, 1e-3, 1e-4):
            if (theirs := error(with_curvlinops(model, data, tol))) <= max(ours, 1e-6):
                break
        contenders = {
            "theirs": lambda: with_curvlinops(model, data, tol),
            "ours": lambda: with_toro(model, data),
        }
        seconds = interleaved(contenders, rounds=4 if len(data) == 1 else 2)
        label = f"{len(data)} batches of {size}" if len(data) > 1 else f"one batch of {size:,}"
        return [label, f"{theirs:.0e}", f"{ours:.0e}", *timed(seconds)]

    count = sum(p.numel() for p in model.parameters())
    title = f"Top {K} of {count:,} eigenvalues"
    print_table(
        [title, "curvlinops' error", "toro's error", "curvlinops, ms", "toro"], map(row, [len(x), 256])
    )


def laplacian_row(dimensions):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(dimensions, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)
    )
    points = torch.randn(POINTS, dimensions)

    def theirs():
        return func.vmap(lambda x: func.hessian(lambda x: model(x)[0])(x).trace())(points)

    def ours():
        return toro.vmap(toro.laplacian(lambda x: x.through(model)[0]))(points)

    torch.testing.assert_close(ours().raw, theirs())
    seconds = interleaved({"theirs": theirs, "ours": ours}, rounds=20)
    return [f"{dimensions} dimensions", *timed(seconds)]


def timed(seconds):
    ratio = seconds["ours"] / seconds["theirs"]
    return [f"{seconds['theirs'] * 1e3:.1f}", f"{ratio:.2f}×"]


def main():
    torch.set_num_threads(1)
    title = f"Laplacian at {POINTS} points"
    print_table([title, "trace of torch.func.hessian, ms", "toro"], map(laplacian_row, [2, 50]))
    eigenvalues()


if __name__ == "__main__":
    main()
