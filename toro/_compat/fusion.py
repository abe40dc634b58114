"""What fusion knows of torch's private parts. The slow imports wait for first use."""

from __future__ import annotations

import contextlib
import functools
import importlib
import logging
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import torch

from toro._compat.callers import module_of

_FAKE_LOG = logging.getLogger("torch._subclasses.fake_tensor")


class QuietFakes(logging.Filter):
    """A block in which torch's fake kernels do not log the traceback of each error that they raise."""

    def filter(self, record: logging.LogRecord) -> bool:
        return record.levelno < logging.ERROR

    def __enter__(self) -> None:
        _FAKE_LOG.addFilter(self)

    def __exit__(self, *exception: object) -> None:
        _FAKE_LOG.removeFilter(self)


def is_compilers(error: Exception) -> bool:
    """Whether torch.compile raised `error` while it traced or compiled, and so before any of it ran."""
    from torch._dynamo import exc

    modules = {module_of(frame) for frame, _ in traceback.walk_tb(error.__traceback__)}
    kinds = (exc.TorchDynamoException, exc.FailOnRecompileLimitHit)
    return isinstance(error, kinds) or "torch._dynamo.convert_frame" in modules


def missing_cpp_compiler() -> str | None:
    """Why the default backend cannot compile for the CPU, if it cannot."""
    from torch._inductor import config, cpp_builder

    try:
        cpp_builder.get_cpp_compiler()
    except (RuntimeError, OSError):
        wanted = config.cpp.cxx if isinstance(config.cpp.cxx, (tuple, list)) else [config.cpp.cxx]
        return f"there is no working C++ compiler (tried {', '.join(filter(None, wanted))})"
    return None


class _History(dict[str, Any]):
    """What the compiler has seen of each input. Those whose names match count as having changed already."""

    patterns: list[str]

    def __missing__(self, name: str) -> Any:
        from torch._dynamo import pgo

        seen = self[name] = pgo.FrameStateSizeEntry()
        if any(re.match(pattern, name) for pattern in self.patterns):
            seen.scalar = pgo.auto_dynamic
        return seen


def varying_numbers(code: CodeType, patterns: list[str]) -> contextlib.AbstractContextManager[Any]:
    """A block in which `code` compiles with the numbers at these names as inputs, and not as constants."""
    from torch._dynamo import pgo

    if not patterns:
        return contextlib.nullcontext()
    # The setting covers ints, and the history floats.
    history = _History()
    history.patterns = patterns
    pgo.get_code_state()[pgo.CodeId.make(code)].automatic_dynamic = history  # type: ignore[assignment]
    config: Any = torch.compiler.config
    return config.patch(dynamic_sources=",".join(filter(None, [config.dynamic_sources, *patterns])))  # type: ignore[no-any-return]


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


def is_past_the_limit(error: Exception) -> bool:
    """Whether `error` is the refusal to compile one function yet again."""
    return isinstance(error, torch._dynamo.exc.FailOnRecompileLimitHit)


def without_guards_on_methods(guards: Sequence[Any]) -> list[bool]:
    """Which guards to keep: not those that check, on each call, that the code of Tensor is still the same."""
    return [
        not guard.name.removeprefix("list(").startswith("G['__import_toro_dot__tensor_dot_")
        for guard in guards
    ]


def let_vary(tensor: torch.Tensor, axis: int) -> None:
    """Ask the compiler for code that takes any size on this axis of this very object."""
    torch._dynamo.maybe_mark_dynamic(tensor, axis)
