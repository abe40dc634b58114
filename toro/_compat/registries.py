"""The registries that torch and einops keep for other tensor types."""

from einops._backends import TorchBackend as EinopsTorchBackend
from torch.utils import _pytree as pytree
from torch.utils.data._utils.collate import default_collate_fn_map

__all__ = ["EinopsTorchBackend", "default_collate_fn_map", "pytree"]
