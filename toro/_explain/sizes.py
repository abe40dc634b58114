"""Operands whose sizes do not fit each other: in products, in broadcasting and in convolutions."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

import torch

from toro._core.errors import ShapeError
from toro._core.operations import is_pointwise
from toro._explain.call import Diagnosis, Failure
from toro._explain.operands import describe

_PRODUCTS = ("matmul", "rmatmul", "mm", "bmm", "mv", "dot")
_RANKS = {"mm": (2, 2), "bmm": (3, 3), "mv": (2, 1), "dot": (1, 1)}


def _clash(a: Sequence[int], b: Sequence[int]) -> int | None:
    """The last axis on which two shapes do not broadcast, counted from the end."""
    axes = range(-1, -min(len(a), len(b)) - 1, -1)
    return next((axis for axis in axes if a[axis] != b[axis] and 1 not in (a[axis], b[axis])), None)


def product(failure: Failure) -> Diagnosis | None:
    if failure.function not in _PRODUCTS or len(failure.tensors) != 2:
        return None
    a, b = failure.tensors
    if not (a.dim() and b.dim()) or _RANKS.get(failure.function, (a.dim(), b.dim())) != (a.dim(), b.dim()):
        return None
    written = f"{describe(a)} @ {describe(b)}"
    inner = b.shape[-min(2, b.dim())]
    batches_fit = _clash(a.shape[:-2], b.shape[:-2]) is None
    if failure.function == "bmm":
        batches_fit = len(a) == len(b)
    if a.shape[-1] == inner:
        batches = f"the batch axes differ, {list(a.shape[:-2])} and {list(b.shape[:-2])}"
        return None if batches_fit else Diagnosis(ShapeError, f"{written}: {batches}.")
    fits = {"right": b.dim() > 1 and a.shape[-1] == b.shape[-1], "left": a.dim() > 1 and a.shape[-2] == inner}
    sides = " or ".join(f"on the {side} operand" for side, fit in fits.items() if fit and batches_fit)
    cause = f"{written}: the inner sizes differ, {a.shape[-1]} and {inner}."
    return Diagnosis(ShapeError, cause, sides and f"A transpose would fit: use .mT {sides}.")


def linear(failure: Failure) -> Diagnosis | None:
    if failure.function != "linear":
        return None
    x, weight, *bias = failure.tensors
    if not x.dim() or weight.dim() != 2 or x.shape[-1] == weight.shape[1]:
        return None
    cause = (
        f"{describe(x)} with the weight {describe(weight)}: the input has {x.shape[-1]} features, and the"
        f" weight, which is (out, in), takes {weight.shape[1]}."
    )
    if x.shape[-1] == len(weight) and all(b.shape == weight.shape[1:] for b in bias):
        return Diagnosis(ShapeError, cause, "If the weight is (in, out), use .mT on it.")
    for start in range(1, x.dim() - 1):
        if x.shape[start:].numel() == weight.shape[1]:
            return Diagnosis(ShapeError, cause, f"To join the last axes, use .flatten({start}) on the input.")
    return Diagnosis(ShapeError, cause)


def classes_last(failure: Failure) -> Diagnosis | None:
    if failure.function not in ("cross_entropy", "nll_loss") or "size" not in failure.message:
        return None
    scores, labels = failure.tensors[:2]
    if scores.dim() < 3 or scores.shape[:-1] != labels.shape:
        return None
    cause = f"{describe(scores)} and {describe(labels)}: the classes must be on axis 1 of the scores."
    return Diagnosis(ShapeError, cause, "They seem to come last: use .movedim(-1, 1) on the scores.")


def broadcasting(failure: Failure) -> Diagnosis | None:
    if "must match the" not in failure.message or not is_pointwise(failure.function):
        return None
    for a, b in itertools.combinations(failure.tensors, 2):
        if (axis := _clash(a.shape, b.shape)) is not None:
            where = "the last axes are" if axis == -1 else f"on axis {axis} the sizes are"
            cause = f"{describe(a)} and {describe(b)} do not broadcast: {where} {a.shape[axis]} and {b.shape[axis]}."
            short, long = sorted((a, b), key=torch.Tensor.dim)
            return Diagnosis(ShapeError, cause, _aligning(failure, short, long), [short])
    return None


def _aligning(failure: Failure, short: torch.Tensor, long: torch.Tensor) -> str:
    """The cure where the operand of lower rank was meant for earlier axes."""
    is_written_to = failure.function.endswith("_") and short is failure.tensors[0]
    for added in range(long.dim() - short.dim(), 0, -1):
        shape = [*short.shape, *[1] * added]
        fits = all(_clash(shape, other.shape) is None for other in failure.tensors if other is not short)
        if fits and not is_written_to:
            aim = "rows" if long.dim() == 2 else f"axis {long.dim() - len(shape)}"
            return f"To match {aim}, use {'.unsqueeze(-1)' * added} on {failure.role(short)}."
    return ""


def growing_in_place(failure: Failure) -> Diagnosis | None:
    found = re.search(r"output with shape .* doesn't match the broadcast shape (\[.*?\])", failure.message)
    if not found or not failure.function.endswith("_"):
        return None
    cause = f"{failure.operands} broadcast to {found[1]}, and the tensor written to cannot grow."
    return Diagnosis(ShapeError, cause, f"For a new tensor, use .{failure.function[:-1]}(...).")


def channels(failure: Failure) -> Diagnosis | None:
    found = re.search(r"to have (\d+) channels, but got (\d+)", failure.message)
    if not found or not failure.function.startswith("conv"):
        return None
    x, weight = failure.tensors[:2]
    axis = x.dim() - weight.dim() + 1
    cause = (
        f"{describe(x)} with the weight {describe(weight)}: the input has {found[2]} channels on axis {axis},"
        f" and the weight takes {found[1]}."
    )
    wanted = int(found[1])
    if x.shape[-1] == wanted:
        return Diagnosis(
            ShapeError, cause, f"The channels seem to come last: use .movedim(-1, {axis}) on the input."
        )
    if axis == 0 and wanted == 1:
        return Diagnosis(ShapeError, cause, "For a batch with one channel, use .unsqueeze(1) on the input.")
    return Diagnosis(ShapeError, cause)
