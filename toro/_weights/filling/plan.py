"""One load: every check first, and only then the first change to the model."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from toro._core.messages import listing
from toro._core.signals import deferred_signals
from toro._distributed.agreement import agreed
from toro._distributed.parts import is_distributed
from toro._storage.archive import Archive
from toro._storage.reading import read_tree
from toro._weights.filling import checks
from toro._weights.filling.conventions import Conventions
from toro._weights.filling.copying import copy_all, require_unchanged
from toro._weights.filling.loading_code import LoadingCode
from toro._weights.filling.matching import Matcher
from toro._weights.filling.placing import Placement
from toro._weights.filling.report import LoadReport
from toro._weights.filling.slots import Slots, ties_in
from toro._weights.filling.verdict import Judge, Outcome, shapes_of
from toro._weights.renaming import Globs, parse_rules


class Plan:
    """A load that has been matched and checked. The model is untouched until `apply`.

    Given the `archive` that `tree` is part of, values stay in it until they are copied, so keep it open.
    """

    def __init__(
        self,
        model: Slots,
        tree: dict[Any, Any],
        file: str,
        rename: Mapping[str, str] | None = None,
        ignore: str | Iterable[str] = (),
        strict: bool = True,
        device: torch.device | None = None,
        archive: Archive | None = None,
    ) -> None:
        self._model, self._file, self._archive = model, file, archive
        self._conventions = conventions = Conventions(model)
        self._globs = Globs(ignore)
        self._match = match = Matcher(model, conventions, self._globs.match).match(tree, parse_rules(rename))
        if match.converted:
            raise model.refusal(
                f"transformers splits, fuses or rearranges {listing(match.converted, 2)} as it loads {file}."
                " Use from_pretrained for this file"
            )
        self._placement = Placement(model, device, conventions.ties)
        self._tensors = self._placement.tensors
        self._ties = ties_in(self._tensors)
        idle = [f"The glob {glob!r} matched no name." for glob in self._globs.idle]
        self._found = LoadReport(notes=match.notes + idle)
        self._judge = Judge(model, conventions, match, file, strict, self._found)

        entries = {name: entry for name, entry in match.pairs.items() if self._fits(name, entry)}
        self._direct = [name for name in entries if not model.has_code(name)]
        leftovers = {match.lead + name: entry for name, entry in match.leftovers.items()}
        self._unexpected = [name for name in leftovers if not model.has_code(name)]
        entries |= {name: entry for name, entry in leftovers.items() if model.has_code(name)}
        # What a module's own code makes of its names shows only when it runs. Until then, hope for the best.
        coded = set(filter(model.has_code, model.slots))
        hoped = coded - match.ignored if any(map(model.has_code, entries)) else set()
        self.report = self._settle(Outcome(hoped, unneeded=coded))

        self._values = self._read(entries)
        checks.require_sound(model, {name: self._tensors[name] for name in self._direct}, self._values, file)
        self._check_shared_memory()
        # Of tied names, one is enough to copy.
        repeats = {name for tie in ties_in({n: self._tensors[n] for n in self._direct}) for name in tie[1:]}
        slots = model.slots | self._placement.separated
        self._copies = [(slots[name], self._values[name]) for name in self._direct if name not in repeats]

    def _fits(self, name: str, entry: Any) -> bool:
        checks.require_right_kind(self._model, name, entry)
        slot = self._model.slots[name]
        if self._model.has_code(name) and not is_distributed(slot):
            return True  # the code may resize it
        if torch.nn.parameter.is_lazy(slot):
            raise self._model.refusal(f"{name} belongs to a lazy module. Give load_into the module itself")
        if tuple(entry.shape) != slot.shape:
            self._found.shape_mismatches[name] = tuple(entry.shape), tuple(slot.shape)
            return False
        if entry.dtype != slot.dtype:
            self._found.dtype_mismatches[name] = entry.dtype, slot.dtype
        return True

    def _settle(self, code: Outcome) -> LoadReport:
        """The report, given the outcome of the modules' own code."""
        whole = Outcome({*self._direct, *code.filled}, code.unneeded, self._unexpected + code.unexpected)
        report = self._judge.report(whole, self._ties)
        self._placement.require_filled(report.loaded, self._file)
        return report

    def _read(self, entries: dict[str, Any]) -> dict[str, Any]:
        """The entries, with values for those that cannot wait in the file. A rank reads only its own parts."""
        if self._model.is_distributed:
            from toro._weights.filling.resharding import read_own_parts

            return read_own_parts(entries, self._tensors, set(self._direct), self._file)
        waiting = {
            n for n in self._direct if self._archive and checks.can_stream(entries[n], self._tensors[n])
        }
        held: dict[str, Any] = read_tree({n: e for n, e in entries.items() if n not in waiting}, self._file)
        return entries | held

    def _check_shared_memory(self) -> None:
        """Slots that share memory need values that agree, or the last one to be copied would win."""
        model, declared, pairs = self._model, self._conventions.ties, self._match.pairs
        # A tie that transformers declares runs from the embedding, which so comes first.
        shapes = shapes_of(sorted(self._tensors, key=declared.__contains__), self._tensors)
        names = [name for name in shapes if name in self._values and shapes[name] == tuple(pairs[name].shape)]
        for first, name in checks.broken_ties({n: self._tensors[n] for n in names}, self._values, self._file):
            if name not in declared or model.is_distributed:
                raise model.refusal(
                    f"{first} and {name} are tied in the model, but differ in {self._file}."
                    " Untie them, or leave one out with ignore="
                )
            self._placement.separate(name)
            note = f"Untied {name} from {first}, as they differ in the file. It is a new parameter."
            self._found.notes.append(note)
            self.report.notes.append(note)
        checks.require_agreeing_views(model, {n: self._tensors[n] for n in names}, self._values, self._file)

    def apply(self, committed: Callable[[], object] = lambda: None, together: bool = False) -> None:
        """Change the model. If a module's own loading code fails, all is undone: on every rank, if `together`.

        `committed` is called just before the copies that cannot be undone. If it raises, all is undone too.
        """
        operation = self._model.operation
        with deferred_signals(), contextlib.ExitStack() as undo:
            with agreed(together):
                self._placement.install(undo)
                if self._model.self_loading:
                    self.report = self._settle(self._run_loading_code(undo))
                if self._archive:
                    require_unchanged(self._archive, f"{operation}: ", " Nothing was changed.")
            committed()
            copy_all(self._copies, self._archive, operation)
            self._conventions.forget_ties(self._placement.separated)
            undo.pop_all()

    def _run_loading_code(self, undo: contextlib.ExitStack) -> Outcome:
        model, outcome = self._model, Outcome()
        values = {name: value for name, value in self._values.items() if model.has_code(name)}
        present = set(self._values)
        for tie in self._ties:
            present.update(tie if not present.isdisjoint(tie) else ())
            given = next((name for name in tie if name in self._values), None)
            lacking = [name for name in tie if name not in values and model.has_code(name)]
            if given and lacking:
                values |= dict.fromkeys(lacking, read_tree(self._values[given], self._file))
        odd = (model.slots.keys() ^ present) - self._match.ignored
        for prefix in model.roots:
            if any(start.startswith(prefix) for start in model.self_loading):
                code = LoadingCode(model, prefix, self._match, self._found, self._file)
                code.prepare_undo(undo, self._placement.empty_ids())
                code.run(values, outcome, odd)
        outcome.unexpected = [name for name in outcome.unexpected if not self._globs.match(name)]
        return outcome
