"""Products with SciPy's sparse matrices, and the derivatives of what is built of them and solved with them."""
