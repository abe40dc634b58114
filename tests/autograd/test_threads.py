"""Transforms from several threads. Each test holds one thread inside while another tries to run."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import toro
from toro import Tensor


def overlapping(work):
    """The results of `work(k, pause)` in two threads, where `pause` waits a moment for the other to come too."""
    meeting = threading.Barrier(2)

    def pause():
        try:
            meeting.wait(0.1)
        except threading.BrokenBarrierError:
            return

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda k: work(k, pause), (1.0, 2.0)))


@pytest.mark.parametrize(
    "derivative",
    [
        lambda f, x: toro.jvp(f, x, x.ones_like())[1],
        lambda f, x: toro.jacobian(f, mode="forward")(x),
        lambda f, x: toro.hvp(lambda x: f(x) * x / 3, x, x.ones_like(), mode="forward"),
        lambda f, x: toro.grad(f)(x),
    ],
)
def test_each_thread_gets_its_own_derivative(derivative):
    def work(k, pause):
        def square(x):
            pause()
            threading.Event().wait(0.02 * k)
            return x * x

        return derivative(square, Tensor(3 * k)).item()

    assert overlapping(work) == pytest.approx([6, 12])


def test_apply_uses_each_threads_parameters_and_restores_the_modules():
    class Paused(nn.Linear):
        def forward(self, x, pause):
            pause()
            return super().forward(x)

    module = Paused(1, 1, bias=False)
    own, (apply, _) = module.weight, toro.functional(module)
    assert overlapping(lambda k, pause: apply({"weight": Tensor([[k]])}, Tensor([1.0]), pause).item()) == [
        1,
        2,
    ]
    assert module.weight is own


def test_gradcheck_does_not_rewind_the_random_numbers_of_another_thread():
    drawn = []
    with ThreadPoolExecutor(1) as pool:

        def f(x):
            drawn.append(pool.submit(torch.rand, ()).result().item())
            return x.dropout(0.5, True)

        toro.gradcheck(f, Tensor.ones(3))
    assert len(set(drawn)) == len(drawn) > 1
