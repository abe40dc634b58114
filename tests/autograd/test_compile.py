"""Under torch.compile, a gradient is the eager one, or an error."""

import pytest
import torch
from torch import nn

import toro
from tests.autograd.support import TRANSFORMS, assert_same, backward_gradient, curve, ours, plain, point
from toro import GradError, Tensor


def compiled(f, *, whole=False, backend="aot_eager"):
    return torch.compile(f, backend=backend, fullgraph=whole)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_compiles_whole(name):
    assert_same(
        compiled(ours(name, curve), whole=True)(Tensor(point())), plain(name, curve)(point()).detach()
    )


@pytest.mark.parametrize("name", ["grad", "vmap", "forward jvp"])
def test_a_transform_of_a_compiled_function_is_right(name):
    assert_same(ours(name, compiled(curve))(Tensor(point())), plain(name, curve)(point()).detach())


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_graph_break_inside_a_transform_loses_nothing(name):
    def broken(x):
        y = x.exp()
        torch._dynamo.graph_break()
        return y * x

    assert_same(compiled(ours(name, broken))(Tensor(point())), plain(name, broken)(point()).detach())


@pytest.mark.parametrize("name", ["grad", "forward jvp"])
def test_a_compiled_transform_differentiates_in_inference_mode(name):
    with torch.inference_mode():
        found = compiled(ours(name, curve))(Tensor(point()))
    assert_same(found, plain(name, curve)(point()).detach())


def test_a_pullback_may_be_compiled_by_itself():
    _, pullback = toro.vjp(Tensor.exp, point())
    assert_same(compiled(pullback)(point()), (point().exp() * point(),))
    assert_same(compiled(toro.vmap(pullback))(torch.eye(3).double()), (point().exp().diag(),))


def test_two_transforms_of_one_function_are_told_apart():
    def f(x):
        return x.pow(3).sum()

    assert_same(compiled(toro.grad(f))(point()), 3 * point() ** 2)
    assert_same(compiled(toro.hessian(f))(point()), 6 * point().diag())
    assert_same(compiled(toro.grad(compiled(f)))(point()), 3 * point() ** 2)


def test_argnums_and_axes_may_change_between_compilations():
    a, b = Tensor([[1.0, 2.0], [3.0, 4.0]]), Tensor([[5.0, 6.0], [7.0, 8.0]])

    def f(a, b):
        return (a * b).sum()

    for number in (0, 1, 0, -1):
        gradient = torch.compile(toro.grad(f, number), backend="eager")(a, b)
        assert_same(gradient, a if number else b)
        sums = torch.compile(toro.vmap(f, number), backend="eager")(a, b)
        assert_same(sums, (a * b).sum(0 if number else 1))


def test_a_newton_step_compiles_whole():
    def f(x):
        return x.pow(4).sum()

    step = compiled(lambda x: x - x.hessian(f).solve(x.grad_of(f)), whole=True)
    assert_same(step(Tensor(point())), point() * 2 / 3)


def test_a_training_step_on_a_module_compiles_whole():
    module, x = nn.Linear(3, 1).double(), torch.randn(4, 3).double()
    apply, params = toro.functional(module)

    def step(params, x):
        grads = toro.per_sample_grad(lambda p, x: apply(p, x).sum())(params, x)
        return toro.tree_map(lambda p, g: p - g.mean(0), params, grads)

    expected = {"weight": module.weight.detach() - x.mean(0), "bias": module.bias.detach() - 1}
    assert_same(compiled(step, whole=True)(params, Tensor(x)), toro.Weights(expected))


# Each has the value x, and the slope beside it.
LINKS = {
    "custom_grad": (toro.custom_grad(lambda x: x * 1, lambda grad, output, x: grad * 5), 5),
    "straight_through": (lambda x: x.straight_through(lambda v: v * 1), 1),
    "scale_grad": (lambda x: x.scale_grad(-2), -2),
    "clip_grad": (lambda x: x.clip_grad(0, 0), 0),
    "checkpoint": (lambda x: x.checkpoint(lambda v: v.exp().log()), 1),
}


def cubed(link):
    return lambda x: LINKS[link][0](x).pow(3) + x


def slope(link):
    return 3 * point() ** 2 * LINKS[link][1] + 1


@pytest.mark.parametrize("link", LINKS)
def test_a_link_compiles_whole_for_backward(link):
    f = compiled(cubed(link), whole=True)
    assert_same(f(Tensor(point())), point() ** 3 + point())
    assert_same(backward_gradient(f, point()), slope(link))


@pytest.mark.parametrize("link", LINKS)
def test_a_link_keeps_its_rule_in_a_compiled_transform(link):
    whole = link not in ("custom_grad", "clip_grad")
    assert_same(compiled(toro.jacobian(cubed(link)), whole=whole)(Tensor(point())), slope(link).diag())
    assert_same(backward_gradient(compiled(toro.vmap(cubed(link)), whole=whole), point()), slope(link))


def test_a_compiled_hessian_differentiates_a_custom_rule():
    sine = toro.custom_grad(lambda x: x.detach().sin(), lambda grad, output, x: grad * x.cos())
    assert_same(compiled(toro.hessian(lambda x: sine(x).sum()))(Tensor(point())), -point().sin().diag())


def test_a_rule_in_a_transform_says_why_it_does_not_compile_whole():
    with pytest.raises(torch._dynamo.exc.Unsupported, match="custom_grad must run eagerly here"):
        compiled(toro.jacobian(cubed("custom_grad")), whole=True)(Tensor(point()))


def test_compiling_hides_no_error_of_custom_grad():
    w, x = Tensor(point()).with_grad(), Tensor(point())
    with pytest.raises(GradError, match="forward mode"):
        compiled(lambda x: toro.jvp(cubed("custom_grad"), x, x))(x)
    with pytest.raises(GradError, match="not one of its positional inputs"):
        compiled(toro.custom_grad(lambda x: x * w, lambda grad, output, x: grad))(x)
    with pytest.raises(GradError, match="The shapes must be equal"):
        backward_gradient(compiled(toro.custom_grad(Tensor.sin, lambda grad, output, x: grad.sum())), point())


def test_tap_grad_fires_on_every_compiled_call():
    seen = []
    f = compiled(lambda x: x.tap_grad(seen.append).sqr())
    for k in (1, 2):
        backward_gradient(f, k * point())
    assert_same(seen, [2 * point(), 4 * point()])


def test_a_second_derivative_of_compiled_code_is_refused_and_not_zero():
    x = Tensor(point()).with_grad()
    loss = x.through(compiled(lambda x: (x * 2).pow(3))).sum()
    with pytest.raises(GradError, match="it is compiled or once_differentiable"):
        loss.grad_wrt(x, create_graph=True)


def test_a_second_derivative_of_a_traced_rule_is_right_or_refused():
    sine = toro.custom_grad(Tensor.sin, lambda grad, output, x: grad * x.cos())
    x = Tensor(point()).with_grad()
    loss = (compiled(sine, backend="eager")(x) + x.pow(3)).sum()
    try:
        first = loss.grad_wrt(x, create_graph=True)
    except GradError as error:
        assert "it is compiled" in str(error)
    else:
        assert_same(first.sum().grad_wrt(x), 6 * point() - point().sin())
