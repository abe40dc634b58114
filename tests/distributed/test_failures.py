"""A save or a load that fails on one rank fails on all, and costs nothing."""

import errno
import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn

import toro
from tests.distributed.ranks import launch, on_ranks
from tests.distributed.training import collected, set_up, snapshot, train
from tests.storage.support import flip_inside, listing, lowered_limit, same
from toro import DTypeError, FormatError, ShapeError, Tensor, ToroError

OLD = torch.arange(40_000.0).reshape(200, 200)


def _save(path, values=OLD, **extra):
    toro.save_checkpoint(path, model={"w": Tensor(values).shard(0)}, **extra)


def _holds(path, values):
    return torch.equal(toro.load(path)["model"]["w"].raw, values)


@on_ranks(2)
def test_a_failed_save_keeps_the_old_checkpoint_and_leaves_no_litter(tmp_path):
    rank, path = dist.get_rank(), tmp_path / "run.pt"
    _save(path)
    before = listing(tmp_path)

    def fails(kind, message, save):
        with pytest.raises(kind, match=message) as caught:
            save()
        dist.barrier()
        assert listing(tmp_path) == before
        assert _holds(path, OLD)
        dist.barrier()
        return caught.value

    for full in (0, 1):
        with lowered_limit("RLIMIT_FSIZE", 50_000 if rank == full else 10**9):
            error = fails(OSError, "run.pt", lambda: _save(path, OLD + 1))
        assert error.errno == errno.EFBIG
        assert (f"On rank {full}" in str(error)) == (rank != full)
    # The ranks' shards fit, and only the frame, which is written after them, does not.
    with lowered_limit("RLIMIT_FSIZE", 200_000):
        fails(OSError, "run.pt", lambda: _save(path, OLD + 1, large=torch.zeros(100_000)))
    fails(FormatError, "'hook' is of type builtin_function", lambda: _save(path, OLD + 1, hook=os.getcwd))
    fails(FormatError, "no shards", lambda: _save(tmp_path / "run.npz"))
    fails(FormatError, "meta device", lambda: _save(path, OLD.to("meta")))
    fails(
        ToroError,
        "0.pt on rank 0, and 1.pt on rank 1",
        lambda: _save(tmp_path / f"{rank}.pt"),
    )
    spare = Tensor(OLD).shard(0)
    fails(ToroError, "'ema' is not there on rank 0", lambda: _save(path, **({"ema": spare} if rank else {})))


@on_ranks(2)
def test_a_folder_that_the_ranks_do_not_share_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"cannot see the shard of rank 1. All ranks must share"):
        _save(tmp_path / f"machine{dist.get_rank()}" / "run.pt")
    dist.barrier()
    assert listing(tmp_path) == []


def _killed_at(path, victim, function, nth):
    original, calls = getattr(os, function), []

    def fatal(*args, **kwargs):
        calls.append(args)
        if len(calls) == nth:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*args, **kwargs)

    new = {"w": Tensor(OLD + 1).shard(0)}
    if dist.get_rank() == victim:
        setattr(os, function, fatal)
    with pytest.raises(RuntimeError):
        toro.save_checkpoint(path, model=new)


def test_a_rank_that_is_killed_at_any_step_leaves_one_whole_checkpoint(tmp_path):
    path = tmp_path / "run.safetensors"
    launch(2, _save, path)
    # Before a shard is synced or named; before each of the renames, of which the index's is the fourth; and
    # before the old shards go.
    steps = [(1, "fsync", 1), (1, "fsync", 2), (0, "fsync", 1), *((0, "replace", n) for n in (1, 3, 4))]
    for victim, function, nth in [*steps, (0, "unlink", 1)]:
        codes = [-signal.SIGKILL if rank == victim else 0 for rank in (0, 1)]
        launch(2, _killed_at, path, victim, function, nth, codes=codes)
        assert _holds(path, OLD + (function == "unlink"))
        assert _holds(tmp_path, OLD + (function == "unlink"))


@on_ranks(2)
def test_a_save_replaces_the_last_one_of_either_kind_like_an_ordinary_write(tmp_path):
    path = tmp_path / "new" / "run.pt"

    def on_first(work):
        if dist.get_rank() == 0:
            work()
        dist.barrier()

    on_first(lambda: (toro.save_checkpoint(path, model={"w": OLD}), path.chmod(0o640)))
    for step in (1, 2):
        _save(path, OLD + step)
        assert _holds(path, OLD + step)
        assert [file.stat().st_mode & 0o777 for file in path.parent.iterdir()] == [0o640] * 4
        dist.barrier()
    on_first(lambda: toro.save_checkpoint(path, model={"w": OLD}))
    assert listing(path.parent) == ["run.pt"]


@on_ranks(2)
def test_a_load_that_fails_on_one_rank_changes_nothing_on_any(tmp_path):
    rank, saved, run = dist.get_rank(), set_up(1), set_up(2)
    train(2, **saved)
    train(1, **run)
    for name in ("good", "damaged", "other"):
        toro.save_checkpoint(tmp_path / name / "run.safetensors", **saved)
    toro.save_checkpoint(tmp_path / "wide.pt", model={"w": Tensor([1.0, 1e5]).shard(0)})
    if rank == 1:
        [shard] = (tmp_path / "damaged").glob("*-00003-of-*")
        flip_inside(shard, saved["model"]["rows"].raw.to_local())
    before, generator = snapshot(**run), torch.get_rng_state()

    def fails(kind, message, source, **changes):
        with pytest.raises(kind, match=message):
            toro.load_checkpoint(tmp_path / source, **run | changes)
        assert same(snapshot(**run), before)
        assert torch.equal(torch.get_rng_state(), generator)

    fails(
        FormatError, r"00003-of-00003.safetensors is damaged.* the data of 'model.rows\[4:7,0:4\]'", "damaged"
    )
    fails(FileNotFoundError, "absent", ["good", "absent"][rank])
    fails(FormatError, "are different saves", ["good", "other"][rank])
    fails(ShapeError, "bias", "good", model=run["model"] | {"bias": Tensor.zeros(8).shard(0)})
    narrow = {"w": Tensor.zeros(2).half().shard(0)}
    fails(DTypeError, "100000 does not fit in f16", "wide.pt", model=narrow, optimizer=None, scheduler=None)
    assert narrow["w"].unshard().tolist() == [0, 0]

    # These fail after the optimizer, or a module's own code, has begun to load.
    refusals = []

    def refuse_once(*_):
        if refusals:
            raise refusals.pop()

    class MultiStepLR:
        state_dict = run["scheduler"].state_dict

        def load_state_dict(self, state):
            run["scheduler"].load_state_dict(state)
            refuse_once()

    refusals += [ZeroDivisionError("the scheduler")] * rank
    fails(ZeroDivisionError, "the scheduler", "good", scheduler=MultiStepLR())
    module = nn.ParameterDict({name: nn.Parameter(tensor.raw) for name, tensor in run["model"].items()})
    module.register_load_state_dict_post_hook(refuse_once)
    refusals += [ZeroDivisionError("the hook")] * rank
    fails(ZeroDivisionError, "the hook", "good", model=module)
    assert same(collected(dict(module.state_dict())), {name: before["model"][name] for name in module})
