"""The methods of `Tensor`, one mixin a topic."""
