"""Strides, copies, and writing over a tensor's memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, overload

import torch
from torch import Tensor as Raw

from toro._tensor import ops
from toro._tensor.aliases import Ints, Number, Operand, TensorLike
from toro._tensor.base import Base, call, given

if TYPE_CHECKING:
    from toro._tensor.tensor import Tensor


class Memory(Base):
    """Strides, copies, and writing over a tensor's memory."""

    __slots__ = ()

    def clone(self, *, memory_format: torch.memory_format | None = None) -> Tensor:
        """A copy with its own memory, through which gradients flow."""
        if memory_format is None:
            return self._unary(ops.clone)
        return call(ops.clone, self, memory_format=memory_format)

    def contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
        """The same values laid out in `memory_format`. It copies only if they are not."""
        if memory_format is torch.contiguous_format:
            return self._unary(Raw.contiguous)
        return call(Raw.contiguous, self, memory_format=memory_format)

    def is_contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> bool:
        """Whether the values lie in memory without gaps, in the order of `memory_format`."""
        return call(Raw.is_contiguous, self, memory_format=memory_format)

    @overload
    def stride(self, dim: None = None) -> tuple[int, ...]: ...
    @overload
    def stride(self, dim: int) -> int: ...
    def stride(self, dim: int | None = None) -> tuple[int, ...] | int:
        """How many elements apart neighbours lie in memory, along each axis or along `dim`."""
        return self._query(Raw.stride) if dim is None else self._binary(Raw.stride, dim)

    def storage_offset(self) -> int:
        """How many elements into its memory the tensor starts."""
        return self._query(Raw.storage_offset)

    def dim_order(self, *, ambiguity_check: bool | list[torch.memory_format] = False) -> tuple[int, ...]:
        """The axes from outermost to innermost in memory."""
        return call(Raw.dim_order, self, ambiguity_check=ambiguity_check)

    def as_strided(
        self, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
    ) -> Tensor:
        """A view of the same memory with any sizes and strides."""
        return call(Raw.as_strided, self, size, stride, storage_offset)

    def as_strided_(
        self, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
    ) -> Tensor:
        """`as_strided`, in place."""
        return self._update(Raw.as_strided_, size, stride, storage_offset)

    def data_ptr(self) -> int:
        """The address of the first element."""
        return self._query(Raw.data_ptr)

    def const_data_ptr(self) -> int:
        """`data_ptr` for reading only, which spares a lazy copy. Older releases of torch lack it."""
        return self._query(Raw.const_data_ptr)  # type: ignore[attr-defined]

    def is_set_to(self, tensor: TensorLike) -> bool:
        """Whether both view the same memory in the same way."""
        return self._binary(Raw.is_set_to, tensor)

    def copy_(self, other: Operand, non_blocking: bool = False) -> Tensor:
        """Overwrite the values with those of `other`, broadcast and converted."""
        return self._update(Raw.copy_, other, non_blocking)

    def fill_(self, value: Operand) -> Tensor:
        """Set every element to `value`."""
        return self._update_with(Raw.fill_, value)

    def fill_diagonal_(self, fill_value: Number, wrap: bool = False) -> Tensor:
        """Set the main diagonal to `fill_value`."""
        return self._update(Raw.fill_diagonal_, fill_value, wrap)

    def zero_(self) -> Tensor:
        """Set every element to zero."""
        return self._update(Raw.zero_)

    def apply_(self, callable: Callable[[Any], Number]) -> Tensor:
        """Replace each element with `callable(element)`, slowly and on the CPU only."""
        return self._update_with(Raw.apply_, callable)

    def map_(self, other: TensorLike, callable: Callable[[Any, Any], Number]) -> Tensor:
        """`apply_` over pairs of elements from this and `other`."""
        return self._update(Raw.map_, other, callable)

    def map2_(self, x: TensorLike, y: TensorLike, callable: Callable[[Any, Any, Any], Number]) -> Tensor:
        """`apply_` over triples of elements from this, `x` and `y`."""
        return self._update(Raw.map2_, x, y, callable)

    def resize_(self, size: Ints, *more: int, memory_format: torch.memory_format | None = None) -> Tensor:
        """Change the shape in place, cutting elements off or adding uninitialised ones."""
        return self._update(Raw.resize_, size, *more, memory_format=memory_format)

    def resize_as_(
        self, the_template: TensorLike, *, memory_format: torch.memory_format | None = None
    ) -> Tensor:
        """`resize_` to the shape of `the_template`."""
        return self._update(Raw.resize_as_, the_template, memory_format=memory_format)

    def set_(
        self,
        source: TensorLike | torch.UntypedStorage | None = None,
        storage_offset: int | None = None,
        size: Sequence[int] | None = None,
        stride: Sequence[int] | None = None,
    ) -> Tensor:
        """Become a view of the memory of `source`, or without one become empty."""
        return self._update(
            Raw.set_, **given(source=source, storage_offset=storage_offset, size=size, stride=stride)
        )

    def module_load(self, other: TensorLike, assign: bool = False) -> Tensor:
        """What `load_state_dict` swaps in: `other`, or this tensor filled from it, detached."""
        return self._ternary(Raw.module_load, other, assign)

    def share_memory_(self) -> Tensor:
        """Move the values into memory that other processes can share."""
        return self._update(Raw.share_memory_)

    def is_shared(self) -> bool:
        """Whether other processes can share the memory."""
        return self._query(Raw.is_shared)

    def pin_memory(self) -> Tensor:
        """A copy in page-locked memory, which moves to a GPU faster."""
        return self._unary(Raw.pin_memory)

    def is_pinned(self) -> bool:
        """Whether the memory is page-locked."""
        return self._query(Raw.is_pinned)

    def record_stream(self, s: torch.Stream) -> Tensor:
        """Keep the memory from reuse until the work now queued on the stream `s` is done."""
        return self._update_with(Raw.record_stream, s)
