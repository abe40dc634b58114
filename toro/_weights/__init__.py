"""A whole model's tensors: saving, loading, comparing, and filling a model."""
