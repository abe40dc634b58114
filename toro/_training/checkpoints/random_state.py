"""The global random generators of torch, Python and numpy, as tensors and plain values."""

from __future__ import annotations

import io
import random
from typing import Any

import numpy as np
import torch

from toro._distributed.agreement import agreed
from toro._storage.names import map_leaves


def capture() -> dict[str, Any]:
    version, words, spare_gaussian = random.getstate()
    # Asking a GPU that was never used would start CUDA.
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    numpy_state = map_leaves(
        np.random.get_state(legacy=False),
        lambda leaf: torch.from_numpy(leaf.copy()) if isinstance(leaf, np.ndarray) else leaf,
    )
    return {
        "torch": torch.get_rng_state(),
        "cuda": gpus,
        "python": [version, torch.tensor(words, dtype=torch.int64, device="cpu"), spare_gaussian],
        "numpy": numpy_state,
    }


def _capture_for_rank() -> dict[str, Any]:
    """Like `capture`, but with only the rank's own GPU, whose number may differ when training resumes."""
    state = capture()
    return state | {"cuda": [state["cuda"][torch.cuda.current_device()]] if state["cuda"] else []}


def start_gpus_for(states: list[dict[str, Any]]) -> None:
    """Until CUDA starts, torch queues what is done to its generators, and runs an earlier `manual_seed` last."""
    if any(state["cuda"] for state in states) and torch.cuda.is_available():
        torch.cuda.init()


def capture_all_ranks() -> list[dict[str, Any]]:
    """Each rank's state, on every rank."""
    with agreed() as step:
        # Plain pickle cannot carry a uint32 tensor.
        torch.save(_capture_for_rank(), buffer := io.BytesIO())
        step.mine = buffer.getvalue()
    return [torch.load(io.BytesIO(data), weights_only=True, mmap=False) for data in step.everyones]


def restore_for_rank(states: list[dict[str, Any]], rank: int) -> None:
    """Restore this rank's state. A further rank gets the generators on which all the saved ranks agreed.

    It keeps its own of the others, since taking another rank's would repeat that rank's numbers.
    """
    if rank < len(states):
        state = states[rank]
    else:
        shared = [name for name in states[0] if all(_same(states[0][name], s[name]) for s in states)]
        state = _capture_for_rank() | {name: states[0][name] for name in shared}
    restore(state | {"cuda": []})
    if state["cuda"] and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"][0], torch.cuda.current_device())


def _same(first: Any, second: Any) -> bool:
    def listed(leaf: Any) -> Any:
        return leaf.tolist() if isinstance(leaf, torch.Tensor) else leaf

    return bool(map_leaves(first, listed) == map_leaves(second, listed))


def restore(state: dict[str, Any]) -> None:
    version, words, spare_gaussian = state["python"]
    torch.set_rng_state(state["torch"])
    random.setstate((version, tuple(words.tolist()), spare_gaussian))
    np.random.set_state(
        map_leaves(state["numpy"], lambda leaf: leaf.numpy() if isinstance(leaf, torch.Tensor) else leaf)
    )
    for device, gpu in enumerate(state["cuda"][: torch.cuda.device_count()]):
        torch.cuda.set_rng_state(gpu, device)
