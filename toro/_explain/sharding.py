"""Distributed operands beside ordinary ones, and parts of unequal size."""

from __future__ import annotations

from toro._core.errors import DeviceError, ShapeError
from toro._distributed.parts import is_distributed, spread
from toro._explain.call import Diagnosis, Failure
from toro._explain.operands import describe


def partly_distributed(failure: Failure) -> Diagnosis | None:
    if "mixed torch.Tensor and DTensor" not in failure.message:
        return None
    here = next(x for x in failure.tensors if is_distributed(x))
    other = next(x for x in failure.tensors if not is_distributed(x))
    cause = f"{describe(here)} is {spread(here)}, and {describe(other)} is not distributed."
    if "aten.index.Tensor" in failure.message:
        return Diagnosis(DeviceError, cause, "Index with Tensor(positions).replicate().")
    return Diagnosis(DeviceError, cause, f"Use .replicate() on {failure.role(other)}.")


def uneven_mean(failure: Failure) -> Diagnosis | None:
    if "cannot be evenly sharded" not in failure.message:
        return None
    scores = next(x for x in failure.tensors if is_distributed(x))
    cause = (
        f"{describe(scores)} is {spread(scores)}, in parts of unequal size, whose means torch cannot combine."
    )
    return Diagnosis(ShapeError, cause, 'Use reduction="sum", and divide by the number of targets.')
