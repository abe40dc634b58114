"""Models, steps, batches and checkpoints."""
