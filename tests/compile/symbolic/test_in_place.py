"""Changes in place give what they give in eager code, whichever results are fetched."""

import random

import pytest
import torch
from torch.testing import assert_close

import toro
from toro import F32, Tensor, ToroError, placeholder, run

STEPS = [
    lambda a, b: a + b,
    lambda a, b: a.T,
    lambda a, b: a.T.contiguous(),
    lambda a, b: a.reshape(-1).reshape(a.shape),
    lambda a, b: a.clone(),
    lambda a, b: a.detach(),
    lambda a, b: a.to(F32),
    lambda a, b: a.add_(b * 0.5),
    lambda a, b: (a[0].mul_(-2), a)[1],
    lambda a, b: (a.__setitem__((slice(None), 1), b.sum(0)), a)[1],
    lambda a, b: (a.unbind(1)[2].zero_(), a)[1],
    lambda a, b: torch.nn.functional.relu(a, inplace=True),
    lambda a, b: torch.mul(b + 1, 2, out=a),
]


@pytest.mark.parametrize("seed", range(30))
def test_a_random_program_agrees_with_torch(seed):
    chance, feed = random.Random(seed), torch.randn(3, 3)
    x, original = placeholder(F32, [3, 3]), feed.clone()
    ours, theirs = [x], [feed.clone()]
    for _ in range(12):
        step, i, j = chance.choice(STEPS), chance.randrange(len(ours)), chance.randrange(len(ours))
        ours.append(step(ours[i], ours[j]))
        theirs.append(step(theirs[i], theirs[j]))
        k = chance.randrange(len(ours))
        assert_close(run(ours[k], {x: feed}).raw, theirs[k])
    assert_close(toro.unwrap(run(ours, {x: feed})), theirs)
    assert_close(feed, original)


def test_a_graph_keeps_what_its_outputs_were_when_it_was_made():
    x = placeholder(F32, [None])
    y = x * 2
    graph = toro.Graph([x], y)
    y += 1
    assert (graph([1]).tolist(), run(y, {x: [1]}).tolist()) == ([2], [3])


def test_a_shape_may_change_in_place():
    x = placeholder(F32, [None, 2], name="x")
    rows = x.shape[0]
    x.t_().unsqueeze_(0)
    assert repr(x.shape) == "(1, 2, ?)"
    result, n = run([x, rows], {x: [[1, 2]] * 3})
    assert (result.tolist(), n) == ([[[1, 1, 1], [2, 2, 2]]], 3)


@pytest.mark.parametrize(
    "write",
    [
        lambda w, x: w.add_(x),
        lambda w, x: w.__setitem__(0, x[0]),
        lambda w, x: torch.neg(x, out=w),
        lambda w, x: w.expand_as(x).zero_(),
        lambda w, x: w.reshape_as(x)[0].zero_(),
    ],
)
def test_a_concrete_tensor_cannot_take_a_symbolic_result(write):
    w = Tensor([1.0, 2.0])
    with pytest.raises(ToroError, match="memory of a concrete tensor"):
        write(w, placeholder(F32, [2]))
    assert w.tolist() == [1, 2]


@pytest.mark.parametrize("rebind", [lambda x: x.set_(x + 1), lambda x: setattr(x, "data", x + 1)])
def test_memory_cannot_be_rebound(rebind):
    with pytest.raises(ToroError, match="is symbolic"):
        rebind(placeholder(F32, [2]))
