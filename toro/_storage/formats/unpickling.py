"""`torch.load` with `weights_only=True`, for the harmless classes that ordinary checkpoints hold."""

from __future__ import annotations

import argparse
import datetime
import os
import pathlib
import re
import threading
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from toro._core.errors import FormatError
from toro._storage.failures import damaged, format_error

EXPORT_ADVICE = 'In the program that made it, export its weights: toro.save(model, "model.safetensors").'

# torch's allow-list is one global set.
_LOCK = threading.RLock()


def _array_class(*_: Any) -> None:
    """Stands for `numpy.ndarray`, which a pickle may name but not call: it can read bytes as pointers."""
    raise ValueError("it calls numpy.ndarray directly")


def _blank_array(*_: Any) -> np.ndarray[Any, Any]:
    return np.empty(0, np.int8)


def _plain_dtype(code: Any, *_: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(code, copy=True)
    if dtype.kind not in "biufcSUmM":
        raise ValueError(f"GLOBAL numpy.dtype({code!r}) may hold Python objects")
    return dtype


def _scalar(dtype: np.dtype[Any], data: bytes = b"") -> Any:
    return np.frombuffer(data, dtype)[0] if data else dtype.type()


def _plain_dict(*_: Any) -> dict[Any, Any]:
    """Stands for a defaultdict, which torch would not fill, and which could call anything later."""
    return {}


def _harmless() -> dict[str, Any]:
    classes: list[type] = [argparse.Namespace, types.SimpleNamespace, bytes, frozenset, range, slice]
    classes += [datetime.date, datetime.datetime, datetime.time, datetime.timedelta, datetime.timezone]
    classes += [int, float, list, dict]  # what a defaultdict makes
    found: dict[str, Any] = {f"{cls.__module__}.{cls.__name__}": cls for cls in classes}
    found["collections.defaultdict"] = _plain_dict
    found["torch.torch_version.TorchVersion"] = type(torch.__version__)
    for module in ("pathlib", "pathlib._local"):
        for system, pure in (("Posix", pathlib.PurePosixPath), ("Windows", pathlib.PureWindowsPath)):
            found[f"{module}.Pure{system}Path"] = pure
            found[f"{module}.{system}Path"] = (
                pathlib.Path if (system == "Windows") == (os.name == "nt") else pure
            )
    for module in ("numpy.core.multiarray", "numpy._core.multiarray"):
        found |= {f"{module}._reconstruct": _blank_array, f"{module}.scalar": _scalar}
    found |= {"numpy.ndarray": _array_class, "numpy.dtype": _plain_dtype}
    # torch sets the state only of listed classes. A pickle cannot spell a name with a line break in it.
    stateful: set[type] = {np.ndarray, *(type(np.dtype(code)) for code in "?bBhHiIlLqQefdgFDGSUmM")}
    return found | {f"\n{cls.__name__}": cls for cls in stateful}


HARMLESS = _harmless()


def restricted_load(file: Any, place: Callable[[Any, str], Any] | str) -> Any:
    """Load `file`, and leave the user's own allow-list as it was."""
    with _LOCK:
        listed = {
            entry[1] if isinstance(entry, tuple) else f"{entry.__module__}.{entry.__qualname__}"
            for entry in torch.serialization.get_safe_globals()
        }
        absent: list[Any] = [(value, name) for name, value in HARMLESS.items() if name not in listed]
        with torch.serialization.safe_globals(absent):
            return torch.load(file, map_location=place, weights_only=True, mmap=False)


def refused_name(error: Exception) -> str | None:
    """The class or function that torch would not load, if that is why it failed."""
    match = re.search(r"GLOBAL (\S+)", str(error))
    return match[1] if match else None


def explain_failure(error: Exception, file: str, pickled: bytes) -> FormatError:
    """Why `file` did not load, without torch's advice to load it unsafely."""
    name = refused_name(error)
    if name and b"_modules" in pickled and b"_parameters" in pickled:
        return whole_module(file, name)
    if name:
        return format_error(
            f"{file} needs {name} to load. That could run code from the file, which toro never does."
            " In the program that made it, save only tensors and plain values."
        )
    cause = str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
    if "weights_only" in cause or "safe_globals" in cause:
        cause = "it holds an object that cannot be built safely"
    return damaged(file, f"torch cannot read it safely ({cause or type(error).__name__})")


def whole_module(file: str, name: str) -> FormatError:
    return format_error(
        f"{file} holds a whole pickled module ({name}), not just weights. Rebuilding it would run code,"
        f" which toro never does. {EXPORT_ADVICE}"
    )


def require_known_protocol(pickled: bytes, file: str) -> None:
    if pickled[:1] == b"\x80" and pickled[1:2] in (b"\4", b"\5"):
        raise format_error(
            f"{file} was pickled with protocol {pickled[1]}, which torch cannot read safely."
            " In the program that made it, save it without pickle_protocol=."
        )
