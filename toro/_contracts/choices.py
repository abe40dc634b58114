"""What waits until every value has been seen: arithmetic on names, and which member of a union a value is."""

from __future__ import annotations

from typing import Any

from toro._matching.formulas import Equation
from toro._matching.matcher import Bound, Fault, settle

_State = tuple[Bound, list[Equation]]


def finish(later: list[Any], bound: Bound) -> Fault | None:
    """Whether some reading of the unions fits. Each stays open, since a later value may rule one out."""
    equations, unions = _sorted(later)
    if not unions:
        return settle(equations, bound)
    return _readings([(bound, equations)], unions)[1]


def _sorted(later: list[Any]) -> tuple[list[Equation], list[Any]]:
    """The equations, and the unions, each of which is `(checks, label, value)`."""
    unions = [item for item in later if not isinstance(item[0], str)]
    return [item for item in later if isinstance(item[0], str)], unions


def _readings(states: list[_State], unions: list[Any]) -> tuple[list[_State], Fault | None]:
    """Each distinct way to bind the names that fits all of `unions`, or else why there is none."""
    for options, label, value in unions:
        survivors: list[_State] = []
        distinct: list[dict[str, int]] = []
        faults: list[Fault] = []
        for start, waiting in states:
            faults = []
            for option in options:
                bound, later = dict(start), list(waiting)
                fault = option(label, value, bound, later)
                equations, inner = _sorted(later)
                fault = fault or settle(equations, bound)
                found, fault = ([], fault) if fault else _readings([(bound, equations)], inner)
                if fault:
                    faults.append(fault)
                for state in found:
                    sizes = {name: entry[0] for name, entry in state[0].items()}
                    if sizes not in distinct:
                        distinct.append(sizes)
                        survivors.append(state)
        if not survivors:
            return [], ("union", faults, 0, states[0][0])
        states = survivors
    return states, None
