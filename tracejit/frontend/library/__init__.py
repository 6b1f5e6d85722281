"""Calls that a program leaves to NumPy or SciPy, between its kernels."""
