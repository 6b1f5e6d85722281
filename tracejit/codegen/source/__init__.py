"""Kernels as Python modules of plain loops, which people can read and run, and which tests use as the oracle."""
