"""New tensors that take their dtype and device, or their shape too, from an existing one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor as Raw

from toro._devices import DeviceLike, as_device
from toro._tensor import ops
from toro._tensor.aliases import Ints, Number
from toro._tensor.base import Base, call, given

if TYPE_CHECKING:
    from toro._tensor.tensor import Tensor


class Likeness(Base):
    """New tensors that take their dtype and device, or their shape too, from an existing one."""

    __slots__ = ()

    # These are plain methods, so `Tensor.zeros_like(x)` and `x.zeros_like()` both work.

    def zeros_like(
        self: Base | torch.Tensor, dtype: torch.dtype | None = None, device: DeviceLike | None = None
    ) -> Tensor:
        """Zeros, with the same shape."""
        return call(ops.zeros_like, self, dtype=dtype, device=as_device(device))

    def ones_like(
        self: Base | torch.Tensor, dtype: torch.dtype | None = None, device: DeviceLike | None = None
    ) -> Tensor:
        """Ones, with the same shape."""
        return call(ops.ones_like, self, dtype=dtype, device=as_device(device))

    def empty_like(
        self: Base | torch.Tensor, dtype: torch.dtype | None = None, device: DeviceLike | None = None
    ) -> Tensor:
        """Uninitialised memory, with the same shape."""
        return call(ops.empty_like, self, dtype=dtype, device=as_device(device))

    def full_like(
        self: Base | torch.Tensor,
        fill_value: Number,
        dtype: torch.dtype | None = None,
        device: DeviceLike | None = None,
    ) -> Tensor:
        """`fill_value` everywhere, with the same shape."""
        return call(ops.full_like, self, fill_value, dtype=dtype, device=as_device(device))

    def rand_like(
        self: Base | torch.Tensor,
        dtype: torch.dtype | None = None,
        device: DeviceLike | None = None,
        *,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Uniform values from `[0, 1)`, with the same shape."""
        return call(ops.rand_like, self, dtype=dtype, device=as_device(device), **given(generator=generator))

    def randn_like(
        self: Base | torch.Tensor,
        dtype: torch.dtype | None = None,
        device: DeviceLike | None = None,
        *,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Standard normal values, with the same shape."""
        return call(ops.randn_like, self, dtype=dtype, device=as_device(device), **given(generator=generator))

    def randint_like(
        self: Base | torch.Tensor,
        low: int,
        high: int | None = None,
        dtype: torch.dtype | None = None,
        device: DeviceLike | None = None,
        *,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Whole numbers from `[low, high)`, with the same shape. A lone bound is `high`."""
        bounds = (low,) if high is None else (low, high)
        return call(
            ops.randint_like,
            self,
            *bounds,
            dtype=dtype,
            device=as_device(device),
            **given(generator=generator),
        )

    def new_zeros(
        self,
        size: Ints,
        *more: int,
        dtype: torch.dtype | None = None,
        layout: torch.layout | None = None,
        device: DeviceLike | None = None,
        pin_memory: bool = False,
        requires_grad: bool = False,
    ) -> Tensor:
        """Zeros of the shape `size`."""
        return call(
            Raw.new_zeros,
            self,
            size,
            *more,
            dtype=dtype,
            layout=layout,
            device=as_device(device),
            pin_memory=pin_memory,
            requires_grad=requires_grad,
        )

    def new_ones(
        self,
        size: Ints,
        *more: int,
        dtype: torch.dtype | None = None,
        layout: torch.layout | None = None,
        device: DeviceLike | None = None,
        pin_memory: bool = False,
        requires_grad: bool = False,
    ) -> Tensor:
        """Ones of the shape `size`."""
        return call(
            Raw.new_ones,
            self,
            size,
            *more,
            dtype=dtype,
            layout=layout,
            device=as_device(device),
            pin_memory=pin_memory,
            requires_grad=requires_grad,
        )

    def new_empty(
        self,
        size: Ints,
        *more: int,
        dtype: torch.dtype | None = None,
        layout: torch.layout | None = None,
        device: DeviceLike | None = None,
        pin_memory: bool = False,
        requires_grad: bool = False,
    ) -> Tensor:
        """Uninitialised memory of the shape `size`."""
        return call(
            Raw.new_empty,
            self,
            size,
            *more,
            dtype=dtype,
            layout=layout,
            device=as_device(device),
            pin_memory=pin_memory,
            requires_grad=requires_grad,
        )

    def new_full(
        self,
        size: Sequence[int],
        fill_value: Number,
        *,
        dtype: torch.dtype | None = None,
        layout: torch.layout | None = None,
        device: DeviceLike | None = None,
        pin_memory: bool = False,
        requires_grad: bool = False,
    ) -> Tensor:
        """`fill_value` everywhere in the shape `size`."""
        return call(
            Raw.new_full,
            self,
            size,
            fill_value,
            dtype=dtype,
            layout=layout,
            device=as_device(device),
            pin_memory=pin_memory,
            requires_grad=requires_grad,
        )

    def new_empty_strided(
        self,
        size: Sequence[int],
        stride: Sequence[int],
        *,
        dtype: torch.dtype | None = None,
        layout: torch.layout | None = None,
        device: DeviceLike | None = None,
        pin_memory: bool = False,
        requires_grad: bool = False,
    ) -> Tensor:
        """Uninitialised memory with these sizes and strides."""
        return call(
            Raw.new_empty_strided,
            self,
            size,
            stride,
            dtype=dtype,
            layout=layout,
            device=as_device(device),
            pin_memory=pin_memory,
            requires_grad=requires_grad,
        )

    def new_tensor(
        self,
        data: Any,
        dtype: torch.dtype | None = None,
        device: DeviceLike | None = None,
        requires_grad: bool = False,
    ) -> Tensor:
        """A detached copy of `data`."""
        return call(
            Raw.new_tensor,
            self,
            data,
            dtype=dtype,
            device=as_device(device),
            requires_grad=requires_grad,
        )

    def new(self, *size_or_data: Any, device: DeviceLike | None = None) -> Tensor:
        """torch's legacy constructor: uninitialised memory for sizes, or the values of a sequence."""
        return call(Raw.new, self, *size_or_data, **given(device=as_device(device)))
