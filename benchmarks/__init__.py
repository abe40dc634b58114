"""toro timed beside its peers. Each module runs as `python -m benchmarks.NAME` and prints Markdown."""
