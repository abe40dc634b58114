import io
import json
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch

import toro
from tests.storage.support import flip_inside, listing, same, weights
from toro.__main__ import main

TREE = weights(1)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command beside a.safetensors, and gives its exit code and all that it printed."""
    monkeypatch.chdir(tmp_path)
    toro.save(TREE, "a.safetensors", {"k": "v"})

    def run(command):
        try:
            code = main(command.split())
        except SystemExit as stop:
            code = stop.code
        return code, "".join(capsys.readouterr())

    return run


def test_it_runs_as_a_module_and_passes_on_its_exit_code(tmp_path):
    (tmp_path / "empty.pt").touch()
    command = [sys.executable, "-m", "toro", "inspect", tmp_path / "empty.pt"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (3, "")
    assert done.stderr.endswith("empty.pt is empty (0 bytes).\n")


@pytest.mark.parametrize("command", ["", "inspect", "diff", "convert"])
def test_help_and_wrong_arguments(run, command):
    code, text = run(f"{command} --help")
    assert (code, "exit codes:" in text) == (0, True)
    assert run(command)[0] == 2


def test_inspect(run):
    code, text = run("inspect a.safetensors")
    assert (code, text.splitlines()[1:3]) == (0, ["3 tensors, 300 values, 1.2 kB", "  w0  f32[100]  400 B"])
    found = json.loads(run("inspect --json --verify a.safetensors")[1])
    assert found["tensors"]["w2"] == {"shape": [100], "dtype": "float32", "nbytes": 400, "tied_to": None}
    assert (found["metadata"], found["nbytes"], found["verified"]) == ({"k": "v"}, 1200, True)


def test_verify_finds_damage_and_admits_what_it_cannot_check(run, tmp_path):
    assert run("inspect --verify a.safetensors")[1].endswith("All checksums match.\n")
    flip_inside(tmp_path / "a.safetensors", TREE["w1"])
    assert run("inspect a.safetensors")[0] == 0
    code, text = run("inspect --verify a.safetensors")
    assert (code, "'w1'" in text) == (3, True)
    safetensors.torch.save_file(TREE, "plain.safetensors")
    assert run("inspect --verify plain.safetensors")[1].endswith("The data has no checksums.\n")


def test_a_missing_file(run):
    code, text = run("diff a.safetensors absent.pt")
    assert (code, "absent.pt" in text) == (4, True)


def test_diff_finds_no_difference_between_formats(run):
    tree = {"w": torch.tensor([torch.nan, torch.inf]), "best": float("nan"), "none": torch.zeros(0)}
    toro.save(tree, "b.npz")
    torch.save(tree, "b.pt")
    assert run("diff b.npz b.pt") == (0, "No differences.\n")


def test_diff_lists_keys_shapes_dtypes_and_the_largest_difference(run):
    ones, big = torch.ones(2), torch.tensor([2**60])
    toro.save(
        {"gone": ones, "shape": ones, "dtype": ones, "moved": ones, "big": big, "same": ones, "n": 1}, "a.pt"
    )
    changed = {"shape": ones[None], "dtype": ones.half(), "moved": torch.tensor([1.5, -2.0]), "big": big + 1}
    toro.save({**changed, "same": ones, "n": 2, "new": ones}, "b.pt")
    code, text = run("diff a.pt b.pt")
    assert code == 1
    assert text.splitlines() == [
        "gone: only in a.pt",
        "new: only in b.pt",
        "shape: shapes [2] and [1, 2]",
        "dtype: dtypes f32 and f16, largest difference 0",
        "moved: largest difference 3",
        "big: largest difference 1",
        "n: 1 and 2",
        "7 of 8 entries differ. The largest difference is 3, in moved.",
    ]


def test_convert_keeps_values_and_metadata_through_every_format(run):
    for command in (
        "a.safetensors b.pt",
        "b.pt c.npz",
        "c.npz d/model.safetensors --max-shard-size 400B",
        "d e.pt",
    ):
        assert run(f"convert {command}")[0] == 0
    assert len(toro.inspect("d").files) == 3
    assert same(torch.load("e.pt"), TREE)
    assert toro.inspect("e.pt").metadata == {"k": "v"}


def test_convert_onto_its_own_input(run):
    assert run("convert a.safetensors a.safetensors --keys w1")[0] == 0
    assert same(safetensors.torch.load_file("a.safetensors"), {"w1": TREE["w1"]})


def test_convert_one_tensor(run):
    code, text = run("convert a.safetensors w.npy --keys w1")
    assert (code, "no room for metadata" in text) == (0, True)
    assert np.load("w.npy").tolist() == TREE["w1"].tolist()
    run("convert w.npy w.pt")
    assert same(torch.load("w.pt"), TREE["w1"])


def test_convert_writes_nothing_that_is_wrong(run, tmp_path):
    assert run("convert a.safetensors b.npy")[0] == 3
    assert run("convert a.safetensors b.pt --keys absent")[0] == 2
    assert run("convert a.safetensors b.pt --max-shard-size lots")[0] == 2
    flip_inside(tmp_path / "a.safetensors", TREE["w1"])
    assert run("convert a.safetensors b.pt")[0] == 3
    assert listing(tmp_path) == ["a.safetensors"]


def test_a_name_that_the_terminal_cannot_show_is_escaped(run, monkeypatch):
    toro.save({"重": torch.ones(1)}, "b.pt")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "cp1252"))
        assert main(["inspect", "b.pt"]) == 0
    assert rb"\u91cd" in terminal.buffer.getvalue()


def test_a_crash_does_not_pass_for_a_difference(run, monkeypatch):
    def exhaust(*_):
        raise MemoryError

    monkeypatch.setattr("toro.__main__.compare", exhaust)
    code, text = run("diff a.safetensors a.safetensors")
    assert (code, "MemoryError" in text) == (5, True)


def test_convert_unpacks_the_one_mapping_that_is_asked_for(run):
    torch.save({"state_dict": TREE, "epoch": 3}, "last.ckpt")
    assert run("convert last.ckpt b.safetensors --keys state_dict")[0] == 0
    assert same(
        dict(sorted(safetensors.torch.load_file("b.safetensors").items())), dict(sorted(TREE.items()))
    )
