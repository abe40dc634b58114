"""What counts as a record, and its fields."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

import torch

KINDS = "a pydantic model, a dataclass, a named tuple or a dict"


def is_model(cls: type) -> bool:
    """Whether `cls` is a pydantic model. None can be, as long as pydantic has not been imported."""
    main = sys.modules.get("pydantic.main")
    return main is not None and issubclass(cls, main.BaseModel)


def is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def fields_of(record: Any) -> dict[Any, Any] | None:
    """The fields by name, or `None` if this is no record."""
    cls = type(record)
    if issubclass(cls, Mapping):
        return dict(record)
    if is_model(cls):
        return dict(iter(record))  # `dict(record)` would trip over a field called `keys`
    if is_named_tuple(cls):
        return dict(zip(record._fields, record, strict=True))
    if dataclasses.is_dataclass(cls) and not issubclass(cls, torch.nn.Module):
        names = [field.name for field in dataclasses.fields(cls)]
        return {name: getattr(record, name) for name in names if hasattr(record, name)}
    return None
