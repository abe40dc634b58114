"""The manual's script trains, and resumes on another number of ranks."""

import contextlib
import io
import os
import re
from pathlib import Path

import torch.distributed as dist

from tests.distributed.ranks import launch

PAGE = Path(__file__).parents[2] / "docs" / "scaling.md"


def _run_script(folder, steps):
    script = re.search(
        r"<!-- runs on two ranks -->\n```py\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL
    )
    os.chdir(folder)
    # The group is there already, and torchrun's would listen on every interface.
    dist.init_process_group = dist.destroy_process_group = lambda: None
    with contextlib.redirect_stdout(io.StringIO()) as out:
        exec(script[1], {})
    assert re.fullmatch(rf"step {steps}: loss 0\.00\d\d\n" if dist.get_rank() == 0 else "", out.getvalue())


def test_the_script_trains_and_resumes(tmp_path):
    launch(2, _run_script, tmp_path, 100)
    launch(1, _run_script, tmp_path, 200)
