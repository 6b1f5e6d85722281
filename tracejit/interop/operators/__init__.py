"""The operators that the importers share, written in NumPy and `nn`. They run only inside a trace."""
