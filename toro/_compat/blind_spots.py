"""Everything that toro knows of torch's and einops' private parts: names to import, and frames to spot."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, Final, TypeVar

import torch
from einops._backends import TorchBackend as EinopsTorchBackend
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.data._utils.collate import default_collate_fn_map

from toro._compat.callers import callee, loaded_so_far, module_of

__all__ = ["EinopsTorchBackend", "default_collate_fn_map", "pytree"]

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Object = TypeVar("_Object")

# From torch 2.14, `Function.apply` is written in C, and leaves no frame of its own.
APPLY_IS_NATIVE: Final = inspect.isbuiltin(torch.autograd.Function.apply)

# The places where torch asks `isinstance(x, torch.Tensor)` and, on a no, carries on wrongly
# or fails without saying why.
BLIND_SPOTS: Final = {
    ("torch.autograd.function", "apply"): "Function.apply",
    ("torch._functorch.autograd_function", "custom_function_call_grad"): "Function.apply",
    ("torch.nn.utils.clip_grad", "clip_grad_norm_"): "clipping",
    ("torch.nn.utils.clip_grad", "clip_grad_value_"): "clipping",
    ("torch.nn.utils.clip_grad", "_clip_grads_with_norm_"): "clipping",
    ("torch.utils._foreach_utils", "_group_tensors_by_device_and_dtype"): "a list of parameters",
    ("torch.utils.hooks", "_apply_on_tensors"): "backward hooks",
    ("torch.nn.modules.container", "__setitem__"): "parameter container",
    ("torch.nn.parallel.scatter_gather", "scatter_map"): "DataParallel",
    ("torch.nn.parallel.distributed", "_find_tensors"): "DistributedDataParallel",
    ("torch.amp.grad_scaler", "scale"): "GradScaler",
    ("torch.optim.optimizer", "_cast"): "optimizer state",
    ("torch.nn.functional", "_none_or_dtype"): "attention mask",
    ("torch.utils.checkpoint", "save_inputs"): "checkpoint saves",
    ("torch.utils.checkpoint", "get_inputs"): "checkpoint restores",
}
_SPOT_MODULES: Final = frozenset(module for module, _ in BLIND_SPOTS)


def blind_spot(frame: FrameType) -> tuple[str, FrameType] | None:
    """The blind spot that `frame` is in, if any, and the frame that holds its variables."""
    module = module_of(frame)
    if module in _SPOT_MODULES:
        # Before Python 3.12, a comprehension has a frame of its own.
        if frame.f_code.co_name == "<listcomp>" and frame.f_back is not None:
            frame = frame.f_back
        if spot := BLIND_SPOTS.get((module, frame.f_code.co_name)):
            return spot, frame
    if APPLY_IS_NATIVE and torch.is_grad_enabled() and _calls_native_apply(frame):
        return "Function.apply", frame
    return None


def _calls_native_apply(frame: FrameType) -> bool:
    compiler = sys.modules.get("torch._dynamo.utils")
    if compiler and frame.f_code in getattr(compiler, "orig_code_map", ()):
        # At a graph break the compiler shuffles the stack past telling, but it loads little besides the callee.
        return any(name == "apply" or _is_native_apply(value) for name, value in loaded_so_far(frame))
    function, name = callee(frame)
    return name == "apply" if function is None else _is_native_apply(function)


def _is_native_apply(function: Any) -> bool:
    while type(function) in (functools.partial, staticmethod):
        function = function.func if type(function) is functools.partial else function.__func__
    kind = type(function).__name__
    return kind in ("builtin_function_or_method", "classmethod_descriptor") and function.__name__ == "apply"


def apply_arguments(frame: FrameType) -> Sequence[Any] | None:
    """The arguments of the `Function.apply` that `frame` is in, or `None` where they cannot be seen."""
    if APPLY_IS_NATIVE or frame.f_code.co_name != "apply":
        return None
    # Up to torch 2.10, checkpointing holds its inputs in a Function that no gradient passes through.
    return () if frame.f_locals["cls"].__name__ == "_NoopSaveInputs" else frame.f_locals["args"]


def _new_in_python(cls: type[_Object]) -> _Object:
    return object.__new__(cls)


# `object.__new__` under a name of its own is the quickest way to an instance, but older compilers follow
# it only when it is spelt out.
new: Final = object.__new__ if torch.__version__ >= "2.13" else _new_in_python


def never_compiled_alone(f: _Function) -> _Function:
    """Keep torch.compile from compiling `f` by itself when eager code calls it. It may still be inlined."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(f.__code__, frames._FrameExecStrategy(skip, skip))
    return f


def at_compile_time(f: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the second that it takes to import the compiler."""
    f._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return f


@at_compile_time
def swapped_operator() -> str | None:
    """The method of the operator that torch.compile is tracing, if it has swapped the operands.

    For `wrapper @ raw` or `wrapper -= raw`, it hands `__torch_function__` the plain tensor first, with a
    function that does not make up for that. Only its own frame still knows what the user wrote.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "dispatch_torch_function" and (caller := frame.f_back):
            if caller.f_code.co_name != "_handle_insert_op_in_graph" or "tmp" not in caller.f_locals:
                return None
            name = caller.f_locals["self"].fn.__name__
            return "__matmul__" if name == "imatmul" else f"__{name.rstrip('_')}__"
    return None


def is_tracer(frame: FrameType) -> bool:
    """Whether `frame` is torch.compile's tracer, which asks for the class of each object that it meets."""
    return module_of(frame).startswith("torch._dynamo.")


@functools.cache
def enter_operators(wrapper: type) -> None:
    """Enter `wrapper` in the tracer's tables of operators, for those that it would not hand to the class.

    The tracer takes `wrapper == n` for plain `False` once `n` is a number that may vary, and fails at `<`.
    Before torch 2.14 it cannot follow `@` or `~`. Nothing changes for operands of other classes.
    """
    from torch._dynamo import variables
    from torch._dynamo.variables.base import VariableTracker

    builtin: Any = variables.BuiltinVariable
    objects, numbers = variables.UserDefinedObjectVariable, variables.tensor.SymNodeVariable

    def enter(function: Any, kinds: tuple[type, type], method: str, side: int) -> None:
        def handle(tracer: Any, *operands: Any) -> Any:
            ours, other = operands[side], operands[1 - side]
            if type(ours.value) is wrapper:
                return ours.call_method(tracer, method, [other], {})
            return None

        builtin._binop_handlers().setdefault(function, []).insert(0, (kinds, handle))

    for name, mirrored in {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}.items():
        enter(getattr(operator, name), (objects, numbers), f"__{name}__", 0)
        enter(getattr(operator, name), (numbers, objects), f"__{mirrored}__", 1)
    if torch.__version__ < "2.14":
        for function in (operator.matmul, operator.imatmul):
            enter(function, (objects, VariableTracker), "__matmul__", 0)
    builtin.call_function_handler_cache.clear()
    if torch.__version__ < "2.14":
        usual = builtin._make_handler(operator.invert, [objects], False)

        def invert(tracer: Any, args: Any, kwargs: Any) -> Any:
            if type(args[0].value) is wrapper:
                return args[0].call_method(tracer, "__invert__", [], {})
            return usual(tracer, args, kwargs)

        # The key is the exact class, and the tracer has another for objects that `with` takes.
        for kind in (objects, variables.ctx_manager.GenericContextWrappingVariable):
            builtin.call_function_handler_cache[operator.invert, kind] = invert


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Compute where no mode, transform or autograd sees it, and so on the default of the CPU."""
    with (
        torch.no_grad(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableFuncTorch(),
        _disable_current_modes(),
    ):
        yield


def called_module(frame: FrameType) -> str | None:
    """The class of the module, if `frame` is torch's call of one."""
    if frame.f_code is not torch.nn.Module._call_impl.__code__:
        return None
    return type(frame.f_locals["self"]).__name__


def saved_tensors(node: torch.autograd.graph.Node) -> list[tuple[str, torch.Tensor]]:
    """What a running backward node has kept of its forward operation, by name, as far as it will tell."""
    found = []
    for attribute in sorted(dir(node), key=lambda name: name != "_saved_self"):
        if attribute.startswith("_saved_"):
            # A checkpoint hands each of its tensors out only once.
            with contextlib.suppress(RuntimeError):
                if isinstance(value := getattr(node, attribute), torch.Tensor):
                    name = attribute.removeprefix("_saved_")
                    found.append(({"self": "input", "other": "second input"}.get(name, name), value))
    return found


def version(tensor: torch.Tensor) -> int:
    """A counter that every change in place advances."""
    return 0 if tensor.is_inference() else tensor._version


def has_loading_code(module: torch.nn.Module) -> bool:
    """Whether `module.load_state_dict` runs hooks or overrides, and so does more than copy tensors."""
    if type(module).load_state_dict is not torch.nn.Module.load_state_dict:
        return True
    return any(
        part._load_state_dict_pre_hooks
        or part._load_state_dict_post_hooks
        # The overrides of torch's own layers only upgrade old state dicts.
        or not type(part)._load_from_state_dict.__module__.startswith("torch.nn.modules.")
        for part in module.modules()
    )


def in_transform() -> bool:
    """Whether a torch.func transform is running."""
    return torch._C._are_functorch_transforms_active()


def output_types(node: torch.autograd.graph.Node) -> list[tuple[torch.dtype, list[int] | str]]:
    """The dtype and shape of each tensor that the operation behind a backward node gave."""
    return [(m.dtype, "[nested]" if m.is_nested_tensor else list(m.shape)) for m in node._input_metadata]


def is_once_differentiable(node: torch.autograd.graph.Node) -> bool:
    """Whether a backward node is known to compute its gradients out of autograd's sight."""
    function = getattr(node, "_forward_cls", None)
    if function is None:
        return False
    # What torch.compile makes of a whole graph, and of a Function inside one.
    if function.__module__.startswith("torch._functorch") and function.__name__ in _COMPILED_FUNCTIONS:
        return True
    marked = torch.autograd.function.once_differentiable(id)
    return getattr(function.backward, "__code__", None) is marked.__code__


_COMPILED_FUNCTIONS: Final = ("CompiledFunction", "ApplyTemplate")


def break_graph(reason: str) -> None:
    """End the graph that torch.compile is tracing. With `fullgraph=True`, its error quotes `reason`."""
    torch._dynamo.graph_break(msg=reason)
