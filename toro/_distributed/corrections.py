"""The calls for which torch gives a distributed tensor another result than it would give the whole."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from toro._compat.autograd import version
from toro._distributed.parts import is_distributed, is_gathered_copy, is_member, is_one_block, lost_write

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

_Fn = Callable[..., Any]

_DRAW = re.compile(
    r"(bernoulli|cauchy|exponential|geometric|gumbel_softmax|(log_)?normal|multinomial|poisson|rand\w*_like|random"
    r"|rrelu|uniform|\w*dropout\w*)_?"
)
_LOSS = re.compile("_loss$|cross_entropy|kl_div")
# Their means are no plain mean of their terms, and torch takes them in separate steps.
_OWN_MEANS = ("ctc_loss", "linear_cross_entropy")


def corrected(fn: _Fn, tensor: object) -> _Fn:
    """What to call in place of `fn`, if `tensor` is its first argument. Mostly that is `fn` itself."""
    if not is_distributed(tensor) or not is_member(tensor):
        return fn
    name, call = getattr(fn, "__name__", ""), fn
    # On a GPU, torch gives each rank its own stretch of one stream of numbers.
    if tensor.is_cpu and _DRAW.fullmatch(name):
        call = functools.partial(torch.compiler.disable(_draw_for_the_whole), fn)
    elif _LOSS.search(name) and name not in _OWN_MEANS and fn is getattr(F, name, None):
        call = functools.partial(_loss_of_the_whole, fn)
    return functools.partial(_without_writing, call) if is_gathered_copy(tensor) else call


def _without_writing(fn: _Fn, tensor: DTensor, *args: Any, **kwargs: Any) -> Any:
    before = version(tensor)
    result = fn(tensor, *args, **kwargs)
    if version(tensor) != before:
        raise lost_write(tensor)
    return result


def _loss_of_the_whole(fn: _Fn, tensor: DTensor, *args: Any, **kwargs: Any) -> Any:
    """torch averages the ranks' means, which is wrong unless each rank has terms of the same total weight."""
    given = _by_name(fn, tensor, *args, **kwargs)
    target, weight = given.get("target"), given.get("weight")
    if given["reduction"] != "mean" or (fn in (F.mse_loss, F.l1_loss) and weight is not None):
        return fn(**given)
    if fn not in (F.cross_entropy, F.nll_loss) or given["target"].is_floating_point():
        return fn(**given | {"reduction": "none"}).mean()
    if not is_distributed(target):  # under `loss_parallel`, every rank has all the targets
        return fn(**given)
    total = fn(**given | {"reduction": "sum"})
    counts = target != given["ignore_index"]
    weights = counts if weight is None else weight[(target * counts).long()] * counts
    return (total / weights.sum()).to(total.dtype)


def _by_name(fn: _Fn, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    bound = inspect.signature(fn).bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


def _draw_for_the_whole(fn: _Fn, tensor: DTensor, *args: Any, **kwargs: Any) -> Any:
    """Every rank draws for the whole tensor, from the first rank's generator, and keeps its part.

    Left to torch, ranks with one seed would repeat each other's numbers, and with different seeds the copies
    of a replicated tensor would drift apart.
    """
    from torch.distributed.tensor import DTensor, Replicate

    if "dropout" in fn.__name__ and not _by_name(fn, tensor, *args, **kwargs)["training"]:
        return fn(tensor, *args, **kwargs)
    mesh, whole = tensor.device_mesh, tensor.full_tensor().clone()
    args = tuple(arg.full_tensor() if is_distributed(arg) else arg for arg in args)
    given = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Generator)]
    generator = given[0] if given else torch.default_generator
    own, first = generator.get_state(), generator.get_state()
    for group in mesh.get_all_groups():
        dist.broadcast(first, dist.get_global_rank(group, 0), group)
    generator.set_state(first)
    try:
        drawn = fn(whole, *args, **kwargs)
    finally:
        if not torch.equal(own, first):
            generator.set_state(own)
    kept = [Replicate() if p.is_partial() or not is_one_block(tensor) else p for p in tensor.placements]
    result = DTensor.from_local(drawn, mesh, [Replicate()] * mesh.ndim).redistribute(placements=kept)
    return tensor.copy_(result) if drawn is whole else result
