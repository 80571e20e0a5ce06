"""Custom Metal kernels and their plain MLX references."""
