"""Checkpoints: a dict of the model, optimizer, scheduler and extras, with toro's part under one key."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Mapping
from typing import Any, Protocol

import torch

from toro._core.errors import ToroError, blend
from toro._core.messages import listing
from toro._distributed.agreement import agreed, is_in_group, require_group
from toro._distributed.parts import is_distributed
from toro._storage.aliases import PathLike, Source
from toro._storage.failures import damaged, format_error
from toro._storage.names import leaves
from toro._storage.reading import read_tree
from toro._storage.saving import save_tree
from toro._storage.sources import open_source
from toro._training.checkpoints import random_state
from toro._training.checkpoints.optimizers import (
    describe_dtypes,
    describe_parameters,
    distribute,
    load_state,
    misfit,
    parameters_of,
    require_same_parameters,
)
from toro._weights.filling.fill import Target
from toro._weights.filling.joint_loading import fingerprint, require_one_version
from toro._weights.filling.matching import OWN, WRAPPERS
from toro._weights.state import plain, wrapped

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
    if OWN in extra:
        raise blend(ToroError, ValueError)(f"save_checkpoint: the name {OWN} is toro's own.")
    tree: dict[str, Any] = {}
    own: dict[str, Any] = {"version": _VERSION, "random": random_state.capture()}
    target = None if model is None else Target(model, "save_checkpoint")
    if target is not None:
        tree["model"] = model
    for part, holder in (("optimizer", optimizer), ("scheduler", scheduler)):
        if holder is not None:
            tree[part], own[part] = holder.state_dict(), type(holder).__name__
    if optimizer is not None:
        own["parameters"] = describe_parameters(optimizer, target)
        own["dtypes"] = describe_dtypes(optimizer)
    tree = plain({**tree, **extra}, "save_checkpoint")
    if not any(map(is_distributed, leaves(tree).values())):
        save_tree({**tree, OWN: own}, path)
        return
    require_group("save_checkpoint")
    from toro._training.checkpoints.joint_saving import save_together

    del own["random"]
    save_together({**tree, OWN: {**own, "ranks": random_state.capture_all_ranks()}}, path)


def restore(source: Any, model: Any, optimizer: Any, scheduler: Any) -> dict[str, Any]:
    _require_kinds("load_checkpoint", optimizer, scheduler)
    target = None if model is None else Target(model, "load_checkpoint")
    parameters = [] if optimizer is None else parameters_of(optimizer)
    together = bool(target and target.is_distributed) or any(map(is_distributed, parameters))
    with agreed(together) as step, open_source(source) as archive:
        file, rest = archive.name, dict(archive.tree)
        step.mine = together and (file, fingerprint(archive))
        own = _own_part(read_tree(rest.pop(OWN, None), file), file)
        parts = _take_parts(rest, is_toros=bool(own))
        for part, holder in (("model", model), ("optimizer", optimizer), ("scheduler", scheduler)):
            if holder is not None and part not in parts:
                cure = " For plain weights, use toro.load_into." if part == "model" and not own else ""
                raise format_error(f"{file} has no {part} state. It holds {listing([*parts, *rest])}.{cure}")
        plan = target and target.plan(parts["model"], file)
        for part, holder in (("optimizer", optimizer), ("scheduler", scheduler)):
            if holder is not None and own.get(part, type(holder).__name__) != type(holder).__name__:
                raise misfit(file, f"its {part} is {own[part]}, not {type(holder).__name__}")
        if optimizer is not None:
            if together:
                distribute(optimizer, parts["optimizer"], file)
            parts["optimizer"] = read_tree(parts["optimizer"], file)
            require_same_parameters(optimizer, parts["optimizer"], own, target, file)
        if scheduler is not None:
            parts["scheduler"] = read_tree(parts["scheduler"], file)
            _require_same_schedule(parts["scheduler"], scheduler.state_dict(), file)
        extras = wrapped(read_tree(rest, file))
    require_one_version(step.everyones, "load_checkpoint")

    with contextlib.ExitStack() as undo:
        with agreed(together):
            if own:
                _restore_random(own, file, together, undo)
            if optimizer is not None:
                # Loading replaces these two attributes, and leaves the old objects as they were.
                undo.callback(
                    vars(optimizer).update, state=optimizer.state, param_groups=optimizer.param_groups
                )
                load_state(optimizer, parts["optimizer"], own, file)
            if scheduler is not None:
                undo.callback(scheduler.load_state_dict, copy.deepcopy(scheduler.state_dict()))
                scheduler.load_state_dict(parts["scheduler"])
        if target and plan:
            target.apply(plan, undo.pop_all, together)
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


def _require_same_schedule(saved: dict[str, Any], live: dict[str, Any], file: str) -> None:
    """torch takes any dict for a scheduler's attributes. A new release may add settings, or drop some."""
    theirs, ours = (
        {key for key in map(str, state) if key[:1] != "_"} - {"verbose"} for state in (saved, live)
    )
    if theirs - ours and ours - theirs:
        has, lacks = listing(sorted(theirs - ours)), listing(sorted(ours - theirs))
        raise misfit(file, f"its scheduler is of another kind, with {has} and without {lacks}")
    stages = saved.get("_schedulers", []), live.get("_schedulers", [])
    if len(stages[0]) != len(stages[1]):
        raise misfit(file, f"its scheduler has {len(stages[0])} stages, and this one {len(stages[1])}")
    for pair in zip(*stages, strict=True):
        _require_same_schedule(*pair, file)


def _own_part(own: Any, file: str) -> dict[str, Any]:
    if own is None:
        return {}
    if not isinstance(own, dict) or type(own.get("version")) is not int:
        raise damaged(file, f"its {OWN} entry is malformed")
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


def _restore_random(own: dict[str, Any], file: str, together: bool, undo: contextlib.ExitStack) -> None:
    try:
        states = own.get("ranks") or [own["random"]]
        random_state.start_gpus_for(states)
        undo.callback(random_state.restore, random_state.capture())
        if "ranks" in own or together:
            rank = torch.distributed.get_rank() if is_in_group() else 0
            random_state.restore_for_rank(states, rank)
        else:
            random_state.restore(own["random"])
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise format_error(f"{file} holds a random state that cannot be restored here ({error}).") from error


def save_checkpoint(
    path: PathLike,
    model: torch.nn.Module | Mapping[Any, Any] | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    scheduler: Stateful | None = None,
    **extra: Any,
) -> None:
    """Save what training needs to resume exactly: the three objects, the random state, and `extra`.

    An extra that `load_checkpoint` could not load safely is refused before anything is written.
    If the state holds a DTensor, every rank calls this and writes its own parts.
    """
    write(path, model, optimizer, scheduler, extra)


def load_checkpoint(
    path: Source,
    model: torch.nn.Module | Mapping[Any, Any] | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    scheduler: Stateful | None = None,
) -> dict[str, Any]:
    """Restore the given objects and the random state, all or nothing, and return the checkpoint's extras.

    The extras hold Tensors: `toro.unwrap` them for a generator's `set_state` or another optimizer.

    If the objects hold a DTensor, every rank calls this. The checkpoint may be of any number of ranks.
    """
    return restore(path, model, optimizer, scheduler)
