"""Names that differ for well-known reasons: general rules, and what the model itself declares."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from torch.nn import Module

from toro._compat.transformers_names import declared_ties, is_pretrained_model, may_be, renames
from toro._weights.filling.slots import Slots, is_under, prefixes_of

COUNTER = "num_batches_tracked"

_OLD_ENDINGS = [
    (re.compile(r"(?<![^.])gamma$"), "weight", "gamma and beta are weight and bias"),
    (re.compile(r"(?<![^.])beta$"), "bias", "gamma and beta are weight and bias"),
    (re.compile(r"([^.]+)_g$"), r"parametrizations.\1.original0", "weight norm is a parametrization"),
    (re.compile(r"([^.]+)_v$"), r"parametrizations.\1.original1", "weight norm is a parametrization"),
]


class Guess(NamedTuple):
    """The model's name for one in the file."""

    target: str
    reason: str
    is_converted: bool = False
    """Whether the model's library rearranges the values as well."""


class Conventions:
    """The rules that hold for one model."""

    def __init__(self, model: Slots) -> None:
        self._model = model
        self._declaring: dict[str, Module] = {}
        for prefix, module in model.modules:
            if is_pretrained_model(module) and not is_under(prefix, self._declaring):
                self._declaring[prefix] = module
        self.ties = {
            prefix + name: prefix + source
            for prefix, module in self._declaring.items()
            for name, source in declared_ties(module).items()
        }
        """Names that the model ties to others, unless a file has other values for them."""
        unsaved = model.tensors.keys() - model.slots.keys()
        self._computed = {tuple(name.split(".")[-2:]) for name in unsaved}

    def guesses(self, names: Collection[str]) -> dict[str, Guess]:
        """What each of a file's `names` stands for, where that is another of the model's names."""
        slots, found = self._model.slots, dict[str, Guess]()
        for prefix, inside in self._by_declarer(names).items():
            if any(name not in slots for name in inside):
                found |= self._declared(prefix, inside)
        for name in names:
            if name not in slots and name not in found and not is_under(name, self._model.self_naming):
                for ending, modern, reason in _OLD_ENDINGS:
                    if (target := ending.sub(modern, name)) in slots:
                        found[name] = Guess(target, reason)
        return found

    def _declared(self, prefix: str, names: list[str]) -> dict[str, Guess]:
        slots, module, found = self._model.slots, self._declaring[prefix], {}
        base = f"{module.base_model_prefix}."
        local = [name.removeprefix(prefix) for name in names]
        for name, (renamed, is_converted) in renames(module, local).items():
            for spelling in (renamed, name):
                options = (prefix + text for text in (spelling.removeprefix(base), base + spelling, spelling))
                if target := next((option for option in options if option in slots), None):
                    how = f"the prefix {base!r}" if spelling == name else "this rename"
                    reason = f"{type(module).__name__} declares {how}"
                    found[prefix + name] = Guess(target, reason, is_converted and spelling == renamed)
                    break
        # A name that fits may still be an old one for another weight, but only a file of old names has such.
        is_old = any(name not in slots for name in found)
        return {
            name: guess
            for name, guess in found.items()
            if is_old and (guess.target != name or guess.is_converted)
        }

    def is_stale(self, name: str) -> bool:
        """Whether the model has no use for a name in the file: it says so, or it computes that buffer."""
        return tuple(name.split(".")[-2:]) in self._computed or self._may_be("unexpected", name)

    def may_lack(self, name: str) -> bool:
        """Whether the model says that a file need not have this tensor. One that is learned must be there."""
        is_learned = getattr(self._model.slots[name], "requires_grad", False)
        return not is_learned and self._may_be("missing", name)

    def forget_ties(self, names: Iterable[str]) -> None:
        """Tell the model of ties that were parted, so that it does not make them again."""
        for prefix, inside in self._by_declarer(names).items():
            for name in inside:
                del declared_ties(self._declaring[prefix])[name.removeprefix(prefix)]

    def _may_be(self, what: str, name: str) -> bool:
        prefix = self._declarer(name)
        return prefix is not None and may_be(self._declaring[prefix], what, name.removeprefix(prefix))

    def _declarer(self, name: str) -> str | None:
        return next((prefix for prefix in prefixes_of(name) if prefix in self._declaring), None)

    def _by_declarer(self, names: Iterable[str]) -> Mapping[str, list[str]]:
        groups = defaultdict(list)
        for name in names if self._declaring else ():
            if (prefix := self._declarer(name)) is not None:
                groups[prefix].append(name)
        return groups
