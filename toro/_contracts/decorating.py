"""Telling apart what `@checked` can stand on."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Mapping
from types import FrameType
from typing import Any

from toro._contracts.classes import check_dataclass, check_model
from toro._contracts.functions import checked_function
from toro._contracts.records import is_model
from toro._core.errors import ToroError, blend


def decorate(target: Any, frame: FrameType) -> Any:
    """`target` with its checks. `frame` is where it is written, and has the names that its annotations use."""
    return _decorate(target, _local_names(frame))


def _decorate(target: Any, names: Mapping[str, Any]) -> Any:
    if isinstance(target, (staticmethod, classmethod)):
        return type(target)(_decorate(target.__func__, names))
    if isinstance(target, property):
        getter, setter = (f and _decorate(f, names) for f in (target.fget, target.fset))
        return target.getter(getter).setter(setter)  # type: ignore[arg-type]
    if isinstance(target, functools.cached_property):
        return type(target)(_decorate(target.func, names))
    if not isinstance(target, type):
        if inspect.isroutine(inspect.unwrap(target)) and hasattr(target, "__qualname__"):
            return checked_function(target, names)
    elif is_model(target) or "__pydantic_decorators__" in vars(target):
        check_model(target, names)
        return target
    # Under `@dataclass`, a subclass of a dataclass has only inherited this, and is yet to get its `__init__`.
    elif dataclasses.is_dataclass(target) and "__dataclass_fields__" in vars(target):
        check_dataclass(target, names)
        return target
    raise blend(ToroError, TypeError)(
        f"checked: {getattr(target, '__name__', type(target).__name__)} is not a function, a dataclass or a pydantic"
        " model. Put @checked above @dataclass, and in any other class on the methods."
    )


def _local_names(frame: FrameType | None) -> dict[str, Any]:
    """The variables of the class bodies and the function around a definition."""
    names: dict[str, Any] = {}
    while frame is not None and frame.f_locals is not frame.f_globals:
        names = {**frame.f_locals, **names}
        frame = None if frame.f_code.co_flags & inspect.CO_OPTIMIZED else frame.f_back
    return names
