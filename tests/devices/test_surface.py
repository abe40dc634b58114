"""No method reads a device's values, or brings in a CPU tensor, where torch's own does not."""

import itertools

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import toro
from tests.devices.traffic import Traffic
from tests.tensor.surface import catalogue, database
from tests.tensor.surface.test_operator_database import _call
from tests.tensor.surface.test_own_cases import CASES as OWN_CASES

SAMPLES = 6


def _calls():
    """`(method, reference, args, kwargs)` for a few samples of every method that torch can run."""
    for method, op in database.cases():
        if method == "__getitem__":  # the meta device hides torch's own upload of a list; cases.py covers it
            continue
        samples = op.sample_inputs_func(op, "cpu", database.dtypes(op)[0], False)
        for sample in itertools.islice(samples, SAMPLES):
            if isinstance(sample.input, torch.Tensor) or not op.name.startswith("atleast_"):
                yield method, catalogue.reference(method), *_call(method, sample)
    for case in OWN_CASES:
        method, args, kwargs, reference, _ = case.values
        if reference := reference or catalogue.reference(method):
            yield method, reference, args, kwargs


def _observe(function, args, kwargs, convert):
    args, kwargs = tree_map_only(
        torch.Tensor, lambda t: convert(t.detach().to("meta")), (tuple(args), kwargs)
    )
    with Traffic() as traffic:
        result = toro.unwrap(function(*args, **kwargs))
    devices = [leaf.device for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
    return len(traffic.reads), len(traffic.uploads), devices


@pytest.mark.filterwarnings("ignore")
def test_every_method_stays_on_the_device_as_far_as_torch_does():
    compared, faults = set(), {}
    for method, reference, args, kwargs in _calls():
        try:
            theirs = _observe(reference, args, kwargs, lambda tensor: tensor)
        except Exception:  # torch itself needs the values
            continue
        compared.add(method)
        try:
            if (ours := _observe(catalogue.caller(method), args, kwargs, toro.wrap)) != theirs:
                faults[method] = ours, theirs
        except Exception as error:
            faults[method] = error
    assert faults == {}
    assert len(compared) > 750
