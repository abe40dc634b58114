"""The graph as a tree of text."""

from __future__ import annotations

from collections import Counter

from toro._autograd.diagram.boxes import Box


def tree(boxes: list[Box]) -> list[str]:
    """The lines of the tree. An operation that several others use is numbered, and spelt out once."""
    users = Counter(after for box in boxes for after in box.inputs)
    numbers: dict[int, int] = {}
    lines = []
    waiting = [(0, "", "")]
    while waiting:
        i, branch, indent = waiting.pop()
        box = boxes[i]
        line = f"{branch}{box.heading} {box.detail}"
        if i in numbers:
            lines.append(f"{line}  (see #{numbers[i]})")
            continue
        if users[i] > 1 and box.inputs:
            numbers[i] = len(numbers) + 1
            line += f"  #{numbers[i]}"
        lines.append(line)
        for after in reversed(box.inputs):
            is_last = after == box.inputs[-1]
            waiting.append(
                (after, indent + ("└─ " if is_last else "├─ "), indent + ("   " if is_last else "│  "))
            )
    return lines
