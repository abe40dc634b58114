"""Binding names across the fields of a dataclass or a pydantic model."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping
from dataclasses import MISSING
from typing import Any

from toro._contracts.checks import Builder, Check
from toro._contracts.choices import finish
from toro._contracts.functions import standing_for, when_possible
from toro._contracts.hints import Resolver, without_data
from toro._contracts.records import is_model
from toro._matching.faults import error_for
from toro._matching.matcher import Bound, Fault


def _fault(check: Check | None, record: Any) -> Fault | None:
    bound: Bound = {}
    later: list[Any] = []
    return None if check is None else check("", record, bound, later) or finish(later, bound)


def check_dataclass(cls: Any, local_names: Mapping[str, Any]) -> None:
    """Check each new record, after its `__post_init__`."""
    initialize, name = cls.__init__, cls.__name__
    checks, prepare = when_possible(lambda resolver: Builder(resolver).build(cls, name), local_names)

    def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        if prepare is not None:
            prepare()
        if fault := _fault(checks[0], self):
            raise error_for(fault, name)

    cls.__init__ = standing_for(initialize, __init__)


def check_model(cls: Any, local_names: Mapping[str, Any]) -> None:
    """Add a last step to the validation of a pydantic model or dataclass, and of its subclasses."""
    from pydantic import BaseModel, model_validator
    from pydantic.dataclasses import rebuild_dataclass

    from toro._matching.field import invalid

    # pydantic is sure to know a model's fields only once it validates with it, so the checks are made then.
    checks: dict[type, Check | None] = {}
    kept_names = without_data(local_names)

    class Carrier(BaseModel):
        """pydantic enters validators only as a class is made, so this one is made to have its entry copied."""

        @model_validator(mode="after")
        def _toro_check_shapes(self) -> Any:
            kind = type(self)
            if kind not in checks:
                checks[kind] = Builder(Resolver(kept_names, final=True)).build(kind, kind.__name__)
            if fault := _fault(checks[kind], self):
                raise invalid(error_for(fault))
            return self

    cls._toro_check_shapes = Carrier._toro_check_shapes
    cls.__pydantic_decorators__.model_validators.update(Carrier.__pydantic_decorators__.model_validators)
    rebuild = cls.model_rebuild if is_model(cls) else functools.partial(rebuild_dataclass, cls)
    rebuild(force=True, raise_errors=False, _types_namespace=local_names)
    # Last, since in pydantic 2.11 rebuilding a dataclass replaces its `__setattr__`.
    _undo_refused_assignments(cls)


def _undo_refused_assignments(cls: Any) -> None:
    """With `validate_assignment`, pydantic stores a value before the check across fields has seen it."""
    from pydantic import ValidationError

    assign = cls.__setattr__

    def on_model(self: Any, name: str, value: Any) -> None:
        before = copy.copy(self) if self.model_config.get("validate_assignment") else self
        try:
            assign(self, name, value)
        except ValidationError:
            self.__setstate__(before.__getstate__())
            raise

    def on_dataclass(self: Any, name: str, value: Any) -> None:
        before = getattr(self, name, MISSING) if name in self.__dataclass_fields__ else MISSING
        try:
            assign(self, name, value)
        except ValidationError:
            if before is not MISSING:
                object.__setattr__(self, name, before)
            raise

    cls.__setattr__ = on_model if is_model(cls) else on_dataclass
