import copy

import pytest
import torch
from torch import func, nn
from torch.utils.checkpoint import checkpoint

import toro
from tests.autograd.support import assert_same
from toro import Tensor, ToroError


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()


def gradients(module, loss):
    trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
    return dict(zip(trained, torch.autograd.grad(loss, list(trained.values())), strict=True))


def test_gradients_equal_backwards_and_leave_the_module_alone():
    module, x = network(), torch.randn(5, 3).double()
    before = list(module.parameters())
    apply, params = toro.functional(module)
    assert_same(
        toro.grad(lambda p: apply(p, x).sqr().sum())(params), gradients(module, module(x).square().sum())
    )
    assert all(new is old and new.grad is None for new, old in zip(module.parameters(), before, strict=True))


def test_every_transform_works_on_a_module():
    module, x = network(), torch.randn(5, 3).double()
    apply, params = toro.functional(module)
    raw = toro.unwrap(params)

    def ours(p):
        return apply(p, x).sin().sum()

    def theirs(p):
        return func.functional_call(module, p, x).sin().sum()

    assert_same(
        toro.jacobian(apply)(params, x), func.jacrev(lambda p: func.functional_call(module, p, x))(raw)
    )
    assert_same(toro.hessian(ours)(params), func.hessian(theirs)(raw))
    assert_same(toro.jvp(ours, params, params), func.jvp(theirs, (raw,), (raw,)))
    assert_same(toro.vjp(ours, params)[1](Tensor(1.0).double()), (func.grad(theirs)(raw),))
    assert_same(toro.hvp(ours, params, params), func.jvp(func.grad(theirs), (raw,), (raw,))[1])


def test_per_sample_gradients_equal_a_loop_of_backward_passes():
    module, x, y = network(), torch.randn(5, 3).double(), torch.tensor([0, 1, 1, 0, 1])
    apply, params = toro.functional(module)
    looped = [gradients(module, nn.functional.cross_entropy(module(a), b)) for a, b in zip(x, y, strict=True)]
    found = toro.per_sample_grad(lambda p, x, y: apply(p, x).cross_entropy(y))(params, x, y)
    assert_same(found, {name: torch.stack([one[name] for one in looped]) for name in params})


def test_vmap_runs_an_ensemble():
    modules, x = [network() for _ in range(3)], torch.randn(5, 3).double()
    apply, _ = toro.functional(modules[0])
    stacked = toro.tree_map(lambda *each: Tensor.stack(each), *[toro.functional(m)[1] for m in modules])
    assert_same(toro.vmap(apply, (0, None))(stacked, x), torch.stack([m(x) for m in modules]).detach())


def test_an_update_rule_follows_sgd():
    module, x = network(), torch.randn(5, 3).double()
    apply, params = toro.functional(copy.deepcopy(module))
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    for _ in range(3):
        params = toro.tree_map(
            lambda p, g: p - 0.1 * g, params, toro.grad(lambda p: apply(p, x).sqr().mean())(params)
        )
        optimizer.zero_grad()
        module(x).square().mean().backward()
        optimizer.step()
    assert_same(params, dict(module.state_dict()))


def test_a_tied_weight_gets_the_gradient_of_both_uses():
    module, x = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), torch.randn(3, 2)
    module[1].weight = module[0].weight
    apply, params = toro.functional(module)
    assert_same(toro.grad(lambda p: apply(p, x).sum())(params), gradients(module, module(x).sum()))


def test_frozen_parameters_stay_in_the_module_unless_added():
    module, x = nn.Linear(2, 1), torch.ones(2)
    module.bias.requires_grad_(False)
    apply, params = toro.functional(module)
    assert list(params) == ["weight"]
    assert_same(apply(params, x), module(x).detach())
    assert_same(apply({**params, "bias": Tensor([5.0])}, x), module.weight.detach().sum(1) + 5)


def test_batch_norm_trains_when_its_buffers_are_an_argument():
    module, x = nn.BatchNorm1d(2), torch.randn(6, 2)
    reference = copy.deepcopy(module)
    apply, params = toro.functional(module)
    found = toro.grad(lambda p, state: apply(p | state, x).pow(3).sum())(params, dict(module.named_buffers()))
    assert_same(found, gradients(reference, reference(x).pow(3).sum()))
    torch.testing.assert_close(module.running_mean, reference.running_mean)


class Checkpointed(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.layers, self.how = network(), how

    def forward(self, x):
        return self.how(self.layers, x)


@pytest.mark.parametrize("around", [Tensor.pipe, Tensor.checkpoint])
def test_a_checkpoint_in_the_module_uses_the_given_parameters(around):
    apply, params = toro.functional(Checkpointed(lambda f, x: Tensor(x).checkpoint(f).raw))
    other, x = Checkpointed(lambda f, x: f(x)), torch.randn(5, 3).double()
    params = {name: Tensor(p).with_grad() for name, p in other.named_parameters()}
    loss = around(Tensor(x), lambda x: apply(params, x)).sum()
    assert_same(loss.grad_wrt(params), gradients(other, other(x).sum()))


def test_torchs_checkpoint_in_the_module_is_refused_and_works_afterwards():
    module = Checkpointed(lambda f, x: checkpoint(f, x, use_reentrant=False))
    apply, params = toro.functional(module)
    x = torch.randn(5, 3).double()
    with pytest.raises(RuntimeError, match="recompute with the module's own parameters"):
        apply(toro.tree_map(Tensor.with_grad, params), x)
    torch.testing.assert_close(gradients(module, module(x).sum()), gradients(module, module.layers(x).sum()))


def test_parameters_that_do_not_fit_are_named():
    apply, params = toro.functional(nn.Linear(2, 1))
    with pytest.raises(ToroError, match="'wieght' is unknown, 'weight' is missing"):
        apply({"wieght": params["weight"], "bias": params["bias"]}, Tensor.ones(2))
    with pytest.raises(ToroError, match=r"first argument is the dict of parameters, not f32\[2\]"):
        apply(Tensor.ones(2))


def test_what_cannot_be_made_functional_is_refused():
    with pytest.raises(ToroError, match=r"expected an nn.Module, not a function"):
        toro.functional(lambda x: x)
    with pytest.raises(ToroError, match="weight is lazy"):
        toro.functional(nn.LazyLinear(2))
    module = nn.Linear(1, 1)
    module.gain = Tensor.ones(1).with_grad()
    with pytest.raises(ToroError, match="gain"):
        toro.functional(module)
