"""Functions from functions to functions. Each records a stretch of the trace that it runs in, and gives it to a pass."""
