import dataclasses
from collections import namedtuple

import pytest
import torch

import toro
from tests.autograd.support import assert_same, point
from toro import ShapeError, Tensor, ToroError
from toro._tensor.trees import Flat

Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Layer:
    weight: Tensor


def test_tree_map_keeps_the_containers_and_changes_none():
    x = point()
    tree = {"a": [Tensor(x), Pair(x, (x,))]}
    assert_same(toro.tree_map(lambda a, b: a.sqr() + b, tree, tree), {"a": [y := x * x + x, Pair(y, (y,))]})
    assert tree["a"][0].raw is x
    assert toro.tree_map(Tensor.neg, Layer(Tensor(1.0))).weight.item() == -1


def test_a_lone_tensor_is_a_tree_and_results_may_be_anything():
    assert toro.tree_map(Tensor.numel, point()) == 3
    assert toro.tree_map(lambda x: x.shape, [point()]) == [torch.Size([3])]


def test_dicts_are_matched_by_key():
    assert toro.tree_map(lambda a, b: a - b, {"a": 1, "b": 20}, {"b": 2, "a": 10}) == {"a": -9, "b": 18}


def test_none_is_skipped_only_where_every_tree_has_it():
    assert toro.tree_map(Tensor.add, [None], [None]) == [None]
    summed = toro.tree_map(lambda total, g: g if total is None else total + g, [None], [point()])
    assert_same(summed, [point()])


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"a": [1]}, "at tree.a: a list of 2 against a list of 1"),
        ({"a": [1, 2], "b": 3}, "at tree: a dict of 'a' against a dict of 'a', 'b'"),
        ({"a": Tensor([1, 2])}, r"at tree.a: a list of 2 against i64\[2\]"),
    ],
)
def test_trees_that_differ_are_refused(other, words):
    with pytest.raises(ShapeError, match=words):
        toro.tree_map(lambda a, b: a, {"a": [1, 2]}, other)


def test_tree_map_needs_a_function_and_then_a_tree():
    for args in [(Tensor.neg,), ([point()], Tensor.neg)]:
        with pytest.raises(ToroError, match="a function and then at least one tree"):
            toro.tree_map(*args)


def test_a_mismatch_of_large_trees_takes_a_few_lines():
    first, second = ({f"layer.{i}": 0 for i in range(start, start + 1000)} for start in (0, 1))
    with pytest.raises(ShapeError) as caught:
        toro.tree_map(max, first, second)
    assert str(caught.value).splitlines() == [
        "tree_map: the structures differ at tree: they have 1,000 and 1,000 keys.",
        "Only the first has 'layer.0'.",
        "Only the second has 'layer.1000'.",
    ]
    with pytest.raises(ShapeError, match=r"'layer\.3' and 996 more against a list of 1\.$"):
        toro.tree_map(max, first, [0])


def test_a_tie_is_one_variable_only_inside_one_weights():
    x, count = Tensor([1.0]), Tensor([1])
    tree = [Layer(x), toro.Weights({"a": x, "n": count, "inner": {"b": x}}), toro.Weights(a=x), "text", None]
    flat = Flat(tree, "x")
    assert (flat.paths, flat.others) == (["x[0].weight", "x[1].a", "x[2].a"], ["text"])
    filled = flat.fill(torch.tensor([[2.0], [3.0], [4.0]]))
    assert filled[1]["a"] is filled[1]["inner"]["b"] and filled[1]["n"] is count
    assert [raw.item() for raw in flat.beside(toro.unwrap(filled), "jvp", "v")] == [2, 3, 4]
    filled[1]["a"] = x
    with pytest.raises(ToroError, match=r"v\[1\]\.a and v\[1\]\.inner\.b differ"):
        flat.beside(filled, "jvp", "v")
