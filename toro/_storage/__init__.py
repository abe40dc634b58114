"""Files of plain torch tensors: formats, detection by content, atomic writes and `hf://` sources."""
