"""Imports point down the list in docs/architecture.md, and private torch names stay in one module."""

import ast
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
FILES = sorted(ROOT.glob("toro/**/*.py"))
TABLE = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
LEVELS = {
    name.removesuffix("/").removesuffix(".py"): int(level)
    for level, name in re.findall(r"^\| (\d) \| `([\w./]+)` \|", TABLE, re.MULTILINE)
}


def _part(path):
    return path.relative_to(ROOT).parts[1].removesuffix(".py")


def _imports(path):
    """Each imported name in full."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_the_architecture_page_lists_every_part():
    assert set(LEVELS) == {_part(path) for path in FILES}


def test_imports_point_down():
    upward = [
        (path.name, name)
        for path in FILES
        for name in _imports(path)
        if name.startswith("toro.") and path.name != "higher_layers.py"
        if (target := name.split(".")[1]) != _part(path)
        if LEVELS.get(target, LEVELS["__init__"]) >= LEVELS[_part(path)]
    ]
    assert upward == []


def test_private_names_of_other_libraries_stay_in_one_module():
    private = re.compile(r"\b(torch|einops|numpy|np|safetensors)(\.\w+)*\._[a-zA-Z]")
    found = {
        path.name for path in FILES for text in [*_imports(path), *_attributes(path)] if private.match(text)
    }
    assert found == {"_torch_private.py"}


def _attributes(path):
    tree = ast.parse(path.read_text(encoding="utf-8"))
    return [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)]


def test_importing_toro_loads_no_extra_and_no_compiler():
    code = "import sys, torch; before = set(sys.modules); import toro; print(*set(sys.modules) - before)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert "toro" in loaded
    assert {"huggingface_hub", "matplotlib", "IPython", "narwhals", "torch._dynamo"} & set(loaded) == set()
