"""Rolls Python's loops, so that a body is traced once however often it runs. See docs/internals/loops.md."""
