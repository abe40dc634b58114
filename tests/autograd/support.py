"""Each transform beside the same thing in plain autograd and loops, in a form that lets any two nest."""

import torch
from torch.autograd.functional import jacobian

import toro
from toro import Tensor


def curve(x):
    """A vector function whose derivatives of every order are dense, for Tensors and torch's alike."""
    return (x * x.sum()).sin() + x.flip(0) * x.exp()


def point():
    return torch.tensor([0.3, -0.7, 0.5], dtype=torch.float64)


def ramp(like):
    """A constant of the same shape, with no two elements equal."""
    return torch.arange(1, like.numel() + 1, dtype=torch.float64).reshape(like.shape) / 4


def energy(f):
    return lambda x: (f(x) * f(x)).sum()


def first(f):
    return lambda x: jacobian(f, x, create_graph=True)


def _per_sample(f):
    return lambda x: toro.per_sample_grad(lambda w, k: energy(f)(w * k))(x, ramp(x))


def _looped_per_sample(f):
    return lambda x: torch.stack([first(lambda w, k=k: energy(f)(w * k))(x) for k in ramp(x)])


def _pulled(f):
    def pulled(x):
        value, pullback = toro.vjp(f, x)
        return pullback(ramp(value))[0]

    return pulled


def _hvp_by_matrix(f):
    return lambda x: first(first(energy(f)))(x) @ ramp(x)


# Each takes a function of one vector, and returns another.
TRANSFORMS = {
    "grad": (lambda f: toro.grad(energy(f)), lambda f: first(energy(f))),
    "value_and_grad": (
        lambda f: lambda x: Tensor.add(*toro.value_and_grad(energy(f))(x)),
        lambda f: lambda x: energy(f)(x) + first(energy(f))(x),
    ),
    "jacobian": (toro.jacobian, first),
    "hessian": (lambda f: toro.hessian(energy(f)), lambda f: first(first(energy(f)))),
    "vjp": (_pulled, lambda f: first(lambda x: (f(x) * ramp(f(x))).sum())),
    "hvp": (lambda f: lambda x: toro.hvp(energy(f), x, ramp(x)), _hvp_by_matrix),
    "vmap": (
        lambda f: lambda x: toro.vmap(f)(Tensor.stack([x, x * 0.5])),
        lambda f: lambda x: torch.stack([f(x), f(x * 0.5)]),
    ),
    "per_sample_grad": (_per_sample, _looped_per_sample),
    "forward jacobian": (lambda f: toro.jacobian(f, mode="forward"), first),
    "forward hessian": (lambda f: toro.hessian(energy(f), mode="forward"), lambda f: first(first(energy(f)))),
    "forward jvp": (
        lambda f: lambda x: toro.jvp(f, x, ramp(x))[1],
        lambda f: lambda x: first(f)(x) @ ramp(x),
    ),
    "forward hvp": (lambda f: lambda x: toro.hvp(energy(f), x, ramp(x), mode="forward"), _hvp_by_matrix),
}
FORWARD = [name for name in TRANSFORMS if name.startswith("forward")]
REVERSE = [name for name in TRANSFORMS if name not in FORWARD]


def ours(name, f):
    return TRANSFORMS[name][0](f)


def plain(name, f):
    return TRANSFORMS[name][1](f)


def assert_same(actual, expected):
    """`actual` holds only Tensors, in the containers of `expected` and close to its torch tensors."""
    if isinstance(expected, (torch.Tensor, Tensor)):
        assert type(actual) is Tensor
        torch.testing.assert_close(actual.raw, toro.unwrap(expected))
        return
    assert type(actual) is type(expected)
    assert len(actual) == len(expected)
    for key in expected if isinstance(expected, dict) else range(len(expected)):
        assert_same(actual[key], expected[key])


def backward_gradient(f, x):
    """The gradient of `f(x).sum()` by `backward()`."""
    leaf = Tensor(x).with_grad()
    f(leaf).sum().backward()
    return leaf.expect_grad()
