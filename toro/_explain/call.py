"""A call that failed, and what may be found out about it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from toro._core.errors import ToroError
from toro._explain.operands import describe, list_operands


@dataclasses.dataclass(frozen=True)
class Failure:
    function: str
    """torch's name for what ran."""
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    tensors: list[torch.Tensor]
    message: str
    """torch's own words."""

    @property
    def operands(self) -> str:
        return list_operands(self.tensors)

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def role(self, tensor: torch.Tensor) -> str:
        """How a cure points at an operand."""
        if len(self.args) == 2 and all(isinstance(arg, torch.Tensor) for arg in self.args):
            return "the left operand" if tensor is self.args[0] else "the right operand"
        return f"the {describe(tensor)} operand"


class Diagnosis(NamedTuple):
    kind: type[ToroError]
    cause: str
    """The operands and what is wrong with them."""
    cure: str = ""
    """Empty, unless it is known to make the call work."""
    on: Sequence[torch.Tensor] = ()
    """The operands on which the cure calls a method that an array or a torch tensor may lack."""
