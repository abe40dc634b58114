"""Run every benchmark, or those named, each in a process of its own."""

import platform
import subprocess
import sys

import torch

NAMES = """overhead programs footprint gpt2 training autograd curvature weights
storage loading checkpoints fusion graphs display contracts frames"""

print(f"torch {torch.__version__}, Python {platform.python_version()}, {platform.machine()}\n", flush=True)
failed = []
for name in sys.argv[1:] or NAMES.split():
    print(f"## {name}\n", flush=True)
    if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode:
        failed.append(name)
sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
