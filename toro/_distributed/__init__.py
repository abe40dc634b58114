"""Tensors that are spread over processes, and keeping those processes in step."""
