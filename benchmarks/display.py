"""Looking at ten million floats: toro's `repr` and HTML beside lovely-tensors' summary."""

import torch
from lovely_tensors import lovely

from benchmarks.timing import interleaved, print_table
from toro import Tensor


def row(title, raw):
    x = Tensor(raw)
    contenders = {"repr": x.__repr__, "lovely": lambda: repr(lovely(raw)), "html": x._repr_html_}
    seconds = interleaved(contenders, rounds=12)
    ratios = [seconds["repr"] / seconds["lovely"], seconds["html"] / seconds["repr"]]
    times = [f"{seconds[label] * 1e3:.0f}" for label in ("lovely", "repr", "html")]
    return [title, *times, *(f"{ratio:.2f}" for ratio in ratios), f"{len(x._repr_html_()) / 1e3:.0f}"]


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    values = torch.randn(10_000_000)
    spoilt = values.index_fill(0, torch.tensor(7_654_321), torch.nan)
    cases = {
        "`[10000000]`": values,
        "`[2500, 4000]`": values.view(2500, 4000),
        "`[10, 16, 250, 250]`": values.view(10, 16, 250, 250),
        "`[2500, 4000]` with a NaN": spoilt.view(2500, 4000),
    }
    header = [
        "Shape",
        "lovely-tensors, ms",
        "`repr`, ms",
        "HTML, ms",
        "`repr` ÷ lovely",
        "HTML ÷ `repr`",
        "HTML, kB",
    ]
    print_table(header, [row(title, raw) for title, raw in cases.items()])
