"""Trying one operation on stand-ins for its operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from toro._compat.autograd import version
from toro._compat.fake_tensors import Sandbox
from toro._compile.symbolic.arguments import Arguments, Slot
from toro._compile.symbolic.steps import Number, Spec
from toro._core.memory import memory_of
from toro._core.operations import name_of

# These are tried on real tensors of ones. Their shapes do not depend on values, but their fake kernels are
# missing, read values all the same, or take seconds to step through a sequence.
_TRIED_FOR_REAL = frozenset(
    """cov corrcoef istft ctc_loss gaussian_nll_loss histogram geqrf quantile nanquantile
    lstm gru rnn_tanh rnn_relu""".split()  # noqa: SIM905
)


class Operation(NamedTuple):
    function: Callable[..., Any]
    arguments: Arguments
    operands: Sequence[Spec | Number]

    @property
    def name(self) -> str:
        return name_of(self.function)

    @property
    def is_tried_for_real(self) -> bool:
        return self.name in _TRIED_FOR_REAL

    def unknowns(self) -> list[Any]:
        """The formulas of the operands' unknown sizes, each once."""
        sizes = [size for x in self.operands for size in (x.sizes if type(x) is Spec else x)]
        return list(dict.fromkeys(size for size in sizes if size is not None and type(size) is not int))

    def stand_ins(self, size: Callable[[Any], Any], make: Callable[..., torch.Tensor]) -> list[Any]:
        """Something to try the function on. `size` turns each formula into a size, and `make` is a factory."""
        return [
            make([size(formula) for formula in x.sizes], dtype=x.dtype, device=x.device)
            if isinstance(x, Spec)
            else (1.0 if x.formula is None else size(x.formula))
            for x in self.operands
        ]

    def call(self, stand_ins: Sequence[Any]) -> Any:
        args, kwargs = self.arguments.filled(stand_ins)
        if self.name in ("index", "index_put_") and self.function.__name__.startswith("__"):
            args = (args[0], self._without_lone_positions(self.arguments.args[1], args[1]), *args[2:])
        # Given an axis that counts from the end, these fake kernels answer with a wrong rank.
        if self.name in ("unique", "unique_consecutive") and -args[0].dim() <= (kwargs.get("dim") or 0) < 0:
            kwargs["dim"] += args[0].dim()
        return self.function(*args, **kwargs)

    def target(self) -> list[int]:
        """The operands that the call names as the place for its result."""
        args, kwargs = self.arguments
        named = kwargs.get("out", args[0] if args and self.name.endswith("_") else None)
        items = named if isinstance(named, (tuple, list)) else [named]
        return [item.number for item in items if type(item) is Slot]

    def _without_lone_positions(self, written: Any, index: Any) -> Any:
        """torch reads the value of a 0-d index or of a size, though any value gives the same shape."""
        if isinstance(index, tuple):
            return tuple(map(self._without_lone_positions, written, index))
        if type(written) is Slot and type(self.operands[written.number]) is Number:
            return 0
        is_position = isinstance(index, torch.Tensor) and index.dtype in (torch.int64, torch.int32)
        return 0 if is_position and not index.dim() else index


class Result(NamedTuple):
    spec: Spec
    # The operand whose memory this shares, and whether it is that very tensor.
    shares: int | None
    is_operand: bool


class Outcome(NamedTuple):
    """What an operation does."""

    # The class of the sequence that it returns, if it returns one.
    container: Any
    # `None` for a result that is `None`, and `False` for any other that is not a dense tensor.
    results: list[Any]
    # What the operands that it changes in place are afterwards.
    changed: dict[int, Spec]

    def specs(self) -> list[Spec]:
        return [*(result.spec for result in self.results if result), *self.changed.values()]

    def with_sizes(self, sizes: Sequence[Any]) -> Outcome:
        """This outcome with other sizes, which are given in the order of `specs`."""
        remaining = iter(sizes)

        def resized(spec: Spec) -> Spec:
            return spec._replace(sizes=tuple([next(remaining) for _ in spec.sizes]))

        results = [result and result._replace(spec=resized(result.spec)) for result in self.results]
        return Outcome(self.container, results, {i: resized(spec) for i, spec in self.changed.items()})

    def sizes(self) -> list[Any]:
        return [size for spec in self.specs() for size in spec.sizes]


class SizeWasFixed(Exception):
    """The operation works, but only for one value of an unknown size."""


def trial(operation: Operation, values: dict[Any, int] | None = None) -> Outcome:
    """Run `operation` on stand-ins, whose unknown sizes have no value, or else these `values`."""
    sandbox = Sandbox()

    def spec(fake: torch.Tensor) -> Spec:
        return Spec(tuple(map(sandbox.formula, fake.shape)), fake.dtype, fake.device)

    def result(item: Any) -> Any:
        if not isinstance(item, torch.Tensor) or item.layout != torch.strided or item.is_nested:
            return None if item is None else False
        shares = next((i for i, fake in tensors.items() if memory_of(fake) is memory_of(item)), None)
        return Result(spec(item), shares, shares is not None and item is tensors[shares])

    with sandbox.entered(operation.is_tried_for_real):
        size = sandbox.size if values is None else lambda formula: values.get(formula, formula)
        fakes = operation.stand_ins(size, torch.ones if operation.is_tried_for_real else torch.empty)
        tensors = {i: fake for i, fake in enumerate(fakes) if isinstance(fake, torch.Tensor)}
        before = {i: version(fake) for i, fake in tensors.items()}
        returned = operation.call(fakes)
        if sandbox.has_fixed_a_size():
            raise SizeWasFixed
        if sandbox.has_a_contradiction():
            raise RuntimeError("the sizes cannot fit")
        changed = {i for i, fake in tensors.items() if version(fake) != before[i]}.union(operation.target())
        container = type(returned) if isinstance(returned, (tuple, list)) else None
        results = [result(item) for item in (returned if container else [returned])]
        return Outcome(container, results, {i: spec(tensors[i]) for i in sorted(changed)})
