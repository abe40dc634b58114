"""Reductions, statistics and sorting."""
