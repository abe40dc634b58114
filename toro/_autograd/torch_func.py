"""What all transforms share: the passage between Tensors and torch.func, and the errors on the way."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch

from toro._compat.compiler import never_compiled_alone
from toro._compat.registries import pytree
from toro._core.errors import DTypeError, GradError, ToroError, blend
from toro._core.trees import replace
from toro._explain import describe, explain
from toro._explain.failure import is_foreign
from toro._tensor.base import unwrap, wrap
from toro._tensor.trees import sketch

Function = Callable[..., Any]
Mode = Literal["reverse", "forward"]


def on_plain(f: Function, kwargs: dict[str, Any]) -> Function:
    """`f` as torch.func must call it: plain tensors in and out."""
    options = wrap(kwargs) if kwargs else kwargs

    def plain(*args: Any) -> Any:
        return unwrap(f(*wrap(args), **options))

    return plain


def scalar_valued(f: Function, operation: str, has_aux: bool) -> Function:
    """The plain function `f`, refusing any result that has no gradient."""

    def checked(*args: Any) -> Any:
        result = f(*args)
        if has_aux and not (isinstance(result, tuple) and len(result) == 2):
            raise blend(GradError, RuntimeError)(
                f"{operation}: with has_aux=True, the function must return (loss, aux), not {sketch(result)}."
            )
        loss = result[0] if has_aux else result
        # torch answers an integer loss with zeros.
        if not isinstance(loss, torch.Tensor) or loss.dim() != 0 or not loss.is_floating_point():
            raise blend(GradError, RuntimeError)(
                f"{operation}: the function must return one real floating-point number as a 0-d tensor,"
                f" not {sketch(loss)}.{_cure(loss, has_aux)}"
            )
        return result

    return checked


def _cure(loss: Any, has_aux: bool) -> str:
    if isinstance(loss, torch.Tensor) and loss.dim() != 0:
        return " Reduce it with .sum(), or use toro.jacobian."
    if isinstance(loss, tuple) and len(loss) == 2 and not has_aux:
        return " To return (loss, aux), pass has_aux=True."
    return ""


def named_after(f: Function, transformed: Function) -> Function:
    """`transformed`, with the name, the docstring and the signature of `f`."""
    if torch.compiler.is_compiling():
        return transformed
    # A compiled function's attributes would make torch.compile take `transformed` for `f` itself.
    return functools.update_wrapper(transformed, f, updated=())


def require_mode(mode: str, operation: str) -> None:
    if mode not in ("reverse", "forward"):
        raise blend(ToroError, ValueError)(f"{operation}: mode is 'reverse' or 'forward', not {mode!r}.")


def is_differentiable(value: Any) -> bool:
    """Whether `value` is a torch tensor of a dtype that has gradients."""
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def is_tracked(tensor: torch.Tensor) -> bool:
    """Whether autograd or any transform in reverse mode would record an operation on `tensor`."""
    if not torch.is_grad_enabled():
        return False
    # Each transform wraps a tensor once more, and each wrapper knows only of its own tracking.
    while not tensor.requires_grad:
        if torch.compiler.is_dynamo_compiling():
            return False
        inner = torch.func.debug_unwrap(tensor, recurse=False)
        if inner is tensor:
            return False
        tensor = inner
    return True


# After a graph break, torch 2.10 would compile the backward pass apart from the forward pass, and get zeros.
@never_compiled_alone
def run(operation: str, f: Function, args: tuple[Any, ...], varied: Iterable[Any] = ()) -> Any:
    """`f(*args)`, where `f` calls torch.func to differentiate along the arguments numbered `varied`."""
    try:
        if not varied or torch.compiler.is_dynamo_compiling() or not torch.is_inference_mode_enabled():
            return f(*args)
        # In inference mode, older releases of torch.func answer with zeros.
        with torch.inference_mode(False), torch.no_grad():
            return f(*replace(args, torch.Tensor, _ordinary))
    except Exception as error:
        raise _failure(error, operation, args, varied)  # noqa: B904


def _ordinary(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone() if torch.func.debug_unwrap(tensor).is_inference() else tensor


def _failure(error: Exception, operation: str, args: tuple[Any, ...], varied: Iterable[Any]) -> Exception:
    if is_foreign(error):
        return error
    for i in varied:
        if isinstance(i, int) and -len(args) <= i < len(args):
            for keys, leaf in pytree.tree_flatten_with_path(args[i])[0]:
                if not is_differentiable(leaf):
                    return _not_differentiable(error, f"{operation}: argument {i}{pytree.keystr(keys)}", leaf)
    if kind := re.match(r"Expected tensors, got unsupported type <class '(.*)'>", str(error)):
        explained = blend(GradError, RuntimeError)(
            f"{operation}: the function's result, aux included, may hold only tensors, in tuples, lists"
            f" and dicts. It holds a value of type {kind[1]}."
        )
        explained.__cause__ = error
        return explained
    return explain(error, operation, pytree.tree_leaves(args), name=operation)


def _not_differentiable(error: Exception, subject: str, leaf: Any) -> Exception:
    explained: Exception
    if isinstance(leaf, torch.Tensor):
        explained = blend(DTypeError, RuntimeError)(
            f"{subject} is {describe(leaf)}, and only floating-point and complex tensors have gradients."
            " Convert it with .float(), or choose another argument."
        )
    else:
        cure = " Use toro.functional(module)." if isinstance(leaf, torch.nn.Module) else ""
        explained = blend(GradError, ValueError, TypeError)(
            f"{subject} is {sketch(leaf)}, not a tensor or a tuple, list or dict of tensors.{cure}"
        )
    explained.__cause__ = error
    return explained
