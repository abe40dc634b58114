"""Every method against the samples that torch tests its own operators with."""

import inspect
import itertools

import pytest
import torch

from tests.tensor.surface import catalogue, database
from tests.tensor.surface.comparison import assert_agrees

CASES = [
    pytest.param(method, op, id="-".join(filter(None, (method, op.name, op.variant_test_name))))
    for method, op in database.cases()
]
# The first dtype gets this many samples, spread over all that there are, and the others a few.
MOST_SAMPLES, FEW_SAMPLES = 60, 6
UNINITIALISED = {"empty_like", "new_empty", "new_empty_strided", "resize_", "resize_as_"}
# Arguments that samples use and toro leaves out: deprecated, private, or about allocation.
DROPPED = {"size_average", "reduce", "_random_samples", "requires_grad", "layout"}
# One parameter of toro's stands for those of several overloads, or torch's has a name that cannot be written.
NAMED_OTHERWISE = {
    "max",
    "min",
    "std",
    "var",
    "std_mean",
    "var_mean",
    "randint_like",
    "uniform_",
    "__getitem__",
}
NAMED_OTHERWISE |= {"tensor_split", "hsplit", "vsplit", "dsplit"}


def _samples(op, dtype, most):
    tracked = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    samples = list(op.sample_inputs("cpu", dtype, requires_grad=tracked))
    if op.name.startswith("atleast_"):  # the function also takes a list; a method cannot
        samples = [sample for sample in samples if isinstance(sample.input, torch.Tensor)]
    return samples[:: -(-len(samples) // most) or 1]


def _call(method, sample):
    parameters = inspect.signature(catalogue.definition(method)).parameters
    kwargs = {k: v for k, v in sample.kwargs.items() if k in parameters or k not in DROPPED}
    if method.startswith("dropout"):
        kwargs.setdefault("training", True)
    return (sample.input, *sample.args), kwargs


def _by_keyword(method, args, kwargs):
    """The same call with every argument named as toro names it, or `None` if that changes nothing."""
    parameters = list(inspect.signature(catalogue.definition(method)).parameters.values())[1 : len(args)]
    if method in NAMED_OTHERWISE:
        return None
    if not 0 < len(parameters) == len(args) - 1 or any(p.kind != p.POSITIONAL_OR_KEYWORD for p in parameters):
        return None
    return args[:1], {**{p.name: arg for p, arg in zip(parameters, args[1:], strict=True)}, **kwargs}


@pytest.mark.parametrize(("method", "op"), CASES)
def test_method_agrees_with_torch(method, op):
    accepted, named = 0, []
    values = method not in UNINITIALISED
    for dtype, most in zip(database.dtypes(op), [MOST_SAMPLES, FEW_SAMPLES, FEW_SAMPLES], strict=False):
        for sample in _samples(op, dtype, most):
            args, kwargs = _call(method, sample)
            if assert_agrees(method, args, kwargs, values=values):
                accepted += 1
                if not any(named) and (call := _by_keyword(method, args, kwargs)):
                    named.append(assert_agrees(method, *call, values=values))
    if not accepted and torch.__version__ < "2.13":
        pytest.skip("this older release refuses all of its own samples")
    assert accepted, "torch refused every sample, so nothing was compared"
    assert any(named) or not named, "torch does not know the arguments by toro's names"


@pytest.mark.parametrize(("method", "op"), [case for case in CASES if case.values[1].error_inputs_func])
def test_method_fails_where_torch_does(method, op):
    for error in itertools.islice(op.error_inputs("cpu"), MOST_SAMPLES):
        if "out" not in error.sample_input.kwargs and isinstance(
            error.sample_input.input, (torch.Tensor, list)
        ):
            assert_agrees(method, *_call(method, error.sample_input))
