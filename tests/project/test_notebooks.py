"""Each notebook runs from top to bottom. They assert their own claims."""

import json
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "notebooks"


def _read(path):
    return json.loads(path.read_text(encoding="utf-8"))


def _code(notebook, tag=None):
    cells = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    return [
        "".join(cell["source"]) for cell in cells if tag is None or tag in cell["metadata"].get("tags", ())
    ]


NOTEBOOKS = [
    pytest.param(path, id=path.stem, marks=[pytest.mark.hub] if "toro" in _read(path)["metadata"] else [])
    for path in sorted(FOLDER.glob("*.ipynb"))
]


@pytest.mark.parametrize("path", NOTEBOOKS)
def test_notebook_runs(path):
    pytest.importorskip("nbclient")
    from notebooks.run import run

    cells = [cell for cell in run(path).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(_code(_read(path))) + 1))


def test_gpt2_is_about_twenty_lines_without_torch():
    lines = [
        line for cell in _code(_read(FOLDER / "gpt2.ipynb"), "model") for line in cell.splitlines() if line
    ]
    assert 10 < len(lines) <= 25
    assert [line for line in lines if "torch" in line] == []
