"""The two functions, under their old address."""

from toro._training.checkpoints.loading import load_checkpoint
from toro._training.checkpoints.saving import save_checkpoint

__all__ = ["load_checkpoint", "save_checkpoint"]
