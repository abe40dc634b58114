"""Filling a model from safetensors: `toro.load_into`, which verifies first, beside `load_state_dict`.

Name cases to run only those: `python -m benchmarks.loading "250 MB"`. The larger needs 5 GB of disk.
"""

import multiprocessing
import sys
import tempfile
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

import toro
from benchmarks.memory import added_memory
from benchmarks.timing import interleaved, print_table

# The number of layers, the shape of each, and the rounds of timing.
CASES = {"250 MB": (16, (1250, 3125), 12), "2.5 GB": (40, (3125, 5000), 3)}


def build(case, device="cpu", dtype=torch.float32):
    count, (rows, columns), _ = CASES[case]
    model = nn.Sequential(*(nn.Linear(columns, rows, False, "meta", dtype) for _ in range(count)))
    if device != "meta":
        for parameter in model.to_empty(device=device).parameters():
            nn.init.ones_(parameter)
    return model


def with_torch(model, path):
    model.load_state_dict(safetensors.torch.load_file(path))


def memory_row(case, whole, sharded):
    count, (rows, columns), _ = CASES[case]
    largest = rows * columns * 4
    model, narrow, empty = build(case), build(case, dtype=torch.bfloat16), build(case, "meta")
    sizes = [
        added_memory(lambda: with_torch(model, whole)),
        added_memory(lambda: toro.load_into(model, whole)),
        added_memory(lambda: toro.load_into(model, sharded)),
        added_memory(lambda: toro.load_into(narrow, whole)),
    ]
    share = added_memory(lambda: toro.load_into(empty, whole, device="cpu")) / (count * largest)
    return [case, *(f"{size / 1e6:,.0f} MB" for size in (largest, *sizes)), f"{share:.2f}×"]


def time_row(case, whole, sharded):
    model = build(case)
    contenders = {
        "torch": lambda: with_torch(model, whole),
        "whole": lambda: toro.load_into(model, whole),
        "sharded": lambda: toro.load_into(model, sharded),
        "meta": lambda: toro.load_into(build(case, "meta"), whole, device="cpu"),
    }
    base, *others = interleaved(contenders, rounds=CASES[case][2]).values()
    return [case, f"{base * 1e3:,.0f} ms", *(f"{seconds / base:.2f}×" for seconds in others)]


def main(cases=CASES):
    times, memory = [], []
    for case in cases:
        with tempfile.TemporaryDirectory() as folder:
            paths = Path(folder, "whole.safetensors"), Path(folder, "sharded.safetensors")
            toro.save(build(case), paths[0])
            toro.save(build(case), paths[1], max_shard_size=paths[0].stat().st_size // 4)
            times.append(time_row(case, *paths))
            # A new process has no freed memory to use again.
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                memory.append(pool.apply(memory_row, (case, *paths)))
    peer = "load_file + load_state_dict"
    print_table(["Time", peer, "load_into", "from shards", "into a meta model"], times)
    columns = ["load_into", "from shards", "cast to bfloat16", "meta model / weights"]
    print_table(["Extra peak memory", "largest tensor", peer, *columns], memory)


if __name__ == "__main__":
    main(sys.argv[1:] or CASES)
