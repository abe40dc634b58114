import copy
import operator
import pickle
import weakref

import numpy as np
import pytest
import torch

from toro import Tensor, ToroError

SAMPLES = [torch.tensor(2.5), torch.tensor(0), torch.tensor([3]), torch.tensor([1.0, 2.0]), torch.ones(0, 2)]
PROTOCOLS = {
    "len": len,
    "bool": bool,
    "int": int,
    "float": float,
    "complex": complex,
    "format": lambda t: f"{t:.2f}",
    "iter": lambda t: [row.tolist() for row in t],
    "reversed": lambda t: reversed(t).tolist(),
    "contains": lambda t: 2.0 in t,
    "item": lambda t: t.item(),
}


@pytest.mark.parametrize("raw", SAMPLES, ids=str)
@pytest.mark.parametrize("name", PROTOCOLS)
def test_protocol_works_or_fails_as_in_torch(name, raw):
    try:
        expected = PROTOCOLS[name](raw)
    except Exception as error:
        with pytest.raises(type(error), match=rf"^{name}: ") as caught:
            PROTOCOLS[name](Tensor(raw))
        assert isinstance(caught.value, ToroError)
    else:
        result = PROTOCOLS[name](Tensor(raw))
        assert (result, type(result)) == (expected, type(expected))


@pytest.mark.parametrize("values", [[3], [[3]], True, [False], 3.0, [1, 2]])
def test_only_a_0d_integer_is_an_index(values):
    assert operator.index(Tensor(3)) == 3
    with pytest.raises(TypeError, match="index"):
        operator.index(Tensor(values))


@pytest.mark.parametrize("index", [[False], [True], True, False, [0], [[0]], 0])
def test_an_array_takes_a_tensor_of_one_element_as_it_takes_an_array(index):
    array = np.array([7])
    assert array[Tensor(index)].tolist() == array[np.array(index)].tolist()


def test_rows_are_tensors_that_keep_the_gradient():
    w = Tensor([1.0, 2.0]).with_grad()
    a, b = w
    (a * b).backward()
    assert w.grad.tolist() == [2, 1]


def test_printing():
    x = Tensor([[1, 2], [3, 4]])
    assert f"{x}" == str(x) == repr(x)
    assert f"{Tensor(0.5).with_grad()}" == "0.5"


def test_hash_is_by_the_wrappers_identity():
    raw = torch.ones(2)
    a, b = Tensor(raw), Tensor(raw)
    names = {a: "a", b: "b"}
    a += 1
    assert (names[a], names[b]) == ("a", "b")
    assert weakref.ref(a)() is a


def test_copy_shares_memory_and_deepcopy_does_not():
    original = Tensor([1.0, 2.0])
    shallow, deep = copy.copy(original), copy.deepcopy(original)
    original[0] = 9
    assert (shallow.tolist(), deep.tolist()) == ([9, 2], [1, 2])
    assert shallow.raw is not original.raw


def test_deepcopy_keeps_ties_and_gradients_and_refuses_a_non_leaf():
    w = Tensor([1.0]).with_grad()
    (w * 3).backward()
    first, second = copy.deepcopy([w, Tensor(w.raw)])
    assert first.raw is second.raw is not w.raw
    assert first.grad.tolist() == [3]
    with pytest.raises(RuntimeError, match="deepcopy"):
        copy.deepcopy(w * 2)


@pytest.mark.parametrize("protocol", range(2, pickle.HIGHEST_PROTOCOL + 1))
def test_pickle_round_trips_and_names_only_the_public_class(protocol):
    data = pickle.dumps(Tensor([1.5], torch.bfloat16).with_grad(), protocol)
    back = pickle.loads(data)
    assert (type(back), back.tolist(), back.dtype, back.requires_grad) == (
        Tensor,
        [1.5],
        torch.bfloat16,
        True,
    )
    assert b"toro._" not in data
