"""What fusion knows of torch's private parts. The slow imports wait for first use."""

from __future__ import annotations

import functools
import importlib
import logging
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch

from toro._compat.callers import module_of
from toro._compat.missing import needs_torch

_FAKE_LOG = logging.getLogger("torch._subclasses.fake_tensor")


class QuietFakes(logging.Filter):
    """A block in which torch's fake kernels do not log the traceback of each error that they raise."""

    def filter(self, record: logging.LogRecord) -> bool:
        return record.levelno < logging.ERROR

    def __enter__(self) -> None:
        _FAKE_LOG.addFilter(self)

    def __exit__(self, *exception: object) -> None:
        _FAKE_LOG.removeFilter(self)


@needs_torch("Fusion")
def is_compilers(error: Exception) -> bool:
    """Whether torch.compile raised `error` while it traced or compiled, and so before any of it ran."""
    from torch._dynamo import exc

    modules = {module_of(frame) for frame, _ in traceback.walk_tb(error.__traceback__)}
    kinds = (exc.TorchDynamoException, exc.FailOnRecompileLimitHit)
    return isinstance(error, kinds) or "torch._dynamo.convert_frame" in modules


@needs_torch("Fusion")
def missing_cpp_compiler() -> str | None:
    """Why the default backend cannot compile for the CPU, if it cannot."""
    from torch._inductor import config, cpp_builder

    try:
        cpp_builder.get_cpp_compiler()
    except (RuntimeError, OSError):
        wanted = config.cpp.cxx if isinstance(config.cpp.cxx, (tuple, list)) else [config.cpp.cxx]
        return f"there is no working C++ compiler (tried {', '.join(filter(None, wanted))})"
    return None


@needs_torch("Fusion")
def forget_fixed_floats() -> Callable[[], None]:
    """Keep earlier compilations from fixing the floats of the next. Calling the result ends that.

    torch notes the floats that it had to fix under names such as `zf1`, and would fix them in any function.
    Its cache of traced graphs forgets that it fixed one, and would serve the code for another value.
    """
    sys.modules["torch._dynamo.symbolic_convert"].TensorifyState.clear()
    return _graph_cache_switch()()


@functools.cache
def _graph_cache_switch() -> Callable[[], Callable[[], None]]:
    config: Any = importlib.import_module("torch._functorch.config")
    # `config.patch` would take tens of microseconds in each call.
    return config._make_closure_patcher(enable_autograd_cache=False)  # type: ignore[no-any-return]


@functools.cache
@needs_torch("Fusion")
def mend_membership() -> None:
    """Up to 2.13 at least, the compiler takes `3 in (a, b)` for False where `a` and `b` may vary."""
    from torch._dynamo.utils import specialize_symnode
    from torch._dynamo.variables import lists
    from torch._dynamo.variables.tensor import SymNodeVariable

    contains: Any = vars(lists).get("iter_contains")

    def mended(items: Any, wanted: Any, *args: Any, **kwargs: Any) -> Any:
        if wanted.is_python_constant() and type(wanted.as_python_constant()) in (int, float):
            for item in items:
                if isinstance(item.realize(), SymNodeVariable):
                    # The other way round, it compares them.
                    found = specialize_symnode(contains([wanted], item, *args, **kwargs))
                    if found.as_python_constant():
                        return found
        return contains(items, wanted, *args, **kwargs)

    if contains:
        vars(lists)["iter_contains"] = mended


@needs_torch("Fusion")
def is_past_the_limit(error: Exception) -> bool:
    """Whether `error` is the refusal to compile one function yet again."""
    return isinstance(error, torch._dynamo.exc.FailOnRecompileLimitHit)


def without_guards_on_methods(guards: Sequence[Any]) -> list[bool]:
    """Which guards to keep: not those that check, on each call, that the code of Tensor is still the same."""
    return [
        not guard.name.removeprefix("list(").startswith("G['__import_toro_dot__tensor_dot_")
        for guard in guards
    ]


@needs_torch("Fusing a graph")
def let_vary(tensor: torch.Tensor, axis: int) -> None:
    """Ask the compiler for code that takes any size on this axis of this very object."""
    torch._dynamo.maybe_mark_dynamic(tensor, axis)
