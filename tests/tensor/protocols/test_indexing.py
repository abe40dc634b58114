import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import toro
from toro import A, E, I, IndexingError, N, S, Sf, ShapeError, St, T, Tensor

seeded = settings(max_examples=400, derandomize=True, database=None, deadline=None)


@st.composite
def indices(draw, steps, picks=True):
    """A shape, and a valid index for it: as plain entries and as cases."""
    shape = draw(st.lists(st.integers(1, 4), max_size=4))
    bound = st.none() | st.integers(-6, 6)
    pairs, axis, has_ellipsis = [], 0, False
    count = draw(st.integers(1, 3))
    while axis < len(shape) and draw(st.integers(0, 7)):
        size = shape[axis]
        kind = draw(st.sampled_from("ISSSftANE" + "TLMB" * picks))
        position = st.integers(-size, size - 1)
        if kind == "N":
            pairs.append((None, N))
            continue
        if kind == "B":
            pairs.append((True, True))
            continue
        if kind == "E":
            if not has_ellipsis:
                pairs.append((..., E))
                has_ellipsis, axis = True, draw(st.integers(axis, len(shape)))
            continue
        if kind == "I":
            i = draw(position)
            pairs.append((i, I(i)))
        elif kind == "S":
            parts = draw(bound), draw(bound), draw(st.sampled_from(steps))
            pairs.append((slice(*parts), S(*parts)))
        elif kind in "ft":
            i = draw(st.integers(-6, 6))
            pairs.append((slice(i, None), Sf(i)) if kind == "f" else (slice(i), St(i)))
        elif kind == "A":
            pairs.append((slice(None), A))
        elif kind == "M":
            mask = torch.arange(size) == draw(position) % size
            pairs.append((mask, T(Tensor(mask))))
        else:
            rows = draw(st.lists(position, min_size=count, max_size=count))
            tensor = torch.tensor(rows).reshape(-1, 1)
            pairs.append((rows, T(rows)) if kind == "L" else (tensor, T(Tensor(tensor))))
        axis += 1
    if has_ellipsis:
        pairs += [(slice(None), A)] * (len(shape) - axis)
    return shape, tuple(plain for plain, _ in pairs), [case for _, case in pairs]


def _numbered(shape):
    return torch.arange(float(np.prod(shape))).reshape(shape)


def _flipping_first(raw, index):
    """`raw[index]` for negative steps, with torch alone: reorder those axes, then take them whole."""
    entries, axis = list(index), 0
    for i, entry in enumerate(entries):
        if isinstance(entry, slice) and (entry.step or 1) < 0:
            raw = raw.index_select(axis, torch.tensor(range(raw.shape[axis])[entry], dtype=torch.long))
            entries[i] = slice(None)
        if entry is ...:
            axis += raw.dim() - sum(e is not None and e is not ... and e is not True for e in entries)
        elif entry is not None and entry is not True:
            axis += 1
    return raw[tuple(entries)]


@seeded
@given(indices(steps=[1, 2, 3]))
def test_reading_agrees_with_torch(case):
    shape, index, cases = case
    raw = _numbered(shape)
    expected, t = raw[index], Tensor(raw)
    for result in (t[index], t[tuple(cases)], t.at(cases)):
        assert_close(result.raw, expected)
        assert (result.raw._base is None) == (expected._base is None)


@seeded
@given(indices(steps=[1, 2, 3]))
def test_writing_agrees_with_torch(case):
    shape, index, cases = case
    expected, t = _numbered(shape), Tensor(_numbered(shape))
    value = -1 - expected[index]
    changed = t.set_at(cases, Tensor(value))
    assert_close(t.raw, expected)
    expected[index] = value
    t[tuple(cases)] = value
    assert_close(t.raw, expected)
    assert_close(changed.raw, expected)


@seeded
@given(indices(steps=[-1, -2, -3, 1], picks=False))
def test_negative_steps_agree_with_numpy(case):
    shape, index, cases = case
    t, array = Tensor(_numbered(shape)), _numbered(shape).numpy()
    np.testing.assert_array_equal(t.at(cases).numpy(), array[index], strict=True)
    # The last axis alone, so that the value is broadcast.
    value = np.random.default_rng(0).random(array[index].shape[-1:], dtype=np.float32)
    t[index] = array[index] = value
    np.testing.assert_array_equal(t.numpy(), array)


@seeded
@given(indices(steps=[-1, -2, 1]))
def test_negative_steps_beside_index_tensors_follow_torch(case):
    shape, index, cases = case
    raw = _numbered(shape)
    picked = _flipping_first(raw, index)
    t = Tensor(raw.clone())
    assert_close(t.at(cases).raw, picked)
    t[index] = -1 - picked
    assert_close(t.raw, torch.where(torch.isin(raw, picked.contiguous()), -1 - raw, raw))


def test_torch_wins_where_a_slice_splits_an_int_from_a_list():
    raw = _numbered([2, 3, 4])
    assert raw.numpy()[0, ::-1, [0, 1]].shape == (2, 3)
    assert Tensor(raw)[0, ::-1, [0, 1]].tolist() == raw[0, :, [0, 1]].flip(0).tolist()


def test_a_negative_step_reads_a_copy_and_writes_through(device):
    t = Tensor.arange(4, device)
    t[::-1].zero_()
    t[::-1] = t
    assert t.tolist() == [3, 2, 1, 0]
    t[::-2] += 10
    assert t.tolist() == [3, 12, 1, 10]


def test_masks_and_lists_write_in_place(device):
    t = Tensor([1.0, -2.0, 3.0], device)
    t[t > 0] += 1
    t[[1]] = [5]
    t[np.array([2, 0])[::-1]] = np.array([7.0, 8.0])
    assert t.tolist() == [7, 5, 8]


def test_cases_go_loose_in_a_list_or_between_brackets():
    raw = _numbered([2, 3, 4])
    t = Tensor(raw)
    for result in (
        t.at(I(1), S(0, 2)),
        t.at([1, slice(2)]),
        t[[I(1), St(2)]],
        t[I(1)][S(0, 2)],
        t[Tensor(1), : Tensor(2)],
    ):
        assert_close(result.raw, raw[1, :2])


def test_gradients_pass_through_set_at_and_negative_steps():
    x, v = Tensor([1.0, 2.0, 3.0]).with_grad(), Tensor([0.0, 0.0]).with_grad()
    (
        x.set_at([S(2, 0, -1)], v) * Tensor([10.0, 20.0, 30.0]) + x[::-1] * Tensor([1.0, 2.0, 3.0])
    ).sum().backward()
    assert (x.grad.tolist(), v.grad.tolist()) == ([13, 2, 1], [30, 20])


@pytest.mark.parametrize(
    ("index", "words"),
    [
        (2, r"f32\[2, 3\] at \[2\]: 2 is out of range for axis 0, whose size is 2"),
        ((A, I(-4)), r"I\(-4\) is out of range for axis 1, whose size is 3"),
        ((N, E, I(3)), r"I\(3\) is out of range for axis 1, whose size is 3"),
        (
            (slice(None, None, -1), T([0, 7])),
            r"T\(\[0, 7\]\) holds 7, which is out of range for axis 1, whose size is 3",
        ),
        (T(Tensor([-3])), r"T\(i64\[1\]\) holds -3, .* axis 0, whose size is 2"),
        (T([True, False, True]), "is a mask of length 3 on axis 0, whose size is 2"),
        ((0, 0, Sf(1)), r"too many indices: Sf\(1\) needs axis 2, but the rank is 2"),
        ((0, 0, slice(None, None, -1)), "too many indices"),
        (slice(None, None, 0), "::0 cannot slice axis 0, whose size is 2"),
        (slice(0.5, None), "0.5: cannot slice axis 0"),
        (slice(None, None, "x"), "cannot slice axis 0"),
        (1.0, "1.0 is not an index"),
        ("name", "'name' is not an index"),
        ([0.5], "neither positions"),
        (Tensor([0.0]), "neither positions"),
        (([0, 1], [0, 1, 2]), "could not be broadcast"),
        (T([[0], [0, 1]]), "ragged"),
    ],
    ids=lambda value: "" if isinstance(value, str) else None,
)
def test_a_bad_index_is_named_and_writes_nothing(index, words):
    t = Tensor.zeros(2, 3)
    with pytest.raises(IndexingError, match=words):
        t[index]
    with pytest.raises(IndexingError, match=words):
        t[index] = 1.0
    assert not t.any()


def test_a_bad_index_is_also_torchs_error():
    with pytest.raises(IndexError):
        Tensor.zeros(2)[2]
    with pytest.raises(ValueError, match="step"):
        Tensor.zeros(2)[::0]


def test_a_value_of_the_wrong_shape_is_a_shape_error():
    with pytest.raises(ShapeError, match=r"setitem: f32\[2, 3\] and f32\[2\]"):
        Tensor.zeros(2, 3)[0] = Tensor.ones(2)


def test_a_list_that_torch_reads_as_a_tuple_warns():
    t, index = Tensor.arange(9).reshape(3, 3), [Tensor(2), Tensor(0)]
    with pytest.warns(UserWarning, match=r"x\[Tensor\(index\)\]") as caught:
        assert t[index].item() == t[tuple(index)].item() == 6
    assert [warning.filename for warning in caught] == [__file__]
    assert t[Tensor(index)].tolist() == [[6, 7, 8], [0, 1, 2]]


def test_set_at_maps_over_values_and_positions():
    base, values = Tensor([5.0, 6.0]), Tensor([1.0, 2.0])
    assert toro.vmap(lambda v: base.set_at([I(0)], v))(values).tolist() == [[1, 6], [2, 6]]
    assert toro.vmap(lambda i: base.set_at([T(i)], values[0]))(Tensor([[1], [0]])).tolist() == [
        [5, 1],
        [1, 6],
    ]
    assert toro.grad(lambda b: b.set_at([I(0)], values[0]).sqr().sum())(base).tolist() == [0, 12]
