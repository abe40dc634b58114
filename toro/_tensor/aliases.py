"""The type aliases of method signatures."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import numpy as np
import numpy.typing as npt
import torch

if TYPE_CHECKING:
    from toro._tensor.tensor import Tensor

TensorLike: TypeAlias = Union["Tensor", torch.Tensor]
Number: TypeAlias = bool | int | float | complex
Operand: TypeAlias = Union["Tensor", torch.Tensor, Number]
AnyOperand: TypeAlias = Union["Tensor", torch.Tensor, Number, np.generic, npt.NDArray[Any]]
Ints: TypeAlias = int | Sequence[int]
