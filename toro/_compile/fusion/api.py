"""`toro.compile` and `x.fused`."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar, overload

import torch

from toro._compile.fusion.fuser import Fuser
from toro._core.errors import require_function
from toro._tensor.base import wrap

_Function = TypeVar("_Function", bound=Callable[..., Any])
# For the code of a function, or for another callable, a Fuser for each decorator and set of options.
_fusers: weakref.WeakKeyDictionary[Any, list[tuple[Any, Fuser]]] = weakref.WeakKeyDictionary()


@overload
def compile(f: _Function, /, **options: Any) -> _Function: ...
@overload
def compile(**options: Any) -> Callable[[_Function], _Function]: ...
def compile(f: Any = None, /, **options: Any) -> Any:
    """A function of Tensors, fused by `torch.compile`, which takes the `options`. It is also a decorator.

    Gradients flow through it, and a mistake raises the error that it would in eager code. Where `f` does not
    compile, or there is no C++ compiler, it warns once and runs eagerly.
    """
    if f is None:
        return lambda f: compile(f, **options)
    require_function(f, "compile")

    @functools.wraps(f, updated=())
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return fused(f, args, kwargs, options)

    return compiled


def fused(
    f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], options: dict[str, Any]
) -> Any:
    """`f(*args, **kwargs)` through torch.compile, with Tensors in and out."""
    args = tuple([wrap(arg) for arg in args])
    kwargs = {name: wrap(arg) for name, arg in kwargs.items()} if kwargs else kwargs
    if torch.compiler.is_compiling():
        return wrap(f(*args, **kwargs))
    require_function(f, "fused")
    return wrap(_fuser(f, options).call(f, args, kwargs))


def _fuser(f: Any, options: dict[str, Any]) -> Fuser:
    # A method is bound anew at each use, and a partial in a loop is made anew.
    while isinstance(f, (functools.partial, MethodType)):
        f = f.func if isinstance(f, functools.partial) else f.__func__
    # All that one decorator has wrapped have the same outer code.
    inner, outer = inspect.unwrap(f) if hasattr(f, "__wrapped__") else f, getattr(f, "__code__", None)
    try:
        fusers = _fusers.setdefault(getattr(inner, "__code__", inner), [])
    except TypeError:  # a callable that cannot be hashed, or referred to weakly
        fusers = _fusers.setdefault(type(inner), [])
    variant, scope = (None if inner is f else outer, options), getattr(inner, "__globals__", None)
    for known, fuser in fusers:
        if known == variant and fuser.scope is scope:
            return fuser
    fusers.append((variant, Fuser(getattr(f, "__name__", type(f).__name__), options, scope)))
    return fusers[-1][1]
