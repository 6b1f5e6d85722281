"""The callable that `compile` returns: its options, its cache of traces, and its fallback to NumPy."""
