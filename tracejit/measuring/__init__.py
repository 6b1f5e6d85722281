"""What a function costs: the profile of its kernels, and its benchmark against NumPy."""
