"""A fluent, method-chaining `Tensor` over PyTorch."""

from toro._devices import Cpu, Cuda, best_device
from toro._dtypes import BF16, C64, C128, F16, F32, F64, I8, I16, I32, I64, U8, Bool
from toro._errors import (
    DeviceError,
    DTypeError,
    FormatError,
    GradError,
    IndexingError,
    ShapeError,
    ToroError,
)
from toro._tensor.base import unwrap, wrap
from toro._tensor.tensor import Tensor

__all__ = [
    "BF16",
    "C64",
    "C128",
    "F16",
    "F32",
    "F64",
    "I8",
    "I16",
    "I32",
    "I64",
    "U8",
    "Bool",
    "Cpu",
    "Cuda",
    "DTypeError",
    "DeviceError",
    "FormatError",
    "GradError",
    "IndexingError",
    "ShapeError",
    "Tensor",
    "ToroError",
    "best_device",
    "unwrap",
    "wrap",
]
