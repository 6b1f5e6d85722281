"""Random numbers: NumPy's generators as library steps, and keys for kernels."""
