"""Rolling statistics of kernels, scopes and devices, in memory that does not grow."""
