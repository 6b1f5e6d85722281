"""Functions under `numba.njit` that write to their argument. All programs share them, so they are compiled once."""

import numba


@numba.njit
def halve(x):
    x[0] /= 2
    return x.sum()


@numba.njit
def rotate(x):
    x[0], x[1], x[2] = x[1], x[2], x[0]
    return x[0]
