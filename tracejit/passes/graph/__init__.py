"""Rewrites of the graph: simplification, batching, and the splitting of complex numbers."""
