"""Making torch loud where it would mishandle a wrapper in silence.

`isinstance(x, torch.Tensor)` reads `x.__class__` before it answers no. That is the one moment at which
a Tensor learns that torch is about to pass it over, so the property looks at who is asking.
"""

from __future__ import annotations

import sys
import weakref
from types import FrameType
from typing import Any

import torch
from torch.autograd import forward_ad

from toro._compat.autograd import version
from toro._compat.blind_spots import apply_arguments, blind_spot
from toro._compat.compiler import enter_operators, is_tracer, never_compiled_alone
from toro._core.errors import GradError, ToroError, blend
from toro._explain import describe
from toro._tensor.base import Base

_REFUSALS = {
    "Function.apply": (
        "a custom autograd.Function cannot see into a Tensor, so a gradient would be lost. Give it plain"
        " tensors with x.through(MyFunction.apply), or x.through(f) for the module or function that uses"
        " it, and return plain tensors from its forward"
    ),
    "clipping": "torch would clip the rows of a lone Tensor, which have no gradients. Pass toro.parameters(x)",
    "a list of parameters": "torch takes only its own tensors here. Pass toro.parameters([...])",
    "backward hooks": "a module's backward hooks never fire for a Tensor. Call it with x.through(module)",
    "parameter container": "a Tensor would be stored, but neither trained nor saved. Store x.raw",
    "DataParallel": "each device would get the whole Tensor, not a share. Call it with x.through(module)",
    "DistributedDataParallel": "it cannot follow a Tensor to the parameters. Call it with x.through(module)",
    "optimizer state": "an optimizer holds only torch's own tensors. Load toro.unwrap(state)",
    "GradScaler": "it would take a Tensor for a list of losses. Write loss.through(scaler.scale)",
}

# For each running checkpoint, the versions that its Tensor inputs had.
_versions: weakref.WeakKeyDictionary[Any, dict[int, int]] = weakref.WeakKeyDictionary()


class Guards(Base):
    """Making torch loud where it would mishandle a wrapper in silence."""

    __slots__ = ()

    @property  # type: ignore[misc]
    @never_compiled_alone
    def __class__(self) -> type:
        if not torch.compiler.is_dynamo_compiling():
            caller = sys._getframe().f_back
            if caller is not None and (spot := blind_spot(caller)):
                _check(self, *spot)
            elif caller is not None and is_tracer(caller):
                enter_operators(type(self))  # type: ignore[arg-type]
        return type(self)


def _check(tensor: Base, spot: str, frame: FrameType) -> None:
    if spot == "checkpoint saves":
        _versions.setdefault(frame.f_locals["self"], {})[id(tensor)] = version(tensor.raw)
    elif spot == "checkpoint restores":
        now = version(tensor.raw)
        if _versions.get(frame.f_locals["self"], {}).get(id(tensor), now) != now:
            raise blend(GradError, RuntimeError)(
                f"checkpoint: its input {describe(tensor.raw)} has since been modified by an inplace"
                " operation, so the gradient would be wrong. Change a copy instead."
            )
    elif spot == "attention mask":
        raise blend(ToroError, RuntimeError, TypeError)(
            f"{spot}: {describe(tensor.raw)}: torch's attention modules take only their own tensors as masks."
            " Call the module with x.through(module, ...), which unwraps every argument."
        )
    elif _goes_wrong(tensor, spot, frame):
        raise blend(GradError, RuntimeError, TypeError)(f"{spot}: {describe(tensor.raw)}: {_REFUSALS[spot]}.")


def _goes_wrong(tensor: Base, spot: str, frame: FrameType) -> bool:
    if spot == "Function.apply":
        # An untracked Tensor does harm too: it makes the result a Tensor, which torch does not link to
        # the tracked arguments beside it.
        arguments = apply_arguments(frame)
        return arguments is None or any(map(_is_tracked, arguments))
    if spot == "clipping":
        return frame.f_locals.get("parameters") is tensor
    if spot in ("backward hooks", "DistributedDataParallel"):
        return _is_tracked(tensor)
    return True


def _is_tracked(value: Any) -> bool:
    raw = value.raw if isinstance(value, Base) else value
    if not isinstance(raw, torch.Tensor):
        return False
    return (raw.requires_grad and torch.is_grad_enabled()) or forward_ad.unpack_dual(raw).tangent is not None
