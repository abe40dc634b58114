"""What a contract costs, beside a torch addition and beside jaxtyping, and `entries` beside `tolist`."""

import hashlib
from typing import Annotated

import torch
from beartype import beartype
from jaxtyping import Float, jaxtyped

from benchmarks.timing import interleaved, print_table
from toro import F32, Shape, Tensor, checked


def bare(x, w):
    return x


def by_hand(x, w):
    (b, d), (rows, columns) = x.shape, w.shape
    if rows != d or columns != d or not x.is_floating_point() or not w.is_floating_point():
        raise ValueError
    result = bare(x, w)
    if result.shape != (b, d) or not result.is_floating_point():
        raise ValueError
    return result


Rows = Annotated[Tensor, Shape("b", "d", dtype="float")]
Square = Annotated[Tensor, Shape("d", "d", dtype="float")]
TheirRows, TheirSquare = Float[torch.Tensor, "b d"], Float[torch.Tensor, "d d"]


@checked
def ours(x: Rows, w: Square) -> Rows:
    return x


@jaxtyped(typechecker=beartype)
def theirs(x: TheirRows, w: TheirSquare) -> TheirRows:
    return x


def report_expect(names):
    calls = [
        "x.expect(4, 4)",
        "x.expect([4, 4])",
        "x.expect(x.shape)",
        'x.expect("b", "d")',
        'x.expect("b", 4, ..., dtype=F32)',
    ]
    calls += ['x.expect("b", "d", d=4)', 'x.expect("b", "2*d")']
    rows = []
    for code in calls:
        seconds = interleaved({"add": "raw + raw", "expect": code}, names=names, rounds=60)
        rows.append(
            [f"`{code}`", f"{seconds['expect'] * 1e6:.2f}", f"{seconds['expect'] / seconds['add']:.2f}"]
        )
    print_table(["Call", "µs", "× a 4×4 torch addition"], rows)


def report_checked(names):
    calls = {
        "jaxtyping with beartype": "theirs(raw, raw)",
        "`@toro.checked`": "ours(x, x)",
        "Written by hand": "by_hand(raw, raw)",
    }
    seconds = interleaved(calls, names=names, rounds=60)
    peer = seconds["jaxtyping with beartype"]
    rows = [[label, f"{time * 1e6:.2f}", f"{peer / time:.1f}"] for label, time in seconds.items()]
    print_table(["Two arguments and a result", "µs a call", "× cheaper than jaxtyping"], rows)


def report_walks():
    raw = torch.randn(1000, 1000)
    rows = []
    for label, view in {"Row-major": raw, "Transposed": raw.T, "Every other column": raw[:, ::2]}.items():
        x = Tensor(view)
        seconds = interleaved(
            {
                "tolist": view.tolist,
                "entries": lambda x=x: list(x.entries()),
                "sha256": lambda view=view: hashlib.sha256(view.contiguous().numpy()).hexdigest(),
                "fingerprint": x.fingerprint,
            },
            rounds=24,
        )
        ratios = seconds["entries"] / seconds["tolist"], seconds["fingerprint"] / seconds["sha256"]
        rows.append([label, *(f"{ratio:.2f}" for ratio in ratios)])
    print_table(
        ["1000×1000 floats", "`list(entries())` × `tolist()`", "`fingerprint()` × plain SHA-256"], rows
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    plain = torch.randn(4, 4)
    operands = globals() | {"raw": plain, "x": Tensor(plain), "F32": F32}
    report_expect(operands)
    report_checked(operands)
    report_walks()
