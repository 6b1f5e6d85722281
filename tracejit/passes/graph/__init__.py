"""Rewrites of the graph, such as simplification and batching, and the analyses that find its loops and stages."""
