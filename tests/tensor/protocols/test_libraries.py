"""Other people's libraries, given Tensors."""

import einops
import pytest
from torch.testing import assert_close

from toro import DTypeError, Tensor


def test_transformers_model_through_keeps_its_output_object():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=11, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), Tensor([[1, 2, 3]])
    expected = model(ids.raw, labels=ids.raw, output_hidden_states=True)
    output = ids.through(model, labels=ids, attention_mask=ids.ones_like(), output_hidden_states=True)
    assert type(output) is type(expected) and list(output) == list(expected)
    assert output.logits is output["logits"] is output[1]
    assert_close(
        (output.logits.raw, output.hidden_states[-1].raw), (expected.logits, expected.hidden_states[-1])
    )
    output.loss.backward()
    assert model.lm_head.weight.grad.any()


def test_matplotlib_plots_tensors():
    axes = pytest.importorskip("matplotlib.figure").Figure().subplots()
    x = Tensor([1.0, 2.0, 4.0])
    assert axes.plot(x, x.sqr())[0].get_xydata().tolist() == [[1, 1], [2, 4], [4, 16]]
    assert axes.plot(x)[0].get_ydata().tolist() == [1, 2, 4]
    assert axes.scatter(x, x).get_offsets().tolist() == [[1, 1], [2, 2], [4, 4]]
    assert axes.imshow(x.outer(x)).get_array()[2, 2] == 16
    assert axes.hist(x, bins=2)[0].tolist() == [2, 1]


def test_pandas_both_ways():
    pandas = pytest.importorskip("pandas")
    series = pandas.Series(Tensor([1.0, 2.0]))
    assert (series.tolist(), series.dtype) == ([1, 2], "float32")
    frame = pandas.DataFrame({"a": Tensor([1, 2]), "b": [0.5, 1.5]})
    assert Tensor(frame).tolist() == [[1, 0.5], [2, 1.5]]
    assert Tensor(frame["a"][::-1]).tolist() == [2, 1]
    with pytest.raises(DTypeError, match="plain numbers"):
        Tensor(pandas.Series(["a"]))


def test_scikit_learn_scores_tensors():
    metrics = pytest.importorskip("sklearn.metrics")
    truth, guess = Tensor([0, 1, 1, 0]), Tensor([0, 1, 0, 0])
    assert metrics.accuracy_score(truth, guess) == 0.75
    assert metrics.confusion_matrix(truth, guess).tolist() == [[2, 0], [1, 1]]
    assert metrics.mean_squared_error(truth.float(), guess.float()) == 0.25
    assert metrics.roc_auc_score(truth, Tensor([0.1, 0.9, 0.8, 0.2])) == 1


def test_jaxtyping_checks_shape_and_dtype():
    annotation = pytest.importorskip("jaxtyping").Float[Tensor, "b c"]
    assert isinstance(Tensor.ones(2, 3), annotation)
    assert not isinstance(Tensor.ones(2), annotation)
    assert not isinstance(Tensor([[1]]), annotation)


@pytest.mark.parametrize(
    "use",
    [
        lambda x: einops.rearrange(x, "a (b c) -> c a b", b=2),
        lambda x: einops.rearrange([x, x], "n a b -> a (n b)"),
        lambda x: einops.reduce(x, "a b -> b", "mean"),
        lambda x: einops.repeat(x, "a b -> a n b", n=2),
        lambda x: einops.einsum(x, x, "a b, c b -> a c"),
        lambda x: einops.pack([x, x[0]], "* b")[0],
    ],
)
def test_einops_takes_tensors(use):
    x = Tensor.randn(3, 4).with_grad()
    assert_close(use(x).raw, use(x.raw))
    assert use(x).requires_grad
