"""Short names for torch's dtypes."""

from typing import Final

import torch

F16: Final = torch.float16
BF16: Final = torch.bfloat16
F32: Final = torch.float32
F64: Final = torch.float64
I8: Final = torch.int8
I16: Final = torch.int16
I32: Final = torch.int32
I64: Final = torch.int64
U8: Final = torch.uint8
Bool: Final = torch.bool
C64: Final = torch.complex64
C128: Final = torch.complex128

_PREFIXES = (("bfloat", "bf"), ("float", "f"), ("uint", "u"), ("int", "i"), ("complex", "c"))


def short_name(dtype: torch.dtype) -> str:
    """A dtype as messages write it.

    >>> short_name(torch.bfloat16), short_name(torch.bool)
    ('bf16', 'bool')
    """
    name = str(dtype).removeprefix("torch.")
    for long, short in _PREFIXES:
        if name.startswith(long):
            return short + name.removeprefix(long)
    return name
