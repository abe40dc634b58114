"""What a load did, or would have done."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from toro._core.dtypes import short_name
from toro._core.messages import printable


@dataclass(repr=False)
class LoadReport:
    """The outcome of `load_into`. Names are the model's, except in `unexpected`."""

    __module__ = "toro"

    loaded: list[str] = field(default_factory=list)
    """What was filled."""
    missing: list[str] = field(default_factory=list)
    """What the model has and the file lacks."""
    unexpected: list[str] = field(default_factory=list)
    """What the file has and the model lacks, after renaming."""
    shape_mismatches: dict[str, tuple[tuple[int, ...], tuple[int, ...]]] = field(default_factory=dict)
    """The shapes in the file and in the model of what was therefore not filled."""
    dtype_mismatches: dict[str, tuple[torch.dtype, torch.dtype]] = field(default_factory=dict)
    """The dtypes in the file and in the model of what was cast."""
    suggestions: dict[str, str] = field(default_factory=dict)
    """For missing names, the unexpected name that very likely means the same."""
    notes: list[str] = field(default_factory=list)
    """What was seen through, renamed, skipped, ignored or filled by way of a tie."""

    def __repr__(self) -> str:
        count = len(self.loaded)
        return "\n".join(map(printable, [f"Loaded {count:,} tensor{'s' * (count != 1)}.", *details(self)]))


def details(report: LoadReport, most: int = 10) -> list[str]:
    """The notes, and at most `most` names of each kind."""
    guesses = {name: f" (did you mean {guess}?)" for name, guess in report.suggestions.items()}
    sections = {
        "Missing from the file": [name + guesses.get(name, "") for name in report.missing],
        "Unexpected in the file": report.unexpected,
        "Wrong shape": [
            f"{name}: {list(file)} in the file, {list(model)} in the model"
            for name, (file, model) in report.shape_mismatches.items()
        ],
        "Cast": [
            f"{name}: {short_name(file)} to {short_name(model)}"
            for name, (file, model) in report.dtype_mismatches.items()
        ],
    }
    lines = list(report.notes)
    for title, items in sections.items():
        if items:
            lines += [f"{title} ({len(items):,}):", *(f"  {item}" for item in items[:most])]
        if len(items) > most:
            lines.append(f"  and {len(items) - most:,} more")
    return lines
