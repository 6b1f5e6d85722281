"""The derivatives of NumPy's and SciPy's dense and banded linear algebra. `library.tangents` has the form of a rule.

Each is written with steps that have a derivative too, so any order can be taken. A routine that reads one triangle of a
matrix is differentiated as the function that it is: the other triangle has no effect.
"""
