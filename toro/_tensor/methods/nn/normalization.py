"""Scaling to a standard mean, variance or norm."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch.nn.functional as F
from torch import Tensor as Raw

from toro._tensor.aliases import Ints, Number, TensorLike
from toro._tensor.base import Base, call

if TYPE_CHECKING:
    from toro._tensor.tensor import Tensor


class Normalization(Base):
    """Scaling to a standard mean, variance or norm."""

    __slots__ = ()

    def layer_norm(
        self,
        normalized_shape: Ints | None = None,
        weight: TensorLike | None = None,
        bias: TensorLike | None = None,
        eps: float = 1e-5,
    ) -> Tensor:
        """Standardise the last axes: `normalized_shape`, or else those of `weight` or `bias`, or else one."""
        return call(
            F.layer_norm,
            self,
            self._last_axes(normalized_shape, bias if weight is None else weight),
            weight,
            bias,
            eps,
        )

    def rms_norm(
        self, normalized_shape: Ints | None = None, weight: TensorLike | None = None, eps: float | None = None
    ) -> Tensor:
        """Divide by the root mean square of the last axes, which are chosen as in `layer_norm`."""
        return call(F.rms_norm, self, self._last_axes(normalized_shape, weight), weight, eps)

    def _last_axes(self, shape: Ints | None, like: TensorLike | None) -> Sequence[int]:
        if shape is None:
            return self.raw.shape[-1:] if like is None else like.shape
        return (shape,) if isinstance(shape, int) else shape

    def batch_norm(
        self,
        running_mean: TensorLike | None,
        running_var: TensorLike | None,
        weight: TensorLike | None = None,
        bias: TensorLike | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-05,
    ) -> Tensor:
        """Standardise each channel: by the batch in `training`, which updates the running statistics."""
        return call(F.batch_norm, self, running_mean, running_var, weight, bias, training, momentum, eps)

    def group_norm(
        self,
        num_groups: int,
        weight: TensorLike | None = None,
        bias: TensorLike | None = None,
        eps: float = 1e-05,
    ) -> Tensor:
        """Standardise each of `num_groups` groups of channels, in each sample."""
        return call(F.group_norm, self, num_groups, weight, bias, eps)

    def instance_norm(
        self,
        running_mean: TensorLike | None = None,
        running_var: TensorLike | None = None,
        weight: TensorLike | None = None,
        bias: TensorLike | None = None,
        use_input_stats: bool = True,
        momentum: float = 0.1,
        eps: float = 1e-05,
    ) -> Tensor:
        """Standardise each channel of each sample."""
        return call(
            F.instance_norm, self, running_mean, running_var, weight, bias, use_input_stats, momentum, eps
        )

    def local_response_norm(
        self, size: int, alpha: float = 0.0001, beta: float = 0.75, k: float = 1.0
    ) -> Tensor:
        """Scale each channel down by the energy of its `size` neighbours."""
        return call(F.local_response_norm, self, size, alpha, beta, k)

    def normalize(self, p: float = 2.0, dim: Ints = 1, eps: float = 1e-12) -> Tensor:
        """Scale to a `p`-norm of 1 along `dim`."""
        return call(F.normalize, self, p, dim, eps)

    def renorm(self, p: Number, dim: int, maxnorm: Number) -> Tensor:
        """Scale down each slice along `dim` whose `p`-norm exceeds `maxnorm`."""
        return call(Raw.renorm, self, p, dim, maxnorm)

    def renorm_(self, p: Number, dim: int, maxnorm: Number) -> Tensor:
        """`renorm`, in place."""
        return self._update(Raw.renorm_, p, dim, maxnorm)
