"""Methods that differ between the class and its instances.

Both subclass `staticmethod`, since `torch.compile` follows no other kind of descriptor. It asks with
the class in place of the instance.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

from toro._errors import ToroError, blend

_Method = TypeVar("_Method", bound=Callable[..., Any])


class StaticOnly(staticmethod):  # type: ignore[type-arg]
    """A static method that raises when called on an instance, which it would otherwise ignore."""

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None or isinstance(instance, type):
            return self.__func__
        return functools.update_wrapper(functools.partial(_refuse, self.__func__.__name__), self.__func__)


def _refuse(name: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    form = _RIGHT_FORMS.get(name, f"Tensor.{name}([x, y])")
    raise blend(ToroError, TypeError)(f"{name} is static, so x.{name}(...) would leave x out. Write {form}.")


_RIGHT_FORMS = {
    "cat": "Tensor.cat([x, y], dim), or x.cat_with(y, dim=dim)",
    "einsum": "Tensor.einsum(equation, x, y)",
    **{
        name: f"Tensor.{name}(x, y)"
        for name in ("meshgrid", "block_diag", "cartesian_prod", "broadcast_tensors")
    },
}


class _TwoForms(staticmethod):  # type: ignore[type-arg]
    method: Callable[..., Any]

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None or isinstance(instance, type):
            return self.__func__
        return types.MethodType(self.method, instance)


def on_the_class(static: Callable[..., Any]) -> Callable[[_Method], _Method]:
    """Give a method another meaning, `static`, when it is called on the class."""

    def decorate(method: _Method) -> _Method:
        both = _TwoForms(static)
        both.method = method
        return cast("_Method", both)

    return decorate
