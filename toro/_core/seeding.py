"""Seeding."""

import torch


def seed(n: int) -> None:
    """Seed torch's random numbers, on every device. Python's and numpy's are left alone."""
    torch.manual_seed(n)
