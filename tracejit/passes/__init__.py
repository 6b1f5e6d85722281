"""Transformations of the graph and of the loop IR. `order.py` lists them."""
