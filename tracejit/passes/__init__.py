"""Transformations of the graph and of the loop IR. `tracejit.pipeline` orders them."""
