"""Where torch gives a distributed tensor another result than the whole, toro gives that of the whole or raises."""

import operator
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing import assert_close

from tests.distributed.ranks import on_ranks
from toro import DeviceError, Tensor

WHOLE = torch.arange(15.0).reshape(5, 3)


@on_ranks(2)
def test_a_change_in_place_reaches_the_tensor_or_is_refused():
    rows = Tensor(WHOLE).shard(0)
    row = Tensor(WHOLE[0]).replicate()
    cuts = [lambda: rows[1:3], lambda: rows.narrow(0, 1, 2), lambda: rows.chunk(2)[0], lambda: rows[1:3].T.T]
    changes = [
        lambda t: t.add_(1),
        Tensor.zero_,
        Tensor.normal_,
        lambda t: t.copy_(row),
        lambda t: t.relu(inplace=True),
        lambda t: operator.iadd(t, 1),
        lambda t: operator.setitem(t, 0, row),
    ]
    for cut in cuts:
        for change in changes:
            with pytest.raises(DeviceError, match=r"is a copy.*\.unshard\(\).*\.clone\(\)"):
                change(cut())
    assert rows[1].clone().add_(1).unshard().tolist() == [4, 5, 6]
    rows[:, 1].zero_()
    rows.T.mul_(2)
    assert torch.equal(rows.unshard().raw, WHOLE * torch.tensor([2, 0, 2]))


DRAWS = [
    (lambda t: t.dropout(0.5, training=True), F.dropout),
    (lambda t: t.clone().dropout(0.5, training=True, inplace=True), F.dropout),
    (lambda t: t.dropout(0.5, training=False), lambda t: t),
    (lambda t: t.alpha_dropout(0.5, training=True), lambda t: F.alpha_dropout(t, training=True)),
    (lambda t: t.gumbel_softmax(), F.gumbel_softmax),
    (lambda t: t * t.rand_like(), lambda t: t * torch.rand_like(t)),
    (lambda t: t * t.randn_like(), lambda t: t * torch.randn_like(t)),
    (lambda t: t * t.detach().bernoulli(), lambda t: t * t.detach().bernoulli()),
    (lambda t: t * t.detach().poisson(), lambda t: t * torch.poisson(t.detach())),
    (lambda t: t * t.detach().multinomial(1), lambda t: t * t.detach().multinomial(1)),
    (lambda t: t * t.zeros_like().uniform_(), lambda t: t * torch.zeros_like(t).uniform_()),
    (lambda t: t * t.zeros_like().normal_(), lambda t: t * torch.zeros_like(t).normal_()),
]


@on_ranks(2)
def test_random_values_are_those_of_one_process_with_the_first_ranks_seed():
    values = WHOLE / 20 + 0.1
    for own_seed in (1, 1 + dist.get_rank()):
        for ours, theirs in DRAWS:
            whole = values.clone().requires_grad_()
            torch.manual_seed(1)
            expected = theirs(whole)
            expected.square().sum().backward()
            after = torch.get_rng_state()
            for spread in (Tensor(values).shard(0), Tensor(values).shard(1), Tensor(values).replicate()):
                spread = spread.with_grad()
                torch.manual_seed(own_seed)
                result = ours(spread).unshard()
                assert torch.equal(torch.get_rng_state(), after) == (own_seed == 1)
                result.sqr().sum().backward()
                assert_close([result.raw, spread.grad.unshard().raw], [expected, whole.grad])


@on_ranks(2)
def test_a_mean_loss_is_the_mean_over_all_ranks():
    warnings.simplefilter("ignore")  # kl_div's, about its mean
    labels, weight = torch.tensor([0, -100, -100, 2, 1]), torch.tensor([1.0, 2.0, 5.0])
    scores, shares = torch.randn(5, 3), torch.rand(5, 3).softmax(1)
    cases = [
        *(
            (name, labels, options)
            for name in ("cross_entropy", "nll_loss")
            for options in ({}, {"weight": weight})
        ),
        ("cross_entropy", labels, {"label_smoothing": 0.1, "weight": weight}),
        ("cross_entropy", shares, {}),
        ("kl_div", shares, {"reduction": "mean"}),
        *((f"{name}_loss", shares, {}) for name in ("mse", "l1", "smooth_l1", "huber", "poisson_nll")),
        ("binary_cross_entropy_with_logits", shares, {}),
    ]
    # Parts of unequal size, and equal parts with unequal numbers of targets.
    for rows in (5, 4):
        for name, target, options in cases:
            whole = scores[:rows].clone().requires_grad_()
            expected = getattr(F, name)(whole, target[:rows], **options)
            expected.backward()
            spread = Tensor(scores[:rows]).shard(0).with_grad()
            options = {key: Tensor(x).replicate() if key == "weight" else x for key, x in options.items()}
            try:
                loss = getattr(spread, name)(Tensor(target[:rows]).shard(0), **options)
                loss.backward()
            except NotImplementedError:  # older releases have no distributed form of these
                assert torch.__version__ < "2.13" and name not in ("cross_entropy", "nll_loss")
                continue
            assert_close([loss.unshard().raw, spread.grad.unshard().raw], [expected, whole.grad], msg=name)
