"""The recorder behind `toro.watch`."""
