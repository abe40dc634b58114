"""A module as a function of its parameters."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from typing import Any

import torch

from toro._autograd.torch_func import Function
from toro._compat.autograd import in_transform
from toro._core.errors import ToroError, blend
from toro._tensor.base import unwrap, wrap, wrap_one
from toro._tensor.hidden_tensors import refuse_hidden_tensors
from toro._tensor.tensor import Tensor
from toro._tensor.trees import sketch

_applying = ContextVar("applying", default=False)
_RECOMPUTED = (
    "apply: the module uses torch.utils.checkpoint or other saved-tensor hooks. A checkpoint would recompute"
    " with the module's own parameters, and give wrong gradients. Checkpoint around apply instead."
)


def functional(module: torch.nn.Module) -> tuple[Function, dict[str, Tensor]]:
    """`(apply, params)`, where `apply(params, *args, **kwargs)` runs `module` with those parameters.

    `params` holds the trainable parameters by name. Like a `state_dict`, they are untracked and share
    the module's memory. Frozen parameters and buffers stay in the module, unless you add them to the
    dict. As with `through`, the module sees plain torch tensors.

    >>> apply, params = functional(torch.nn.Linear(2, 1))
    >>> toro.grad(lambda p: apply(p, Tensor([3.0, 4.0])).sum())(params)["weight"].tolist()
    [[3.0, 4.0]]
    """
    if not isinstance(module, torch.nn.Module):
        raise blend(ToroError, TypeError)(f"functional: expected an nn.Module, not {sketch(module)}.")
    refuse_hidden_tensors(module, "functional")
    trainable = {}
    for name, parameter in module.named_parameters():
        if isinstance(parameter, torch.nn.parameter.UninitializedParameter):
            raise blend(ToroError, ValueError)(
                f"functional: {name} is lazy and has no shape yet. Call the module once first."
            )
        if parameter.requires_grad:
            trainable[name] = wrap_one(parameter.detach())
    required = list(trainable)
    known = {name for name, _ in [*module.named_parameters(), *module.named_buffers()]}

    def apply(params: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run the module with `params` in place of its own."""
        if not isinstance(params, Mapping):
            raise blend(ToroError, TypeError)(
                f"apply: the first argument is the dict of parameters, not {sketch(params)}."
            )
        # torch would pass over a misspelt name, whose gradient is then zero, and use the module's own.
        if not known.issuperset(params) or any(name not in params for name in required):
            problems = [f"{name!r} is unknown" for name in params if name not in known]
            problems += [f"{name!r} is missing" for name in required if name not in params]
            raise blend(ToroError, ValueError)(
                f"apply: the parameters do not fit {type(module).__name__}: {', '.join(problems)}."
            )
        plain = {name: unwrap(value) for name, value in params.items()}
        return wrap(_call(module, plain, unwrap(args), unwrap(kwargs) if kwargs else kwargs))

    return apply, trainable


def is_applying() -> bool:
    """Whether, on this thread, a module is running on parameters that are not its own."""
    return not torch.compiler.is_dynamo_compiling() and _applying.get()


def _call(
    module: torch.nn.Module, params: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if torch.compiler.is_dynamo_compiling() or in_transform() or not torch.is_grad_enabled():
        return torch.func.functional_call(module, params, args, kwargs)
    with ExitStack() as stack:
        stack.callback(_applying.reset, _applying.set(True))
        # This refuses where hooks are in force already, as in a checkpoint around `apply`.
        with suppress(RuntimeError):
            stack.enter_context(torch.autograd.graph.disable_saved_tensors_hooks(_RECOMPUTED))
        return torch.func.functional_call(module, params, args, kwargs)
