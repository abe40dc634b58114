"""What an assignment to a toro.Module registers, and which kind of tensor each side of `forward` sees."""

import abc
import dataclasses
import inspect
import threading

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import toro
from tests.training.networks import Block, Twin, gradients
from toro import Tensor
from toro._training.module import Module


def leaf(*shape):
    return Tensor.randn(*shape or [2]).with_grad()


def module_of(forward):
    return type("Made", (Module,), {"forward": forward})()


def test_it_computes_and_trains_like_its_twin(device):
    block = Block().to(device)
    twin, x = Twin(block), torch.randn(3, 4, device=device)
    ours, theirs = block(Tensor(x)), twin(x)
    assert_close(ours.raw, theirs)
    ours.sum().backward()
    theirs.sum().backward()
    assert_close(gradients(block), gradients(twin))
    assert_close(dict(block.named_buffers()), dict(twin.named_buffers()))
    assert {"up", "scale", "down"} <= set(dir(block)) and repr(block) == repr(twin).replace("Twin", "Block")


def test_the_assigned_tensor_is_the_parameter_even_for_an_earlier_optimizer():
    w, module = Tensor([1.0]).with_grad(), Module()
    optimizer = torch.optim.SGD(toro.parameters(w), lr=0.25)
    module.w = w
    module.double()
    module.w.sum().minimize(optimizer)
    assert w.raw is next(module.parameters()) and type(w.raw) is nn.Parameter
    assert w.tolist() == [0.75] and w.dtype == torch.float64


def test_one_tensor_under_two_names_is_a_tie():
    outer, w = Module(), leaf()
    outer.inner = Module()
    outer.a = outer.b = w
    outer.inner.c = outer.a
    (outer.a + outer.b + outer.inner.c).sum().backward()
    assert len(list(outer.parameters())) == 1 and list(outer.state_dict()) == ["a", "b", "inner.c"]
    assert w.grad.tolist() == [3, 3]


def test_a_frozen_parameter_stays_a_parameter():
    block = Block().requires_grad_(False)
    block.alias = block.up
    assert block.get_parameter("alias") is block.get_parameter("up")


def test_torchs_own_ways_to_register_read_back_as_tensors():
    module = Module()
    module.a, module.b = nn.Parameter(torch.ones(1)), nn.Buffer(torch.ones(1))
    module.c = torch.ones(1, requires_grad=True)
    module.register_buffer("d", Tensor.ones(1), persistent=False)
    module.register_parameter("e", None)
    module.d = Tensor.zeros(1)
    assert [type(getattr(module, name)) for name in "abcd"] == [Tensor] * 4 and module.e is None
    assert list(module.state_dict()) == ["a", "c", "b"] and {type(b) for b in module.buffers()} == {
        torch.Tensor
    }


def test_a_name_that_held_none_can_be_registered():
    module = Module()
    module.w = module.b = None
    module.w, module.b = leaf(), Tensor.ones(1)
    assert list(module.state_dict()) == ["w", "b"] and type(module.b) is Tensor


def test_instances_of_one_class_may_use_a_name_differently():
    cls = type("Made", (Module,), {})
    values = [leaf(), Tensor.ones(2), nn.ReLU(), 1.5]
    *modules, without = [cls() for _ in range(5)]
    for module, value in zip(modules, values, strict=True):
        module.w = value
    assert all(toro.unwrap(m.w) is toro.unwrap(value) for m, value in zip(modules, values, strict=True))
    assert [list(m.state_dict()) for m in modules] == [["w"], ["w"], [], []] and not hasattr(without, "w")


def test_a_property_gets_the_tensor_that_is_assigned_to_it():
    class Positive(Module):
        gain = property(fset=lambda self, value: setattr(self, "log_gain", value.log().with_grad()))

    module = Positive()
    module.gain = Tensor.ones(1)
    assert_close(dict(module.named_parameters()), {"log_gain": torch.zeros(1)})


def test_a_computed_tensor_is_refused():
    module = Module()
    with pytest.raises(toro.GradError, match=r"Module\.w cannot be a parameter.*with_grad\(\) last"):
        module.w = leaf() * 0.02
    assert not hasattr(module, "w")


def test_an_assignment_before_init_is_refused():
    with pytest.raises(AttributeError, match=r"super\(\).__init__\(\)"):
        Module.__new__(Module).w = leaf()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("up", Tensor.ones(8, 4)),
        ("up", torch.ones(8, 4)),
        ("up", leaf(8, 4) * 2),
        ("up", 1.0),
        ("up", nn.ReLU()),
        ("scale", leaf(4)),
        ("scale", leaf(4) * 2),
        ("scale", nn.Parameter(torch.ones(4))),
        ("scale", nn.ReLU()),
        ("scale", 1.0),
        ("down", leaf()),
        ("down", Tensor.ones(1)),
    ],
)
def test_a_registered_name_keeps_its_kind(name, value):
    block = Block()
    before = block.state_dict(keep_vars=True)
    with pytest.raises(TypeError, match=name):
        setattr(block, name, value)
    after = block.state_dict(keep_vars=True)
    assert list(after) == list(before) and all(after[key] is before[key] for key in before)


def test_a_registered_name_takes_another_of_its_kind():
    block = Block()
    for value in (leaf(), nn.Parameter(torch.ones(2))):
        block.up = value
        assert block.get_parameter("up") is toro.unwrap(value)
    with toro.no_grad():
        block.up -= 1
    block.scale = Tensor([5.0])
    assert block.up.tolist() == [0, 0] and block.get_buffer("scale").tolist() == [5]
    block.up = block.scale = None
    assert list(block.state_dict()) == ["down.weight", "down.bias"]


@pytest.mark.parametrize("held", [[leaf()], {"a": (leaf(),)}, [leaf() * 2], [nn.Parameter(torch.ones(1))]])
def test_a_container_of_tracked_tensors_is_refused(held):
    with pytest.raises(toro.GradError, match=r"Module\.held is a .* neither trained nor saved"):
        Module().held = held


def test_the_cure_for_a_container_works():
    module = Module()
    module.a = nn.ParameterList(toro.unwrap([leaf()]))
    module.b = nn.ParameterDict(toro.unwrap({"w": leaf()}))
    module.c, module.d = [module.a[0]], [Tensor.ones(1)]
    assert list(dict(module.named_parameters())) == list(module.state_dict()) == ["a.0", "b.w"]


@pytest.mark.parametrize("use", [lambda m: list(m.parameters()), lambda m: m.state_dict(), toro.parameters])
def test_a_container_that_is_filled_later_is_refused_at_each_use(use):
    module = Module()
    module.layers = []
    module.layers.append(leaf())
    for _ in range(2):
        with pytest.raises(toro.GradError, match="layers is a list of 1"):
            use(nn.Sequential(module))


@pytest.mark.parametrize("call", [Module.__call__, lambda module, x: module.forward(x)])
def test_forward_registers_nothing_new(call):
    class Keeper(Block):
        def forward(self, x):
            self.output = super().forward(x)
            self.untracked, self.alias, self.several = x.detach(), self.up, [self.output]
            self.scale = self.scale + 1
            self.output.register_hook(lambda gradient: setattr(self, "gradient", gradient))
            return self.output

    keeper = Keeper()
    names, scale = list(keeper.state_dict()), keeper.scale
    for _ in range(2):
        call(keeper, Tensor.randn(3, 4)).sum().backward()
    assert list(keeper.state_dict()) == names and len(toro.parameters(keeper)) == 3
    assert type(keeper.output) is type(keeper.gradient) is Tensor
    assert_close(keeper.state_dict()["scale"], scale.raw + 2)


def test_a_hook_registers_nothing_either():
    block = Block()
    block.register_forward_hook(lambda module, _, output: setattr(module, "kept", Tensor(output.detach())))
    block(torch.ones(1, 4))
    assert "kept" not in block.state_dict() and block.kept.shape == (1, 4)


def test_a_parameter_made_in_forward_is_reported():
    module = module_of(lambda self: setattr(self, "w", leaf()))
    module()
    with pytest.raises(toro.GradError, match=r"Made\.w .* __init__ of a toro\.Module"):
        toro.parameters(module)


def test_a_module_built_inside_forward_has_its_parameters():
    assert list(module_of(lambda self: Block())().state_dict())[:2] == ["up", "scale"]


def test_registering_goes_on_beside_another_threads_forward_and_after_a_failed_one():
    def forward(self):
        other = threading.Thread(target=setattr, args=(self, "a", leaf()))
        other.start()
        other.join()
        raise ValueError

    module = module_of(forward)
    with pytest.raises(ValueError):
        module()
    module.b = leaf()
    assert list(module.state_dict()) == ["a", "b"]


@dataclasses.dataclass
class Box:
    item: object


@pytest.mark.parametrize("kind", [Tensor, torch.Tensor])
@pytest.mark.parametrize(
    "call",
    [
        lambda f, x: f(x),
        lambda f, x: f(torch.ones(1), 2, x),
        lambda f, x: f(key=x),
        lambda f, x: f(torch.ones(1), {"a": [Box(x)]}),
    ],
)
def test_forward_sees_tensors_hooks_see_torchs_and_the_caller_gets_its_own_kind(call, kind):
    def kinds(tree):
        found = set()
        toro._core.trees.replace(tree, (Tensor, torch.Tensor), lambda x: found.add(type(x)) or x)
        return found

    seen = []

    def forward(self, *args, **kwargs):
        seen.append(kinds((args, kwargs)))
        return {"a": (Tensor.ones(1), torch.ones(1)), "b": None}

    module = module_of(forward)
    module.register_forward_hook(lambda _, *passing: seen.append(kinds(passing)), with_kwargs=True)
    x = Tensor.ones(1) if kind is Tensor else torch.ones(1)
    assert kinds(call(module, x)) == kinds(call(module.forward, x)) == {kind}
    assert seen == [{Tensor}, {torch.Tensor}, {Tensor}]


@pytest.mark.parametrize("ones", [Tensor.ones, torch.ones])
def test_a_cache_that_forward_fills_reaches_the_caller(ones):
    def forward(self, x, cache, log, pair):
        cache["total"] = cache.get("total", 0) + x
        log.append(x * 2)
        pair[0].item = pair[0].item + x

    module, cache, log, box = module_of(forward), {}, [], Box(ones(1))
    for _ in range(3):
        module(ones(1), cache, log, pair=(box,))
    assert [x.item() for x in (cache["total"], *log, box.item)] == [3, 2, 2, 2, 4]
    assert {type(x) for x in (cache["total"], *log, box.item)} == {type(ones(1))}


def test_weights_stay_weights():
    module = module_of(lambda self, weights: weights.copy())
    assert type(module(toro.Weights(a=Tensor.ones(1)))) is toro.Weights


def test_forward_may_come_from_a_mixin_and_be_abstract_or_decorated():
    class Doubling:
        @torch.no_grad()
        def forward(self, x, times=2):
            return x.mul(times).sum_all()

    class Mixed(Doubling, Module):
        pass

    class Abstract(Module, abc.ABC):
        @abc.abstractmethod
        def forward(self): ...

    assert_close(Mixed()(torch.ones(2, requires_grad=True)), torch.tensor(4.0))
    assert str(inspect.signature(Mixed().forward)) == "(x, times=2)"
    with pytest.raises(TypeError, match="abstract"):
        Abstract()


def test_toros_own_tools_take_it(tmp_path):
    block, other, x = Block(), Block(), Tensor.randn(3, 4)
    twin = Twin(block)
    twin(x.raw).sum().backward()
    apply, params = toro.functional(block)
    assert_close(toro.unwrap(toro.grad(lambda p: apply(p, x).sum())(params)), gradients(twin))
    assert_close(toro.unwrap(block(x).sum().grad_wrt(block)), gradients(twin))
    assert_close(toro.vmap(block)(x).raw, twin(x.raw))
    toro.save(block, tmp_path / "block.safetensors")
    toro.load_into(other, tmp_path / "block.safetensors")
    assert_close(x.through(other).raw, twin(x.raw))


def test_a_list_that_was_still_empty_at_the_first_look_is_checked_again():
    module = Module()
    module.gains = []
    assert list(module.parameters()) == []
    module.gains.append(leaf())
    with pytest.raises(toro.GradError, match="neither trained nor saved"):
        module.state_dict()


def test_register_parameter_takes_a_tracked_leaf():
    module, gain = Module(), leaf()
    module.register_parameter("gain", gain)
    assert module.get_parameter("gain") is gain.raw
