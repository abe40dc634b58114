"""Filling a model from a file: every check, then every read, and only then the first copy."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from toro._core.errors import DeviceError, ShapeError, ToroError, blend
from toro._core.memory import tie_of
from toro._core.messages import listing, nearest
from toro._distributed.agreement import agreed
from toro._distributed.parts import is_distributed, local_part
from toro._explain import describe
from toro._storage.aliases import Source
from toro._storage.failures import Unsavable
from toro._storage.memory import require_values
from toro._storage.names import map_leaves, walk
from toro._storage.reading import read_tree
from toro._storage.sources import open_source
from toro._weights.comparing import same_values
from toro._weights.filling.casting import require_castable
from toro._weights.filling.copying import Changes, copy_all, load_state_dicts, takes_plain_copies
from toro._weights.filling.joint_loading import fingerprint, misplacement, require_one_version
from toro._weights.filling.matching import EXTRA_STATE, best_match, is_tensor
from toro._weights.filling.overlaps import clashing, storage_address
from toro._weights.filling.report import LoadReport
from toro._weights.renaming import Globs, parse_rules, prefix_rule
from toro._weights.state import plain

_MOST_SUGGESTIONS = 20
_COUNTER = "num_batches_tracked"


def fill(
    model: Any, source: Any, rename: Mapping[str, str] | None, ignore: str | Iterable[str], strict: bool
) -> LoadReport:
    target = Target(model, "load_into")
    with agreed(target.is_distributed) as step:
        if isinstance(source, Mapping):
            # The source may share memory with the model, and must not change under the copying.
            tree = map_leaves(plain(source, "load_into"), target.apart)
            plan = target.plan(tree, "the mapping", rename, ignore, strict)
        else:
            with open_source(source) as archive:
                step.mine = target.is_distributed and (archive.name, fingerprint(archive))
                plan = target.plan(archive.tree, archive.name, rename, ignore, strict)
    require_one_version(step.everyones, "load_into")
    target.apply(plan, together=target.is_distributed)
    return plan.report


@dataclass
class Plan:
    """Values that have been read and checked, by the model's names."""

    values: dict[str, Any]
    report: LoadReport


class Target:
    """A module or a mapping, as the tensors that a load writes to."""

    def __init__(self, model: Any, operation: str) -> None:
        if not isinstance(model, (torch.nn.Module, Mapping)):
            raise blend(ToroError, TypeError)(
                f"{operation}: the model is an nn.Module or a mapping of Tensors, not {type(model).__name__}."
            )
        self._model = model
        self._operation = operation
        self._state = plain(model, operation)
        self._paths, self.slots = {}, {}
        for name, (path, leaf) in walk(self._state, whole=EXTRA_STATE).items():
            if isinstance(leaf, torch.Tensor) or self._owner(path) is not None:
                self._paths[name], self.slots[name] = path, leaf
        self._addresses: set[int] | None = None
        self.is_distributed = any(map(is_distributed, self.slots.values()))

    def _owner(self, path: tuple[Any, ...]) -> tuple[torch.nn.Module, int] | None:
        """The module whose state holds `path`, and how many steps lead to it."""
        node = self._model
        for depth, key in enumerate(path):
            if isinstance(node, torch.nn.Module):
                return node, depth
            node = node[key]
        return None

    def apart(self, leaf: Any) -> Any:
        """`leaf`, copied if it shares memory with the model."""
        if is_distributed(leaf):
            return leaf.detach().clone()
        if self._addresses is None:
            self._addresses = set(map(storage_address, map(local_part, self.slots.values()))) - {0}
        return leaf.detach().clone() if storage_address(leaf) in self._addresses else leaf

    def plan(
        self,
        tree: dict[Any, Any],
        file: str,
        rename: Mapping[str, str] | None = None,
        ignore: str | Iterable[str] = (),
        strict: bool = True,
    ) -> Plan:
        """Match, check and read. The model is not touched."""
        globs = Globs(ignore)
        match = best_match(tree, self.slots, parse_rules(rename), globs.match)
        idle = [f"The glob {glob!r} matched no name." for glob in globs.idle]
        report = LoadReport(unexpected=match.unexpected, notes=match.notes + idle)
        entries = {name: entry for name, entry in match.pairs.items() if self._fits(name, entry, report)}
        ties = self._ties()
        for names in ties:
            given = next((name for name in names if name in entries), None)
            for name in names:
                if given is not None and name not in match.pairs:
                    entries[name] = entries[given]
                    report.notes.append(f"Filled {name} through its tie to {given}.")
        report.loaded = [name for name in self.slots if name in entries]
        accounted = {*entries, *match.pairs, *match.ignored}
        # Files from before torch counted a norm layer's batches are still common, and torch loads them.
        counters = {
            name.removesuffix("running_mean") + _COUNTER for name in entries if name.endswith("running_mean")
        }
        if uncounted := (counters & self.slots.keys()) - accounted:
            report.notes.append(f"Kept {len(uncounted):,} of the model's {_COUNTER}, which the file lacks.")
        report.missing = [name for name in self.slots if name not in accounted and name not in uncounted]
        for name in report.missing[:_MOST_SUGGESTIONS]:
            if (guess := nearest(name, report.unexpected)) is not None:
                report.suggestions[name] = guess
        self._judge(report, file, strict, renamed=bool(rename))
        values = self._read(entries, file)
        for name, (_, dtype) in report.dtype_mismatches.items():
            require_castable(values[name], dtype, f"{self._operation}: {name} in {file}")
        for names in ties:
            self._require_equal([name for name in names if name in values], values, file)
        if names := clashing(
            {name: self.slots[name] for name in values if self._is_tensor_slot(name)}, values
        ):
            raise self._refusal(
                f"{listing(names)} share memory in the model, but disagree in {file}."
                " Separate them, or leave one out with ignore="
            )
        return Plan(values, report)

    def _read(self, entries: dict[str, Any], file: str) -> dict[str, Any]:
        """The entries' values. For a distributed slot, that is this rank's part of them."""
        if not self.is_distributed:
            return read_tree(entries, file)  # type: ignore[no-any-return]
        from toro._weights.filling.resharding import read_parts

        spread = {name: entry for name, entry in entries.items() if self._is_distributed_slot(name)}
        values = read_tree({name: entry for name, entry in entries.items() if name not in spread}, file)
        values |= read_parts(spread, self.slots, file)
        return {name: values[name] for name in entries}

    def _is_distributed_slot(self, name: str) -> bool:
        return is_distributed(self.slots[name]) and self._is_tensor_slot(name)

    def _is_tensor_slot(self, name: str) -> bool:
        return isinstance(self.slots[name], torch.Tensor) and not name.endswith(EXTRA_STATE)

    def _ties(self) -> list[list[str]]:
        groups: dict[Hashable, list[str]] = {}
        for name in filter(self._is_tensor_slot, self.slots):
            if not torch.nn.parameter.is_lazy(self.slots[name]):
                groups.setdefault(tie_of(self.slots[name]), []).append(name)
        return [names for names in groups.values() if len(names) > 1]

    def _fits(self, name: str, entry: Any, report: LoadReport) -> bool:
        if not self._is_tensor_slot(name):
            return True
        slot = self.slots[name]
        self._require_writable(name, local_part(slot))
        if not is_tensor(entry):
            raise self._refusal(
                f"{name} is a tensor in the model, and of type {type(entry).__name__} in the file"
            )
        held = entry if isinstance(entry, torch.Tensor) else entry.data
        if isinstance(held, torch.Tensor) and held.is_meta:
            raise self._refusal(f"the source's {name} is on the meta device, so it has no values")
        if cause := misplacement(name, slot, entry):
            raise self._refusal(cause)
        if tuple(entry.shape) != slot.shape:
            report.shape_mismatches[name] = tuple(entry.shape), tuple(slot.shape)
            return False
        if entry.dtype != slot.dtype:
            report.dtype_mismatches[name] = entry.dtype, slot.dtype
        layout = held.layout if isinstance(held, torch.Tensor) else torch.strided
        if layout != slot.layout:
            raise self._refusal(f"{name} is {layout} in the file and {slot.layout} in the model")
        return True

    def _require_writable(self, name: str, slot: torch.Tensor) -> None:
        if slot.is_meta:  # `copy_` would do nothing, and say nothing
            raise blend(DeviceError, RuntimeError)(
                f"{self._operation}: {name} is on the meta device, which holds no values."
                " Call model.to_empty(device=...) first."
            )
        try:
            require_values(name, slot)
        except Unsavable as reason:
            raise self._refusal(str(reason)) from None
        if slot.layout is torch.strided and slot.numel():
            steps = zip(slot.shape, slot.stride(), strict=True)
            if any(size > 1 and not step for size, step in steps):
                raise self._refusal(
                    f"{name}, {describe(slot)}, is expanded, so it cannot hold separate values"
                )

    def _refusal(self, cause: str) -> ToroError:
        return blend(ToroError, RuntimeError)(f"{self._operation}: {cause}. Nothing was changed.")

    def _judge(self, report: LoadReport, file: str, strict: bool, renamed: bool) -> None:
        wrong_names = report.missing or report.unexpected
        # A count of batches fits any norm layer, so it says nothing of the weights.
        if len(report.loaded) < len(self.slots) and all(name.endswith(_COUNTER) for name in report.loaded):
            report.loaded = []
        if report.loaded and not (strict and (wrong_names or report.shape_mismatches)):
            return
        verdict = f"{file} does not fit the model" if report.loaded else f"nothing in {file} fits the model"
        lines = [f"{self._operation}: {verdict}. Nothing was changed.", *report._details()]
        if self._operation == "load_into" and (report.loaded or wrong_names):
            lines.append(
                "Use rename= or ignore=" + (", or strict=False to load what fits." if report.loaded else ".")
            )
            if not (renamed or report.loaded) and (rule := prefix_rule(report.missing, report.unexpected)):
                lines.append(f"rename={rule} finds most of the missing names.")
        kind = ShapeError if report.shape_mismatches else ToroError
        error: Any = blend(kind, RuntimeError)("\n".join(lines))
        report.loaded = []
        error.report = report
        raise error

    def _require_equal(self, names: list[str], values: dict[str, Any], file: str) -> None:
        for name in names[1:]:
            if not same_values(values[names[0]], values[name]):
                raise self._refusal(
                    f"{names[0]} and {name} are tied in the model, but differ in {file}."
                    " Untie them, or leave one out with ignore="
                )

    def apply(
        self, plan: Plan, committed: Callable[[], object] = lambda: None, together: bool = False
    ) -> None:
        """Copy the values in. Only a module's own loading code can fail here, and then it is undone.

        `committed` is called once the load can no longer fail: on any rank, if they load `together`.
        """
        with contextlib.ExitStack() as undo:
            with agreed(together):
                direct, through_code = self._sort(plan)
            with agreed(together):
                load_state_dicts(through_code, undo)
            undo.pop_all()
        committed()
        copy_all(direct)

    def _sort(
        self, plan: Plan
    ) -> tuple[list[tuple[torch.Tensor, torch.Tensor]], dict[torch.nn.Module, Changes]]:
        """The copies that can be made directly, and the changes that go through a module's own code."""
        direct = []
        through_code: dict[torch.nn.Module, Changes] = {}
        is_simple = functools.cache(takes_plain_copies)
        for name, value in plan.values.items():
            module, depth = self._owner(self._paths[name]) or (None, 0)
            if module is None or is_simple(module):
                self._rehearse(name, value)
                direct.append((self.slots[name], value))
            else:
                if self._is_distributed_slot(name):
                    from toro._weights.filling.resharding import as_distributed

                    value = as_distributed(value, self.slots[name])
                through_code.setdefault(module, []).append((self._paths[name][depth:], value))
        return direct, through_code

    def _rehearse(self, name: str, value: torch.Tensor) -> None:
        """A copy into a sparse or quantized tensor has conditions of its own, which only torch knows."""
        slot = self.slots[name]
        if slot.layout is not torch.strided or slot.is_quantized:
            try:
                copy_all([(slot.detach().clone(), value)])
            except RuntimeError as error:
                raise self._refusal(f"torch cannot copy into {name} ({error})") from error


def load_into(
    model: torch.nn.Module | Mapping[Any, Any],
    source: Source | Mapping[Any, Any],
    rename: Mapping[str, str] | None = None,
    ignore: str | Iterable[str] = (),
    strict: bool = True,
) -> LoadReport:
    """Copy saved weights into a module, or a mapping of Tensors: all of them, or on any error none.

    It sees through `{"state_dict": ...}`, `{"model": ...}` and the prefixes `module.` and `_orig_mod.`.
    If the model holds a DTensor, every rank calls this.

    Args:
        model: What to fill. Its tensors keep their identity, dtype and device.
        source: Anything that `toro.load` opens, or a mapping that is already in memory.
        rename: Patterns from the file's names to the model's: `{"h.{n}.{rest}": "blocks.{n}.{rest}"}`.
        ignore: Globs of names, the file's or the model's, that are neither loaded nor missed.
        strict: Raise on missing keys, unexpected keys and wrong shapes, instead of reporting them.
    """
    return fill(model, source, rename, ignore, strict)
