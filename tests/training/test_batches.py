import dataclasses
import itertools
from typing import NamedTuple

import numpy as np
import pytest
import torch

import toro
from toro import Tensor, TensorFrame, stype
from toro._training.batches import batches

ROWS = torch.arange(10)


def epoch(data):
    return [batch.tolist() for batch in data]


def shuffled(size=4, **options):
    return batches(ROWS, size, shuffle=True, **options)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(("rows", "size"), [(10, 4), (8, 4), (3, 4), (0, 4), (3, 1)])
def test_the_cuts_are_those_of_a_data_loader(rows, size, drop_last):
    data = batches(ROWS[:rows], size, drop_last=drop_last)
    loader = torch.utils.data.DataLoader(ROWS[:rows], size, drop_last=drop_last)
    assert epoch(data) == epoch(data) == epoch(loader) and len(data) == len(loader)


def test_a_batch_is_a_tree_of_tensors_whose_rows_belong_together(device):
    class Pair(NamedTuple):
        x: object
        mask: object

    @dataclasses.dataclass
    class Sample:
        pair: Pair
        more: dict

    rows = ROWS.to(device)
    data = Sample(Pair(Tensor(rows * 2), None), {"y": rows, "z": [rows.outer(rows)]})
    for batch in batches(data, 4, shuffle=True):
        y = batch.more["y"]
        assert type(y) is Tensor and y.device == device and batch.pair.mask is None
        assert batch.pair.x.tolist() == (2 * y.raw).tolist()
        assert batch.more["z"][0].tolist() == y.raw.outer(rows).tolist()


def test_batches_move_and_the_data_stays(device):
    assert {x.device for x in batches(ROWS, 4, device=device)} == {device}
    assert {x.device.type for x in batches(ROWS.to(device), 4, device="meta")} == {"meta"}


def test_each_epoch_of_each_seed_has_every_row_in_its_own_order():
    runs = [shuffled(10, seed=seed) for seed in (0, 1, 2, None, None)]
    orders = [tuple(epoch(data)[0]) for data in runs for _ in range(3)]
    assert len(set(orders)) == 15 and {tuple(sorted(order)) for order in orders} == {tuple(range(10))}


def test_a_seed_fixes_the_order_and_leaves_torchs_numbers_alone():
    before = torch.get_rng_state()
    assert epoch(shuffled(10, seed=3)) == [
        torch.randperm(10, generator=torch.Generator().manual_seed(3)).tolist()
    ]
    assert torch.equal(torch.get_rng_state(), before)


def test_without_a_seed_torchs_seed_decides():
    orders = []
    for _ in range(2):
        toro.seed(5)
        orders.append(epoch(shuffled()))
    assert orders[0] == orders[1]


def test_a_frame_is_cut_in_the_order_of_its_own_method():
    frame = TensorFrame({stype.numerical: Tensor.randn(10, 1)}, {stype.numerical: ["a"]}, y=ROWS)
    assert list(batches(frame, 4, shuffle=True, seed=1)) == list(frame.batches(4, shuffle=True, seed=1))
    assert all(part.y.tolist() == y.tolist() for part, y in batches((frame, ROWS), 4, shuffle=True))


def test_changing_a_batch_leaves_the_data_alone():
    data = torch.ones(4)
    for x in batches(data, 2):
        x.zero_()
    assert data.tolist() == [1, 1, 1, 1]


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_run_resumes_from_any_place_inside_or_after_a_loop(drop_last):
    data, seen, saves = shuffled(drop_last=drop_last), [], []
    saves.append((0, 0, data.state_dict()))
    for number in range(3):
        for x in data:
            seen.append((number, x.tolist()))
            saves.append((number, len(seen), data.state_dict()))
        saves.append((number + 1, len(seen), data.state_dict()))
    for first, count, state in saves:
        resumed = shuffled(drop_last=drop_last)
        resumed.load_state_dict(state)
        assert resumed.state_dict() == state
        assert [(number, x.tolist()) for number in range(first, 3) for x in resumed] == seen[count:]


def test_only_a_load_makes_a_loop_finish_an_epoch():
    data, twin = shuffled(seed=0), shuffled(seed=0)
    next(iter(data))
    epoch(twin)
    state = data.state_dict()
    assert epoch(data) == epoch(twin)
    data.load_state_dict(state)
    next(iter(data))
    assert len(epoch(data)) == 3


def test_an_epoch_can_be_finished_in_batches_of_another_size():
    data, other = shuffled(), shuffled(5)
    first = next(iter(data)).tolist()
    other.load_state_dict(data.state_dict())
    assert sorted(itertools.chain(first, *epoch(other))) == list(range(10))


def test_a_replay_is_always_the_same_and_changes_no_state():
    data = shuffled()
    first = epoch(data)
    next(iter(data))
    state = data.state_dict()
    assert epoch(data.replay()) == epoch(data.replay()) == first and data.state_dict() == state


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (batches(ROWS[:9], 4, shuffle=True).state_dict(), "of 9 shuffled rows, and these are 10 shuffled"),
        (batches(ROWS, 4).state_dict(), "of 10 rows in order, and these are 10 shuffled"),
        ({"lr": 1}, "a dict of 'lr' is not the state"),
    ],
)
def test_the_state_of_something_else_is_refused(state, message):
    data = shuffled()
    before = data.state_dict()
    with pytest.raises(toro.ToroError, match=message):
        data.load_state_dict(state)
    assert data.state_dict() == before


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ({"x": ROWS, "y": ROWS[:9]}, {}, r"data.x has 10 rows, and data.y has 9"),
        ((ROWS, ROWS[0]), {}, r"data\[1\], i64\[\], has no axis"),
        ((ROWS, np.arange(10)), {}, r"data\[1\] is .*ndarray.*Tensor\(values\)"),
        ((ROWS, ["a"] * 10), {}, r"data\[1\]\[0\] is a str"),
        ((), {}, "no tensor"),
        (ROWS, {"size": 0}, "positive int, not 0"),
        (ROWS, {"size": 2.0}, "positive int, not 2.0"),
        (ROWS, {"shuffle": True, "seed": "a"}, "seed is an int"),
        (ROWS, {"device": "cuda:99"}, "no device"),
    ],
)
def test_bad_input_is_refused_at_once(data, options, message):
    with pytest.raises(toro.ToroError, match=message):
        batches(data, **{"size": 4, **options})


@pytest.mark.parametrize(
    "loop", [lambda data: zip(range(3), data, strict=False), lambda data: itertools.islice(data, 3)]
)
def test_an_epoch_whose_last_batch_was_taken_is_over(loop):
    data, again = (batches(ROWS, 4, shuffle=True, seed=0) for _ in range(2))
    assert len(list(loop(data))) == 3
    again.load_state_dict(data.state_dict())
    assert epoch(again) == epoch(data)
