"""Rosenbrock's function and its derivatives from scipy.optimize, which people minimise to try a method out."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracejit.frontend.core.registry import Registry
from tracejit.frontend.core.trace import refuse
from tracejit.frontend.operands import as_array

implements = Registry()


def _point(x: Any, is_vector: bool = False) -> Any:
    x = as_array(x)
    if x.dtype not in (np.float32, np.float64) or not x.ndim or x.shape[0] < 2 or (is_vector and x.ndim > 1):
        refuse(f"Rosenbrock's function of a {x.dtype} array of this shape is left to SciPy.")
    return x


def _summed(as_first: Any, as_second: Any) -> Any:
    """Return, for each coordinate, the sum of what it gets from the two terms that it is in."""
    nothing = np.zeros_like(as_first[:1])
    return np.concatenate([as_first, nothing]) + np.concatenate([nothing, as_second])


@implements("scipy.optimize.rosen")
def rosen(x: Any) -> Any:
    x = _point(x)
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2, axis=0)


@implements("scipy.optimize.rosen_der")
def rosen_der(x: Any) -> Any:
    x = _point(x)
    gaps = x[1:] - x[:-1] ** 2
    return _summed(-400 * gaps * x[:-1] - 2 * (1 - x[:-1]), 200 * gaps)


def _bands(x: Any) -> tuple[Any, Any]:
    """Return the Hessian's diagonal, and the band on each side of that."""
    x = _point(x, is_vector=True)
    return _summed(1200 * x[:-1] ** 2 - 400 * x[1:] + 2, np.full_like(x[1:], 200)), -400 * x[:-1]


@implements("scipy.optimize.rosen_hess")
def rosen_hess(x: Any) -> Any:
    diagonal, beside = _bands(x)
    return np.diag(diagonal) + np.diag(beside, 1) + np.diag(beside, -1)


@implements("scipy.optimize.rosen_hess_prod")
def rosen_hess_prod(x: Any, p: Any) -> Any:
    diagonal, beside = _bands(x)
    if (p := as_array(p, diagonal.dtype)).shape != diagonal.shape:
        refuse("`rosen_hess_prod` of vectors of different shapes is left to SciPy.")
    return diagonal * p + _summed(beside * p[1:], beside * p[:-1])
