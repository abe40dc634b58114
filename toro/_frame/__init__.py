"""`TensorFrame`: a table's columns as tensors. Only `tables/` needs the `frame` extra."""
