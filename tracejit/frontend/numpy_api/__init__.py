"""NumPy's functions, operators and methods on tracers. `tables.py` gathers them.

The derivatives of library steps are in the folders, and in the modules named `*_derivatives.py`.
"""
