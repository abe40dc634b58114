"""Saving and loading: toro, which verifies, beside torch, safetensors and numpy. All saves are synced.

Name cases to run only those: `python -m benchmarks.storage "2.5 GB"`, which needs 13 GB of disk.
"""

import ctypes
import os
import platform
import sys
import tempfile
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

import toro
from benchmarks.memory import added_memory
from benchmarks.timing import interleaved, print_table

# The number of tensors, the shape of each, and the rounds of timing.
CASES = {
    "256 MB": (16, (2000, 2000), 6),
    "2,000 small": (2_000, (32, 32), 6),
    "2.5 GB": (40, (3125, 5000), 4),
    "20,000 small": (20_000, (32, 32), 4),
}
PEERS = {
    ".safetensors": safetensors.torch.save_file,
    ".pt": torch.save,
    ".npz": lambda tensors, path: np.savez(path, **{name: t.numpy() for name, t in tensors.items()}),
}


def make(case):
    count, shape, _ = CASES[case]
    return {f"layers.{i}.weight": torch.rand(shape) for i in range(count)}


def synced(save, tensors, path):
    save(tensors, path)
    with open(path, "r+b") as file:
        os.fsync(file.fileno())


def always_take_fresh_memory():
    """Make glibc map each large tensor anew, as it does in a program's first load.

    Otherwise a contender's time depends on whether the one before it left it pages to reuse.
    """
    if platform.libc_ver()[0] == "glibc":
        m_mmap_threshold = -3
        ctypes.CDLL(None).mallopt(m_mmap_threshold, 1 << 20)


def measure(case, suffix, tensors, folder):
    """One row. It needs `torch.pt` in the folder."""
    ours, theirs, rounds = folder / f"toro{suffix}", folder / f"peer{suffix}", CASES[case][2]
    saves = {"toro": lambda: toro.save(tensors, ours), "peer": lambda: synced(PEERS[suffix], tensors, theirs)}
    saving = interleaved(saves, rounds=rounds)
    loads = {"toro": lambda: toro.load(ours), "peer": lambda: torch.load(folder / "torch.pt")}
    loading = interleaved(loads, rounds=rounds)
    row = [case, suffix]
    for seconds in (loading, saving):
        row += [f"{seconds['peer'] * 1e3:,.0f} ms", f"{seconds['toro'] / seconds['peer']:.2f}×"]
    row += [f"{added_memory(each['toro']) / 1e6:,.0f} MB" for each in (loads, saves)]
    ours.unlink()
    theirs.unlink()
    return row


def main(cases=("256 MB", "2,000 small")):
    always_take_fresh_memory()
    rows = []
    for case in cases:
        # Not /tmp, which is often in memory, where a sync costs nothing.
        with tempfile.TemporaryDirectory(prefix=".bench-", dir=".") as folder:
            tensors = make(case)
            synced(torch.save, tensors, Path(folder, "torch.pt"))
            rows += [measure(case, suffix, tensors, Path(folder)) for suffix in PEERS]
    header = ["Data", "Format", "torch.load", "toro.load", "The format's library saves", "toro.save"]
    print_table([*header, "Memory to load", "Memory to save"], rows)


if __name__ == "__main__":
    main(sys.argv[1:]) if sys.argv[1:] else main()
