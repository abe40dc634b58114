import io
import sys

import pytest
import torch

import toro


class Terminal(io.StringIO):
    def isatty(self):
        return True


class NotebookStream(io.StringIO):
    __module__ = "ipykernel.iostream"


def output_of_save_and_load(stream, path, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream)
    toro.save(torch.zeros(500_000), path)
    toro.load(path)
    return stream.getvalue()


@pytest.fixture
def all_is_slow(monkeypatch):
    monkeypatch.setattr("toro._core.progress._QUIET_SECONDS", 0)
    monkeypatch.setattr("toro._core.progress._REDRAW_SECONDS", 0)


@pytest.mark.usefixtures("all_is_slow")
@pytest.mark.parametrize("stream", [Terminal, NotebookStream])
def test_long_saves_and_loads_show_progress_and_then_clear_it(tmp_path, monkeypatch, stream):
    lines = output_of_save_and_load(stream(), tmp_path / "w.safetensors", monkeypatch).split("\r")
    assert "Saving w.safetensors [#####               ]  26% of 2.0 MB" in lines
    assert "Loading w.safetensors [####################] 100% of 2.0 MB" in lines
    assert lines[-2].isspace()


@pytest.mark.usefixtures("all_is_slow")
def test_a_log_file_gets_no_progress(tmp_path, monkeypatch):
    assert output_of_save_and_load(io.StringIO(), tmp_path / "w.pt", monkeypatch) == ""


def test_short_saves_and_loads_are_silent(tmp_path, monkeypatch):
    monkeypatch.setattr("toro._core.progress._QUIET_SECONDS", 600)
    assert output_of_save_and_load(Terminal(), tmp_path / "w.pt", monkeypatch) == ""
