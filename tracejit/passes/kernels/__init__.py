"""Turns one segment of a graph into kernels: lowering, layout, fusion and memory planning."""
