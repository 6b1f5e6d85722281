"""Seeded random NumPy programs, compared with NumPy. `python -m tests.random_programs` makes a long run.

A program is the text of a module. It defines `program`, `DIFFERENTIATED`, the `SIZES` of each call and
`arguments(call)`. `generate` writes one from the forms of `statements` and from `loops`, and `sizes` chooses its calls.
`rounding` finds which results NumPy may give for it, `compare` holds an engine to those, and `shrink` makes a program
that fails as short as it can.
"""
