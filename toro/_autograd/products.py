"""Products with a Jacobian or a Hessian, which never build the matrix."""

from __future__ import annotations

from typing import Any

import torch

from toro._autograd.sharing import separate
from toro._autograd.torch_func import Function, Mode, on_plain, require_mode, run, scalar_valued
from toro._core.errors import ShapeError, blend, require_function
from toro._tensor.base import unwrap, wrap
from toro._tensor.trees import map_paths, sketch


def jvp(f: Function, primals: Any, tangents: Any, *, has_aux: bool = False) -> tuple[Any, ...]:
    """`f(*primals)` and its derivative along `tangents`, in forward mode, then `aux` with `has_aux`.

    `primals` is the tuple of `f`'s arguments, or its one argument. `tangents` has the same structure.

    >>> value, derivative = jvp(Tensor.sqr, Tensor([1.0, 2.0]), Tensor([1.0, 10.0]))
    >>> derivative.tolist()
    [2.0, 40.0]
    """
    require_function(f, "jvp")
    args, directions = _arguments("jvp", primals, tangents)

    def push(*points: Any) -> Any:
        return torch.func.jvp(on_plain(f, {}), points[:-1], points[-1], has_aux=has_aux)

    return wrap(run("jvp", push, (*args, directions), _all_of(args)))  # type: ignore[no-any-return]


def vjp(f: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`f(*primals)` and its pullback, then `aux` with `has_aux`.

    The pullback takes a gradient for the output, and returns a tuple with one for each primal.

    >>> value, pullback = vjp(Tensor.sqr, Tensor([1.0, 2.0]))
    >>> [gradient.tolist() for gradient in pullback(Tensor([1.0, 10.0]))]
    [[2.0, 40.0]]
    """
    require_function(f, "vjp")

    def record(*points: Any) -> Any:
        return torch.compiler.is_dynamo_compiling(), torch.func.vjp(on_plain(f, {}), *points, has_aux=has_aux)

    was_traced, (output, pull, *aux) = run("vjp", record, unwrap(primals), _all_of(primals))

    def pullback(cotangents: Any) -> Any:
        plain = _shaped_like(output, unwrap(cotangents), "vjp", "cotangents")
        # torch 2.10 compiles a backward pass to zeros unless it has traced the forward pass too.
        is_apart = torch.compiler.is_dynamo_compiling() and not was_traced
        return wrap(separate((torch.compiler.disable(run) if is_apart else run)("vjp", pull, (plain,), (0,))))

    return (wrap(output), pullback, *map(wrap, aux))


def hvp(f: Function, primals: Any, tangents: Any, *, mode: Mode = "reverse") -> Any:
    """The Hessian of the scalar `f` at `primals`, times `tangents`, in the structure of `primals`.

    The arguments are those of `jvp`, and `mode` is that of `hessian`.

    >>> hvp(lambda x: x.pow(3).sum(), Tensor([1.0, 2.0]), Tensor([1.0, 10.0])).tolist()
    [6.0, 120.0]
    """
    require_function(f, "hvp")
    require_mode(mode, "hvp")
    args, directions = _arguments("hvp", primals, tangents)
    gradient = torch.func.grad(scalar_valued(on_plain(f, {}), "hvp", False), _all_of(args))

    def multiply(*points: Any) -> Any:
        if mode == "forward":
            return torch.func.jvp(gradient, points[:-1], points[-1])[1]
        return torch.func.vjp(gradient, *points[:-1])[1](points[-1])

    product = separate(run("hvp", multiply, (*args, directions), _all_of(args)))
    return wrap(product if type(primals) is tuple else product[0])


def _all_of(args: tuple[Any, ...]) -> tuple[int, ...]:
    return tuple(range(len(args)))


def _arguments(operation: str, primals: Any, tangents: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The plain arguments and their plain tangents, as two tuples."""
    args = unwrap(primals)
    directions = _shaped_like(args, unwrap(tangents), operation, "tangents")
    return (args, directions) if type(args) is tuple else ((args,), (directions,))


def _shaped_like(model: Any, vectors: Any, operation: str, name: str) -> Any:
    """`vectors` in the very containers of `model`: torch also minds the order of a dict's keys."""
    if _is_alike(model, vectors):
        return vectors

    def checked(path: str, wanted: Any, given: Any) -> Any:
        if isinstance(wanted, torch.Tensor) and not (
            isinstance(given, torch.Tensor) and given.shape == wanted.shape
        ):
            raise blend(ShapeError, RuntimeError)(
                f"{operation}: {path} must be a tensor shaped like {sketch(wanted)}, not {sketch(given)}."
            )
        return given

    return map_paths(checked, operation, name, model, vectors)


def _is_alike(model: Any, vectors: Any) -> bool:
    """A quick yes for the usual trees, which spares building a path to each leaf."""
    kind = type(model)
    if kind is not type(vectors):
        return False
    if kind is dict and list(model) == list(vectors):
        return all(map(_is_alike, model.values(), vectors.values()))
    if kind is tuple and len(model) == len(vectors):
        return all(map(_is_alike, model, vectors))
    return kind is torch.Tensor and bool(model.shape == vectors.shape)
