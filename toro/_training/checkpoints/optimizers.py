"""Pairing a saved optimizer state with the parameters of a live optimizer."""

from __future__ import annotations

from typing import Any

import torch

from toro._core.errors import ShapeError, ToroError, blend
from toro._core.memory import tie_of
from toro._distributed.parts import is_distributed
from toro._storage.names import leaves
from toro._weights.filling.casting import require_castable
from toro._weights.filling.fill import Target
from toro._weights.filling.joint_loading import misplacement
from toro._weights.filling.matching import without_wrappers


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def describe_parameters(optimizer: Any, target: Target | None) -> list[list[Any]]:
    """The name in the model, or `None`, and then the sizes of each parameter, in the optimizer's order."""
    names: dict[Any, str] = {}
    for name, slot in target.slots.items() if target else ():
        if isinstance(slot, torch.Tensor) and not torch.nn.parameter.is_lazy(slot):
            names[tie_of(slot)] = min(without_wrappers(name), names.get(tie_of(slot), without_wrappers(name)))
    return [
        [None] if torch.nn.parameter.is_lazy(tensor) else [names.get(tie_of(tensor)), *tensor.shape]
        for tensor in parameters_of(optimizer)
    ]


def misfit(file: str, cause: str, kind: type[ToroError] = ToroError) -> ToroError:
    return blend(kind, ValueError)(f"load_checkpoint: {file} does not fit: {cause}. Nothing was changed.")


def _saved_moments(optimizer: Any, state: dict[str, Any], file: str) -> list[dict[Any, Any]]:
    """Each parameter's part of the saved `state`, in the optimizer's order."""
    try:
        groups = [list(group["params"]) for group in state["param_groups"]]
        moments = [state["state"].get(key, {}) for group in groups for key in group]
        valid = all(isinstance(each, dict) for each in moments)
    except (KeyError, TypeError, AttributeError):
        valid = False
    if not valid:
        raise misfit(file, "its optimizer entry is not the state of a torch optimizer")
    theirs, ours = list(map(len, groups)), [len(group["params"]) for group in optimizer.param_groups]
    if theirs != ours:
        raise misfit(file, f"its optimizer has groups of {theirs} parameters, and this one of {ours}")
    return moments


def distribute(optimizer: Any, state: dict[str, Any], file: str) -> None:
    """In the unread `state`, put DTensors in place of what goes with distributed parameters."""
    from toro._weights.filling.resharding import distribute_moments

    pairs = list(zip(parameters_of(optimizer), _saved_moments(optimizer, state, file), strict=True))
    for number, (parameter, _) in enumerate(pairs):
        if cause := misplacement(f"the optimizer's parameter {number}", parameter, None):
            raise misfit(file, cause)
    distribute_moments([(tensor, moments) for tensor, moments in pairs if is_distributed(tensor)], file)


def require_same_parameters(
    optimizer: Any, state: dict[str, Any], own: dict[str, Any], target: Target | None, file: str
) -> None:
    """torch pairs an optimizer's state with its parameters by position, and compares only their number."""
    moments = list(map(leaves, _saved_moments(optimizer, state, file)))
    for name, value in getattr(optimizer, "defaults", {}).items():
        # Later releases of torch add switches, but the numbers tell one kind of optimizer from another.
        if type(value) in (int, float, tuple) and any(name not in group for group in state["param_groups"]):
            raise misfit(file, f"its optimizer has no {name}, so it is not {type(optimizer).__name__}")
    is_cast = not _has_old_dtypes(optimizer, own)
    saved, current = own.get("parameters"), describe_parameters(optimizer, target)
    for number, (parameter, (name, *shape)) in enumerate(zip(parameters_of(optimizer), current, strict=True)):
        label = f"the optimizer's parameter {number}" + (f" ({name})" if name else "")
        tensors = {key: value for key, value in moments[number].items() if isinstance(value, torch.Tensor)}
        usual = [
            tensors[key] for key in ("exp_avg", "momentum_buffer", "square_avg", "sum") if key in tensors
        ]
        old_name, *old_shape = saved[number] if saved else [None, *(usual[0] if usual else parameter).shape]
        if name and old_name and name != old_name:
            raise misfit(file, f"{label} was {old_name}. Give the optimizer its parameters in the same order")
        if shape != old_shape:
            raise misfit(file, f"{label} has the shape {shape}, and had {old_shape}", ShapeError)
        for key, value in tensors.items():
            # torch casts all state but the step count to the parameter's dtype.
            if key != "step" and parameter.is_floating_point() and is_cast:
                require_castable(value, parameter.dtype, f"load_checkpoint: {key} of {label} in {file}")


def describe_dtypes(optimizer: Any) -> list[str]:
    return [str(parameter.dtype) for parameter in parameters_of(optimizer)]


def _has_old_dtypes(optimizer: Any, own: dict[str, Any]) -> bool:
    return own.get("dtypes") == describe_dtypes(optimizer)


def load_state(optimizer: Any, state: dict[str, Any], own: dict[str, Any], file: str) -> None:
    """`load_state_dict`, but state that is wider than its parameter, such as master weights, is not rounded."""
    moments = [dict(saved) for saved in _saved_moments(optimizer, state, file)]
    optimizer.load_state_dict(state)
    if _has_old_dtypes(optimizer, own):
        for parameter, saved in zip(parameters_of(optimizer), moments, strict=True):
            live = optimizer.state.get(parameter, {})
            for key, value in live.items():
                if (
                    torch.is_tensor(value)
                    and torch.is_tensor(saved.get(key))
                    and saved[key].dtype != value.dtype
                ):
                    live[key] = saved[key].to(value.device)
