import pytest

import toro
from toro import Tensor


def _loss(p):
    return (p["w"] + p["v"].reshape(2)).sqr().sum()


def _after_the_fact(p):
    p = toro.tree_map(Tensor.with_grad, p)
    return _loss(p).grad_wrt(p)


@pytest.mark.parametrize(
    "gradients",
    [
        toro.grad(_loss),
        _after_the_fact,
        lambda p: toro.value_and_grad(_loss)(p)[1],
        lambda p: toro.jacobian(_loss)(p),
        lambda p: toro.vjp(_loss, p)[1](Tensor(1.0))[0],
        lambda p: toro.per_sample_grad(lambda p, k: _loss(p) * k)(p, Tensor([1.0])),
    ],
)
def test_each_gradient_can_be_changed_in_place_by_itself(gradients):
    found = gradients({"w": Tensor([1.0, 2.0]), "v": Tensor([[1.0, 2.0]])})
    toro.tree_map(lambda g: g.mul_(0.5), found)
    assert [g.flatten().tolist() for g in found.values()] == [[2, 4], [2, 4]]
