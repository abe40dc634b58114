"""Counting what passes between the host and a device. On a GPU, each such transfer is a wait."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Their result is a Python value, or has a size that depends on the values.
_READS = {"_local_scalar_dense", "equal", "allclose", "is_nonzero", "nonzero", "masked_select", "_unique2"}


class Traffic(TorchDispatchMode):
    """Notes the operations that read a device's values, and those that take a CPU tensor to a device."""

    def __init__(self):
        super().__init__()
        self.reads, self.uploads = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        away = [tensor for tensor in tensors if not tensor.is_cpu]
        target = torch.device(kwargs.get("device") or ("meta" if away else "cpu"))
        masked = name == "index" and any(tensor.dtype == torch.bool for tensor in away[1:])
        fetched = (name == "_to_copy" and target.type == "cpu") or (name == "copy_" and args[0].is_cpu)
        if away and (name in _READS or masked or fetched):
            self.reads.append(name)
        elif target.type != "cpu" and (name == "lift_fresh" or any(t.is_cpu and t.dim() for t in tensors)):
            self.uploads.append(name)
        return func(*args, **kwargs)
