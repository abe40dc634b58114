"""Python's operators."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor as Raw

from toro._explain import explain
from toro._tensor.aliases import AnyOperand
from toro._tensor.base import Base, TorchFn, wrap_result
from toro._tensor.data import to_raw

if TYPE_CHECKING:
    from toro._tensor.tensor import Tensor

_new = object.__new__
_READY = frozenset({int, float, bool, complex, Raw, torch.nn.Parameter})


class Operators(Base):
    """Python's operators, with numbers, numpy values, torch tensors or Tensors on either side."""

    __slots__ = ()

    def _operate(self, fn: TorchFn, other: Any) -> Tensor:
        """`_binary`, which also takes numpy values, and leaves unknown types to their own operators."""
        kind = type(other)
        if kind is Tensor:
            other = other.raw
        elif kind not in _READY and (other := self._operand(other)) is None:
            return NotImplemented  # type: ignore[no-any-return]
        try:
            result = fn(self.raw, other)
        except Exception as error:
            raise explain(error, fn, (self.raw, other))
        if type(result) is not Raw:
            return wrap_result(result)
        out = _new(Tensor)
        out.raw = result
        return out

    def _operate_in_place(self, fn: TorchFn, other: Any) -> Tensor:
        if isinstance(other, Base):
            other = other.raw
        elif type(other) not in _READY and (other := self._operand(other)) is None:
            return NotImplemented  # type: ignore[no-any-return]
        try:
            fn(self.raw, other)
        except Exception as error:
            raise explain(error, fn, (self.raw, other))
        return self  # type: ignore[return-value]

    def _operand(self, other: Any) -> Any:
        """`other` as torch takes it, or `None` if it does not."""
        if isinstance(other, Base):
            return other.raw
        if isinstance(other, np.ndarray):
            return to_raw(other, device=self.raw.device)
        if isinstance(other, (np.number, np.bool_)):
            return other.item()
        if isinstance(other, (int, float, complex, torch.SymInt, torch.SymFloat, torch.SymBool)):
            return other
        return other if hasattr(other, "__torch_function__") else None

    def __add__(self, other: AnyOperand) -> Tensor:
        return self._operate(Raw.add, other)

    def __radd__(self, other: AnyOperand) -> Tensor:
        return self._operate(Raw.__radd__, other)

    def __iadd__(self, other: AnyOperand) -> Tensor:
        return self._operate_in_place(Raw.add_, other)

    def __sub__(self, other: AnyOperand) -> Tensor:
        return self._operate(Raw.sub, other)

    def __rsub__(self, other: AnyOperand) -> Tensor:
        return self._operate(torch.rsub, other)

    def __isub__(self, other: AnyOperand) -> Tensor:
        return self._operate_in_place(Raw.sub_, other)

    def __mul__(self, other: AnyOperand) -> Tensor:
        return self._operate(Raw.mul, other)

    def __rmul__(self, other: AnyOperand) -> Tensor:
        return self._operate(Raw.__rmul__, other)

    def __imul__(self, other: AnyOperand) -> Tensor:
        return self._operate_in_place(Raw.mul_, other)

    def __truediv__(self, other: AnyOperand) -> Tensor:
        return self._operate(Raw.div, other)

    def __rtruediv__(self, other: AnyOperand) -> Tensor:
        return self._operate(Raw.__rtruediv__, other)

    def __itruediv__(self, other: AnyOperand) -> Tensor:
        return self._operate_in_place(Raw.div_, other)

    def __floordiv__(self, other: AnyOperand) -> Tensor:
        return self._operate(Raw.floor_divide, other)

    def __rfloordiv__(self, other: AnyOperand) -> Tensor:
        return self._operate(Raw.__rfloordiv__, other)

    def __ifloordiv__(self, other: AnyOperand) -> Tensor:
        return self._operate_in_place(Raw.floor_divide_, other)

    def __mod__(self, other: AnyOperand) -> Tensor:
        return self._operate(Raw.remainder, other)

    def __rmod__(self, other: AnyOperand) -> Tensor:
        return self._operate(Raw.__rmod__, other)

    def __imod__(self, other: AnyOperand) -> Tensor:
        return self._operate_in_place(Raw.remainder_, other)

    def __pow__(self, other: AnyOperand) -> Tensor:
        return self._operate(Raw.pow, other)

    def __rpow__(self, other: AnyOperand) -> Tensor:
        return self._operate(Raw.__rpow__, other)

    def __ipow__(self, other: AnyOperand) -> Tensor:
        return self._operate_in_place(Raw.pow_, other)

    def __matmul__(self, other: AnyOperand) -> Tensor:
        return self._operate(Raw.matmul, other)

    def __rmatmul__(self, other: AnyOperand) -> Tensor:
        return self._operate(Raw.__rmatmul__, other)

    def __and__(self, other: AnyOperand) -> Tensor:
        return self._operate(Raw.__and__, other)

    def __rand__(self, other: AnyOperand) -> Tensor:
        return self._operate(Raw.__rand__, other)

    def __iand__(self, other: AnyOperand) -> Tensor:
        return self._operate_in_place(Raw.__iand__, other)

    def __or__(self, other: AnyOperand) -> Tensor:
        return self._operate(Raw.__or__, other)

    def __ror__(self, other: AnyOperand) -> Tensor:
        return self._operate(Raw.__ror__, other)

    def __ior__(self, other: AnyOperand) -> Tensor:
        return self._operate_in_place(Raw.__ior__, other)

    def __xor__(self, other: AnyOperand) -> Tensor:
        return self._operate(Raw.__xor__, other)

    def __rxor__(self, other: AnyOperand) -> Tensor:
        return self._operate(Raw.__rxor__, other)

    def __ixor__(self, other: AnyOperand) -> Tensor:
        return self._operate_in_place(Raw.__ixor__, other)

    def __lshift__(self, other: AnyOperand) -> Tensor:
        return self._operate(Raw.__lshift__, other)

    def __rlshift__(self, other: AnyOperand) -> Tensor:
        return self._operate(Raw.__rlshift__, other)

    def __ilshift__(self, other: AnyOperand) -> Tensor:
        return self._operate_in_place(Raw.__ilshift__, other)

    def __rshift__(self, other: AnyOperand) -> Tensor:
        return self._operate(Raw.__rshift__, other)

    def __rrshift__(self, other: AnyOperand) -> Tensor:
        return self._operate(Raw.__rrshift__, other)

    def __irshift__(self, other: AnyOperand) -> Tensor:
        return self._operate_in_place(Raw.__irshift__, other)

    def __eq__(self, other: object) -> Tensor:  # type: ignore[override]
        return self._operate(Raw.eq, other)

    def __ne__(self, other: object) -> Tensor:  # type: ignore[override]
        return self._operate(Raw.ne, other)

    def __lt__(self, other: AnyOperand) -> Tensor:
        return self._operate(Raw.lt, other)

    def __le__(self, other: AnyOperand) -> Tensor:
        return self._operate(Raw.le, other)

    def __gt__(self, other: AnyOperand) -> Tensor:
        return self._operate(Raw.gt, other)

    def __ge__(self, other: AnyOperand) -> Tensor:
        return self._operate(Raw.ge, other)

    def __neg__(self) -> Tensor:
        return self._unary(Raw.neg)

    def __pos__(self) -> Tensor:
        return self._unary(Raw.positive)

    def __abs__(self) -> Tensor:
        return self._unary(Raw.abs)

    def __invert__(self) -> Tensor:
        return self._unary(Raw.__invert__)

    # Defining __eq__ would otherwise make tensors unhashable.
    __hash__ = object.__hash__
