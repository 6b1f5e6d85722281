"""Automatic differentiation: linearisation of a graph, and transposition of its linear part."""
