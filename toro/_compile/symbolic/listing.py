"""A program as text for people."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from toro._compile.symbolic.arguments import Slot, written
from toro._compile.symbolic.program import Program
from toro._compile.symbolic.steps import Step, Value
from toro._explain import describe

_WIDEST_ALIGNED = 60


def listing(program: Program) -> str:
    names: dict[Any, str] = {Value(step, 0): step.name for step in program.inputs}
    taken = set(names.values())

    def name(key: Any, letter: str, number: int) -> str:
        names[key] = f"{letter}{number}"
        while names[key] in taken:
            names[key] += "_"
        return names[key]

    rows = [
        (f"{name(id(x), 'c', i)} = concrete", describe(x) + ", tracked" * x.requires_grad)
        for i, x in enumerate(program.source.concrete)
    ]
    count = 0
    for step in program.steps:
        if step.function is None:
            continue
        call = _call(step, [names[x if type(x) is Value else id(x)] for x in step.operands])
        positions = [] if step.changes else [i for i, result in enumerate(step.results) if result]
        targets = [name(Value(step, i), "t", count + n) for n, i in enumerate(positions)]
        count += len(targets)
        for i in range(len(step.results)):
            names.setdefault(Value(step, i), "_")
        notes = [str(step.results[i]) for i in positions] + ["no grad"] * step.settings[0]
        rows.append((f"{', '.join(targets)} = {call}" if targets else call, ", ".join(notes)))

    width = min(max([len(code) for code, _ in rows], default=0), _WIDEST_ALIGNED)
    lines = [f"Graph({', '.join(f'{step.name}: {step.results[0]}' for step in program.inputs)})"]
    lines += [f"  {code:<{width}}  # {note}" if note else f"  {code}" for code, note in rows]
    return "\n".join([*lines, f"  return {', '.join(names[value] for value in program.outputs)}".rstrip()])


def _call(step: Step, operands: list[str]) -> str:
    def leaf(item: Any) -> str:
        if type(item) is Slot:
            return operands[item.number]
        return "..." if item is ... else str(item) if isinstance(item, torch.device) else repr(item)

    name = getattr(step.function, "__name__", "")
    if name in ("__getitem__", "__setitem__"):
        target, index, *value = step.arguments.args
        entries = ", ".join(_entry(entry, leaf) for entry in (index if type(index) is tuple else [index]))
        return " = ".join([f"{leaf(target)}[{entries or '()'}]", *(written(item, leaf) for item in value)])
    if name == "__get__":
        return f"{operands[0]}.{step.name}"
    # A reflected operator takes its operands the other way round, so it keeps its own name.
    is_reflected = name == "rsub" or (name.startswith("__r") and not name.startswith(("__rsh", "__rev")))
    return f"{name.strip('_') if is_reflected else step.name}({', '.join(step.arguments.written(leaf))})"


def _entry(entry: Any, leaf: Callable[[Any], str]) -> str:
    if type(entry) is not slice:
        return written(entry, leaf)
    parts = (entry.start, entry.stop) if entry.step is None else (entry.start, entry.stop, entry.step)
    return ":".join("" if part is None else leaf(part) for part in parts)
