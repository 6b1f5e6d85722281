"""NumPy's functions, operators and methods on tracers. `tables.py` gathers them."""
