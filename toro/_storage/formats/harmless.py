"""The classes of ordinary checkpoints that torch's safe unpickler may build, beyond its own list."""

from __future__ import annotations

import argparse
import datetime
import os
import pathlib
import types
from typing import Any

import numpy as np
import torch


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
