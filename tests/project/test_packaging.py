"""The package installs from a wheel and from git, and works outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
USE = """
import pathlib, toro
toro.Tensor([1.0, 4.0]).sqrt().save("t.safetensors")
print(toro.Tensor.load("t.safetensors").tolist(), pathlib.Path(toro.__file__).parent)
"""


def _run(*command, **options):
    return subprocess.run(
        [str(part) for part in command], check=True, stdout=subprocess.PIPE, text=True, **options
    )


def _wheel(folder):
    _run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder, cwd=ROOT)
    return next(folder.glob("toro_tensor-*.whl"))


def _repository(folder):
    if not shutil.which("git") or not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [_wheel, _repository])
def test_an_installed_copy_works_elsewhere(source, tmp_path):
    pytest.importorskip("hatchling")
    target = tmp_path / "site"
    install = ["install", "--no-deps", "--no-index", "--no-build-isolation", "--target", target]
    _run(sys.executable, "-m", "pip", *install, source(tmp_path), cwd=tmp_path)
    elsewhere = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(target)}}
    assert _run(sys.executable, "-c", USE, **elsewhere).stdout == f"[1.0, 2.0] {target / 'toro'}\n"
    assert (target / "toro" / "py.typed").exists()
    command = shutil.which("toro", path=target / "bin")
    assert "float32" in _run(command, "inspect", "--json", "t.safetensors", **elsewhere).stdout
