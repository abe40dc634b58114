"""Three memory-bound chains on 2048×2048: fused by toro, beside eager torch and torch.compile on plain tensors."""

import json
import os
import subprocess
import sys
import tempfile
import time

import torch

import toro
from benchmarks.memory import added_memory
from benchmarks.timing import interleaved, print_table

SIZE, FEATURES = 2048, 8


# Each chain runs as it is on torch tensors and on Tensors.
def elementwise(x, y):
    return x.mul(2).add(y).relu().sub(0.5).abs().mul(y).add(1).sqrt().neg().clamp(min=-2)


def normalisation(x, gain, bias):
    centred = x - x.mean(1, keepdim=True)
    return centred / ((centred * centred).mean(1, keepdim=True) + 1e-5).sqrt() * gain + bias


def distances(a, b):
    return (a[:, None] - b[None]).square().sum(-1).sqrt()


CHAINS = {
    "Ten element-wise steps": (elementwise, [(SIZE, SIZE)] * 2),
    "Normalisation": (normalisation, [(SIZE, SIZE), (SIZE,), (SIZE,)]),
    f"Distances between points in {FEATURES}-d": (distances, [(SIZE, FEATURES)] * 2),
}


def operands(name):
    torch.manual_seed(0)
    chain, shapes = CHAINS[name]
    plain = [torch.rand(shape) for shape in shapes]
    return chain, plain, toro.wrap(plain)


def first_call(name):
    """The seconds that the first call takes in this process, and the peak memory of later ones."""
    chain, plain, wrapped = operands(name)
    start = time.perf_counter()
    fused = toro.compile(chain)
    fused(*wrapped)
    seconds = time.perf_counter() - start
    return seconds, added_memory(lambda: chain(*plain)) / 2**20, added_memory(lambda: fused(*wrapped)) / 2**20


def in_a_new_process(measure, name, **settings):
    """Eager times depend on what malloc has kept from earlier work, so no chain follows another."""
    command = [sys.executable, "-m", "benchmarks.fusion", measure.__name__, name]
    return json.loads(subprocess.check_output(command, env=os.environ | settings))


def compare(name):
    chain, plain, wrapped = operands(name)
    ours, theirs = toro.compile(chain, fullgraph=True), torch.compile(chain, fullgraph=True)
    torch.testing.assert_close(ours(*wrapped).raw, chain(*plain), atol=1e-4, rtol=1e-4)
    # Two pairs, and long rounds: the first call after the eager chain must get its memory back from the system.
    eager = interleaved(
        {"torch": lambda: chain(*plain), "toro": lambda: ours(*wrapped)}, rounds=10, round_seconds=0.6
    )
    fused = interleaved(
        {"torch": lambda: theirs(*plain), "toro": lambda: ours(*wrapped)}, rounds=100, round_seconds=0.02
    )
    return [
        *(f"{eager[label] * 1e3:.1f}" for label in ("torch", "toro")),
        f"**{eager['torch'] / eager['toro']:.1f}×**",
        f"**{fused['toro'] / fused['torch']:.3f}**",
    ]


def main():
    speeds, costs = [], []
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        for name in CHAINS:
            # Memory that malloc keeps from one call would hide the peak of the next.
            runs = [in_a_new_process(first_call, name, MALLOC_MMAP_THRESHOLD_="65536") for _ in range(2)]
            (cold, eager, fused), (warm, _, _) = runs
            costs.append([name, f"{cold:.1f}", f"{warm:.1f}", f"{eager:.0f}", f"{fused:.0f}"])
            speeds.append([name, *in_a_new_process(compare, name)])
    print_table(["Chain", "Eager torch, ms", "Fused, ms", "Faster by", "Time against torch.compile"], speeds)
    print_table(
        ["Chain", "First call, s", "From torch's cache, s", "Peak MiB, eager", "Peak MiB, fused"], costs
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1:]:
        print(json.dumps(globals()[sys.argv[1]](sys.argv[2])))
    else:
        main()
