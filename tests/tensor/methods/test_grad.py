import pytest
import torch
from torch.testing import assert_close

import toro
from toro import DTypeError, GradError, Tensor


def test_with_grad_makes_a_new_leaf_and_requires_grad_works_in_place():
    source = Tensor([1.0])
    copy = source.with_grad()
    source += 1
    assert (copy.tolist(), copy.requires_grad, source.requires_grad) == ([1], True, False)
    assert (copy * 2).with_grad().is_leaf
    assert source.requires_grad_() is source and source.raw.requires_grad
    source.requires_grad = False
    assert not source.raw.requires_grad


def test_integers_cannot_be_tracked():
    with pytest.raises(DTypeError, match=r"with_grad: i64\[1\]"):
        Tensor([1]).with_grad()


def test_backward_agrees_with_torch_and_accumulates(device):
    x, raw = torch.randn(4, 3, device=device), torch.randn(3, 1, device=device, requires_grad=True)
    w = Tensor(raw).with_grad()
    for _ in range(2):
        x.matmul(raw).relu().mean().backward()
        loss = Tensor(x).matmul(w).relu().mean_all()
        assert loss.backward() is loss
    assert_close(w.grad.raw, raw.grad)
    assert w.zero_grad() is w and w.grad is None


def test_backward_takes_tensors_as_its_arguments():
    a, b = Tensor([1.0, 2.0]).with_grad(), Tensor([3.0, 4.0]).with_grad()
    (a * b).backward(Tensor([1.0, 10.0]), inputs=[a])
    assert (a.grad.tolist(), b.grad) == ([3, 40], None)


def test_grad_and_data_can_be_assigned():
    w = Tensor([1.0]).with_grad()
    w.grad = Tensor([2.0])
    w.grad *= 3
    w.data -= w.grad
    assert (type(w.raw.grad), w.raw.grad.tolist(), w.tolist()) == (torch.Tensor, [6], [-5])
    with pytest.raises(RuntimeError, match=r"grad: f32\[1\] and f32\[2\]"):
        w.grad = Tensor.ones(2)


def test_expect_grad_says_why_there_is_none(recwarn):
    w = Tensor([1.0]).with_grad()
    hidden, kept = w * 2, (w * 3).retain_grad()
    for tensor, why in [
        (Tensor([1.0]), "not tracked"),
        (hidden, "not a leaf"),
        (w, "no backward pass"),
        (kept, "no backward"),
    ]:
        with pytest.raises(GradError, match=why):
            tensor.expect_grad()
    (hidden + kept).backward()
    assert (w.expect_grad().tolist(), kept.expect_grad().tolist()) == ([5], [1])
    assert not recwarn


def test_no_grad_and_detach_stop_tracking():
    w = Tensor([1.0]).with_grad()
    with toro.no_grad():
        assert not (w * 2).requires_grad
    assert not w.detach().requires_grad


def test_hooks_get_tensors_and_may_return_them():
    w, seen = Tensor([1.0]).with_grad(), []
    handle = w.register_hook(lambda grad: grad.affine(2, 1))
    w.register_post_accumulate_grad_hook(lambda leaf: leaf.tap(lambda t: seen.append(t.expect_grad().item())))
    (w * 3).backward()
    handle.remove()
    (w * 3).backward()
    assert seen == [7, 10]


def test_minimize_takes_torchs_steps():
    x, raw = torch.randn(8, 3), torch.randn(3, requires_grad=True)
    w = Tensor(raw).with_grad()
    ours, theirs = torch.optim.Adam(toro.parameters(w), lr=0.1), torch.optim.Adam([raw], lr=0.1)
    for _ in range(3):
        loss = Tensor(x).mv(w).sqr().mean_all().minimize(ours)
        expected = x.mv(raw).square().mean()
        theirs.zero_grad()
        expected.backward()
        theirs.step()
        assert not loss.requires_grad and loss.item() == expected.item()
    assert_close(w.raw, raw)


@pytest.mark.parametrize(
    ("loss", "optimizer", "words"),
    [
        (lambda w: w * 2, torch.optim.SGD, "not one number"),
        (lambda w: w.detach().sum(), torch.optim.SGD, "not tracked"),
        (lambda w: w.sum(), torch.optim.LBFGS, "closure"),
    ],
)
def test_a_refused_minimize_changes_nothing(loss, optimizer, words):
    w = Tensor([1.0, 2.0]).with_grad()
    w.grad = Tensor([5.0, 5.0])
    with pytest.raises(GradError, match=words):
        loss(w).minimize(optimizer(toro.parameters(w), lr=1.0))
    assert (w.tolist(), w.grad.tolist()) == ([1, 2], [5, 5])


def test_minimize_notices_an_optimizer_of_other_tensors():
    w = Tensor([1.0]).with_grad()
    with pytest.raises(GradError, match="none of the optimizer's parameters"):
        w.with_grad().sum().minimize(torch.optim.SGD(toro.parameters(w), lr=1.0))
