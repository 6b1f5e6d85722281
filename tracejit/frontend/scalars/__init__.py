"""Python's own numbers, as traced code sees them."""
