"""What a module does in `load_state_dict` besides copying."""

from __future__ import annotations

import torch


def has_loading_code(module: torch.nn.Module) -> bool:
    """Whether `module.load_state_dict` runs hooks or overrides, and so does more than copy tensors."""
    if type(module).load_state_dict is not torch.nn.Module.load_state_dict:
        return True
    return any(
        part._load_state_dict_pre_hooks
        or part._load_state_dict_post_hooks
        # The overrides of torch's own layers only upgrade old state dicts.
        or not type(part)._load_from_state_dict.__module__.startswith("torch.nn.modules.")
        for part in module.modules()
    )
