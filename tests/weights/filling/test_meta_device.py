"""A model on the meta device gets its memory from the load."""

import pytest
import torch
from torch import nn

import toro
from tests.storage.support import flip_inside, same
from tests.weights.filling.support import network, tied
from toro import DeviceError, FormatError, ToroError


def on_meta(build):
    with torch.device("meta"):
        return build()


def is_empty(model):
    return all(tensor.is_meta for tensor in model.state_dict().values())


@pytest.mark.parametrize("build", [network, tied, lambda: nn.LSTM(2, 3)])
def test_it_is_filled_on_the_device_and_keeps_its_parameters(saved, build, device):
    source, model = build(), on_meta(build)
    parameters = list(model.parameters())
    parameters[0].requires_grad_(False)
    toro.load_into(model, saved(source), device=device)
    assert {tensor.device for tensor in model.state_dict().values()} == {device}
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert [p.requires_grad for p in parameters] == [False] + [True] * (len(parameters) - 1)
    assert same(model.cpu().state_dict(), source.state_dict())


def test_it_trains_like_the_original(saved):
    source, model, x = nn.GRU(2, 3), on_meta(lambda: nn.GRU(2, 3)), torch.randn(4, 2)
    model(x.to("meta"))[0].sum().backward()
    toro.load_into(model, saved(source), device="cpu")
    for each in (source, model):
        each(x)[0].sum().backward()
    assert torch.equal(model.weight_hh_l0.grad, source.weight_hh_l0.grad)


def test_two_parameters_of_one_memory_become_one_tie(saved):
    source, model = tied(), on_meta(tied)
    model[1].weight = nn.Parameter(model[0].weight)  # as accelerate's init_empty_weights leaves a tie
    toro.load_into(model, saved({"0.weight": source[0].weight}), device="cpu")
    assert model[1].weight is model[0].weight
    assert torch.equal(model[1].weight, source[0].weight)


def test_real_buffers_move_to_the_device(saved, device):
    model = on_meta(network)
    model.register_buffer("mask", torch.arange(3), persistent=False)
    toro.load_into(model, saved(network()), device=device)
    assert (model.mask.device, model.mask.tolist()) == (device, [0, 1, 2])


def test_it_needs_a_device(saved):
    with pytest.raises(DeviceError, match="device="):
        toro.load_into(on_meta(network), saved(network()))


def test_what_would_stay_empty_is_named(saved):
    model, path = on_meta(network), saved(network())
    with pytest.raises(DeviceError, match=r"'head\.weight', 'head\.bias' would stay.*real device"):
        toro.load_into(model, path, device="cpu", ignore="head.*")
    model.body.register_buffer("angles", torch.ones(2, device="meta"), persistent=False)
    model.body.scale = torch.ones(2, device="meta")
    with pytest.raises(DeviceError, match=r"'body\.angles', 'body\.scale' would stay.*init_empty_weights"):
        toro.load_into(model, path, device="cpu", strict=False)
    assert is_empty(model)


def test_a_failed_load_leaves_it_on_the_meta_device(saved):
    source, model = network(), on_meta(network)
    model.head.register_load_state_dict_post_hook(lambda *_: None)
    with pytest.raises(ToroError, match=r"head\.extra"):
        toro.load_into(model, {**source.state_dict(), "head.extra": torch.ones(1)}, device="cpu")
    flip_inside(path := saved(source), source.body.weight)
    with pytest.raises(FormatError):
        toro.load_into(model, path, device="cpu")
    assert is_empty(model)


def test_a_count_of_batches_that_the_file_lacks_starts_at_zero():
    model = on_meta(network)
    toro.load_into(model, {k: v for k, v in network().state_dict().items() if "num_" not in k}, device="cpu")
    assert model.norm.num_batches_tracked.item() == 0


def test_a_lazy_module_is_made_on_the_device(device):
    source, model = nn.Linear(3, 2), nn.LazyLinear(2, device="meta")
    toro.load_into(model, source, device=device)
    assert model.weight.device == device
    assert torch.equal(model.weight.cpu(), source.weight)
