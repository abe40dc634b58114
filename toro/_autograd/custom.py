"""Functions with a backward pass of the user's own."""

from __future__ import annotations

from typing import Any

import torch

from toro import _torch_private
from toro._autograd.bridge import Function, named_after, require_function
from toro._autograd.rules import Rule, Tensors, attach
from toro._autograd.trees import leaves, map_paths, sketch
from toro._errors import GradError, blend
from toro._explain import describe
from toro._tensor.base import unwrap, wrap
from toro._trees import replace


def custom_grad(forward: Function, backward: Function) -> Function:
    """`forward`, differentiated by `backward(grad, output, *inputs)`.

    `backward` returns the gradient of the one input, or a tuple with one for each input, where `None`
    stands for none. Keyword arguments are settings, and go to both functions.

    Only the positional inputs get gradients, so a tracked tensor that `forward` closes over raises
    `GradError`. So does forward mode.

    >>> softplus = custom_grad(lambda x: x.exp().log1p(), lambda grad, output, x: grad * x.sigmoid())
    >>> toro.grad(softplus)(Tensor(100.0))
    Tensor(1.)
    """
    require_function(forward, "custom_grad")
    require_function(backward, "custom_grad")
    name = getattr(forward, "__name__", "<lambda>")
    name = "custom_grad" if name == "<lambda>" else f"custom_grad({name})"

    def function(*args: Any, **kwargs: Any) -> Any:
        inputs = unwrap(args)
        settings = wrap(kwargs)
        output = _evaluate(name, lambda tree: unwrap(forward(*wrap(tree), **settings)), inputs)
        rule = _UsersRule(name, backward, settings, output, inputs)
        return wrap(_filled(output, attach(rule, _tensors(output), _tensors(inputs))))

    return named_after(forward, function)


class _UsersRule(Rule):
    saves = True

    def __init__(self, name: str, backward: Function, settings: dict[str, Any], output: Any, inputs: Any):
        self.name = name
        self.count = len(_tensors(output))
        self.function = backward
        self.settings = settings
        # Only the containers: torch keeps the tensors, and frees them after the backward pass.
        self.output = replace(output, torch.Tensor, lambda tensor: _Slot())
        self.inputs = replace(inputs, torch.Tensor, lambda tensor: _Slot())

    def backward(self, grads: Tensors, saved: Tensors) -> list[torch.Tensor | None]:
        output = _filled(self.output, saved[: self.count])
        inputs = _filled(self.inputs, saved[self.count :])
        # torch may hand one gradient's memory to several nodes, so `backward` gets a copy to write to.
        grad = _filled(self.output, tuple([grad.clone() for grad in grads]))
        returned = unwrap(self.function(wrap(grad), wrap(output), *wrap(inputs), **self.settings))
        gradients: list[torch.Tensor | None] = []
        for i, gradient in enumerate(self._one_for_each(returned, inputs)):
            gradients += self._checked(f"input {i}", inputs[i], gradient)
        return gradients

    def _one_for_each(self, returned: Any, inputs: tuple[Any, ...]) -> Any:
        if returned is None:
            raise _refusal(self.name, "backward returned nothing. It must return the inputs' gradients.")
        is_sequence = isinstance(returned, (tuple, list))
        if len(inputs) == 1 and not (is_sequence and _is_enclosed(returned, inputs[0])):
            return (returned,)
        count = len(returned) if is_sequence else 1
        if count != len(inputs):
            raise _refusal(
                self.name,
                f"backward returned {_plural(count, 'gradient')} for {_plural(len(inputs), 'input')}."
                " Return one for each input, and None for an input that has none.",
            )
        return returned

    def _checked(self, path: str, tree: Any, gradient: Any) -> list[torch.Tensor | None]:
        """The gradient of each tensor in one input. torch would sum a gradient that is too large."""
        if gradient is None:
            return [None] * len(_tensors(tree))
        found: list[torch.Tensor | None] = []

        def check(where: str, leaf: Any, given: Any) -> None:
            is_tensor = isinstance(leaf, torch.Tensor)
            fits = is_tensor and isinstance(given, torch.Tensor) and given.shape == leaf.shape
            if given is not None and not fits:
                cure = "The shapes must be equal." if is_tensor else "Return None for it."
                raise _refusal(
                    self.name,
                    f"backward returned {sketch(given)} as the gradient of {where}, which is {sketch(leaf)}."
                    f" {cure}",
                )
            if is_tensor:
                found.append(given)

        map_paths(check, f"{self.name}: backward's result", path, tree, gradient, mismatch=GradError)
        return found


class _Slot:
    """Where a tensor stands in a tree."""


def _evaluate(name: str, forward: Function, inputs: tuple[Any, ...]) -> Any:
    """The output of `forward` on untracked inputs, so that it is tracked only if something else is."""
    untracked = replace(inputs, torch.Tensor, lambda tensor: tensor.detach())
    versions = _versions(untracked)
    try:
        output = forward(untracked)
    except RuntimeError as error:
        if "data pointer" not in str(error) or not _torch_private.in_transform():
            raise
        output = _below_transforms(forward, untracked)
    if _versions(untracked) != versions:
        raise _refusal(
            name, "forward changed an input in place, unseen by autograd. Change a .clone() of it."
        )
    values = _tensors(output)
    if not values:
        raise _refusal(name, f"forward must return a tensor, or a container of them, not {sketch(output)}.")
    for value in values:
        if torch.is_grad_enabled() and _is_tracked(value):
            raise _refusal(
                name,
                f"forward computes {describe(value)} from a tracked tensor that is not one of its positional"
                " inputs, and that would get no gradient. Pass it as an input, or use its .detach().",
            )
    return output


def _below_transforms(forward: Function, inputs: tuple[Any, ...]) -> Any:
    """Run a `forward` that reads memory, as numpy does. Inside a transform only a Function may."""
    outputs = []

    class Plain(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(*tensors: torch.Tensor) -> Tensors:
            outputs.append(forward(_filled(inputs, tensors)))
            return tuple(_tensors(outputs[0]))

        @staticmethod
        def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
            """The inputs are untracked, so there is nothing to keep."""

    values = Plain.apply(*_tensors(inputs))
    return _filled(outputs[0], values)


def _is_tracked(tensor: torch.Tensor) -> bool:
    # Each transform wraps a tensor once more, and each wrapper knows only of its own tracking.
    while not tensor.requires_grad:
        if torch.compiler.is_dynamo_compiling():
            return False
        inner = torch.func.debug_unwrap(tensor, recurse=False)
        if inner is tensor:
            return False
        tensor = inner
    return True


def _versions(tree: Any) -> list[int]:
    if torch.compiler.is_dynamo_compiling():
        return []
    return [_torch_private.version(torch.func.debug_unwrap(tensor)) for tensor in _tensors(tree)]


def _is_enclosed(returned: Any, only_input: Any) -> bool:
    """Whether the sequence `returned` holds the gradient of the only input, instead of being it."""
    if not isinstance(only_input, (tuple, list)):
        return True
    return len(returned) == 1 and len(only_input) != 1


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for _, leaf in leaves(tree) if isinstance(leaf, torch.Tensor)]


def _filled(tree: Any, tensors: Tensors) -> Any:
    """`tree` with `tensors`, in order, in place of its tensors or slots."""
    remaining = iter(tensors)

    def fill(path: str, leaf: Any) -> Any:
        return next(remaining) if isinstance(leaf, (torch.Tensor, _Slot)) else leaf

    return map_paths(fill, "custom_grad", "", tree)


def _plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _refusal(name: str, message: str) -> GradError:
    return blend(GradError, RuntimeError)(f"{name}: {message}")
