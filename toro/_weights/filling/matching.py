"""Pairing the names in a file with the names in a model."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from toro._core.errors import ToroError, blend
from toro._storage.archive import Stored
from toro._storage.names import walk
from toro._weights.renaming import Rule, first_match

WRAPPERS = ("state_dict", "model", "model_state_dict")
# toro's own part of a checkpoint.
OWN = "__toro__"
# A module's extra state is one value, however it is nested.
EXTRA_STATE = "_extra_state"

_PARALLEL = "module."
_COMPILED = re.compile(r"(?<![^.])_orig_mod\.")


@dataclass
class Match:
    """One reading of the file's names."""

    pairs: dict[str, Any] = field(default_factory=dict)
    """The file's entry for each of the model's names that it has."""
    unexpected: list[str] = field(default_factory=list)
    ignored: set[str] = field(default_factory=set)
    """The model's names that are to be left alone."""
    notes: list[str] = field(default_factory=list)
    clash: str | None = None
    follows_a_rule: bool = False
    """Whether any pair comes from one of the caller's patterns."""


def is_tensor(entry: Any) -> bool:
    return isinstance(entry, (Stored, torch.Tensor))


def best_match(
    tree: dict[Any, Any], targets: Collection[str], rules: list[Rule], ignores: Callable[[str], object]
) -> Match:
    """The reading that pairs most names and leaves fewest over. Among equals, the plainest wins.

    One that uses the caller's patterns comes before all that do not, as they may point at other weights.
    """
    own_spellings = list(_spellings(targets, "the model's"))
    best, best_score = Match(), (False, -1, 0, 0)
    for root, where in _roots(tree, ()):
        entries = {name: leaf for name, (_, leaf) in walk(root, whole=EXTRA_STATE).items()}
        for (theirs, their_notes), (own, own_notes) in itertools.product(
            _spellings(entries, "the file's"), own_spellings
        ):
            match = _pair(entries, theirs, own, rules, ignores, ".".join((*where, "")))
            looked = [f"Looked inside {''.join(f'[{key!r}]' for key in where)}."] if where else []
            match.notes[:0] = looked + their_notes + own_notes
            # When nothing fits, the names inside a wrapper are the ones to show.
            score = (
                match.follows_a_rule,
                len(match.pairs),
                -len(match.unexpected),
                0 if match.pairs else len(where),
            )
            if score > best_score:
                best, best_score = match, score
    if best.clash:
        raise blend(ToroError, ValueError)(f"rename: {best.clash}.")
    return best


def without_wrappers(name: str) -> str:
    """A name as it is without `DataParallel` or `torch.compile` around the model."""
    return re.sub(r"^(module\.)+", "", _COMPILED.sub("", name))


def _roots(tree: dict[Any, Any], where: tuple[str, ...]) -> Iterator[tuple[dict[Any, Any], tuple[str, ...]]]:
    is_checkpoint = isinstance(tree.get(OWN), dict)
    yield {key: item for key, item in tree.items() if key != OWN} if is_checkpoint else tree, where
    for key in ("model",) if is_checkpoint and "model" in tree else WRAPPERS:
        if isinstance(tree.get(key), dict) and tree[key]:
            yield from _roots(tree[key], (*where, key))


def _spellings(names: Collection[str], whose: str) -> Iterator[tuple[dict[str, str], list[str]]]:
    """The names as they are, then with more and more prefixes dropped: each from spelling to name."""
    current = {name: name for name in names}
    yield current, []
    notes = []
    shorter = {_COMPILED.sub("", name): name for name in names}
    if shorter != current and len(shorter) == len(current):
        current, notes = shorter, [f"Dropped the prefix '_orig_mod.' from {whose} names."]
        yield current, notes
    notes = [*notes, f"Dropped the prefix {_PARALLEL!r} from {whose} names."]
    while True:
        shorter = {spelling.removeprefix(_PARALLEL): name for spelling, name in current.items()}
        if shorter == current or len(shorter) != len(current):
            return
        current = shorter
        yield current, notes


def _pair(
    entries: dict[str, Any],
    theirs: dict[str, str],
    own: dict[str, str],
    rules: list[Rule],
    ignores: Callable[[str], object],
    prefix: str,
) -> Match:
    match = Match(ignored={name for spelling, name in own.items() if ignores(name) or ignores(spelling)})
    origins: dict[str, str] = {}
    used: list[Rule] = []
    skipped = 0
    for spelling, name in theirs.items():
        renamed, rule = first_match(rules, spelling)
        used += [rule] if rule else []
        target = own.get(renamed)
        if target in match.ignored or any(map(ignores, {name, prefix + name, spelling, renamed})):
            skipped += 1
            match.ignored.update([] if target is None else [target])
        elif target is None:
            match.unexpected += [renamed] if is_tensor(entries[name]) else []
        elif origins.setdefault(target, name) != name:
            match.clash = f"both {origins[target]!r} and {name!r} become {renamed!r}"
        else:
            match.pairs[target] = entries[name]
            match.follows_a_rule |= renamed != spelling
    match.notes += [f"Renamed {len(used):,} of the file's names."] if used else []
    idle = set(rules) - set(used)
    match.notes += [f"The pattern {rule.pattern!r} matched no name." for rule in rules if rule in idle]
    match.notes += [f"Ignored {skipped:,} of the file's names."] if skipped else []
    return match
