"""What a load did, or would have done."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from toro._core.dtypes import short_name

_MOST_LISTED = 10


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
    """For missing names, the unexpected name that is most like each."""
    notes: list[str] = field(default_factory=list)
    """What was seen through, renamed, ignored or filled by way of a tie."""

    def __repr__(self) -> str:
        count = len(self.loaded)
        return "\n".join([f"Loaded {count:,} tensor{'s' * (count != 1)}.", *self._details()])

    def _details(self) -> list[str]:
        guesses = {name: f" (did you mean {guess}?)" for name, guess in self.suggestions.items()}
        sections = {
            "Missing from the file": [name + guesses.get(name, "") for name in self.missing],
            "Unexpected in the file": self.unexpected,
            "Wrong shape": [
                f"{name}: {list(file)} in the file, {list(model)} in the model"
                for name, (file, model) in self.shape_mismatches.items()
            ],
            "Cast": [
                f"{name}: {short_name(file)} to {short_name(model)}"
                for name, (file, model) in self.dtype_mismatches.items()
            ],
        }
        lines = list(self.notes)
        for title, items in sections.items():
            if items:
                lines += [f"{title} ({len(items):,}):", *(f"  {item}" for item in items[:_MOST_LISTED])]
            if len(items) > _MOST_LISTED:
                lines.append(f"  and {len(items) - _MOST_LISTED:,} more")
        return lines
