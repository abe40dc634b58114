"""Where the methods for networks go beyond torch's functions."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from toro import ShapeError, Tensor


@pytest.mark.parametrize("name", ["dropout", "dropout1d", "dropout2d", "dropout3d"])
def test_dropout_must_be_told_whether_it_is_training(name):
    with pytest.raises(TypeError, match=f"{name}: say `training=True` or `training=False`"):
        getattr(Tensor.ones(2, 2, 2), name)(0.5)


def test_dropout_drops_only_in_training():
    x = Tensor.ones(1000)
    assert x.dropout(training=False).tolist() == [1] * 1000
    assert x.dropout(0.5, True).unique().tolist() == [0, 2]


def test_layer_norm_takes_its_axes_from_the_weight_or_the_bias():
    x, w = torch.randn(2, 3, 4), torch.randn(3, 4)
    assert_close(Tensor(x).layer_norm(weight=Tensor(w), bias=w).raw, F.layer_norm(x, (3, 4), w, w))
    assert_close(Tensor(x).layer_norm(bias=w).raw, F.layer_norm(x, (3, 4), None, w))
    assert_close(Tensor(x).layer_norm().raw, F.layer_norm(x, (4,)))
    assert_close(Tensor(x).layer_norm(4).raw, F.layer_norm(x, (4,)))


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("name", ["mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss"])
def test_a_column_against_a_row_is_refused_unless_allowed(name):
    row = Tensor([1.0, 2.0, 3.0])
    column = row[:, None]
    with pytest.raises(ShapeError, match=rf"{name}: f32\[3, 1\] and f32\[3\] .* on the input"):
        getattr(column, name)(row)
    with pytest.raises(ShapeError, match="on the target"):
        getattr(row, name)(column.raw)
    assert_close(getattr(column, name)(row, broadcast=True).raw, getattr(F, name)(column.raw, row.raw))
    assert_close(getattr(column[:1], name)(row[:1]).raw, getattr(F, name)(row.raw[:1], row.raw[:1]))


def test_accuracy_counts_matches_on_the_class_axis():
    scores = Tensor([[[9.0, 0, 0], [0, 9, 0]], [[0, 0, 9], [0, 0, 9]]])
    target = Tensor([[0, 1], [2, 0]])
    assert scores.accuracy(target, dim=-1).item() == 0.75
    assert scores[0, 0].accuracy(target[0, 0]).item() == 1
    with pytest.raises(ShapeError, match="pass dim=-1"):
        scores.accuracy(target)
    with pytest.raises(ShapeError, match=r"needs the shape \[2\]"):
        scores[0].accuracy(target[0][:, None])


def test_a_distance_function_gets_tensors():
    a, p, n = torch.randn(3, 4, 2)
    ours = Tensor(a).triplet_margin_with_distance_loss(
        p, n, distance_function=lambda x, y: (x - y).sqr().sum(-1)
    )
    theirs = F.triplet_margin_with_distance_loss(
        a, p, n, distance_function=lambda x, y: (x - y).square().sum(-1)
    )
    assert_close(ours.raw, theirs)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "name", ["mse_loss", "huber_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits"]
)
def test_a_loss_broadcasts_in_silence_when_asked_and_wants_a_tensor(name):
    column, row = torch.rand(3, 1), torch.rand(3)
    loss = getattr(Tensor(column), name)
    expected = getattr(torch.nn.functional, name)(column.expand(3, 3), row.expand(3, 3))
    assert loss(row, broadcast=True).raw == expected
    with pytest.raises(ShapeError, match="broadcast=True"):
        loss(row)
    with pytest.raises(TypeError, match="the target is a ndarray"):
        loss(column.numpy())


def test_relu_works_in_place_when_asked():
    x = Tensor([-1.0, 2.0])
    assert x.relu(inplace=True) is x and x.tolist() == [0, 2]


def test_quantiles_take_numpys_keywords():
    x = Tensor([[1.0, 2.0, 6.0]])
    for found in (x.quantile(0.5, axis=1, keepdims=True), x.nanquantile(0.5, axis=1, keepdims=True)):
        assert found.tolist() == x.nanmedian(axis=1, keepdims=True).values.tolist() == [[2]]
