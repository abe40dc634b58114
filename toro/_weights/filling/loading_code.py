"""Loading through modules' own code: hooks, overrides and extra state. It may rename, convert and resize."""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

from toro._compat.load_hooks import set_versions, versions_of
from toro._core.memory import tie_of
from toro._core.trees import rebuild
from toro._distributed.parts import is_distributed, local_part
from toro._storage.names import Path, map_leaves
from toro._weights.filling.casting import require_castable
from toro._weights.filling.checks import require_copyable
from toro._weights.filling.copying import copy_values
from toro._weights.filling.matching import Match
from toro._weights.filling.report import LoadReport
from toro._weights.filling.slots import Slots, own_tensors, prefixes_of, submodules, uncompiled
from toro._weights.filling.verdict import Outcome


class LoadingCode:
    """One call of `load_state_dict` on a root module, for the parts of it that have loading code."""

    def __init__(self, model: Slots, prefix: str, match: Match, report: LoadReport, file: str) -> None:
        self._model, self._prefix, self._match, self._report, self._file = model, prefix, match, report, file
        self._root = model.roots[prefix]
        self._state = self._root.state_dict(keep_vars=True)
        everything = dict(submodules(self._root))
        self._parts = {key: part for key, part in everything.items() if self._is_ours(self._name(key))}
        # The inverse of `_name`. Of a compiled module and its wrapper, the module comes last.
        self._keys = {self._name(key): key for key in (*everything, *self._state)}
        self._names = {id(slot): name for name, slot in model.slots.items() if model.is_tensor(name)}
        self._seen: dict[str, str] = {}
        self._filled: set[str] = set()

    def _name(self, key: str) -> str:
        return uncompiled(self._prefix + key)

    def _is_ours(self, name: str) -> bool:
        return name.startswith(self._prefix) and self._model.has_code(name)

    def _key(self, name: str) -> str:
        known = next(start for start in (name, *reversed([*prefixes_of(name)])) if start in self._keys)
        return self._keys[known] + name[len(known) :]

    def run(self, values: Mapping[str, Any], outcome: Outcome, odd: Collection[str]) -> None:
        """Load those of `values` that are this root's. `odd` are the names that only one side has."""
        given = {name: value for name, value in values.items() if self._is_ours(name)}
        state = OrderedDict[str, Any]()
        for name, value in given.items():
            _, (first, *inner) = self._model.homes.get(name, ("", (name.removeprefix(self._prefix),)))
            key = self._key(self._name(first))
            state[key] = _replaced(state.get(key, self._state.get(key)), tuple(inner), value)
        set_versions(state, self._versions(given, odd))
        slots = {name for name in self._model.slots if self._is_ours(name)}
        verdicts = []
        with contextlib.ExitStack() as hooks:
            for part in self._parts.values():
                if not isinstance(part, torch.jit.ScriptModule):
                    hooks.enter_context(part.register_load_state_dict_pre_hook(self._check))
            hooks.enter_context(
                self._root.register_load_state_dict_post_hook(lambda _, keys: verdicts.append(keys))
            )
            takes_options = len(inspect.signature(self._root.load_state_dict).parameters) > 1
            result = self._root.load_state_dict(state, **({"strict": False} if takes_options else {}))
        # An override may return nothing, and may not reach torch's code either.
        verdicts += [result] if hasattr(result, "missing_keys") else []
        missing, unexpected = list(slots - given.keys()), [name for name in given if name not in slots]
        if verdicts:
            missing, unexpected = (
                [self._seen.get(k) or self._name(k) for k in keys] for keys in verdicts[-1]
            )
        refused = {*missing, *unexpected, *self._report.shape_mismatches}
        outcome.filled |= self._filled | ((slots & given.keys()) - refused)
        outcome.unneeded |= slots - refused - outcome.filled
        outcome.unexpected += unexpected

    def _versions(self, given: Collection[str], odd: Collection[str]) -> dict[str, Any]:
        """Each module's version in the file. Where the file has none, one whose names all fit is up to date."""
        old = {prefix for name in odd for prefix in prefixes_of(name)}
        versions = {
            path: version
            for path, version in versions_of(self._state).items()
            if self._name(path and path + ".") not in old
        }
        saved: dict[int, dict[str, Any]] = {}
        for name in self._match.origins.keys() & given:
            container, key = self._match.origins[name]
            if id(container) not in saved:
                saved[id(container)] = {
                    uncompiled(p and f"{p}."): v for p, v in versions_of(container).items()
                }
            above = (reversed([*prefixes_of(text)]) for text in (name, uncompiled(str(key))))
            for ours, theirs in zip(*above, strict=False):
                if ours in self._keys and isinstance(version := saved[id(container)].get(theirs), dict):
                    # `load_state_dict(assign=True)` leaves this mark in the state dict that it was given.
                    versions[self._keys[ours][:-1]] = version | {"assign_to_params_buffers": False}
        return versions

    def _check(self, module: Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        """The last hook before torch copies: it sees the names, shapes and values that the code has settled on."""
        model = self._model
        for attribute, slot in own_tensors(module).items():
            key = prefix + attribute
            name = self._name(key)
            if model.slots.get(name) is not slot:
                name = self._names.get(id(slot), name)
            self._seen[key], value = name, state.get(key)
            if name not in model.slots or not isinstance(value, torch.Tensor) or is_lazy(value):
                continue
            if name in self._match.ignored:
                del state[key]
            elif value.shape != slot.shape and (value.shape, slot.shape) != ((1,), ()):
                self._report.shape_mismatches[name] = tuple(state.pop(key).shape), tuple(slot.shape)
            else:
                require_copyable(model, name, slot, value)
                require_castable(value, slot.dtype, f"{model.operation}: {name} in {self._file}")
                if value.dtype != slot.dtype:
                    self._report.dtype_mismatches[name] = value.dtype, slot.dtype
                self._filled.add(name)

    def prepare_undo(self, undo: contextlib.ExitStack, empty: set[int]) -> None:
        """Give `undo` all that the code may change, but for the tensors whose ids are in `empty`."""
        tensors = {id(t): t for part in self._parts.values() for t in own_tensors(part).values()}
        for tensor in tensors.values():
            if is_lazy(tensor):
                undo.callback(_make_lazy, tensor, type(tensor), tensor.data)
            elif id(tensor) not in empty:
                undo.callback(
                    _put_back, tensor, tensor.data, local_part(tensor).detach().to("cpu", copy=True)
                )
        for part in self._parts.values():
            # These hold the module's attributes, parameters, buffers and children.
            for holder in (
                vars(part),
                *(item for item in vars(part).values() if type(item) in (dict, OrderedDict)),
            ):
                undo.callback(_refill, holder, dict(holder))
        rest = copy.copy(self._state)
        for key, value in self._state.items():
            if id(value) in tensors or not self._is_ours(self._name(key)):
                del rest[key]
            else:
                rest[key] = map_leaves(value, _copied)
        if rest:
            undo.callback(_try_loading, self._root, rest)


def _replaced(node: Any, path: Path, value: Any) -> Any:
    return rebuild(node, {path[0]: _replaced(node[path[0]], path[1:], value)}) if path else value


def _copied(leaf: Any) -> Any:
    return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else copy.deepcopy(leaf)


def _try_loading(module: Module, state: dict[str, Any]) -> None:
    with contextlib.suppress(Exception):  # the code that failed may fail again
        module.load_state_dict(state, strict=False)


def _refill(holder: dict[Any, Any], items: dict[Any, Any]) -> None:
    holder.clear()
    holder.update(items)


def _put_back(tensor: torch.Tensor, memory: torch.Tensor, values: torch.Tensor) -> None:
    if not is_distributed(tensor) and tie_of(tensor) != tie_of(memory):
        tensor.data = memory
    copy_values(tensor, values)


def _make_lazy(tensor: torch.Tensor, kind: type[torch.Tensor], memory: torch.Tensor) -> None:
    tensor.data = memory
    tensor.__class__ = kind
