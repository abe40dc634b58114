"""The global random generators of torch, Python and numpy, as tensors and plain values."""

from __future__ import annotations

import io
import random
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from toro._distributed.agreement import agreed
from toro._storage.names import map_leaves

_GPU_KEYS = ("cuda", "current", "gpus")


def gpus_of(tensors: Iterable[torch.Tensor]) -> list[int]:
    """The numbers of the GPUs that hold `tensors`, in the order in which they first appear."""
    return list(dict.fromkeys(tensor.device.index for tensor in tensors if tensor.is_cuda))


def capture(gpus: Sequence[int] = ()) -> dict[str, Any]:
    """The state of a run whose objects are on `gpus`."""
    version, words, spare_gaussian = random.getstate()
    numpy_state = map_leaves(
        np.random.get_state(legacy=False),
        lambda leaf: torch.from_numpy(leaf.copy()) if isinstance(leaf, np.ndarray) else leaf,
    )
    state = {
        "torch": torch.get_rng_state(),
        "cuda": [],
        "python": [version, torch.tensor(words, dtype=torch.int64, device="cpu"), spare_gaussian],
        "numpy": numpy_state,
    }
    if torch.cuda.is_initialized():  # asking a GPU that was never used would start CUDA
        state |= {
            "cuda": torch.cuda.get_rng_state_all(),
            "current": torch.cuda.current_device(),
            "gpus": [*gpus],
        }
    return state


def restore(state: dict[str, Any], gpus: Sequence[int] = ()) -> None:
    """Restore `state` for a run whose objects are now on `gpus`."""
    version, words, spare_gaussian = state["python"]
    torch.set_rng_state(state["torch"])
    random.setstate((version, tuple(words.tolist()), spare_gaussian))
    np.random.set_state(
        map_leaves(state["numpy"], lambda leaf: leaf.numpy() if isinstance(leaf, torch.Tensor) else leaf)
    )
    if not (state["cuda"] and torch.cuda.is_available()):
        return
    # A GPU takes the generator of the one whose work it has taken over, and otherwise that of its own number.
    origins = {gpu: gpu for gpu in range(min(len(state["cuda"]), torch.cuda.device_count()))}
    if "current" in state:
        origins[torch.cuda.current_device()] = state["current"]
    origins.update(zip(gpus, state.get("gpus", ()), strict=False))
    for gpu, origin in origins.items():
        torch.cuda.set_rng_state(state["cuda"][origin], gpu)


def start_gpus_for(states: list[dict[str, Any]]) -> None:
    """Until CUDA starts, torch queues what is done to its generators, and runs an earlier `manual_seed` last."""
    if any(state["cuda"] for state in states) and torch.cuda.is_available():
        torch.cuda.init()


def _with_one_gpu(state: dict[str, Any]) -> dict[str, Any]:
    """`state` with only the generator of the GPU that did the work, as a rank saves it."""
    own = (state.get("gpus") or [state.get("current", 0)])[0]
    return {key: state[key] for key in state if key not in _GPU_KEYS} | {"cuda": state["cuda"][own : own + 1]}


def capture_all_ranks(gpus: Sequence[int]) -> list[dict[str, Any]]:
    """Each rank's state, on every rank."""
    with agreed() as step:
        # Plain pickle cannot carry a uint32 tensor.
        torch.save(_with_one_gpu(capture(gpus)), buffer := io.BytesIO())
        step.mine = buffer.getvalue()
    return [torch.load(io.BytesIO(data), weights_only=True, mmap=False) for data in step.everyones]


def restore_for_rank(states: list[dict[str, Any]], rank: int, gpus: Sequence[int]) -> None:
    """Restore this rank's state. A further rank gets the generators on which all the saved ranks agreed.

    It keeps its own of the others, since taking another rank's would repeat that rank's numbers.
    """
    states = list(map(_with_one_gpu, states))
    if rank < len(states):
        state = states[rank]
    else:
        shared = [name for name in states[0] if all(_same(states[0][name], s[name]) for s in states)]
        state = _with_one_gpu(capture(gpus)) | {name: states[0][name] for name in shared}
    restore(state | {"cuda": []})
    if state["cuda"] and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"][0], gpus[0] if gpus else torch.cuda.current_device())


def _same(first: Any, second: Any) -> bool:
    def listed(leaf: Any) -> Any:
        return leaf.tolist() if isinstance(leaf, torch.Tensor) else leaf

    return bool(map_leaves(first, listed) == map_leaves(second, listed))
