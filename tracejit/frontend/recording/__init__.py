"""Runs one call under a trace, and turns the trace into a graph and a guard function."""
