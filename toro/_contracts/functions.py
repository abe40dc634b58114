"""Checking the arguments and the result of a function."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from toro._compat.compiler import at_compile_time
from toro._contracts.checks import Builder, Check
from toro._contracts.choices import finish
from toro._contracts.hints import NotYet, Resolver, annotations_of, without_data
from toro._matching.faults import error_for
from toro._matching.matcher import Bound

# The position, the name and the check of a parameter, whether it goes by keyword, and its default if that needs a
# check. In place of a position, `**kwargs` has the keywords that go to other parameters.
_Step: TypeAlias = tuple[Any, str, Check, bool, Any]
_Plan: TypeAlias = tuple[list[_Step], list[_Step], Check | None]

_Parameter = inspect.Parameter


def checked_function(function: Callable[..., Any], local_names: Mapping[str, Any]) -> Callable[..., Any]:
    """`function`, behind the checks that its annotations ask for."""
    name = ".".join(function.__qualname__.rpartition("<locals>.")[2].split(".")[-2:])
    plans, prepare = when_possible(lambda resolver: _plan(function, resolver, name), local_names)

    def before(args: tuple[Any, ...], kwargs: dict[str, Any], bound: Bound, later: list[Any]) -> Check | None:
        if prepare is not None:
            prepare()
        single, variadic, result = plans[0]
        count = len(args)
        for position, label, check, by_keyword, default in single:
            if position < count:
                value = args[position]
            elif by_keyword and label in kwargs:
                value = kwargs[label]
            elif default is not None:
                value = default
            else:
                continue
            if fault := check(label, value, bound, later):
                raise error_for(fault, name)
        for taken, label, check, by_keyword, _ in variadic:
            rest = (
                [pair for pair in kwargs.items() if pair[0] not in taken]
                if by_keyword
                else enumerate(args[taken:])
            )
            for key, value in rest:
                if fault := check(key if by_keyword else (label, key, None), value, bound, later):
                    raise error_for(fault, name)
        if later and (fault := finish(later, bound)):
            raise error_for(fault, name)
        return result  # type: ignore[no-any-return]

    def call(*args: Any, **kwargs: Any) -> Any:
        bound: Bound = {}
        later: list[Any] = []
        check = before(args, kwargs, bound, later)
        result = function(*args, **kwargs)
        if check is not None and (
            fault := check("result", result, bound, later) or (later and finish(later, bound))
        ):
            raise error_for(fault, name)
        return result

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        bound: Bound = {}
        later: list[Any] = []
        check = before(args, kwargs, bound, later)
        result = await function(*args, **kwargs)
        if check is not None and (fault := check("result", result, bound, later) or finish(later, bound)):
            raise error_for(fault, name)
        return result

    return standing_for(function, call_async if inspect.iscoroutinefunction(function) else call)


def when_possible(
    make: Callable[[Resolver], Any], local_names: Mapping[str, Any]
) -> tuple[list[Any], Callable[[], bool] | None]:
    """A list that holds what `make` gives, and the function that fills it if an annotation is ahead of its name.

    Making it at once, where that can be done, lets a bad pattern fail where it is written.
    """
    made: list[Any] = []

    # torch.compile runs this as it is, where the first call is a compiled one.
    @at_compile_time
    def prepare() -> bool:
        if not made:
            made.append(make(Resolver(local_names, final=True)))
        return True

    try:
        made.append(make(Resolver(local_names, final=False)))
    except NotYet:
        local_names = without_data(local_names)
        return made, prepare
    return made, None


def standing_for(function: Callable[..., Any], wrapper: Any) -> Callable[..., Any]:
    """`wrapper`, with the name and signature of `function`."""
    # torch.compile keeps a few compiled versions for each code object, which all wrappers would otherwise share.
    wrapper.__code__ = wrapper.__code__.replace(co_name=f"checked_{function.__name__}")
    return functools.wraps(function)(wrapper)


def _plan(function: Callable[..., Any], resolver: Resolver, name: str) -> _Plan:
    written, builder = annotations_of(function), Builder(resolver)
    global_names = getattr(inspect.unwrap(function), "__globals__", {})
    parameters = list(inspect.signature(function).parameters.values())
    optional = [p.name for p in parameters if p.default is None]
    checks: dict[str, Check] = {}
    waiting = None
    for key, annotation in written.items():
        where = f"{key} in {name}"
        try:
            if check := builder.build(resolver.hint(annotation, global_names, where), where):
                checks[key] = _or_none(check) if key in optional else check
        except NotYet as error:
            waiting = error  # the other annotations may still hold a bad pattern
    if waiting:
        raise waiting
    keywords = [
        p.name for p in parameters if p.kind in (_Parameter.POSITIONAL_OR_KEYWORD, _Parameter.KEYWORD_ONLY)
    ]
    single: list[_Step] = []
    variadic: list[_Step] = []
    for position, p in enumerate(parameters):
        if p.name not in checks:
            continue
        if p.kind is _Parameter.VAR_POSITIONAL:
            variadic.append((position, p.name, checks[p.name], False, None))
        elif p.kind is _Parameter.VAR_KEYWORD:
            variadic.append((keywords, p.name, checks[p.name], True, None))
        else:
            place = sys.maxsize if p.kind is _Parameter.KEYWORD_ONLY else position
            # A default that is no tensor is a marker, such as None, which the function will replace.
            default = p.default if hasattr(type(p.default), "__torch_function__") else None
            single.append((place, p.name, checks[p.name], p.name in keywords, default))
    return single, variadic, checks.get("return")


def _or_none(check: Check) -> Check:
    """For a parameter whose default is `None`, which a caller may hand on."""
    return lambda label, value, bound, later: None if value is None else check(label, value, bound, later)
