"""Checkpoints: a dict of the model, optimizer, scheduler and extras, with toro's part under one key."""

from __future__ import annotations

import contextlib
import copy
from typing import Any, Protocol

import torch

from toro._errors import ShapeError, ToroError, blend
from toro._storage.failures import damaged, format_error, listing
from toro._storage.memory import tie_of
from toro._storage.reading import read_tree
from toro._storage.saving import save_tree
from toro._storage.sources import open_source
from toro._storage.tree import leaves
from toro._weights import random_state
from toro._weights.casting import require_castable
from toro._weights.filling import Target
from toro._weights.matching import WRAPPERS, without_wrappers
from toro._weights.state import plain, wrapped

_OWN = "__toro__"
_VERSION = 1
# The names under which other people's checkpoints keep each part.
_SPELLINGS = {
    "model": WRAPPERS,
    "optimizer": ("optimizer", "optimizer_state_dict"),
    "scheduler": ("scheduler", "scheduler_state_dict", "lr_scheduler"),
}


class Stateful(Protocol):
    """A scheduler, of torch or of anyone else."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state_dict: dict[str, Any], /) -> object: ...


def write(path: Any, model: Any, optimizer: Any, scheduler: Any, extra: dict[str, Any]) -> None:
    _require_kinds("save_checkpoint", optimizer, scheduler)
    if _OWN in extra:
        raise blend(ToroError, ValueError)(f"save_checkpoint: the name {_OWN} is toro's own.")
    tree: dict[str, Any] = {}
    own: dict[str, Any] = {"version": _VERSION, "random": random_state.capture()}
    target = None if model is None else Target(model, "save_checkpoint")
    if target is not None:
        tree["model"] = model
    for part, holder in (("optimizer", optimizer), ("scheduler", scheduler)):
        if holder is not None:
            tree[part], own[part] = holder.state_dict(), type(holder).__name__
    if optimizer is not None:
        own["parameters"] = _describe_parameters(optimizer, target)
    save_tree(plain({**tree, **extra, _OWN: own}, "save_checkpoint"), path)


def restore(source: Any, model: Any, optimizer: Any, scheduler: Any) -> dict[str, Any]:
    _require_kinds("load_checkpoint", optimizer, scheduler)
    target = None if model is None else Target(model, "load_checkpoint")
    with open_source(source) as archive:
        file, rest = archive.name, dict(archive.tree)
        own = _own_part(read_tree(rest.pop(_OWN, None), file), file)
        parts = _take_parts(rest, is_toros=bool(own))
        for part, holder in (("model", model), ("optimizer", optimizer), ("scheduler", scheduler)):
            if holder is not None and part not in parts:
                cure = " For plain weights, use toro.load_into." if part == "model" and not own else ""
                raise format_error(f"{file} has no {part} state. It holds {listing([*parts, *rest])}.{cure}")
        plan = target and target.plan(parts["model"], file)
        for part, holder in (("optimizer", optimizer), ("scheduler", scheduler)):
            if holder is not None:
                if own.get(part, type(holder).__name__) != type(holder).__name__:
                    raise _misfit(file, f"its {part} is {own[part]}, not {type(holder).__name__}")
                parts[part] = read_tree(parts[part], file)
        extras = wrapped(read_tree(rest, file))
    if optimizer is not None:
        _require_same_parameters(optimizer, parts["optimizer"], own.get("parameters"), target, file)

    with contextlib.ExitStack() as undo:
        if own:
            undo.callback(random_state.restore, random_state.capture())
            _restore_random(own, file)
        if optimizer is not None:
            # Loading replaces these two attributes, and leaves the old objects as they were.
            undo.callback(vars(optimizer).update, state=optimizer.state, param_groups=optimizer.param_groups)
            optimizer.load_state_dict(parts["optimizer"])
        if scheduler is not None:
            undo.callback(scheduler.load_state_dict, copy.deepcopy(scheduler.state_dict()))
            scheduler.load_state_dict(parts["scheduler"])
        if target and plan:
            target.apply(plan, undo.pop_all)
        undo.pop_all()
    return extras


def _require_kinds(operation: str, optimizer: Any, scheduler: Any) -> None:
    for part, holder, needs in (
        ("optimizer", optimizer, "param_groups"),
        ("scheduler", scheduler, "state_dict"),
    ):
        if holder is not None and not (hasattr(holder, needs) and hasattr(holder, "load_state_dict")):
            raise blend(ToroError, TypeError)(
                f"{operation}: {part}= takes the {part} itself, not {type(holder).__name__}."
            )


def _own_part(own: Any, file: str) -> dict[str, Any]:
    if own is None:
        return {}
    if not isinstance(own, dict) or type(own.get("version")) is not int:
        raise damaged(file, f"its {_OWN} entry is malformed")
    if own["version"] > _VERSION:
        raise format_error(
            f"{file} is a checkpoint of version {own['version']}, and this release reads up to {_VERSION}."
            " Upgrade toro."
        )
    return own


def _take_parts(tree: dict[Any, Any], is_toros: bool) -> dict[str, Any]:
    """Remove the three states from `tree`, which leaves the extras."""
    parts = {}
    for part, spellings in _SPELLINGS.items():
        for key in (part,) if is_toros else spellings:
            if isinstance(tree.get(key), dict):
                parts[part] = tree.pop(key)
                break
    return parts


def _restore_random(own: dict[str, Any], file: str) -> None:
    try:
        random_state.restore(own["random"])
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise format_error(f"{file} holds a random state that cannot be restored here ({error}).") from error


def _parameters(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _describe_parameters(optimizer: Any, target: Target | None) -> list[list[Any]]:
    """The name in the model, or `None`, and then the sizes of each parameter, in the optimizer's order."""
    names: dict[Any, str] = {}
    for name, slot in target.slots.items() if target else ():
        if isinstance(slot, torch.Tensor) and not torch.nn.parameter.is_lazy(slot):
            names[tie_of(slot)] = min(without_wrappers(name), names.get(tie_of(slot), without_wrappers(name)))
    return [
        [None] if torch.nn.parameter.is_lazy(tensor) else [names.get(tie_of(tensor)), *tensor.shape]
        for tensor in _parameters(optimizer)
    ]


def _misfit(file: str, cause: str, kind: type[ToroError] = ToroError) -> ToroError:
    return blend(kind, ValueError)(f"load_checkpoint: {file} does not fit: {cause}. Nothing was changed.")


def _require_same_parameters(
    optimizer: Any, state: dict[str, Any], saved: list[list[Any]] | None, target: Target | None, file: str
) -> None:
    """torch pairs an optimizer's state with its parameters by position, and compares only their number."""
    try:
        groups = [list(group["params"]) for group in state["param_groups"]]
        moments = [leaves(state["state"].get(key, {})) for group in groups for key in group]
    except (KeyError, TypeError, AttributeError):
        raise _misfit(file, "its optimizer entry is not the state of a torch optimizer") from None
    theirs, ours = list(map(len, groups)), [len(group["params"]) for group in optimizer.param_groups]
    if theirs != ours:
        raise _misfit(file, f"its optimizer has groups of {theirs} parameters, and this one of {ours}")
    current = _describe_parameters(optimizer, target)
    for number, (parameter, (name, *shape)) in enumerate(zip(_parameters(optimizer), current, strict=True)):
        label = f"the optimizer's parameter {number}" + (f" ({name})" if name else "")
        tensors = {key: value for key, value in moments[number].items() if isinstance(value, torch.Tensor)}
        usual = [
            tensors[key] for key in ("exp_avg", "momentum_buffer", "square_avg", "sum") if key in tensors
        ]
        old_name, *old_shape = saved[number] if saved else [None, *(usual[0] if usual else parameter).shape]
        if name and old_name and name != old_name:
            raise _misfit(
                file, f"{label} was {old_name}. Give the optimizer its parameters in the same order"
            )
        if shape != old_shape:
            raise _misfit(file, f"{label} has the shape {shape}, and had {old_shape}", ShapeError)
        for key, value in tensors.items():
            # torch casts all state but the step count to the parameter's dtype.
            if key != "step" and parameter.is_floating_point():
                require_castable(value, parameter.dtype, f"load_checkpoint: {key} of {label} in {file}")
