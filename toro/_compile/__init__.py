"""Fusion, and symbolic graphs."""
