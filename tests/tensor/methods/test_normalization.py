"""A norm's weight, given in the place where torch expects something else."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from toro import GradError, Tensor, ToroError


@pytest.mark.parametrize("wrap", [Tensor, torch.nn.Parameter])
def test_the_weight_and_the_bias_may_come_first(wrap, device):
    x, w, b = (torch.randn(shape, device=device) for shape in [(2, 3, 4), (3, 4), (3, 4)])
    t, weight, bias = Tensor(x), wrap(w), wrap(b)
    assert_close(t.layer_norm(weight).raw, F.layer_norm(x, (3, 4), w))
    assert_close(t.layer_norm(weight, bias).raw, F.layer_norm(x, (3, 4), w, b))
    assert_close(t.layer_norm(weight, bias=bias, eps=0.5).raw, F.layer_norm(x, (3, 4), w, b, 0.5))
    assert_close(t.rms_norm(weight, eps=0.5).raw, F.rms_norm(x, (3, 4), w, 0.5))


@pytest.mark.parametrize(
    ("mistake", "kind", "words"),
    [
        (lambda x, w: x.layer_norm(w, w, 0.5), ToroError, r"bias, eps=\.\.\."),
        (lambda x, w: x.rms_norm(w, 0.5), ToroError, r"weight, eps=\.\.\."),
        (lambda x, w: x.group_norm(w), ToroError, "number of groups comes before the weight"),
        (lambda x, w: x.batch_norm(w, w, training=True), GradError, "go by keyword"),
        (lambda x, w: x.instance_norm(w, w), GradError, "go by keyword"),
    ],
)
def test_a_misplaced_argument_gets_the_right_form(mistake, kind, words):
    weight = Tensor.ones(3).with_grad()
    with pytest.raises(kind, match=words):
        mistake(Tensor.randn(2, 3, 3), weight)
    assert weight.tolist() == [1, 1, 1]
