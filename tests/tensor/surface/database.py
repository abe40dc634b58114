"""Matching the entries of torch's operator database to toro's methods."""

import warnings

import torch

from tests.tensor.surface import catalogue
from toro import Tensor

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from torch.testing._internal.common_methods_invocations import op_db

_FACTORY = "a factory takes dtype and device in toro's way; test_own_cases.py compares it"
_REARRANGED = "the entry rearranges its samples before it calls torch; test_own_cases.py has the method"

# Entries that are named for a method, but whose samples cannot drive it.
SKIPPED = {
    **dict.fromkeys(("zeros", "ones", "empty", "full", "eye", "arange", "linspace", "logspace"), _FACTORY),
    **dict.fromkeys(("randn", "randint"), _FACTORY),
    **dict.fromkeys(("einsum", "svd_lowrank", "pca_lowrank", "nn.functional.embedding"), _REARRANGED),
    "linalg.pinv.singular": "the entry multiplies two samples first; the other entries cover pinv",
    "nn.functional.batch_norm.without_cudnn": "it is for GPUs; the main entry covers batch_norm",
    "normal.number_mean": "its first argument is a number",
}


def _method(name):
    if name in catalogue.PREFIXED:
        return catalogue.PREFIXED[name]
    prefix, _, last = name.rpartition(".")
    return last if prefix in ("", *catalogue.NAMESPACES) else None


def cases():
    """`(method, entry)` for each method that an entry stands for: itself, its aliases, their in-place forms."""
    for op in op_db:
        if op.name in SKIPPED or f"{op.name}.{op.variant_test_name}" in SKIPPED:
            continue
        names = {_method(name) for name in (op.name, *(alias.name for alias in op.aliases))} - {None}
        for method in sorted(names | {f"{name}_" for name in names}):
            if hasattr(Tensor, method) and catalogue.reference(method) is not None:
                yield method, op


def dtypes(op):
    """A float, an integer and a complex dtype, of those that the entry supports."""
    supported = op.supported_dtypes("cpu")
    chosen = [dtype for dtype in (torch.float64, torch.int64, torch.complex64) if dtype in supported]
    return chosen or sorted(supported, key=str)[:1]
