"""Runs a NumPy function on tracers, and records what it computes and what it depends on."""
