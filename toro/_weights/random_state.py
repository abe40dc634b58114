"""The global random generators of torch, Python and numpy, as tensors and plain values."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch

from toro._storage.tree import map_leaves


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


def restore(state: dict[str, Any]) -> None:
    version, words, spare_gaussian = state["python"]
    torch.set_rng_state(state["torch"])
    random.setstate((version, tuple(words.tolist()), spare_gaussian))
    np.random.set_state(
        map_leaves(state["numpy"], lambda leaf: leaf.numpy() if isinstance(leaf, torch.Tensor) else leaf)
    )
    for device, gpu in enumerate(state["cuda"][: torch.cuda.device_count()]):
        torch.cuda.set_rng_state(gpu, device)
