"""Saving and loading: toro, which syncs and verifies, beside torch and safetensors, which do neither.

Name cases to run only those: `python -m benchmarks.storage "256 MB"`. All of them need 13 GB of disk.
The case "libraries" measures what the same work costs when it is left to torch, safetensors and numpy.
"""

import ctypes
import multiprocessing
import os
import platform
import re
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from zlib_ng.zlib_ng import crc32

import toro
from benchmarks.timing import interleaved, print_table

# The number of tensors, the shape of each, and the rounds of timing.
CASES = {
    "256 MB": (16, (2000, 2000), 12),
    "2.5 GB": (40, (3125, 5000), 6),
    "2,000 small": (2_000, (32, 32), 12),
    "20,000 small": (20_000, (32, 32), 6),
}
GROWTH = [("256 MB", "2.5 GB"), ("2,000 small", "20,000 small")]


def make(case):
    count, shape, _ = CASES[case]
    return {f"layers.{i}.weight": torch.rand(shape) for i in range(count)}


def fsync(path):
    descriptor = os.open(path, os.O_RDWR)
    os.fsync(descriptor)
    os.close(descriptor)


def save_file_and_fsync(tensors, path):
    safetensors.torch.save_file(tensors, path)
    fsync(path)


def library_save(tensors, path):
    """A synced save, with checksums, of only the tensors' own values."""
    if path.suffix == ".safetensors":
        compact = {name: tensor.contiguous() for name, tensor in tensors.items()}
        sums = {name: str(crc32(tensor.numpy())) for name, tensor in compact.items()}
        safetensors.torch.save_file(compact, path, sums)
    elif path.suffix == ".pt":
        whole = {name: t.nbytes == t.untyped_storage().nbytes() for name, t in tensors.items()}
        torch.save({name: t if whole[name] else t.clone() for name, t in tensors.items()}, path)
    else:
        np.savez(path, **{name: tensor.numpy() for name, tensor in tensors.items()})
    fsync(path)


def library_load(path):
    """A load that computes each checksum, of tensors that own their memory."""
    if path.suffix == ".safetensors":
        tensors = safetensors.torch.load_file(path, backend="pread")
        return tensors, [crc32(tensor.numpy()) for tensor in tensors.values()]
    if path.suffix == ".pt":
        with zipfile.ZipFile(path) as archive:
            return archive.testzip(), torch.load(path, weights_only=True)
    with np.load(path) as archive:
        return {name: torch.from_numpy(array) for name, array in archive.items()}


def always_take_fresh_memory():
    """Make glibc map each large tensor anew, as it does in a program's first load.

    Otherwise a contender's time depends on whether the one before it left it pages to reuse.
    """
    if platform.libc_ver()[0] == "glibc":
        m_mmap_threshold = -3
        ctypes.CDLL(None).mallopt(m_mmap_threshold, 1 << 20)


def time_case(case, folder):
    """Seconds for each contender. It leaves the files that `memory_of` loads."""
    tensors, rounds = make(case), CASES[case][2]
    saves = {
        "save_file + fsync": lambda: save_file_and_fsync(tensors, folder / "peer.safetensors"),
        "save .safetensors": lambda: toro.save(tensors, folder / "toro.safetensors"),
        "save .pt": lambda: toro.save(tensors, folder / "toro.pt"),
    }
    seconds = interleaved(saves, rounds=rounds)
    # The same file for both, and from torch itself.
    torch.save(tensors, folder / "toro.pt")
    tensors.clear()
    os.sync()
    loads = {
        "torch.load": lambda: torch.load(folder / "toro.pt", weights_only=True),
        "load .safetensors": lambda: toro.load(folder / "toro.safetensors"),
        "load .pt": lambda: toro.load(folder / "toro.pt"),
    }
    seconds |= interleaved(loads, rounds=rounds)
    one = {"load one key": lambda: toro.load(folder / "toro.safetensors", keys=["layers.1.weight"])}
    return seconds | interleaved(one, rounds=rounds)


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def memory_of(case, action, path):
    """The bytes that one call adds to the resident memory of this process, at its peak."""
    # A first, tiny call does the imports.
    tiny = path.with_name("tiny" + path.suffix)
    toro.save({"w": torch.rand(600, 600).t()}, tiny)
    toro.load(tiny)
    # Transposed slices, so that each tensor has to be copied on its way out.
    views = {name: tensor[1:].t() for name, tensor in make(case).items()} if "save" in action else None
    actions = {
        "make": lambda: make(case),
        "torch.load": lambda: torch.load(path),
        "load": lambda: toro.load(path),
        "save": lambda: toro.save(views, path),
        "library save": lambda: library_save(views, path),
    }
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    actions[action]()
    return resident("VmHWM") - before


def peak(case, action, path):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(memory_of, (case, action, path))


def memory_row(case, folder):
    count, (rows, columns), _ = CASES[case]
    largest = rows * columns * 4
    paths = [folder / "toro.safetensors", folder / "toro.pt"]
    loads = [peak(case, action, paths[1]) for action in ("make", "torch.load")]
    loads += [peak(case, "load", path) for path in paths]
    saves = [peak(case, "save", path) for path in paths]
    shares = [f"{size / (count * largest):.2f}×" for size in loads]
    return [case, *shares, *(f"{size / 1e6:.3g} MB" for size in (largest, *saves))]


def time_row(case, seconds):
    def group(peer, *ours):
        return [f"{seconds[peer] * 1e3:,.0f} ms", *(f"{seconds[name] / seconds[peer]:.2f}×" for name in ours)]

    loads = group("torch.load", "load .safetensors", "load .pt", "load one key")
    return [case, *loads, *group("save_file + fsync", "save .safetensors", "save .pt")]


def library_row(path, tensors, case):
    def ratio(ours, theirs):
        seconds = interleaved({"ours": ours, "theirs": theirs}, rounds=6)
        return f"{seconds['theirs'] / seconds['ours']:.2f}×"

    save = ratio(lambda: toro.save(tensors, path), lambda: library_save(tensors, path))
    load = ratio(lambda: toro.load(path), lambda: library_load(path))
    actions = ("library save", "save") if sys.platform == "linux" else ()
    return [path.suffix, load, save, " / ".join(f"{peak(case, a, path) / 1e6:.0f} MB" for a in actions)]


def compare_libraries(case="256 MB"):
    tensors = make(case)
    with scratch_folder() as folder:
        rows = [
            library_row(Path(folder, "w" + end), tensors, case) for end in (".safetensors", ".pt", ".npz")
        ]
    print_table([f"Library / toro, {case}", "load", "save", "memory to save views"], rows)


def scratch_folder():
    # Not /tmp, which is often in memory, where a sync costs nothing.
    return tempfile.TemporaryDirectory(prefix=".bench-", dir=".")


def compare_peers(cases):
    seconds, memory = {}, []
    for case in cases:
        with scratch_folder() as folder:
            seconds[case] = time_case(case, Path(folder))
            if sys.platform == "linux":
                memory.append(memory_row(case, Path(folder)))
    ours = ["load .safetensors", "load .pt", "save .safetensors", "save .pt"]
    header = ["Time", "torch.load", *ours[:2], "load one key", "save_file + fsync", *ours[2:]]
    print_table(header, [time_row(case, seconds[case]) for case in cases])
    if memory:
        print_table(
            ["Peak memory", "the tensors alone", "torch.load", *ours[:2], "largest tensor", *ours[2:]], memory
        )
    growth = [
        [f"{small} to {large}", *(f"{seconds[large][name] / seconds[small][name]:.1f}×" for name in columns)]
        for small, large in GROWTH
        if small in seconds and large in seconds
        for columns in [header[1:4] + header[5:]]
    ]
    if growth:
        print_table(["Ten times the data", *header[1:4], *header[5:]], growth)


def main(cases=(*CASES, "libraries")):
    always_take_fresh_memory()
    if sizes := [case for case in cases if case != "libraries"]:
        compare_peers(sizes)
    if "libraries" in cases:
        compare_libraries()


if __name__ == "__main__":
    main(sys.argv[1:]) if sys.argv[1:] else main()
