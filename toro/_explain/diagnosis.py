"""Trying each known kind of mistake on a failed call."""

from __future__ import annotations

import contextlib

from toro._compat.modes import unobserved
from toro._explain import axes, gradients, placement, ranges, sharding, sizes
from toro._explain.call import Diagnosis, Failure

# The first that knows the mistake wins.
_KNOWN = (
    gradients.backward,
    gradients.in_place_on_a_leaf,
    sharding.partly_distributed,
    sharding.uneven_mean,
    placement.mixed_devices,
    axes.no_such_axis,
    sizes.product,
    sizes.linear,
    sizes.channels,
    sizes.classes_last,
    sizes.broadcasting,
    sizes.growing_in_place,
    axes.element_count,
    axes.view_needs_a_copy,
    axes.joining,
    axes.not_one_value,
    ranges.value_out_of_range,
    placement.needs_class_numbers,
    placement.mixed_dtypes,
    placement.needs_floats,
)


def diagnose(failure: Failure) -> Diagnosis | None:
    with unobserved():
        for known in _KNOWN:
            # The arguments may be anything at all. Where they defeat a check, torch's own words still stand.
            with contextlib.suppress(Exception):
                if found := known(failure):
                    return found
    return None
