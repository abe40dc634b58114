"""A checkpoint resumes training exactly, or changes nothing."""

import argparse
import copy
import pathlib
import random
import subprocess
import sys

import numpy as np
import pytest
import torch

import toro
from tests.storage.support import MAPPING_FORMATS, flip_inside, listing, same
from tests.training.resuming import set_up, train
from toro import DTypeError, FormatError, ShapeError, Tensor, ToroError

RESUME = """
import sys, torch, toro
from tests.training.resuming import set_up, train
torch.set_num_threads(int(sys.argv[1]))
for path in sys.argv[2:]:
    run = set_up(seed=99)
    train(20 - toro.load_checkpoint(path, **run)["step"], **run)
    torch.save({name: part.state_dict() for name, part in run.items()}, path + ".end")
"""


def states(run):
    return copy.deepcopy({name: part.state_dict() for name, part in run.items()})


def everything(run):
    return [states(run), torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tolist()]


def trained(steps=3, seed=0, **options):
    run = set_up(seed, **options)
    train(steps, **run)
    return run


def refused(path, run, kind, match):
    before = everything(run)
    with pytest.raises(kind, match=match):
        toro.load_checkpoint(path, **run)
    assert same(everything(run), before)


@pytest.fixture
def checkpoint(tmp_path):
    toro.save_checkpoint(tmp_path / "c.pt", **trained(5, seed=1))
    return tmp_path / "c.pt"


def test_ten_steps_a_new_process_and_ten_more_equal_twenty(tmp_path):
    half, paths = trained(10), [str(tmp_path / f"c{suffix}") for suffix in MAPPING_FORMATS]
    for path in paths:
        toro.save_checkpoint(path, **half, step=10)
    command = [sys.executable, "-c", RESUME, str(torch.get_num_threads()), *paths]
    subprocess.run(command, check=True, cwd=pathlib.Path(__file__).parents[2])
    for path in paths:
        assert same(torch.load(path + ".end"), states(trained(20)))


def test_saving_does_not_disturb_the_run(tmp_path):
    run = trained()
    before = everything(run)
    toro.save_checkpoint(tmp_path / "c.pt", **run)
    assert same(everything(run), before)


def test_extras_come_back_and_plain_torch_opens_the_file(tmp_path):
    run, extras = trained(), {"epoch": 3, "state_dict": {"ema": Tensor([1.0, 2.0])}, "losses": [0.5, 0.25]}
    toro.save_checkpoint(tmp_path / "c.pt", **run, **extras)
    loaded = toro.load_checkpoint(tmp_path / "c.pt")
    assert same(loaded, extras)
    assert type(loaded["state_dict"]["ema"]) is Tensor
    plain = torch.load(tmp_path / "c.pt", weights_only=True)
    assert same({name: plain[name] for name in run}, states(run))


def test_an_extra_that_could_not_be_loaded_keeps_the_old_checkpoint(checkpoint):
    before = checkpoint.read_bytes()
    with pytest.raises(FormatError, match=r"'scalers.0' is of type GradScaler.*state_dict\(\)"):
        toro.save_checkpoint(checkpoint, **trained(), scalers=[torch.amp.GradScaler("cpu")])
    with pytest.raises(FormatError, match=r"'args' is of type Namespace.*\.pt"):
        toro.save_checkpoint(checkpoint.with_suffix(".safetensors"), args=argparse.Namespace())
    assert (checkpoint.read_bytes(), listing(checkpoint.parent)) == (before, ["c.pt"])


def test_a_mapping_of_tensors_resumes(tmp_path):
    def start(value):
        w = Tensor(torch.full([2], value, requires_grad=True))
        return {"w": w}, torch.optim.SGD([w.raw], lr=0.25, momentum=0.5)

    def step(model, optimizer):
        model["w"].raw.grad = torch.ones(2)
        optimizer.step()

    first, second = start(0.0), start(9.0)
    step(*first)
    toro.save_checkpoint(tmp_path / "c.pt", *first)
    toro.load_checkpoint(tmp_path / "c.pt", *second)
    step(*second)
    assert second[0]["w"].tolist() == [-0.25 - 0.25 * 1.5] * 2


def test_load_into_takes_the_weights_and_leaves_the_random_state(checkpoint):
    expected, run = trained(5, seed=1), set_up(2)
    before = torch.get_rng_state()
    toro.load_into(run["model"], checkpoint)
    assert same(run["model"].state_dict(), expected["model"].state_dict())
    assert same(torch.get_rng_state(), before)


def test_other_peoples_checkpoints_resume(tmp_path):
    old, run = trained(), set_up(1)
    torch.save(
        {f"{name}_state_dict": state for name, state in states(old).items()} | {"epoch": 7}, tmp_path / "c.pt"
    )
    assert toro.load_checkpoint(tmp_path / "c.pt", **run) == {"epoch": 7}
    assert same(states(run), states(old))
    wider = set_up(1, width=9)
    refused(tmp_path / "c.pt", {"optimizer": wider["optimizer"]}, ShapeError, r"\[9, 4\], and had \[8, 4\]")


def test_another_model_changes_nothing(checkpoint):
    refused(checkpoint, trained(width=9), ShapeError, r"0\.weight")


def test_another_optimizer_changes_nothing(checkpoint):
    run = trained()
    parameters = list(run["model"].parameters())
    for optimizer, cause in [
        (torch.optim.SGD(parameters), "Adam, not SGD"),
        (torch.optim.Adam(parameters[1:]), r"groups of \[6\] parameters, and this one of \[5\]"),
        # These two have one shape, so only their names tell them apart.
        (torch.optim.Adam([parameters[i] for i in (0, 2, 1, 3, 4, 5)]), r"\(1\.weight\) was 0\.bias"),
    ]:
        refused(checkpoint, {**run, "optimizer": optimizer}, ToroError, cause)


def test_another_scheduler_changes_nothing(checkpoint):
    run = trained()
    run["scheduler"] = torch.optim.lr_scheduler.StepLR(run["optimizer"], 3)
    refused(checkpoint, run, ToroError, "MultiStepLR, not StepLR")


def test_optimizer_state_that_would_overflow_changes_nothing(tmp_path):
    old, run = trained(), set_up(1)
    old["optimizer"].state[old["model"][0].bias]["exp_avg_sq"][0] = 1e5
    toro.save_checkpoint(tmp_path / "c.pt", **old)
    run["model"].half()
    refused(tmp_path / "c.pt", run, DTypeError, r"exp_avg_sq.*0\.bias.*100000")


def test_a_failure_in_the_last_step_undoes_the_others(checkpoint):
    run = trained()
    run["model"][3].register_load_state_dict_post_hook(lambda *_: 1 / 0)
    refused(checkpoint, run, ZeroDivisionError, "division")
    assert run["optimizer"].param_groups[0]["params"][0] is run["model"][0].weight


def test_damage_anywhere_changes_nothing(tmp_path):
    last = torch.randn(20)
    toro.save_checkpoint(tmp_path / "c.pt", **trained(seed=1), last=last)
    flip_inside(tmp_path / "c.pt", last)
    refused(tmp_path / "c.pt", trained(), FormatError, "'last'")


def test_a_part_that_was_not_saved_is_named(tmp_path):
    run = trained()
    toro.save_checkpoint(tmp_path / "c.pt", model=set_up(1)["model"])
    refused(tmp_path / "c.pt", run, FormatError, "no optimizer state")
    toro.save(run["model"], tmp_path / "w.pt")
    refused(tmp_path / "w.pt", run, FormatError, r"toro\.load_into")
    with pytest.raises(TypeError, match="the optimizer itself, not dict"):
        toro.save_checkpoint(tmp_path / "c.pt", optimizer=run["optimizer"].state_dict())


def test_a_later_version_asks_for_an_upgrade(tmp_path):
    torch.save({"__toro__": {"version": 2}}, tmp_path / "c.pt")
    with pytest.raises(FormatError, match=r"version 2.*Upgrade"):
        toro.load_checkpoint(tmp_path / "c.pt")


def test_a_devices_random_state_is_restored(tmp_path, device):
    torch.rand(1, device=device)
    toro.save_checkpoint(tmp_path / "c.pt")
    expected = torch.rand(3, device=device)
    toro.load_checkpoint(tmp_path / "c.pt")
    assert torch.equal(torch.rand(3, device=device), expected)


def test_optimizer_state_that_is_wider_than_its_parameter_is_not_rounded(tmp_path):
    def start():
        torch.manual_seed(0)
        model = torch.nn.Linear(16, 16).bfloat16()
        return model, torch.optim.NAdam(model.parameters())

    def advance(model, optimizer):
        for _ in range(5):
            Tensor.randn(4, 16).bfloat16().through(model).sqr().sum().minimize(optimizer)
        return model.state_dict(), optimizer.state_dict()["state"]

    whole, resumed = start(), start()
    advance(*whole)
    toro.save_checkpoint(tmp_path / "c.pt", *whole)
    expected = advance(*whole)
    toro.load_checkpoint(tmp_path / "c.pt", *resumed)
    assert same(advance(*resumed), expected)


def test_someone_elses_state_for_another_kind_of_optimizer_or_schedule_is_refused(tmp_path):
    schedules, model = torch.optim.lr_scheduler, torch.nn.Linear(2, 2)
    adam, sgd = torch.optim.Adam(model.parameters()), torch.optim.SGD(model.parameters())
    step, cosine = schedules.StepLR(sgd, 3), schedules.CosineAnnealingLR(sgd, 9)
    torch.save({"optimizer": adam.state_dict(), "scheduler": step.state_dict()}, tmp_path / "c.pt")
    with pytest.raises(ToroError, match="has no momentum, so it is not SGD"):
        toro.load_checkpoint(tmp_path / "c.pt", optimizer=sgd)
    with pytest.raises(ToroError, match=r"another kind, with .*step_size"):
        toro.load_checkpoint(tmp_path / "c.pt", scheduler=cosine)
    toro.save_checkpoint(tmp_path / "c.pt", scheduler=schedules.ChainedScheduler([step, step]))
    for stages, cause in (([step, cosine], "another kind"), ([step], "2 stages, and this one 1")):
        with pytest.raises(ToroError, match=cause):
            toro.load_checkpoint(tmp_path / "c.pt", scheduler=schedules.ChainedScheduler(stages))
    assert not hasattr(cosine, "step_size")


def test_a_second_optimizer_resumes_from_an_unwrapped_extra(tmp_path):
    w = Tensor.ones(2).with_grad()
    first, second = (torch.optim.Adam(toro.parameters(w)) for _ in range(2))
    w.sum().minimize(first)
    toro.save_checkpoint(tmp_path / "c.pt", other=first.state_dict())
    state = toro.load_checkpoint(tmp_path / "c.pt")["other"]
    with pytest.raises(ToroError, match=r"toro\.unwrap\(state\)"):
        second.load_state_dict(state)
    second.load_state_dict(toro.unwrap(state))
    assert same(second.state_dict(), first.state_dict())
