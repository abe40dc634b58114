import collections
import dataclasses
import types

import einops
import pytest
import torch

import toro
from toro import ShapeError, Tensor

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Record:
    value: object
    note: str = "kept"


CONTAINERS = {
    "list": (lambda t: [1, [t]], lambda c: c[1][0]),
    "tuple": (lambda t: ("a", t), lambda c: c[1]),
    "dict": (lambda t: {"a": {"b": t}}, lambda c: c["a"]["b"]),
    "named tuple": (lambda t: Pair(t, None), lambda c: c.left),
    "torch's named tuple": (lambda t: torch.return_types.max([t, t]), lambda c: c.indices),
    "OrderedDict": (lambda t: collections.OrderedDict(a=t), lambda c: c["a"]),
    "defaultdict": (lambda t: collections.defaultdict(list, a=t), lambda c: c["a"]),
    "UserDict": (lambda t: collections.UserDict(a=t), lambda c: c["a"]),
    "deque": (lambda t: collections.deque([t]), lambda c: c[0]),
    "dataclass": (Record, lambda c: c.value),
    "namespace": (lambda t: types.SimpleNamespace(a=t), lambda c: c.a),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_wrap_and_unwrap_rebuild_a_container_and_leave_it_alone(name):
    (build, find), raw = CONTAINERS[name], torch.ones(2)
    plain = build(raw)
    wrapped = toro.wrap(plain)
    back = toro.unwrap(wrapped)
    assert type(plain) is type(wrapped) is type(back)
    assert find(plain) is find(wrapped).raw is find(back) is raw


def test_what_holds_no_tensor_comes_back_itself():
    for value in ([1, {"a": 2}], torch.Size([2]), "text", Record(1), torch.nn.Linear(1, 1)):
        assert toro.wrap(value) is value is toro.unwrap(value)


def test_a_record_that_points_at_itself_is_wrapped():
    node = types.SimpleNamespace(value=torch.ones(1))
    node.parent = node
    assert type(toro.wrap(node).value) is Tensor


def test_through_hands_over_plain_tensors_at_any_depth():
    def f(x, others, *, scale):
        assert {type(x), type(others["y"]), type(scale)} == {torch.Tensor}
        return {"sum": (x + others["y"]) * scale, "count": 2}

    result = Tensor([1.0]).through(f, {"y": Tensor([2.0])}, scale=Tensor(10.0))
    assert (type(result["sum"]), result["sum"].tolist(), result["count"]) == (Tensor, [30], 2)


def test_pipe_and_tap_hand_over_the_tensor_itself():
    x, seen = Tensor([1.0]), []
    assert x.pipe(lambda t, n, f: (t is x, n, f), 2, f=3) == (True, 2, 3)
    assert x.tap(seen.append) is x is seen[0]


@pytest.mark.parametrize("link", ["pipe", "tap", "residual", "through"])
def test_the_users_own_error_passes_untouched(link):
    mine = RuntimeError("shape trouble of my own")

    def fail(_):
        raise mine

    with pytest.raises(RuntimeError) as caught:
        getattr(Tensor([1.0]), link)(fail)
    assert caught.value is mine


@pytest.mark.parametrize("n", [0, 4, 7])
def test_split_into_refuses_unequal_parts(n):
    with pytest.raises(ShapeError, match=rf"axis -1 has size 6, which is not {n} equal parts"):
        Tensor.ones(2, 6).split_into(n, print)


def test_a_pattern_that_does_not_fit_is_a_shape_error():
    with pytest.raises(ShapeError, match=r"(?s)rearrange: f32\[2, 5\].*a \(b c\)") as caught:
        Tensor.ones(2, 5).rearrange("a (b c) -> a b c", b=2)
    assert isinstance(caught.value, einops.EinopsError)
