"""Matching shapes against patterns, and binding names to sizes on the way.

Nothing here raises or writes a message. A failure is returned, so that a union can try its next member, and
torch.compile can trace the whole match.
"""

from __future__ import annotations

from typing import Any, TypeAlias

import torch

from toro._matching.formulas import Equation, evaluate, solve
from toro._matching.patterns import Pattern

Label: TypeAlias = Any
"""What a message calls a value: a string, or for a part of one `(label, key, the record or None)`."""

Seen: TypeAlias = tuple[Label, Pattern, torch.Size, torch.dtype]

Bound: TypeAlias = dict[str, tuple[int, Seen | None, int]]
"""For each name or formula, its size, and the tensor and axis that gave it. A pinned name has no tensor."""

Fault: TypeAlias = tuple[str, Any, int, Bound]
"""What is wrong, with what, at which axis, and the sizes at that moment."""


def match(label: Label, pattern: Pattern, raw: torch.Tensor, bound: Bound, later: list[Any]) -> Fault | None:
    """Match one tensor. Its arithmetic goes on `later`, for `settle`, since other tensors may bind the names."""
    _, _, dtypes, rank, is_open, fixed, named, formulas, _ = pattern
    shape = raw.shape
    seen = label, pattern, shape, raw.dtype
    if len(shape) != rank and (not is_open or len(shape) < rank):
        return "rank", seen, 0, bound
    for axis, size in fixed:
        if shape[axis] != size:
            return "size", seen, axis, bound
    for axis, name in named:
        if name not in bound:
            bound[name] = shape[axis], seen, axis
        elif bound[name][0] != shape[axis]:
            return "name", seen, axis, bound
    if formulas:
        for axis, equation in formulas:
            text = equation[0]
            if text not in bound:
                bound[text] = shape[axis], seen, axis
                later.append(equation)
            elif bound[text][0] != shape[axis]:
                return "name", seen, axis, bound
    if dtypes is not None and seen[3] not in dtypes:
        return "dtype", seen, 0, bound
    return None


def settle(equations: list[Equation], bound: Bound) -> Fault | None:
    """Check each equation whose names are bound, and solve each that lacks one, until none makes progress."""
    while equations:
        waiting = []
        for equation in equations:
            text, formula, names = equation
            size, seen, axis = bound[text]
            unknown, count = "", 0
            for name in names:
                if name not in bound:
                    unknown, count = name, count + 1
            if not count:
                if evaluate(formula, bound) != size:
                    return "formula", seen, axis, bound
            elif count > 1 or (answer := solve(formula, size, bound)) is None:
                waiting.append(equation)
            elif answer < 0:
                return "formula", seen, axis, bound
            else:
                bound[unknown] = answer, seen, axis
        if not waiting or len(waiting) == len(equations):
            break
        equations = waiting
    return None
