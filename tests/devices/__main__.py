"""Run the tests that concern a GPU, from a checkout and with whatever packages are there.

`python -m tests.devices cpu` runs their CPU twins instead. Further arguments go to pytest.
"""

import importlib.util
import os
import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
NEEDED = ("torch", "numpy", "einops", "safetensors", "zlib_ng", "pytest")
_ABSENT = re.compile(r"ModuleNotFoundError: No module named '(?!toro\b|tests\b|torch\b)(\w+)'")

if missing := [name for name in NEEDED if importlib.util.find_spec(name) is None]:
    sys.exit(f"This Python lacks {', '.join(missing)}. docs/scaling.md says how to bring packages along.")

import pytest  # noqa: E402
import torch  # noqa: E402


def _skipped_if_a_package_is_absent(report):
    if report.failed and (absent := _ABSENT.search(str(report.longrepr))):
        report.outcome, report.longrepr = "skipped", (report.nodeid, 0, f"needs {absent[1]}")
    return report


class OptionalPackages:
    """A test that needs a package of the `dev` extra is skipped where that is absent."""

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector):
        report = _skipped_if_a_package_is_absent((yield))
        if report.skipped:
            # pytest keeps the half-imported module, which would mislead the next file that imports it.
            package, _, name = collector.nodeid.removesuffix(".py").replace("/", ".").rpartition(".")
            if sys.modules.pop(f"{package}.{name}", None):
                vars(sys.modules[package]).pop(name, None)
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self):
        return _skipped_if_a_package_is_absent((yield))


def main(arguments):
    on_cpu = arguments[:1] == ["cpu"]
    if not on_cpu and not torch.cuda.is_available():
        return f"torch {torch.__version__} finds no CUDA device, so there is nothing to test."
    os.chdir(ROOT)
    chosen = (
        "cpu and not cuda and not entry_points" if on_cpu else "(cuda or gpu or devices) and not entry_points"
    )
    return pytest.main(["tests", "-k", chosen, *arguments[on_cpu:]], [OptionalPackages()])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
