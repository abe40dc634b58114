"""Activation functions."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor as Raw

from toro._tensor import ops
from toro._tensor.aliases import Number, TensorLike
from toro._tensor.base import Base, call

if TYPE_CHECKING:
    from toro._tensor.tensor import Tensor


class Activation(Base):
    """Activation functions."""

    __slots__ = ()

    def relu(self, inplace: bool = False) -> Tensor:
        """`max(x, 0)`."""
        return self.relu_() if inplace else self._unary(ops.relu)

    def relu_(self) -> Tensor:
        """`relu`, in place."""
        return self._update(Raw.relu_)

    def relu6(self, inplace: bool = False) -> Tensor:
        """`min(max(x, 0), 6)`."""
        return self._update(F.relu6, True) if inplace else self._unary(F.relu6)

    def leaky_relu(self, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
        """`x`, scaled by `negative_slope` where it is negative."""
        return self.leaky_relu_(negative_slope) if inplace else self._binary(F.leaky_relu, negative_slope)

    def leaky_relu_(self, negative_slope: Number = 0.01) -> Tensor:
        """`leaky_relu`, in place."""
        return self._update_with(F.leaky_relu_, negative_slope)

    def prelu(self, weight: TensorLike) -> Tensor:
        """`leaky_relu` with a learned slope for each channel."""
        return self._binary(ops.prelu, weight)

    def rrelu(
        self, lower: float = 1.0 / 8, upper: float = 1.0 / 3, training: bool = False, inplace: bool = False
    ) -> Tensor:
        """`leaky_relu` with a random slope in training, and the mean slope otherwise."""
        return call(F.rrelu, self, lower, upper, training, inplace)

    def rrelu_(
        self,
        lower: Number = 0.125,
        upper: Number = 0.3333333333333333,
        training: bool = False,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """`rrelu`, in place."""
        return self._update(F.rrelu_, lower, upper, training, generator)

    def elu(self, alpha: float = 1.0, inplace: bool = False) -> Tensor:
        """`x` where positive, and `alpha * (exp(x) - 1)` elsewhere."""
        return self.elu_(alpha) if inplace else self._binary(F.elu, alpha)

    def elu_(self, alpha: Number = 1, scale: Number = 1, input_scale: Number = 1) -> Tensor:
        """`elu`, in place."""
        return self._update(F.elu_, alpha, scale, input_scale)

    def celu(self, alpha: float = 1.0, inplace: bool = False) -> Tensor:
        """`x` where positive, and `alpha * (exp(x / alpha) - 1)` elsewhere."""
        return self.celu_(alpha) if inplace else self._binary(F.celu, alpha)

    def celu_(self, alpha: Number = 1.0) -> Tensor:
        """`celu`, in place."""
        return self._update_with(F.celu_, alpha)

    def selu(self, inplace: bool = False) -> Tensor:
        """`elu` with the constants that keep activations normalised."""
        return self._update(F.selu, True) if inplace else self._unary(F.selu)

    def selu_(self) -> Tensor:
        """`selu`, in place."""
        return self._update(F.selu_)

    def gelu(self, approximate: str = "none") -> Tensor:
        """`x * ndtr(x)`. `approximate="tanh"` gives the form that GPT-2 uses."""
        return self._unary(F.gelu) if approximate == "none" else call(F.gelu, self, approximate=approximate)

    def silu(self, inplace: bool = False) -> Tensor:
        """`x * sigmoid(x)`, also called swish."""
        return self._update(F.silu, True) if inplace else self._unary(F.silu)

    def mish(self, inplace: bool = False) -> Tensor:
        """`x * tanh(softplus(x))`."""
        return self._update(F.mish, True) if inplace else self._unary(F.mish)

    def glu(self, dim: int = -1) -> Tensor:
        """The first half along `dim`, times the sigmoid of the second."""
        return self._binary(F.glu, dim)

    def sigmoid(self) -> Tensor:
        """`1 / (1 + exp(-x))`."""
        return self._unary(ops.sigmoid)

    def sigmoid_(self) -> Tensor:
        """`sigmoid`, in place."""
        return self._update(Raw.sigmoid_)

    def logsigmoid(self) -> Tensor:
        """`log(sigmoid(x))`, without underflow."""
        return self._unary(F.logsigmoid)

    def hardsigmoid(self, inplace: bool = False) -> Tensor:
        """`x / 6 + 1 / 2`, clamped to [0, 1]."""
        return self._update(F.hardsigmoid, True) if inplace else self._unary(F.hardsigmoid)

    def hardswish(self, inplace: bool = False) -> Tensor:
        """`x * hardsigmoid(x)`."""
        return self._update(F.hardswish, True) if inplace else self._unary(F.hardswish)

    def hardtanh(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
        """`x`, clamped to `[min_val, max_val]`."""
        return call(F.hardtanh, self, min_val, max_val, inplace)

    def hardtanh_(self, min_val: Number = -1, max_val: Number = 1) -> Tensor:
        """`hardtanh`, in place."""
        return self._update(F.hardtanh_, min_val, max_val)

    def hardshrink(self, lambd: Number = 0.5) -> Tensor:
        """Zero where `abs(x) <= lambd`, and `x` elsewhere."""
        return self._binary(ops.hardshrink, lambd)

    def softshrink(self, lambd: Number = 0.5) -> Tensor:
        """`x` moved towards zero by `lambd`, stopping there."""
        return self._binary(F.softshrink, lambd)

    def tanhshrink(self) -> Tensor:
        """`x - tanh(x)`."""
        return self._unary(F.tanhshrink)

    def softplus(self, beta: Number = 1, threshold: Number = 20) -> Tensor:
        """`log(1 + exp(beta * x)) / beta`: a smooth `relu`."""
        return self._ternary(F.softplus, beta, threshold)

    def softsign(self) -> Tensor:
        """`x / (1 + abs(x))`."""
        return self._unary(F.softsign)

    def threshold(self, threshold: float, value: float, inplace: bool = False) -> Tensor:
        """`x` where it exceeds `threshold`, and `value` elsewhere."""
        return call(F.threshold, self, threshold, value, inplace)

    def threshold_(self, threshold: Number, value: Number) -> Tensor:
        """`threshold`, in place."""
        return self._update(torch.threshold_, threshold, value)

    def softmax(self, dim: int, dtype: torch.dtype | None = None) -> Tensor:
        """Exponentials scaled to sum to 1 along `dim`."""
        return self._ternary(ops.softmax, dim, dtype)

    def log_softmax(self, dim: int, dtype: torch.dtype | None = None) -> Tensor:
        """`log(softmax(x))` along `dim`, without underflow."""
        return self._ternary(ops.log_softmax, dim, dtype)

    def softmin(self, dim: int | None = None, *, dtype: torch.dtype | None = None) -> Tensor:
        """`softmax(-x)` along `dim`."""
        return call(F.softmin, self, dim, dtype=dtype)

    def gumbel_softmax(self, tau: float = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1) -> Tensor:
        """A differentiable sample from these logits, one-hot if `hard`."""
        return call(F.gumbel_softmax, self, tau, hard, eps, dim)
