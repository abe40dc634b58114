"""Symbolic graphs: placeholders record calls of torch as steps, and a run replays those that it needs."""
