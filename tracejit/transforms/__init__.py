"""The public transforms. Each records a part of the trace that it runs in, and gives it to a pass."""
