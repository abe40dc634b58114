"""Every transform takes every kind of tree, and keeps a Weights with its ties."""

import dataclasses
from types import MappingProxyType

import pytest
import torch

import toro
from tests.autograd.support import assert_same, point
from toro import Tensor, ToroError, Weights


@dataclasses.dataclass(frozen=True)
class Layer:
    a: Tensor
    b: Tensor
    bias: None = None

    def __getitem__(self, name):
        return getattr(self, name)


def loss(p):
    return (p["a"] * p["b"].sqr()).sum()


def _after_the_fact(p):
    p = toro.tree_map(lambda x: x.with_grad() if x.is_floating_point() else x, p)
    return loss(p).grad_wrt(p)


def _first(tree):
    return toro.tree_map(lambda x: x[0] if x.dim() == 2 else x, tree)


GRADIENTS = {
    "grad": toro.grad(loss),
    "value_and_grad": lambda p: toro.value_and_grad(loss)(p)[1],
    "jacobian": toro.jacobian(loss),
    "forward jacobian": toro.jacobian(loss, mode="forward"),
    "vjp": lambda p: toro.vjp(loss, p)[1](Tensor(1.0).double())[0],
    # For a cubic form, H p is twice the gradient.
    "hvp": lambda p: toro.hvp(lambda p: loss(p) / 2, p, p),
    "forward hvp": lambda p: toro.hvp(lambda p: loss(p) / 2, p, p, mode="forward"),
    "per_sample_grad": lambda p: _first(toro.per_sample_grad(lambda p, k: loss(p) * k)(p, Tensor([1.0]))),
    "grad_wrt": _after_the_fact,
}


def tied():
    x = Tensor(point())
    return Weights(a=x, b=x, steps=Tensor(7), mask=Tensor([True]))


@pytest.mark.parametrize("name", GRADIENTS)
@pytest.mark.parametrize("kind", [Layer, dict, lambda **items: MappingProxyType(items)])
def test_outside_a_weights_each_position_is_its_own_variable(name, kind):
    x = Tensor(point())
    found = GRADIENTS[name](kind(a=x, b=x))
    assert type(found) is type(kind(a=x, b=x))
    assert_same([found["a"], found["b"]], [point() ** 2, 2 * point() ** 2])


def assert_whole(found):
    assert type(found) is Weights
    assert found["a"].raw is found["b"].raw
    assert_same(found["a"], 3 * point() ** 2)
    assert (found["steps"].item(), found["mask"].tolist()) == (7, [True])


@pytest.mark.parametrize("name", GRADIENTS)
def test_a_tie_has_one_whole_gradient_and_integers_are_carried_over(name):
    assert_whole(GRADIENTS[name](tied()))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["grad", "forward jacobian", "hvp"])
def test_ties_hold_under_the_compiler(name):
    torch.compiler.reset()
    assert_whole(torch.compile(GRADIENTS[name], backend="aot_eager", fullgraph=True)(tied()))


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_equal_gradients_do_not_become_a_tie(is_compiled):
    def size(p):
        return toro.grad(lambda p: (p["a"] + p["b"]).sum())(p).norm()

    size = torch.compile(size, backend="aot_eager", fullgraph=True) if is_compiled else size
    assert size(Weights(a=Tensor.zeros(2), b=Tensor.zeros(2))).item() == 2


def test_the_function_sees_a_weights_in_which_a_tie_counts_once():
    assert_same(toro.grad(lambda p: p.dot(p))(tied())["b"], 2 * point())
    assert_same(toro.grad(lambda x, p: x * p.dot(p))(Tensor(1.0).double(), tied()), point().dot(point()))
    assert_same(toro.jvp(lambda p: p.dot(p), tied(), tied())[1], 2 * point().dot(point()))


def test_a_tangent_must_agree_under_the_names_of_a_tie():
    with pytest.raises(ToroError, match="tied names"):
        toro.jvp(loss, tied(), tied() | {"b": Tensor(point() * 2)})


@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_a_hessian_is_a_tree_of_trees(mode):
    assert_same(toro.hessian(loss, mode=mode)(tied())["a"]["b"], 6 * point().diag())
    assert_same(toro.hessian(loss, mode=mode)(Layer(point(), point())).a.b, 2 * point().diag())


def test_vmap_maps_and_returns_any_tree():
    rows = torch.randn(2, 3).double()
    found = toro.vmap(lambda p: Layer(p.a * p.b, p.a), (Layer(0, None),), Layer(0, 1))(Layer(rows, point()))
    assert_same([found.a, found.b], [rows * point(), rows.T])
    found = toro.vmap(lambda p: p * p.dot(p))(Weights(a=rows, b=rows, n=Tensor([1, 2])))
    assert found["a"].raw is found["b"].raw
    assert_same([found["a"], found["n"]], [rows * rows.square().sum(1, keepdim=True), torch.tensor([1, 2])])


@pytest.mark.parametrize("transform", [toro.vmap, toro.per_sample_grad])
def test_a_list_of_numbers_is_not_mistaken_for_a_batch(transform):
    with pytest.raises(ToroError, match="only tensors can be mapped over, and the arguments hold a float"):
        transform(lambda w, x, y: w.sum())(point(), point(), [1.0, 2.0, 3.0])


def test_gradcheck_takes_a_dataclass_and_a_tie():
    assert [row.name for row in toro.gradcheck(loss, Layer(point(), point())).rows] == [
        "input 0.a",
        "input 0.b",
    ]
    assert [row.name for row in toro.gradcheck(lambda p: p.dot(p), tied()).rows] == ["input 0.a"]
