"""The uses of an opaque object that have a derivative, because the object is only numbers that a step can take out.

They are the value of one of NumPy's polynomials, and the product with a sparse matrix that some library has returned.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import polynomial

from tracejit import tree
from tracejit.frontend.capture import sparse
from tracejit.frontend.core.opaque import Opaque, opaque_call, referent_of
from tracejit.frontend.core.trace import current_trace
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.dispatch import dispatch

_VALUES: dict[type, Callable[..., Any]] = {
    polynomial.Polynomial: polynomial.polynomial.polyval,
    polynomial.Chebyshev: polynomial.chebyshev.chebval,
    polynomial.Legendre: polynomial.legendre.legval,
    polynomial.Laguerre: polynomial.laguerre.lagval,
    polynomial.Hermite: polynomial.hermite.hermval,
    polynomial.HermiteE: polynomial.hermite_e.hermeval,
}


def opened_form(function: Callable[..., Any], args: tuple) -> Callable[..., Any] | None:
    """Return what traces a call on one opaque object and one traced value, if anything does."""
    if len(args) != 2 or {*map(type, args)} != {Opaque, Tracer}:
        return None
    real = referent_of(args[type(args[1]) is Opaque]).real
    if function in (operator.matmul, np.matmul) and tree.is_sparse(real) and real.ndim == 2:
        return None if current_trace().opaque.claims(sys.modules["scipy.sparse"].csr_array) else _product
    is_value = function is operator.call and type(real) in (*_VALUES, np.poly1d)
    is_value = is_value or (function is np.polyval and type(real) is np.poly1d)
    return _series_value if is_value and type(args[0]) is Opaque else None


def _product(*factors: Any) -> Any:
    def traced(matrix: Opaque) -> Any:
        *arrays, shape = opaque_call("tocsr", _compressed_rows, matrix)
        return sparse.call_function(sys.modules["scipy.sparse"].csr_array, tuple(arrays), tuple(map(int, shape)))

    return operator.matmul(*[traced(x) if type(x) is Opaque else x for x in factors])


def _compressed_rows(matrix: Any) -> tuple:
    rows = matrix.tocsr(copy=True)
    return rows.data, rows.indices, rows.indptr, rows.shape


def _series_value(series: Opaque, x: Tracer) -> Any:
    kind = type(referent_of(series).real)
    coefficients, *line = opaque_call(kind.__name__, _numbers_of, series)
    if kind is np.poly1d:
        return dispatch(np.polyval, coefficients, x)
    return dispatch(_VALUES[kind], line[0] + line[1] * x, coefficients)


def _numbers_of(series: Any) -> tuple:
    """Return the coefficients, and then the offset and the scale of the map from the domain, if there is one."""
    return series.coef.copy(), *(() if type(series) is np.poly1d else series.mapparms())
