import numpy as np
import pytest
import torch

from toro import F64, Tensor
from toro.testing import assert_close

x = Tensor([1.0, 2.0])


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (x.with_grad(), x + 1e-7),
        (x, x.raw),
        (x.raw, x),
        (x, [1, 2]),
        ([1.0, 2.0], x),
        (x, np.array([1, 2], np.float32)),
        (Tensor(0.1, F64), 0.1),
        (x > 1, [False, True]),
        ({"a": [x, x]}, {"a": [x.raw, [1, 2]]}),
        (x.max(0), (2, 1)),
    ],
)
def test_close_values_pass(actual, expected):
    assert assert_close(actual, expected) is None


@pytest.mark.parametrize(
    ("actual", "expected", "words"),
    [
        (x, x + 0.01, "not close"),
        (x, x[None], "shape"),
        (x, x.double(), "dtype"),
        (x, np.array([1.0, 2.0]), "dtype"),
        (Tensor([1]), [1.5], "dtype"),
        (Tensor([44], torch.uint8), [300], "dtype"),
        (Tensor([True]), [2], "dtype"),
        (x / 0 * 0, x / 0 * 0, "not close"),
        ({"a": x}, {"a": x * 2}, r"\['a'\]"),
    ],
)
def test_differences_are_reported(actual, expected, words):
    with pytest.raises(AssertionError, match=words):
        assert_close(actual, expected)


def test_options_reach_torch():
    assert assert_close(x, x.double() + 0.01, rtol=0, atol=0.1, check_dtype=False) is None
    assert assert_close(x / 0 * 0, x / 0 * 0, equal_nan=True) is None
    with pytest.raises(AssertionError, match=r"^mine$"):
        assert_close(x, x + 1, msg="mine")
