"""Seeded random programs of plain Python loops, compared with plain Python.

A program is the text of a module. It defines `program`, the `TRANSFORM` to apply to it, the `SIZES` of each call and
`arguments(call)`. `generate` writes one from `expressions`, `statements` and `independent`, `compare` holds an
engine to what Python gives for it, and `shrink` makes a program that fails as short as it can.
"""
