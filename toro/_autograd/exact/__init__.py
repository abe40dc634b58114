"""Right derivatives of any order, where those of torch's fused kernels are wrong or missing."""
