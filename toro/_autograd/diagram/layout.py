"""Placing a graph in rows, so that every edge runs down and none passes through a box."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from statistics import fmean

_GAP = 18.0
_SWEEPS = 6
_WIDEST_ROW = 720.0


@dataclass(eq=False)
class Place:
    """The room in one row for a box, or for a lane in which edges pass that row."""

    row: int
    width: float
    x: float = 0.0
    above: list[Place] = field(default_factory=list)
    below: list[Place] = field(default_factory=list)


def arrange(inputs: list[list[int]], widths: list[float]) -> tuple[list[Place], list[Place]]:
    """The places of the boxes, and those of the lanes. Each box comes before its `inputs`."""
    places = [Place(0, width) for width in widths]
    for place, afters in zip(places, inputs, strict=True):
        for after in afters:
            places[after].row = max(places[after].row, place.row + 1)
    _wrap_leaves(places, inputs)

    # All edges into one box share their lanes.
    lanes: dict[tuple[int, int], Place] = {}
    for place, afters in zip(places, inputs, strict=True):
        for after in afters:
            upper = place
            for row in range(place.row + 1, places[after].row + 1):
                lower = (
                    places[after]
                    if row == places[after].row
                    else lanes.setdefault((after, row), Place(row, 0))
                )
                if lower in upper.below:
                    break
                upper.below.append(lower)
                lower.above.append(upper)
                upper = lower

    rows = [[places[0]]]
    while lower_row := list(dict.fromkeys(lower for place in rows[-1] for lower in place.below)):
        rows.append(lower_row)
    for sweep in range(_SWEEPS):
        for members in rows[1:]:
            _settle(members, [_pull(place, place.above) for place in members])
        if sweep < _SWEEPS - 1:
            for members in reversed(rows[:-1]):
                _settle(members, [_pull(place, place.below) for place in members])

    left = min(members[0].x - members[0].width / 2 for members in rows)
    for members in rows:
        for place in members:
            place.x -= left
    return places, list(lanes.values())


def _wrap_leaves(places: list[Place], inputs: list[list[int]]) -> None:
    """Move each leaf down to the first row that has room for it."""
    taken: defaultdict[int, float] = defaultdict(float)
    for place, afters in sorted(zip(places, inputs, strict=True), key=lambda pair: not pair[1]):
        while not afters and taken[place.row] and taken[place.row] + place.width > _WIDEST_ROW:
            place.row += 1
        taken[place.row] += place.width + _GAP


def _pull(place: Place, neighbours: list[Place]) -> float:
    """Where `place` would best be. Leaves pull little, which keeps a long chain straight."""
    if not neighbours:
        return place.x
    weights = [1.0 if other.below else 0.05 for other in neighbours]
    return sum(other.x * weight for other, weight in zip(neighbours, weights, strict=True)) / sum(weights)


def _settle(row: list[Place], wishes: list[float]) -> None:
    """Order `row` by its wishes, and move each place as near to its own as the others allow."""
    wished = dict(zip(row, wishes, strict=True))
    row.sort(key=wished.__getitem__)
    # Places that would overlap form a cluster, which moves as one. It holds its members' offsets in a
    # tightly packed row, and the shifts from there that they wish for.
    clusters: list[list[tuple[Place, float, float]]] = []
    edge = 0.0
    for place in row:
        offset = edge + place.width / 2
        edge += place.width + _GAP
        clusters.append([(place, offset, wished[place] - offset)])
        while len(clusters) > 1 and _shift(clusters[-2]) > _shift(clusters[-1]):
            clusters[-2:] = [clusters[-2] + clusters[-1]]
    for cluster in clusters:
        shift = _shift(cluster)
        for place, offset, _ in cluster:
            place.x = offset + shift


def _shift(cluster: list[tuple[Place, float, float]]) -> float:
    # Leaves give way to the boxes that lead further.
    leading = [shift for place, _, shift in cluster if any(lower.below for lower in place.below)]
    return fmean(leading or [shift for _, _, shift in cluster])
