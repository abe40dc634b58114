"""`repr`, `summarize` and `stats`."""

from __future__ import annotations

import dataclasses

import torch

from toro._compat.modes import unobserved
from toro._core.errors import ToroError
from toro._display import headline
from toro._display.stats import Stats, stats
from toro._display.text import values_text
from toro._display.values import readable
from toro._distributed.parts import is_distributed, is_member, is_partial, is_whole_here, local_part
from toro._explain import describe

# `repr` shows every value of a tensor with up to this many.
SMALL = 100


@dataclasses.dataclass
class Overview:
    """The parts of a tensor's headline, and its values and statistics if they can be read."""

    name: str
    before: list[str]
    faults: list[str]
    after: list[str]
    values: torch.Tensor | None = None
    stats: Stats | None = None


def overview(tensor: torch.Tensor) -> Overview:
    """This never raises. Call it inside `unobserved()`."""
    seen = Overview(describe(tensor), headline.kind(tensor), [], headline.tracking(tensor))
    try:
        if is_distributed(tensor) and not is_whole_here(tensor):
            # Collecting the whole would wait for the other ranks.
            if is_partial(tensor) or not is_member(tensor):
                seen.before.append("no values on this rank")
                return seen
            tensor = local_part(tensor)
            seen.before.append(f"rank {torch.distributed.get_rank()} holds {list(tensor.shape)}")
        values = readable(tensor, "repr")
        found = stats(values)
        if not values.dim():
            seen.before.append(_one_value(values))
        else:
            if not tensor.is_nested and values.shape != tensor.shape:
                seen.before.append(f"over its whole batch {list(values.shape)}")
            seen.before += headline.figures(found, values.dtype)
            seen.faults = headline.faults(found)
        seen.values, seen.stats = values, found
    except Exception as error:
        seen.before.append("no values" if isinstance(error, ToroError) else "values unreadable")
    return seen


def _one_value(values: torch.Tensor) -> str:
    value = values.item()
    if not isinstance(value, float):
        return values_text(values, 0)
    # float32 holds seven digits, and more would show its rounding.
    return repr(value if values.dtype == torch.float64 else float(f"{value:.7g}"))


def represent(tensor: torch.Tensor) -> str:
    with unobserved():
        seen = overview(tensor)
        text = f"Tensor {seen.name}: {', '.join([*seen.before, *seen.faults, *seen.after])}"
        values = seen.values
        if values is None or tensor.is_nested or not values.dim() or not 0 < values.numel() <= SMALL:
            return text
        try:
            return f"{text}\n{values_text(values, SMALL)}"
        except RuntimeError:  # a layout that torch cannot make dense in this dtype
            return text


def summarize(tensor: torch.Tensor, max_entries: int, flattened: bool, include_info: bool) -> str:
    with unobserved():
        if tensor.is_nested:
            parts = [
                values_text(readable(part, "summarize"), max_entries, flattened) for part in tensor.unbind()
            ]
            text = "[" + (", " if flattened else ",\n").join(parts) + "]"
            text = text.replace("\n", "\n ")
        else:
            text = values_text(readable(tensor, "summarize"), max_entries, flattened)
        return describe(tensor) + (" " if flattened else "\n") + text if include_info else text


def statistics(tensor: torch.Tensor) -> Stats:
    with unobserved():
        return stats(readable(tensor, "stats"))
