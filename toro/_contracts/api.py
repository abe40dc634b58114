"""The public functions."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar, cast

from toro._compat.callers import names_around_the_caller
from toro._contracts.batches import columns_of
from toro._contracts.decorating import decorate
from toro._contracts.description import RecordDescription
from toro._tensor.aliases import Number

_Target = TypeVar("_Target")


def checked(target: _Target) -> _Target:
    """Enforce the `Shape` annotations of a function, a method, a dataclass or a pydantic model.

    A name has one size across all arguments and the result, or across all fields, afresh for each call.
    Optionals, unions, lists, tuples, dicts and records are looked into. With `TORO_CHECKED=0` in the
    environment, this returns `target` as it is.

    >>> from toro import Tensor
    >>> @checked
    ... def project(x: Tensor["b", "d"], w: Tensor["d", "e"]) -> Tensor["b", "e"]:
    ...     return x @ w
    >>> project(Tensor.ones(2, 3), Tensor.ones(3, 5)).shape
    torch.Size([2, 5])

    Raises:
        ShapeError: From the call, naming the argument, the axis, and where the name got its size.
        DTypeError: From the call, for an argument or a result of another dtype.
    """
    if os.environ.get("TORO_CHECKED", "").lower() in ("0", "false", "no", "off"):
        return target
    return cast("_Target", decorate(target, names_around_the_caller()))


def collate(records: Iterable[Any], pad: Number | Mapping[Any, Number] | None = None) -> dict[Any, Any]:
    """Stack pydantic models, dataclasses, named tuples or dicts into a dict of columns.

    Tensors, arrays and numbers become one Tensor with a leading batch axis, in a dtype that holds them all.
    A nested record becomes a nested dict, and anything else a list. It serves as a `DataLoader`'s `collate_fn`.

    Args:
        records: Records that all have the same fields.
        pad: What fills each axis up to its longest size: one value, or one for each field by its dotted name.
            Without it, unequal shapes are an error.

    >>> from toro import Tensor
    >>> batch = collate([{"ids": Tensor([1, 2]), "text": "a"}, {"ids": Tensor([3]), "text": "b"}], pad=0)
    >>> batch["ids"].tolist(), batch["text"]
    ([[1, 2], [3, 0]], ['a', 'b'])
    """
    return columns_of(records, pad)


def describe_record(record: Any) -> RecordDescription:
    """A table of the fields of a pydantic model, a dataclass, a named tuple or a dict, nested ones included.

    >>> from toro import Tensor
    >>> describe_record({"image": Tensor.zeros(3, 8, 8), "label": 7})
    field  type    value
    image  Tensor  f32[3, 8, 8]
    label  int     7
    dict: 2 fields, 768 bytes in tensors
    """
    return RecordDescription(record)
