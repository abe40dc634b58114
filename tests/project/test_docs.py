"""The Python blocks of the README and of each page run, in order, in an empty folder.

A block under the line `<!-- needs: hub -->` runs only where Hugging Face can be reached.
"""

import re
import sys
import types
from pathlib import Path

import pytest

import toro

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(<!-- needs: hub -->\n+)?^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def _cases():
    for page in PAGES:
        blocks = BLOCK.findall(page.read_text(encoding="utf-8"))
        if blocks:
            yield pytest.param(page, False, id=page.stem)
        if any(needs_hub for needs_hub, _ in blocks):
            yield pytest.param(page, True, id=f"{page.stem}, with the hub", marks=pytest.mark.hub)


@pytest.mark.parametrize(("page", "online"), list(_cases()))
def test_code_blocks_run(page, online, tmp_path, monkeypatch):
    text, module = page.read_text(encoding="utf-8"), types.ModuleType("page")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "page", module)
    for block in BLOCK.finditer(text):
        if online or not block[1]:
            # The padding makes a traceback point at the line in the page.
            padding = "\n" * text.count("\n", 0, block.start(2))
            exec(compile(padding + block[2], page, "exec"), vars(module))


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_manual_mentions_every_public_name():
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES[1:])
    assert [name for name in toro.__all__ if not re.search(rf"\b{name}\b", manual)] == []
