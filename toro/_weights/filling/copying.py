"""The last step of a load: putting checked values into a model."""

from __future__ import annotations

import contextlib
import copy
from typing import Any

import torch

from toro._compat.load_hooks import has_loading_code
from toro._distributed.parts import is_distributed, local_part
from toro._storage.names import map_leaves
from toro._weights.filling.matching import EXTRA_STATE

# New values, each with its path in a module's state dict.
Changes = list[tuple[tuple[Any, ...], Any]]


def takes_plain_copies(module: torch.nn.Module) -> bool:
    """Whether writing to the state dict's values is all there is to loading the module."""
    if has_loading_code(module):
        return False
    live = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    state = module.state_dict(keep_vars=True)
    return all(id(value) in live and not key.endswith(EXTRA_STATE) for key, value in state.items())


def _replaced(node: Any, path: tuple[Any, ...], value: Any) -> Any:
    if not path:
        return value
    items = list(node) if isinstance(node, tuple) else node
    items[path[0]] = _replaced(items[path[0]], path[1:], value)
    return tuple(items) if isinstance(node, tuple) else items


def _backup(leaf: Any) -> Any:
    return leaf.detach().to("cpu", copy=True) if isinstance(leaf, torch.Tensor) else copy.deepcopy(leaf)


def load_state_dicts(changes: dict[torch.nn.Module, Changes], undo: contextlib.ExitStack) -> None:
    """Load through the modules' own code. That may fail halfway, so `undo` is given their old state."""
    for module, values in changes.items():
        old, new = module.state_dict(), module.state_dict()
        for key, item in old.items():
            old[key], new[key] = map_leaves(item, _backup), map_leaves(item, lambda leaf: leaf)
        for path, value in values:
            _replaced(new, path, value)
        # The module's own values must not pass through code that converts a file's.
        kept = new.keys() - {path[0] for path, _ in values}
        for key in kept:
            del new[key]
        undo.callback(_put_back, module, old)
        module.load_state_dict(new, **({"strict": False} if kept else {}))


def _put_back(module: torch.nn.Module, old: dict[str, Any]) -> None:
    # The code that failed may fail again, so the tensors are put back without it first.
    live = module.state_dict(keep_vars=True)
    own = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    copy_all([(live[key], old[key]) for key in old if id(live.get(key)) in own])
    with contextlib.suppress(Exception):
        module.load_state_dict(old, strict=False)


def copy_all(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    interrupt = None
    while pairs:
        try:
            with torch.no_grad():
                while pairs:
                    _copy(*pairs[-1])
                    pairs.pop()
        except KeyboardInterrupt as error:  # stopping here would leave half of each model
            interrupt = error
    if interrupt:
        raise interrupt


def _copy(slot: torch.Tensor, value: torch.Tensor) -> None:
    if value.is_complex() and not slot.is_complex():
        value = value.real  # the imaginary part is known to be zero
    if is_distributed(slot):
        _copy(local_part(slot), local_part(value))
        torch.autograd.graph.increment_version(slot)
    elif slot.is_inference():
        with torch.inference_mode():
            slot.copy_(value)
    else:
        slot.copy_(value)
