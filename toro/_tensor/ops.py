"""torch's functions, in a module that Python can look names up in quickly.

`torch` defines a module `__getattr__`, which keeps the interpreter from caching `torch.exp`, and the
unbound `torch.Tensor.exp` is slower to call. Either costs several percent of a small operation.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    # torch builds most of its `__all__` at run time, where type checkers cannot follow.
    def __getattr__(name: str) -> Callable[..., Any]: ...

else:
    from torch import *  # noqa: F403
