import copy
import pickle

import numpy as np
import pytest

import toro
from toro import A, E, I, IndexingError, N, S, Sf, St, T, Tensor

WRITTEN = [
    "I(-1)",
    "S(0, 3)",
    "S(None, 1, -2)",
    "Sf(2)",
    "St(2)",
    "A",
    "E",
    "N",
    "T([0, 2])",
    "T(Tensor([1, 0]))",
]


def _case(text):
    return eval(text, vars(toro))


@pytest.mark.parametrize("text", WRITTEN)
def test_a_case_prints_as_written_and_equals_only_itself(text):
    case = _case(text)
    assert repr(case) == str(case) == text
    assert [other for other in WRITTEN if _case(other) == case] == [text]
    assert {case} == {_case(text), copy.deepcopy(case), pickle.loads(pickle.dumps(case))}


def test_positions_and_a_mask_of_the_same_numbers_differ():
    assert T([1, 0]) == T(np.array([1, 0])) != T([True, False])


def test_cases_are_immutable():
    rows = [0, 1]
    case = T(rows)
    rows.append(2)
    assert case == T([0, 1])
    for frozen, field in [
        (I(0), "index"),
        (S(0, 1), "step"),
        (Sf(0), "start"),
        (case, "index"),
        (A, "other"),
    ]:
        with pytest.raises(AttributeError):
            setattr(frozen, field, 1)


def test_cases_work_in_match():
    def name(case):
        match case:
            case I(0):
                return "first"
            case S(start, stop, step):
                return range(start, stop, step)
            case Sf(n) | St(n) | T([n]):
                return n
            case toro.A | toro.E:
                return "whole"
        return None

    cases = [I(0), I(1), S(1, 5), Sf(2), St(3), T([4]), A, E, N]
    assert [name(case) for case in cases] == ["first", None, range(1, 5), 2, 3, 4, "whole", "whole", None]


def test_numpy_and_tensor_ints_count_as_whole_numbers():
    assert S(np.int64(1), Tensor(3)) == S(1, 3)


@pytest.mark.parametrize(
    "text", ["I(1.0)", "I(True)", "I(None)", "S(0, '3')", "S(0, 3, 0)", "St([1])", "T(3)"]
)
def test_a_malformed_case_fails_where_it_is_written(text):
    with pytest.raises(IndexingError, match=rf"^{text.partition('(')[0]}\b"):
        _case(text)
