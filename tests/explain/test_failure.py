import pickle

import pytest
import torch

from toro import F64, DTypeError, GradError, IndexingError, ShapeError, Tensor, ToroError

x, ints = Tensor.ones(2, 3), Tensor([0, 5])


def _backward_twice():
    loss = x.with_grad().exp().sum()
    loss.backward().backward()


MISTAKES = [
    (lambda: x + Tensor.ones(2), ShapeError, RuntimeError, "add: f32[2, 3] and f32[2]"),
    (lambda: x.matmul(x), ShapeError, RuntimeError, "matmul: f32[2, 3] @ f32[2, 3]"),
    (lambda: x.reshape(4), ShapeError, RuntimeError, "reshape: f32[2, 3]"),
    (lambda: x.t().view(6), ShapeError, RuntimeError, "view: f32[3, 2]"),
    (lambda: x.sum(2), ShapeError, IndexError, "sum: f32[2, 3]"),
    (lambda: x.topk(4), ShapeError, RuntimeError, "topk: f32[2, 3]"),
    (lambda: x.item(), ShapeError, RuntimeError, "item: f32[2, 3]"),
    (lambda: x.solve(x), ShapeError, RuntimeError, "solve: f32[2, 3] and f32[2, 3]"),
    (
        lambda: x[None, None].conv2d(Tensor.ones(1, 2, 1, 1)),
        ShapeError,
        RuntimeError,
        "conv2d: f32[1, 1, 2, 3] with the weight f32[1, 2, 1, 1]",
    ),
    (
        lambda: x.cross_entropy(Tensor([0, 1, 2])),
        ShapeError,
        ValueError,
        "cross_entropy: f32[2, 3] and i64[3]",
    ),
    (
        lambda: x.layer_norm(weight=Tensor.ones(2)),
        ShapeError,
        RuntimeError,
        "layer_norm: f32[2, 3] and f32[2]",
    ),
    (lambda: torch.mm(x, x), ShapeError, RuntimeError, "mm: f32[2, 3] @ f32[2, 3]"),
    (lambda: x @ Tensor.ones(3, 1, F64), DTypeError, RuntimeError, "matmul: f32[2, 3] and f64[3, 1]"),
    (lambda: ints.mean_all(), DTypeError, RuntimeError, "mean_all: i64[2]"),
    (lambda: ints.clone().div_(2), DTypeError, RuntimeError, "div_: i64[2]"),
    (lambda: ints.softmax(0), DTypeError, NotImplementedError, "softmax: i64[2]"),
    (lambda: x.masked_fill(x, 0), DTypeError, RuntimeError, "masked_fill: f32[2, 3] and f32[2, 3]"),
    (lambda: x.one_hot(), DTypeError, RuntimeError, "one_hot: f32[2, 3]"),
    (lambda: x.to_dtype("cpu"), DTypeError, TypeError, "to_dtype: f32[2, 3]"),
    (lambda: ints.embedding(x), IndexingError, IndexError, "embedding: i64[2] and f32[2, 3]"),
    (lambda: ints.one_hot(3), IndexingError, RuntimeError, "one_hot: i64[2]"),
    (lambda: x.cross_entropy(ints), IndexingError, IndexError, "cross_entropy: f32[2, 3] and i64[2]"),
    (lambda: x.gather(1, ints[None]), IndexingError, RuntimeError, "gather: f32[2, 3] and i64[1, 2]"),
    (lambda: x.with_grad().backward(), GradError, RuntimeError, "backward: f32[2, 3]"),
    (lambda: x.sum().backward(), GradError, RuntimeError, "backward: f32[]"),
    (_backward_twice, GradError, RuntimeError, "backward: f32[]"),
    (lambda: x.with_grad().relu_(), GradError, RuntimeError, "relu_: f32[2, 3]"),
    (lambda: Tensor.zeros(2, 2).inverse(), ToroError, torch.linalg.LinAlgError, "inverse: f32[2, 2]"),
    (lambda: x.softmax("rows"), ToroError, TypeError, "softmax: f32[2, 3]"),
]


@pytest.mark.parametrize(("mistake", "ours", "torchs", "start"), MISTAKES, ids=[row[3] for row in MISTAKES])
def test_an_error_is_toros_and_torchs_names_the_call_and_pickles(mistake, ours, torchs, start):
    with pytest.raises(torchs) as caught:
        mistake()
    error = caught.value
    assert isinstance(error, ours) and type(error).__name__ == ours.__name__
    assert str(error).startswith(start)
    again = pickle.loads(pickle.dumps(error))
    assert (type(again), again.args) == (type(error), error.args)
    assert pickle.loads(pickle.dumps(type(error))) is type(error)


def test_torchs_error_is_the_cause():
    with pytest.raises(RuntimeError) as theirs:
        x.raw.reshape(4)
    with pytest.raises(ShapeError) as ours:
        x.reshape(4)
    assert repr(ours.value.__cause__) == repr(theirs.value)


def test_running_out_of_memory_passes_untouched():
    with pytest.raises(RuntimeError, match="allocate") as caught:
        Tensor.empty(2**60)
    assert not isinstance(caught.value, ToroError)


def test_a_rare_class_passes_untouched():
    with pytest.raises(OverflowError) as caught:
        int(Tensor(float("inf")))
    assert type(caught.value) is OverflowError


@pytest.mark.parametrize(
    "run",
    [lambda w, f: w.tap(lambda t: t.register_hook(f)).sum().backward(), lambda w, f: w.detach().apply_(f)],
)
def test_an_error_from_the_users_callback_passes_untouched(run):
    def fail(_):
        raise ValueError("bad shape, says the user")

    with pytest.raises(ValueError, match=r"^bad shape") as caught:
        run(x.with_grad(), fail)
    assert type(caught.value) is ValueError and caught.value.__cause__ is None


class _Broken(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, i):
        return Tensor.ones(2) + Tensor.ones(3)


def test_an_error_in_a_data_loader_worker_reaches_the_parent():
    with pytest.raises(ShapeError, match=r"f32\[2\] and f32\[3\]"):
        list(torch.utils.data.DataLoader(_Broken(), num_workers=1, timeout=60))
