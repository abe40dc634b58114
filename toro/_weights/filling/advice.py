"""What to tell the caller when names do not fit. A guess that may well be wrong is left out."""

from __future__ import annotations

import dataclasses
import difflib
import glob
import operator
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import islice, takewhile

from toro._weights.filling.matching import Match
from toro._weights.filling.report import LoadReport, details
from toro._weights.filling.slots import prefixes_of
from toro._weights.renaming import Rule, as_argument, first_match

# Each name with its shape.
Shapes = Mapping[str, object]

_MOST_COMPARED = 24
_MOST_PATTERNS = 6
# A weight and its bias may fit an unrelated layer by chance.
_FEWEST_RENAMED = 3


def suggestions(missing: Shapes, unexpected: Shapes) -> dict[str, str]:
    """For missing names, the only unexpected one of that shape which differs by a prefix or a slip."""
    found = {}
    for name, shape in islice(missing.items(), _MOST_COMPARED):
        alike = [other for other, theirs in unexpected.items() if theirs == shape and _is_alike(name, other)]
        if len(alike) == 1 and sum(missing[n] == shape and _is_alike(n, alike[0]) for n in missing) == 1:
            found[name] = alike[0]
    return found


def _is_alike(first: str, second: str) -> bool:
    if first.endswith("." + second) or second.endswith("." + first):
        return True
    if abs(len(first) - len(second)) > 1:
        return False
    _, ours, theirs, _ = _difference(first, second)
    if len(ours) != 1 or len(theirs) != 1 or re.findall(r"\d+", ours[0]) != re.findall(r"\d+", theirs[0]):
        return False
    # Letters may be swapped, added or dropped. Another letter makes another weight: q_proj and k_proj.
    short, long = sorted((ours[0].lower(), theirs[0].lower()), key=len)
    return Counter(short) <= Counter(long) and difflib.SequenceMatcher(None, short, long).ratio() >= 0.75


def _difference(first: str, second: str) -> tuple[bool, list[str], list[str], bool]:
    """The dotted parts in which two names differ, and whether any come before them, and after."""
    ours, theirs = first.split("."), second.split(".")
    after = _shared(ours[::-1], theirs[::-1])
    ours, theirs = ours[: len(ours) - after], theirs[: len(theirs) - after]
    before = _shared(ours, theirs)
    if before and before == min(len(ours), len(theirs)):
        before -= 1  # a pattern needs a part to hold on to
    return before > 0, ours[before:], theirs[before:], after > 0


def _shared(first: list[str], second: list[str]) -> int:
    return sum(takewhile(bool, map(operator.eq, first, second)))


def explanation(report: LoadReport, match: Match, missing: Shapes, unexpected: Shapes) -> list[str]:
    """The lines of an error: the report, and the arguments to paste in place of the names that they cure."""
    ours = {name.removeprefix(match.lead): shape for name, shape in missing.items()}
    rules, pairs = _renames(ours, unexpected, [name.removeprefix(match.lead) for name in match.pairs], match)
    found = {match.lead + name for name in pairs.values()}
    rest = dataclasses.replace(
        report,
        missing=[name for name in report.missing if name not in found],
        unexpected=[name for name in report.unexpected if name not in pairs],
    )
    cures, most = [], 10
    if pairs:
        (old, new), argument = next(iter(pairs.items())), as_argument([*rules, *match.rules])
        cures.append(f"{len(pairs):,} names differ as {old} does from {new}. To pair them, pass {argument}")
    kept = [*report.loaded, *pairs, *found]
    if kept and (globs := _globs(rest, kept)):
        cures.append(f"To leave out those listed, add ignore={globs}")
        most = 5
    elif rest.missing or rest.unexpected or (kept and rest.shape_mismatches):
        cures.append("Use rename= or ignore=" + (", or strict=False to load what fits." if kept else "."))
    return details(rest, most) + cures


def _renames(
    missing: Shapes, unexpected: Shapes, paired: Collection[str], match: Match
) -> tuple[list[Rule], dict[str, str]]:
    """Patterns that each pair many names of equal shapes in the only way there is, and those pairs."""
    unexpected = {name: shape for name, shape in unexpected.items() if not first_match(match.rules, name)[1]}
    votes = Counter[tuple[str, str]]()
    for name in list(missing)[:: len(missing) // _MOST_COMPARED + 1]:
        votes.update(_pattern(old, name) for old, shape in unexpected.items() if shape == missing[name])
    candidates: dict[Rule, dict[str, str]] = {}
    for pattern, _ in votes.most_common(4 * _MOST_COMPARED):
        if "{" in "".join(pattern).replace("{start}", "").replace("{rest}", ""):
            continue  # the braces of a name would be read as a placeholder
        rule = Rule(*pattern)
        moved = {old: new for old in unexpected if (new := rule.apply(old))}
        pairs = {old: new for old, new in moved.items() if new in missing and missing[new] == unexpected[old]}
        if len(pairs) >= _FEWEST_RENAMED and not any(map(rule.apply, paired)):
            candidates[rule] = pairs
    rules, found = list[Rule](), dict[str, str]()
    for rule, pairs in sorted(candidates.items(), key=lambda candidate: -len(candidate[1])):
        is_free = not any(first_match(rules, old)[1] for old in pairs) and not {*pairs.values()} & {
            *found.values()
        }
        if (
            is_free
            and len(rules) < _MOST_PATTERNS
            and not any(_is_rival(pairs, c) for c in candidates.values())
        ):
            rules.append(rule)
            found |= pairs
    return rules, found


def _pattern(old: str, new: str) -> tuple[str, str]:
    has_start, theirs, ours, has_rest = _difference(old, new)
    start, rest = ["{start}"] * has_start, ["{rest}"] * has_rest
    return ".".join(start + theirs + rest), ".".join(start + ours + rest)


def _is_rival(pairs: dict[str, str], other: dict[str, str]) -> bool:
    """Whether `other` pairs most of the same names in another way."""
    sources = {new: old for old, new in pairs.items()}
    contested = sum(pairs.get(old, new) != new or sources.get(new, old) != old for old, new in other.items())
    return 2 * contested > len(pairs)


def _globs(report: LoadReport, kept: Collection[str]) -> list[str]:
    """A few globs for all that does not fit and nothing that does. Weights that seem misnamed get none."""
    if report.suggestions.keys() & set(report.missing) or min(
        len(report.missing), len(report.unexpected)
    ) > len(kept):
        return []
    left = dict.fromkeys([*report.missing, *report.unexpected, *report.shape_mismatches])
    taken = {each for name in kept for each in _globs_for(name, True)}
    sides = [
        {each for name in side for each in _globs_for(name, False)}
        for side in (report.missing, report.unexpected)
    ]
    taken |= sides[0] & sides[1]
    covers = defaultdict(set)
    for name in left:
        for each in _globs_for(name, by_ending=not report.missing):
            if each not in taken:
                covers[each].add(name)
    globs: list[str] = []
    while left and covers and len(globs) < _MOST_PATTERNS:
        globs.append(max(covers, key=lambda each: len(covers[each] & left.keys())))
        for name in covers.pop(globs[-1]):
            left.pop(name, None)
    return [] if left else globs


def _globs_for(name: str, by_ending: bool) -> Iterator[str]:
    """The globs that match `name`, in the order of preference."""
    name = glob.escape(name)
    prefixes = list(prefixes_of(name))[1:]
    yield from (prefix + "*" for prefix in prefixes)
    yield name
    if by_ending:
        yield from ("*." + name[len(prefix) :] for prefix in prefixes)
