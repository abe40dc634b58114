"""The settings of one conversion, and the warnings that it gathers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

_OPTIONS = {
    "gaps": ("na_values={}", "null_values={}"),
    "separator": ("sep={}", "separator={}"),
    "spaces": ('sep=r"\\s+"', 'separator=" "'),
    "lines": ('lineterminator="\\r"', 'eol_char="\\r"'),
    "decimal": ('decimal=","', "decimal_comma=True"),
    "title": ("skiprows=", "skip_rows="),
    "footer": ("skipfooter={}", ".head(-{})"),
    "text": ("dtype={{{}: str}}", "schema_overrides={{{}: pl.String}}"),
}


@dataclass
class Job:
    floats: Any
    """The numpy dtype of numbers."""
    is_fitting: bool
    """Whether vocabularies are being found, and not taken from a schema."""
    refuses_unseen: bool
    target: str | None
    warnings: list[str] = field(default_factory=list)

    def warn(self, name: str, text: str) -> None:
        self.warnings.append(f"column {name!r} {text}")


def reader_option(purpose: str, value: object = None) -> str:
    """How the two usual CSV readers spell an option."""
    pandas, polars = (spelling.format(repr(value)) for spelling in _OPTIONS[purpose])
    return f"{pandas} (pandas) or {polars} (polars)"


def entry(name: str, declaration: object) -> str:
    """The `stypes=` argument that declares one column."""
    return f"stypes={ {name: declaration}!r}"
