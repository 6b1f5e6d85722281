"""Cuts a graph into segments, so that the iterations of a loop share their kernels."""
