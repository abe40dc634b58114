"""Whole models on disk: saving, loading, filling a model, and checkpoints."""

from toro._weights.files import inspect, load, load_checkpoint, load_into, save, save_checkpoint
from toro._weights.filling.report import LoadReport

__all__ = ["LoadReport", "inspect", "load", "load_checkpoint", "load_into", "save", "save_checkpoint"]
