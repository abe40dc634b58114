import pytest
import torch
from torch import func

import toro
from tests.autograd.support import assert_same, curve, point
from toro import DTypeError, GradError, ShapeError, Tensor, ToroError


def arguments():
    a, b, x = torch.randn(3, 3, dtype=torch.float64)
    return {"b": b, "a": [a]}, x


def f(p, x):
    return {"y": curve(p["a"][0] * x), "s": (p["b"] * x).pow(3).sum()}


def scalar(p, x):
    return f(p, x)["y"].sum() * f(p, x)["s"]


@pytest.mark.parametrize("has_aux", [False, True])
def test_jvp_is_as_in_torch_func(has_aux):
    g = (lambda p, x: (f(p, x), [x * 2])) if has_aux else f
    primals, tangents = arguments(), arguments()
    ours = toro.jvp(g, toro.wrap(primals), toro.wrap(tangents), has_aux=has_aux)
    assert_same(ours, func.jvp(g, primals, tangents, has_aux=has_aux))


@pytest.mark.parametrize("has_aux", [False, True])
def test_vjp_is_as_in_torch_func_and_pulls_back_many_times(has_aux):
    g = (lambda p, x: (f(p, x), [x * 2])) if has_aux else f
    primals = arguments()
    value, pullback, *aux = toro.vjp(g, *toro.wrap(primals), has_aux=has_aux)
    expected, pull, *expected_aux = func.vjp(g, *primals, has_aux=has_aux)
    assert_same((value, aux), (expected, expected_aux))
    for _ in range(2):
        cotangents = f(*arguments())
        assert_same(pullback(toro.wrap(cotangents)), pull(cotangents))


@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_hvp_over_trees_is_the_derivative_of_the_gradient(mode):
    primals, tangents = arguments(), arguments()
    expected = func.jvp(func.grad(scalar, (0, 1)), primals, tangents)[1]
    assert_same(toro.hvp(scalar, toro.wrap(primals), toro.wrap(tangents), mode=mode), expected)


@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_the_hvp_of_a_linear_function_is_zero(mode):
    assert_same(toro.hvp(Tensor.sum, point(), point(), mode=mode), torch.zeros(3).double())


def test_a_list_or_a_dict_is_one_argument():
    x = point()
    assert_same(toro.jvp(lambda p: p[0] * p[1], [x, x], [x, 2 * x])[1], 3 * x * x)
    assert_same(toro.hvp(lambda p: p["x"].pow(3).sum(), {"x": x}, {"x": x}), {"x": 6 * x * x})


def test_dicts_are_matched_by_key_and_not_by_order():
    x, zero = point(), torch.zeros(3).double()
    assert_same(toro.jvp(lambda p: p["a"] + 10 * p["b"], {"a": x, "b": x}, {"b": x, "a": zero})[1], 10 * x)
    _, pullback = toro.vjp(lambda x: {"a": x * 1, "b": x * 10}, x)
    assert_same(pullback({"b": x, "a": zero}), (10 * x,))


@pytest.mark.parametrize("product", [toro.jvp, toro.hvp])
def test_tangents_must_match_their_primals(product):
    with pytest.raises(ShapeError, match=r"tangents.w must be a tensor shaped like f64\[3\], not f32\[1\]"):
        product(lambda p: p["w"].sum(), {"w": point()}, {"w": Tensor([1.0])})
    with pytest.raises(ShapeError, match="structures differ at tangents: a tuple of 2 against a tuple of 1"):
        product(Tensor.dot, (point(), point()), (point(),))


def test_cotangents_must_match_the_output():
    _, pullback = toro.vjp(Tensor.sqr, point())
    with pytest.raises(
        ShapeError, match=r"cotangents must be a tensor shaped like f64\[3\], not f64\[2, 3\]"
    ):
        pullback(point().expand(2, 3))


@pytest.mark.parametrize(
    "product",
    [lambda f, x: toro.jvp(f, x, x), lambda f, x: toro.hvp(f, x, x), toro.vjp],
    ids=["jvp", "hvp", "vjp"],
)
def test_integer_primals_and_a_missing_function_are_refused(product):
    with pytest.raises(DTypeError, match=r"argument 0 is i64\[2\]"):
        product(lambda x: (x * 1.0).sum(), Tensor([1, 2]))
    with pytest.raises(ToroError, match="expected a function"):
        product(point(), point())


def test_hvp_needs_a_scalar_and_a_known_mode():
    with pytest.raises(GradError, match="hvp: the function must return one real"):
        toro.hvp(curve, point(), point())
    with pytest.raises(ValueError, match="mode is"):
        toro.hvp(Tensor.sum, point(), point(), mode="mixed")


@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_hvp_hands_further_arguments_to_the_function(mode):
    x, labels = point(), torch.tensor([1, 2, 3])
    found = toro.hvp(lambda x, labels, power: (x.pow(power) * labels).sum(), x, x, labels, 3, mode=mode)
    assert_same(found, 6 * x * x * labels)
