"""What a symbolic graph costs: a repeated run beside the same eager chain, and building at growing lengths."""

import itertools
import time

import torch

import toro
from benchmarks.timing import interleaved, print_table
from toro import F32, Tensor


def chain(x, w, count=50):
    """`count` operations, on torch tensors or on Tensors."""
    for _ in range(count // 5):
        x = (x * w + 0.5).relu().sub(w).abs()
    return x


def repeated(size):
    values, w = torch.rand(size, size), torch.rand(size, size)
    wrapped, weights = Tensor(values), Tensor(w)
    x = toro.placeholder(F32, [size, size])
    y = chain(x, weights)
    graph = toro.Graph([x], y)
    torch.testing.assert_close(toro.run(y, {x: wrapped}).raw, chain(values, w))
    contenders = {
        "toro": lambda: chain(wrapped, weights),
        "torch": lambda: chain(values, w),
        "run": lambda: toro.run(y, feeds={x: wrapped}),
        "Graph": lambda: graph(wrapped),
    }
    seconds = interleaved(contenders, rounds=240)
    ratios = [
        seconds["run"] / seconds["toro"],
        seconds["run"] / seconds["torch"],
        seconds["Graph"] / seconds["toro"],
    ]
    return [f"{size}×{size}", f"{seconds['toro'] * 1e6:.0f}", *(f"{ratio:.2f}" for ratio in ratios)]


def growing(count):
    """Microseconds for each operation: to build it, in the first run, which plans, and in a later run."""
    x, values = toro.placeholder(F32, [None, 4]), Tensor.rand(4, 4)
    marks = [time.perf_counter()]
    y = chain(x, values[0], count)
    for _ in range(2):
        marks.append(time.perf_counter())
        toro.run(y, {x: values})
    marks.append(time.perf_counter())
    return [f"{count:,}", *(f"{(b - a) / count * 1e6:.1f}" for a, b in itertools.pairwise(marks))]


if __name__ == "__main__":
    torch.set_num_threads(1)
    print_table(
        [
            "50 operations",
            "Eager chain, µs",
            "`run` against it",
            "`run` against plain torch",
            "`Graph` against the chain",
        ],
        [repeated(64), repeated(4)],
    )
    growing(5)  # the imports
    print_table(
        ["Operations", "Build, µs each", "First run", "Later runs"], map(growing, (1_000, 10_000, 100_000))
    )
