"""Functions of each element, and transforms along an axis."""
