"""Shapes and axes that a tensor does not have: in reshaping, in joining, and where one value is needed."""

from __future__ import annotations

import ast
import math
import re

from toro._core.errors import ShapeError
from toro._explain.call import Diagnosis, Failure
from toro._explain.operands import describe


def element_count(failure: Failure) -> Diagnosis | None:
    found = re.match(r"shape '(\[[-\d, ]*\])' is invalid for input of size", failure.message)
    if not found or failure.function not in ("reshape", "view", "reshape_as", "view_as"):
        return None
    x, shape = failure.tensors[0], ast.literal_eval(found[1])
    count, wanted = x.numel(), math.prod(size for size in shape if size != -1)
    has = f"{describe(x)} has {count} elements"
    if -1 in shape:
        return Diagnosis(ShapeError, f"{has}, and {shape} needs a multiple of {wanted}.")
    cure = ""
    if len(shape) > 1 and math.prod(shape[1:]) and count % math.prod(shape[1:]) == 0:
        cure = f"To have the first size worked out, use {[-1, *shape[1:]]}."
    return Diagnosis(ShapeError, f"{has}, and {shape} holds {wanted}.", cure)


def view_needs_a_copy(failure: Failure) -> Diagnosis | None:
    if "view size is not compatible" not in failure.message or failure.function not in ("view", "view_as"):
        return None
    x = failure.tensors[0]
    cause = f"{describe(x)} has the strides {list(x.stride())}, so no view of its memory has that shape."
    return Diagnosis(
        ShapeError,
        cause,
        f"Use .{failure.function.replace('view', 'reshape')}(...), which copies when it must.",
    )


def no_such_axis(failure: Failure) -> Diagnosis | None:
    found = re.search(r"Dimension out of range .* of \[(-?\d+), (-?\d+)\], but got (-?\d+)", failure.message)
    if not found or not failure.tensors:
        return None
    low, high, dim = map(int, found.groups())
    # The axis may be one that the operation needs, and that the user never named.
    if not any(
        dim in (arg if isinstance(arg, (list, tuple)) else [arg]) for arg in _plain_arguments(failure)
    ):
        return Diagnosis(
            ShapeError, f"{failure.operands}: there are too few axes, since it needs axis {dim}."
        )
    cause = f"{failure.operands}: there is no axis {dim}."
    return Diagnosis(ShapeError, cause, f"Use one from {low} to {high}.")


def _plain_arguments(failure: Failure) -> list[int | list[int]]:
    arguments = [*failure.args, *failure.kwargs.values()]
    lists = [
        list(arg) for arg in arguments if isinstance(arg, (list, tuple)) and all(type(n) is int for n in arg)
    ]
    return [*(arg for arg in arguments if type(arg) is int), *lists]


def joining(failure: Failure) -> Diagnosis | None:
    stacking = failure.function == "stack"
    if not stacking and failure.function not in ("cat", "concat", "concatenate"):
        return None
    dim = failure.argument(1, "dim", failure.kwargs.get("axis", 0))
    # torch.cat passes over empty vectors.
    items = {
        i: x
        for i, x in enumerate(failure.args[0] if failure.args else failure.tensors)
        if stacking or x.shape != (0,)
    }
    start, first = next(iter(items.items()))
    if not stacking and not -first.dim() <= dim < first.dim():
        return None
    free = None if stacking else dim % first.dim()
    for i, x in items.items():
        pair = f"item {i}, {describe(x)}, does not fit item {start}, {describe(first)}"
        if x.dim() != first.dim():
            cause = f"{pair}: their ranks are {x.dim()} and {first.dim()}."
            rest = [size for axis, size in enumerate(first.shape) if axis != free]
            lone = len(items) == 2 and not stacking and list(x.shape) == rest
            return Diagnosis(ShapeError, cause, f"Use .unsqueeze({free}) on item {i}." if lone else "")
        if axes := [axis for axis in range(x.dim()) if axis != free and x.shape[axis] != first.shape[axis]]:
            rule = "" if stacking else f", and only axis {free} may differ"
            cause = f"{pair}: on axis {axes[0]} the sizes are {x.shape[axes[0]]} and {first.shape[axes[0]]}{rule}."
            others = {y.shape[: axes[0]] + y.shape[axes[0] + 1 :] for y in items.values()}
            cure = f"To join them along that axis, use Tensor.cat(tensors, {axes[0]})."
            return Diagnosis(ShapeError, cause, cure if len(others) == 1 else "")
    return None


def not_one_value(failure: Failure) -> Diagnosis | None:
    if failure.function not in ("bool", "item", "float", "int", "complex") or len(failure.tensors) != 1:
        return None
    (x,) = failure.tensors
    if x.numel() == 1:
        return None
    has = f"{describe(x)} has {x.numel()} elements"
    if failure.function == "bool":
        cure = (
            "Say which you mean: .any() or .all()."
            if x.numel()
            else "To ask if it is empty, compare .elem_count with 0."
        )
        return Diagnosis(ShapeError, f"{has}, so it is neither true nor false.", cure)
    cure = "Use .tolist() for all of them, or reduce it first, as with .sum_all()."
    return Diagnosis(ShapeError, f"{has}, and only one can become a number.", cure)
