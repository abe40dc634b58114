"""Every transform alone, in every pair, and in each of autograd's modes."""

import itertools

import pytest
import torch

import toro
from tests.autograd.support import TRANSFORMS, assert_same, backward_gradient, curve, ours, plain, point
from toro import Tensor


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_equals_plain_autograd(name):
    assert_same(ours(name, curve)(Tensor(point())), plain(name, curve)(point()).detach())


@pytest.mark.parametrize(("outer", "inner"), list(itertools.product(TRANSFORMS, repeat=2)))
def test_a_nested_pair_equals_plain_autograd(outer, inner):
    x = point()[:2]
    assert_same(ours(outer, ours(inner, curve))(Tensor(x)), plain(outer, plain(inner, curve))(x).detach())


@pytest.mark.parametrize("name", TRANSFORMS)
def test_backward_passes_through_a_transform(name):
    x = point().requires_grad_()
    plain(name, curve)(x).sum().backward()
    assert_same(backward_gradient(ours(name, curve), point()), x.grad)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_backward_reaches_a_tensor_that_the_function_closes_over(name):
    w = point().requires_grad_()
    plain(name, lambda x: curve(x * w))(point()).sum().backward()
    found = backward_gradient(lambda w: ours(name, lambda x: curve(x * w))(Tensor(point())), point())
    assert_same(found, w.grad)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_still_differentiates_where_autograd_is_off(name, mode):
    w = point().requires_grad_()
    with mode():
        result = ours(name, lambda x: curve(x * w))(Tensor(point()))
    assert not result.requires_grad
    assert_same(result, plain(name, lambda x: curve(x * w))(point()).detach())


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_function_may_close_over_a_tensor_made_in_inference_mode(name):
    with torch.inference_mode():
        w = point()
        result = ours(name, lambda x: curve(x * w))(Tensor(point()))
    assert_same(result, plain(name, lambda x: curve(x * point()))(point()).detach())


def test_a_pullback_works_in_inference_mode():
    _, pullback = toro.vjp(Tensor.sqr, Tensor(point()))
    with torch.inference_mode():
        assert_same(pullback(point()), (2 * point() ** 2,))


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_leaves_its_argument_as_it_was(name):
    x = Tensor(point())
    ours(name, curve)(x)
    assert x.tolist() == point().tolist()
    assert not x.requires_grad
    tracked = x.with_grad()
    ours(name, curve)(tracked)
    assert tracked.grad is None


def test_nested_derivatives_do_not_confuse_their_variables():
    # d/dx (x * d/dy (x + y)) is 1, and 2 where the two perturbations are mixed up.
    one = Tensor(1.0)
    assert toro.grad(lambda x: x * toro.grad(lambda y: x + y)(one))(one).item() == 1
    assert toro.jvp(lambda x: x * toro.jvp(lambda y: x + y, one, one)[1], one, one)[1].item() == 1
