"""`gradcheck` and the curvature operators leave a function's state alone, and its derivatives right."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import toro
from tests.autograd.curvature.networks import dense_ggn, dense_hessian, differences
from toro import Tensor, unwrap

WRITERS = {
    "a new tensor": lambda x, buffer: torch.sin(x).exp_().square().sum(),
    "an item of a tuple": lambda x, buffer: x.sort()[0].exp_().square().sum(),
    "the result": lambda x, buffer: x.pow(3).max(0)[0].exp_(),
    "an array's memory": lambda x, buffer: torch.from_numpy(np.zeros(3)).add_(unwrap(x)).pow(3).sum(),
    "a result in an array's memory": lambda x, buffer: torch.from_numpy(np.zeros(())).add_(unwrap(x).prod()),
    "a buffer that backward needs": lambda x, buffer: (x * buffer.mul_(2)).pow(3).sum(),
}


@pytest.mark.parametrize("writes_to", WRITERS)
def test_derivatives_are_those_of_the_function_with_its_writes(writes_to):
    f = WRITERS[writes_to]
    x, buffer = torch.tensor([0.3, -0.2, 0.9], dtype=torch.float64), torch.ones(3, dtype=torch.float64)
    expected = differences(lambda x: differences(lambda x: f(x, buffer.clone()), x, 1e-4), x, 1e-4)
    hessian = toro.hessian_operator(lambda x: f(x, buffer), Tensor(x)).to_dense()
    assert_close(hessian.raw, expected, rtol=1e-5, atol=1e-5)
    assert toro.gradcheck(lambda x: f(x, buffer), x).max_error < 1e-6
    assert buffer.tolist() == [1, 1, 1]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.GRU(2, 2, batch_first=True), nn.Linear(2, 3)

    def forward(self, x):
        return self.head(self.rnn(x)[0].max(1)[0].sigmoid_())


@pytest.mark.parametrize("sizes", [[6], [4, 2]])
def test_the_curvature_of_a_network_that_works_in_place(sizes):
    module, x, y = Recurrent().double(), torch.randn(6, 3, 2, dtype=torch.float64), torch.randint(3, (6,))
    apply, params = toro.functional(module)
    data = list(zip(x.split(sizes), y.split(sizes), strict=True))
    hessian = toro.hessian_operator(lambda p, x, y: apply(p, x).cross_entropy(y), params, data)
    assert_close(hessian.to_dense().raw, dense_hessian(module, x, y))
    ggn = toro.ggn_operator(apply, Tensor.cross_entropy, params, data)
    assert_close(ggn.to_dense().raw, dense_ggn(module, x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_gradcheck_leaves_the_state_of_a_module_alone(dtype):
    layer = torch.nn.utils.parametrizations.spectral_norm(torch.nn.Linear(2, 2))
    module = torch.nn.Sequential(layer, torch.nn.BatchNorm1d(2, momentum=None)).to(dtype)
    before = {name: value.clone() for name, value in module.state_dict().items()}
    toro.gradcheck(module, torch.randn(3, 2))
    torch.testing.assert_close(dict(module.state_dict()), before, rtol=0, atol=0)


def test_old_memory_is_not_taken_for_a_temporary_that_was_freed():
    counts = [torch.zeros((), dtype=torch.int64) for _ in range(200)]

    def f(x):
        temporaries = [torch.ones(1) for _ in counts]
        del temporaries
        for count in counts:
            count.add_(1)
        return x * 2

    toro.gradcheck(f, torch.ones(1))
    assert torch.stack(counts).tolist() == [0] * 200


def test_a_gradient_from_before_is_left_alone():
    weight = torch.ones(3, dtype=torch.float64, requires_grad=True)
    weight.grad = torch.full_like(weight, 5)

    def f(x):
        weight.grad.zero_()
        return x * weight

    toro.gradcheck(f, torch.randn(3))
    assert weight.grad.tolist() == [5, 5, 5]


def test_a_cache_that_the_function_fills_stays_filled():
    cache = {}

    def f(x):
        if not cache:
            cache["scale"] = torch.zeros(3).fill_(2)
        return x * cache["scale"]

    toro.gradcheck(f, torch.randn(3))
    assert cache["scale"].tolist() == [2, 2, 2]
