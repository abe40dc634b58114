"""The `Tensor` class: its slot and call helpers in `base`, then one mixin a topic."""
