"""What a tensor is, and how it lies in memory."""
