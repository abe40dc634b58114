"""Transforms that take a function and return a function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import torch

from toro._autograd.sharing import separate
from toro._autograd.torch_func import Function, Mode, named_after, on_plain, require_mode, run, scalar_valued
from toro._core.errors import ToroError, blend, require_function
from toro._tensor.base import unwrap, wrap
from toro._tensor.trees import sketch

Argnums = int | Sequence[int]
Randomness = Literal["error", "different", "same"]


def grad(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """The function that gives the gradient of the scalar `f`, in the structure of argument `argnums`.

    Several `argnums` give a tuple of gradients. With `has_aux`, `f` returns `(loss, aux)` and the
    result is `(gradient, aux)`.

    >>> grad(lambda x: x.pow(3).sum())(Tensor([1.0, 2.0])).tolist()
    [3.0, 12.0]
    """
    numbers = _numbers(argnums, "grad")

    def transform(plain: Function) -> Function:
        return torch.func.grad(scalar_valued(plain, "grad", has_aux), numbers, has_aux)

    return _lift("grad", f, transform, numbers)


def value_and_grad(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """`grad`, giving `(loss, gradient)` from one pass, or `((loss, aux), gradient)` with `has_aux`."""
    numbers = _numbers(argnums, "value_and_grad")

    def transform(plain: Function) -> Function:
        both = torch.func.grad_and_value(scalar_valued(plain, "value_and_grad", has_aux), numbers, has_aux)
        return lambda *args: both(*args)[::-1]

    return _lift("value_and_grad", f, transform, numbers)


def jacobian(
    f: Function,
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    mode: Mode = "reverse",
    chunk_size: int | None = None,
) -> Function:
    """The function that gives the Jacobian of `f`, of shape `output.shape + input.shape`.

    Reverse mode costs a pass for each output element, and `mode="forward"` one for each input element.
    `chunk_size` bounds memory in reverse mode, by computing that many rows at a time.

    >>> jacobian(lambda x: x * x.sum())(Tensor([1.0, 2.0])).tolist()
    [[4.0, 1.0], [2.0, 5.0]]
    """
    numbers = _numbers(argnums, "jacobian")
    differentiate = _jacobian_in(mode, "jacobian", numbers, has_aux, chunk_size)
    return _lift("jacobian", f, differentiate, numbers)


def hessian(
    f: Function,
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    mode: Mode = "reverse",
    chunk_size: int | None = None,
) -> Function:
    """The function that gives the second derivatives of `f`: the Jacobian of its Jacobian.

    `mode` and `chunk_size` are those of the outer `jacobian`. The inner one is in reverse mode, so
    `mode="forward"` is `torch.func.hessian`.

    >>> hessian(lambda x: x.prod())(Tensor([3.0, 5.0])).tolist()
    [[0.0, 1.0], [1.0, 0.0]]
    """
    numbers = _numbers(argnums, "hessian")
    inner = _jacobian_in("reverse", "hessian", numbers, has_aux, None)
    outer = _jacobian_in(mode, "hessian", numbers, has_aux, chunk_size)
    return _lift("hessian", f, lambda plain: outer(inner(plain)), numbers)


def vmap(
    f: Function,
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: Randomness = "error",
    *,
    chunk_size: int | None = None,
) -> Function:
    """The function that maps `f` over an axis of its arguments, without a Python loop.

    `in_dims` names that axis, for all arguments or in a tuple with an entry for each; `None` shares
    an argument whole, as keyword arguments always are. `out_dims` places the axis in the results.

    >>> vmap(Tensor.dot, in_dims=(0, None))(Tensor.eye(2), Tensor([3.0, 4.0])).tolist()
    [3.0, 4.0]
    """
    _require_chunk_size(chunk_size, "vmap")
    dims = tuple(in_dims) if isinstance(in_dims, list) else in_dims

    def transform(plain: Function) -> Function:
        # torch's messages name the function.
        return torch.func.vmap(named_after(f, plain), dims, out_dims, randomness, chunk_size=chunk_size)

    return _lift("vmap", f, transform, ())


def per_sample_grad(
    loss_fn: Function,
    has_aux: bool = False,
    *,
    randomness: Randomness = "different",
    chunk_size: int | None = None,
) -> Function:
    """The function of `(params, *batch)` that gives each sample's own gradient, stacked along axis 0.

    `loss_fn(params, *sample)` sees one sample, without the batch axis. Each sample draws its own
    random numbers, as it would in a loop.

    >>> per_sample_grad(lambda w, x: w.dot(x))(Tensor.zeros(2), Tensor([[1.0, 2.0], [3.0, 4.0]])).tolist()
    [[1.0, 2.0], [3.0, 4.0]]
    """
    _require_chunk_size(chunk_size, "per_sample_grad")

    def transform(plain: Function) -> Function:
        one = torch.func.grad(scalar_valued(plain, "per_sample_grad", has_aux), has_aux=has_aux)

        def each(*args: Any) -> Any:
            if len(args) < 2:
                raise blend(ToroError, TypeError)(
                    "per_sample_grad: give the parameters and then the batch, as positional arguments."
                )
            params = args[0]

            def sample_grad(*sample: Any) -> Any:
                return one(params, *sample)

            return torch.func.vmap(sample_grad, randomness=randomness, chunk_size=chunk_size)(*args[1:])

        return each

    return _lift("per_sample_grad", loss_fn, transform, 0)


def _lift(operation: str, f: Function, transform: Function, varied: int | tuple[int, ...]) -> Function:
    """Apply a transform of plain functions to `f`, a function of Tensors."""
    require_function(f, operation)
    numbers = varied if isinstance(varied, tuple) else (varied,)

    def transformed(*args: Any, **kwargs: Any) -> Any:
        result = run(operation, transform(on_plain(f, kwargs)), unwrap(args), numbers)
        return wrap(separate(result) if numbers else result)

    return named_after(f, transformed)


def _jacobian_in(
    mode: Mode, operation: str, argnums: int | tuple[int, ...], has_aux: bool, chunk_size: int | None
) -> Function:
    require_mode(mode, operation)
    _require_chunk_size(chunk_size, operation)
    if mode == "reverse":
        return lambda plain: torch.func.jacrev(plain, argnums, has_aux=has_aux, chunk_size=chunk_size)
    if chunk_size is not None:
        raise blend(ToroError, ValueError)(f"{operation}: chunk_size needs mode='reverse'.")
    # All columns must belong to one draw, as all rows do in reverse mode.
    return lambda plain: torch.func.jacfwd(plain, argnums, has_aux, randomness="same")


def _numbers(argnums: Argnums, operation: str) -> int | tuple[int, ...]:
    numbers = tuple(argnums) if isinstance(argnums, (list, tuple, range)) else (argnums,)
    # A tensor here is an argument of `f`, and a bool is `has_aux`.
    if not numbers or any(type(number) is not int for number in numbers):
        raise blend(ToroError, TypeError)(
            f"{operation}: argnums is the position of an argument, or several, not {sketch(argnums)}."
            f" The arguments go to the function that this returns: toro.{operation}(f)(x)."
        )
    return argnums if isinstance(argnums, int) else tuple(argnums)


def _require_chunk_size(chunk_size: int | None, operation: str) -> None:
    if chunk_size is not None and (not isinstance(chunk_size, int) or chunk_size < 1):
        raise blend(ToroError, ValueError)(
            f"{operation}: chunk_size is a positive integer or None, not {chunk_size!r}."
        )
