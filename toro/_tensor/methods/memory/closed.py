"""What the slot of a closed Tensor holds, so that open ones need no check."""

from __future__ import annotations

import re
import sys
import traceback
from typing import Any, NoReturn

import torch

from toro._compat.callers import module_of
from toro._core.errors import ToroError, blend

_SHOWING = re.compile(r"__(repr|str|format)__|_repr_\w+_")


class Closed:
    """Raises at anything that a torch tensor would answer."""

    __slots__ = ("_was",)
    _was: str

    def __init__(self, was: str) -> None:
        object.__setattr__(self, "_was", was)

    def __repr__(self) -> str:
        return f"<closed Tensor, was {self._was}>"

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise blend(ToroError, RuntimeError, ValueError)(
            f"this Tensor, which was {self._was}, is closed: close() or the end of a `with` block dropped its memory."
        ) from None

    __getitem__ = __setitem__ = __len__ = __iter__ = __reduce_ex__ = __copy__ = __deepcopy__ = _refuse
    __bool__ = __int__ = __float__ = __complex__ = __index__ = __setattr__ = __delattr__ = _refuse

    def __getattr__(self, name: str) -> Any:
        if hasattr(torch.Tensor, name):
            self._refuse()
        raise AttributeError(name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        pending = [*args, *(kwargs or {}).values()]
        while not issubclass(type(item := pending.pop()), Closed):
            pending += item if isinstance(item, (list, tuple)) else ()
        raise item._refuse()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks for this before it says no, after which toro would pass the value over or misname it.

        Printing is let through, and so is code outside toro, such as a debugger or a walk of the heap.
        """
        callers = []
        for frame, _ in traceback.walk_stack(sys._getframe().f_back):
            if not module_of(frame).startswith("toro."):
                break
            callers.append(frame.f_code.co_name)
        if callers and not any(map(_SHOWING.fullmatch, callers)):
            self._refuse()
        return Closed
