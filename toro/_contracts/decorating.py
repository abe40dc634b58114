"""Telling apart what `@checked` can stand on."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Mapping
from types import FrameType
from typing import Any

from toro._contracts.classes import check_dataclass, check_model
from toro._contracts.functions import checked_function
from toro._contracts.records import is_model
from toro._errors import ToroError, blend


def decorate(target: Any, frame: FrameType) -> Any:
    """`target` with its checks. `frame` is where it is written, and has the names that its annotations use."""
    return _decorate(target, _local_names(frame))


def _decorate(target: Any, names: Mapping[str, Any]) -> Any:
    if isinstance(target, (staticmethod, classmethod)):
        return type(target)(_decorate(target.__func__, names))
    if isinstance(target, property):
        return target.getter(_decorate(target.fget, names))
    if not isinstance(target, type):
        if inspect.isroutine(inspect.unwrap(target)):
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
    """The variables of the class bodies and the function around a definition that an annotation could use.

    Tensors and other data are left out, so that no check keeps them alive.
    """
    names: dict[str, Any] = {}
    while frame is not None and frame.f_locals is not frame.f_globals:
        names = {name: value for name, value in frame.f_locals.items() if _may_annotate(value)} | names
        frame = None if frame.f_code.co_flags & inspect.CO_OPTIMIZED else frame.f_back
    return names


def _may_annotate(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, (tuple, list)):
        return all(map(_may_annotate, value))
    return not hasattr(kind, "__array__") and not hasattr(kind, "state_dict")
