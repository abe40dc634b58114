import math

import pytest
import torch
from torch.autograd.function import once_differentiable

import toro
from tests.autograd.support import assert_same, point
from toro import GradError, Tensor


def tracked():
    return Tensor(point()).with_grad()


def test_it_returns_the_structure_and_leaves_grad_alone():
    a, b = tracked(), tracked()
    a.grad = point()
    found = (a.sqr() + b.exp()).sum().grad_wrt({"a": a, "rest": [(b.raw,), a]})
    assert_same(found, {"a": 2 * point(), "rest": [(point().exp(),), 2 * point()]})
    assert a.grad.tolist() == point().tolist()
    assert b.grad is None
    assert not found["a"].requires_grad


def test_a_module_gives_its_trainable_parameters_by_name():
    module = torch.nn.Linear(3, 1).double()
    module.bias.requires_grad_(False)
    assert_same(Tensor(point()).through(module).grad_wrt(module), toro.Weights(weight=point()[None]))


def test_an_intermediate_or_the_loss_itself_may_be_asked_for():
    hidden = tracked().exp()
    loss = hidden.sqr().sum()
    assert_same(loss.grad_wrt(hidden), 2 * point().exp())
    assert loss.grad_wrt(loss).item() == 1


def test_a_retained_gradient_is_left_alone_too():
    hidden = tracked().exp().retain_grad()
    loss = hidden.sqr().sum()
    loss.grad_wrt(hidden)
    loss.backward(retain_graph=True)
    loss.grad_wrt(hidden)
    assert_same(hidden.grad, 2 * point().exp())


def test_the_graph_is_kept_unless_told_otherwise():
    x = tracked()
    loss = x.exp().sum()
    loss.grad_wrt(x)
    assert_same(loss.grad_wrt(x, retain_graph=False), point().exp())
    with pytest.raises(GradError, match=r"grad_wrt: .*a second time"):
        loss.grad_wrt(x)


@pytest.mark.parametrize("create_graph", [False, True])
def test_an_unused_input_is_named_or_gets_zeros(create_graph):
    x, inputs = tracked(), {"a": tracked(), "b": [Tensor.ones(2).with_grad()]}
    with pytest.raises(
        GradError, match=r"not depend on x.a, f64\[3\], nor on x.b\[0\], f32\[2\].*allow_unused"
    ):
        x.sum().grad_wrt({"used": x, **inputs}, create_graph)
    found = x.sum().grad_wrt(inputs, create_graph, allow_unused=True)
    assert_same(found, {"a": torch.zeros(3).double(), "b": [torch.zeros(2)]})


def test_derivatives_nest_to_any_order_and_end_in_zeros():
    x = Tensor(2.0).with_grad()
    y, found = x * x * x, []
    for _ in range(6):
        y = y.grad_wrt(x, create_graph=True)
        found.append(y.item())
    assert found == [12, 12, 6, 0, 0, 0]


@pytest.mark.parametrize("f", [lambda x: x, lambda x: 3 * x + 1, Tensor.relu, lambda x: x.clip_grad(-9, 9)])
def test_the_second_derivative_of_a_linear_function_is_zero(f):
    x = tracked()
    first = f(x).sum().grad_wrt(x, create_graph=True)
    assert first.sum().grad_wrt(x).tolist() == [0, 0, 0]
    first.sum().backward()
    assert x.grad.tolist() == [0, 0, 0]


def test_a_linear_layer_has_zero_curvature_and_true_mixed_derivatives():
    x, w, b, stranger = tracked(), tracked(), tracked(), tracked()
    slope = (x * w + b).sum().grad_wrt(x, create_graph=True).sqr().sum()
    assert_same(slope.grad_wrt([x, w, b]), [0 * point().abs(), 2 * point(), 0 * point().abs()])
    with pytest.raises(GradError, match="does not depend on x"):
        slope.grad_wrt(stranger)


def test_a_constant_gradient_is_exact_at_infinity():
    x = Tensor([math.inf, math.nan]).with_grad()
    assert (2 * x).sum().grad_wrt(x, create_graph=True).tolist() == [2, 2]


def test_a_gradient_penalty_trains_as_in_torch():
    module, x = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh()).double(), tracked()
    (slope,) = torch.autograd.grad(module(x.raw).sum(), x.raw, create_graph=True)
    (expected,) = torch.autograd.grad(slope.square().sum(), module[0].weight)
    x.through(module).sum().grad_wrt(x, create_graph=True).sqr().sum().backward()
    torch.testing.assert_close(module[0].weight.grad, expected)


def test_it_works_inside_a_transform_and_under_no_grad():
    assert_same(toro.grad(lambda x: x.pow(3).sum().grad_wrt(x, True).sum())(point()), 6 * point())
    x = tracked()
    loss = x.pow(3).sum()
    with toro.no_grad():
        first = loss.grad_wrt(x, create_graph=True)
    assert_same(first.sum().grad_wrt(x), 6 * point())


def test_forgetting_create_graph_is_an_error_and_not_a_zero():
    x = tracked()
    with pytest.raises(GradError, match="without create_graph=True"):
        x.pow(3).sum().grad_wrt(x).sum().grad_wrt(x)


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos()


class OnceSine(Sine):
    backward = staticmethod(once_differentiable(Sine.backward))


class DetachedSine(Sine):
    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].detach().cos()


def test_a_function_with_a_differentiable_backward_nests():
    x = tracked()
    assert_same(x.through(Sine.apply).sum().grad_wrt(x, True).sum().grad_wrt(x), -point().sin())


def test_a_function_without_a_second_derivative_is_refused_only_where_it_is_on_the_way():
    x, w = tracked(), tracked()
    loss = (x.through(OnceSine.apply) * w.sqr() + x.pow(3)).sum()
    with pytest.raises(GradError, match="OnceSineBackward has none"):
        loss.grad_wrt(x, create_graph=True)
    assert_same(loss.grad_wrt(x), point().cos() * point() ** 2 + 3 * point() ** 2)
    assert_same(loss.grad_wrt(w, True).sum().grad_wrt(w), 2 * point().sin())


@pytest.mark.parametrize("weight", [point, tracked])
def test_a_backward_pass_out_of_autograds_sight_does_not_pass_for_linear(weight):
    x = tracked()
    first = (x.through(DetachedSine.apply) * weight()).sum().grad_wrt(x, create_graph=True)
    with pytest.raises(GradError, match="does not depend on x"):
        first.sum().grad_wrt(x)


def test_a_sparse_gradient_stays_sparse():
    table = Tensor.ones(3, 2).with_grad()
    found = Tensor([2, 2]).embedding(table, sparse=True).sum().grad_wrt(table)
    assert found.is_sparse
    assert found.to_dense().tolist() == [[0, 0], [0, 0], [2, 2]]


@pytest.mark.parametrize(
    ("ask", "words"),
    [
        (lambda x: x.grad_wrt(x), r"the loss, f64\[3\], is not one number"),
        (lambda x: x.argmax().grad_wrt(x), "not a real floating-point number"),
        (lambda x: x.sum().grad_wrt([x, x.detach()]), r"x\[1\], f64\[3\], is not tracked"),
        (lambda x: x.sum().grad_wrt({"lr": 0.1}), "x.lr is a float, not a tensor"),
        (lambda x: x.sum().grad_wrt([]), "holds no tensor"),
        (lambda x: x.detach().sum().grad_wrt(x), "It is not tracked at all"),
    ],
)
def test_what_has_no_gradient_is_refused(ask, words):
    with pytest.raises(GradError, match=f"grad_wrt: .*{words}"):
        ask(tracked())


def test_a_slice_of_the_input_is_not_offered_zeros():
    w = Tensor([1.0, 2.0]).with_grad()
    with pytest.raises(GradError, match="by the whole, and index the result") as caught:
        w.pow(3).sum().grad_wrt(w[0])
    assert "allow_unused" not in str(caught.value)
    assert w.pow(3).sum().grad_wrt(w)[0].item() == 3


def test_several_inputs_go_in_one_argument():
    w, v = Tensor(2.0).with_grad(), Tensor(3.0).with_grad()
    with pytest.raises(GradError, match=r"grad_wrt\(\[x, y\]\)"):
        (w * v).grad_wrt(w, v)
    assert [g.item() for g in (w * v).grad_wrt(x for x in (w, v))] == [3, 2]


def test_a_cotangent_weights_an_output_that_is_not_one_number():
    x, u = tracked(), torch.tensor([1.0, 2.0, 3.0]).double()
    assert_same(x.sin().grad_wrt(x, cotangent=Tensor(u)), point().cos() * u)
    slope = x.pow(3).grad_wrt(x, create_graph=True, cotangent=u)
    assert_same(slope.grad_wrt(x, cotangent=u), 6 * point() * u * u)
    with pytest.raises(
        toro.ShapeError, match=r"cotangent must be a tensor shaped like f64\[3\], not f64\[1\]"
    ):
        x.sin().grad_wrt(x, cotangent=u[:1])


def test_a_tensor_on_the_way_keeps_the_gradient_that_it_retains():
    x = tracked()
    hidden = x.exp().retain_grad()
    loss = hidden.sum()
    loss.grad_wrt(x)
    assert hidden.grad is None
    loss.backward()
    assert_same(hidden.grad, torch.ones(3).double())
