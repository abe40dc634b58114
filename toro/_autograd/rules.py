"""Attaching a backward rule to values that have been computed already."""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd import forward_ad

from toro import _torch_private
from toro._errors import GradError, blend

Tensors = tuple[torch.Tensor, ...]


class Rule:
    """How gradients pass from `count` outputs back to the inputs."""

    name: str
    count = 1
    # Whether `backward` reads the outputs and inputs, which must then be kept until it runs.
    saves = False
    # Whether `backward` has effects, which a compiled graph would not repeat.
    has_effects = False

    def backward(self, grads: Tensors, saved: Tensors) -> list[torch.Tensor | None]:
        """A gradient for each input. `saved` holds the outputs and then the inputs."""
        raise NotImplementedError


def attach(rule: Rule, values: list[torch.Tensor], inputs: list[torch.Tensor]) -> Tensors:
    """Copies of the untracked `values`, whose gradients reach `inputs` by way of `rule`."""
    if not torch.compiler.is_dynamo_compiling():
        return _attach_eagerly(rule, values, inputs)
    if rule.has_effects or _torch_private.in_transform() or any(_has_tangent(x) for x in inputs):
        # Inside a transform or in forward mode, torch.compile drops a Function's backward and gives zeros.
        reason = f"{rule.name} cannot be compiled here, and runs eagerly unless fullgraph=True."
        return torch.compiler.disable(_attach_eagerly, reason=reason)(rule, values, inputs)  # type: ignore[no-any-return]
    return _Attach.apply(rule, *values, *inputs)  # type: ignore[no-any-return]


def _attach_eagerly(rule: Rule, values: list[torch.Tensor], inputs: list[torch.Tensor]) -> Tensors:
    return CustomGrad.apply(rule, *values, *inputs)  # type: ignore[no-any-return]


def _has_tangent(tensor: torch.Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None


class _Attach(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(rule: Rule, *tensors: torch.Tensor) -> Tensors:
        # A value may share an input's memory, which a later write to the output must not change.
        return tuple([value.clone() for value in tensors[: rule.count]])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        rule = ctx.toro_rule = inputs[0]
        if rule.saves:
            ctx.save_for_backward(*output, *inputs[1 + rule.count :])

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        rule = ctx.toro_rule
        return (None, *[None] * rule.count, *rule.backward(grads, ctx.saved_tensors if rule.saves else ()))


class CustomGrad(_Attach):
    """`_Attach` with an error for forward mode. torch.compile refuses any Function that has a `jvp`."""

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise blend(GradError, NotImplementedError)(
            f"{ctx.toro_rule.name} defines only a backward pass, so it cannot run in forward mode."
            " Use vjp, or mode='reverse'."
        )
