"""Everything that knows torch's private names, frames or versions."""
