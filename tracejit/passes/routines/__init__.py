"""Lowers a loop over elements to one routine."""
