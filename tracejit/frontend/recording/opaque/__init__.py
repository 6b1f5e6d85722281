"""Opaque steps: uses of what a trace cannot see into, in a call that has to be one graph."""
