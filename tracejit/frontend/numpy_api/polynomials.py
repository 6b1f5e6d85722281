"""The series of `np.polynomial`: their values, their Vandermonde matrices, and their derivatives and integrals."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import chebyshev, hermite, hermite_e, laguerre, legendre, polynomial

from tracejit.frontend.core.registry import Registry
from tracejit.frontend.core.trace import refuse
from tracejit.frontend.numpy_api.derivatives import by_composition, constant_option
from tracejit.frontend.numpy_api.matrices import counting
from tracejit.frontend.operands import as_array, as_operand, python_type, shape_of
from tracejit.ir.dtypes import is_half

implements, derivative_of = Registry(), Registry()

_MOST_TERMS = 40  # of a series in a kernel. NumPy evaluates a longer one, which would take long to compile


class _Basis(NamedTuple):
    """The recurrence p[n + 1] = factor(n, x) * p[n] - lag(n) * p[n - 1] from p[0] = 1. Powers have no lag."""

    module: Any
    factor: Callable[[int, Any], Any]
    lag: Callable[[int], float] | None


_BASES = {
    "poly": _Basis(polynomial, lambda n, x: x, None),
    "cheb": _Basis(chebyshev, lambda n, x: 2 * x if n else x, lambda n: 1),
    "leg": _Basis(legendre, lambda n, x: x * ((2 * n + 1) / (n + 1)), lambda n: n / (n + 1)),
    "lag": _Basis(laguerre, lambda n, x: (2 * n + 1 - x) / (n + 1), lambda n: n / (n + 1)),
    "herm": _Basis(hermite, lambda n, x: 2 * x, lambda n: 2 * n),
    "herme": _Basis(hermite_e, lambda n, x: x, lambda n: n),
}


def _inexact(c: Any) -> Any:
    c = np.atleast_1d(as_array(c))
    return as_array(c, float) if c.dtype.kind in "biu" else c


def _against(x: Any, c: Any, tensor: bool) -> tuple[Any, Any]:
    """Return the points, and the coefficients with an axis for each of theirs if every series meets every point."""
    x, c = as_operand(x), _inexact(c)
    return x, c[(..., *[None] * len(shape_of(x)))] if tensor else c


def _value(basis: _Basis, x: Any, c: Any, tensor: bool = True) -> Any:
    """Return a series by Horner's rule or Clenshaw's."""
    x, c = _against(x, c, tensor)
    terms = list(c)
    if basis.lag is None:
        return reduce(lambda total, term: term + total * x, terms[-2::-1], terms[-1] + x * 0)
    low, high = terms[-2:] if len(terms) > 1 else (terms[0], 0)
    for n in range(len(terms) - 2, 0, -1):
        low, high = terms[n - 1] - high * basis.lag(n), low + high * basis.factor(n, x)
    return low + high * basis.factor(0, x)


def _value_at_points(basis: _Basis, *args: Any) -> Any:
    *points, c = map(as_array, args)
    if any(x.shape != points[0].shape for x in points):
        refuse("the coordinates of these points have different shapes.")
    for number, x in enumerate(points):
        c = _value(basis, x, c, tensor=not number)
    return c


def _value_on_grid(basis: _Basis, *args: Any) -> Any:
    return reduce(lambda c, x: _value(basis, x, c), args[:-1], args[-1])


def _vandermonde(basis: _Basis, x: Any, deg: Any) -> Any:
    x = np.atleast_1d(as_array(x)) + 0.0
    columns = [x * 0 + 1, basis.factor(0, x)]
    for n in range(1, deg):
        term = columns[n] * basis.factor(n, x)
        columns.append(term if basis.lag is None else term - columns[n - 1] * basis.lag(n))
    return np.moveaxis(np.stack(columns[: deg + 1]).copy(), 0, -1)


def _product_vandermonde(basis: _Basis, *args: Any) -> Any:
    *points, degrees = args
    matrices = [_vandermonde(basis, x, deg) for x, deg in zip(np.stack([*map(as_array, points)]), degrees, strict=True)]
    return reduce(lambda a, b: (a[..., None] * b[..., None, :]).reshape(*a.shape[:-1], -1), matrices)


def _require_plain(*points: Any) -> None:
    """Refuse what NumPy treats otherwise than floats: small integers wrap, and objects bring their own algebra."""
    for x in points:
        if not issubclass(python_type(x), np.ndarray | np.number | int | float | complex | list | tuple):
            refuse(f"a series cannot be compiled at a {python_type(x).__name__}.")
        if (dtype := as_array(x).dtype) != np.int64 and (dtype.kind in "biu" or is_half(dtype)):
            refuse(f"a series cannot be compiled for {dtype}. Use float32 or float64.")


def _require_short(counts: Any) -> None:
    if not all(0 < count <= _MOST_TERMS for count in counts) or np.prod([*map(int, counts)]) > _MOST_TERMS**2:
        refuse(f"only a series of 1 to {_MOST_TERMS} terms is compiled.")


def _register(function: Callable[..., Any], composition: Callable[..., Any], names: list[str]) -> None:
    """File a function of points and then coefficients or degrees: as a traced form, and for a long series as a rule."""

    def arguments(args: tuple, kwargs: dict) -> list[Any]:
        return [*args, *[kwargs[name] for name in (*names, "tensor")[len(args) :] if name in kwargs]]

    def traced(*args: Any, **kwargs: Any) -> Any:
        if len(given := arguments(args, kwargs)) < len(names):
            refuse(f"`{function.__name__}` lacks an argument.")
        *points, last = given[: len(names)]
        if names[-1] == "deg":
            degrees = [last] if len(points) == 1 else last
            if not isinstance(degrees, list | tuple) or not all(isinstance(n, int | np.integer) for n in degrees):
                refuse("the degrees of a Vandermonde matrix have to be integers.")
            degrees = [*map(operator.index, degrees)]
            _require_plain(*points)
            _require_short([degree + 1 for degree in degrees])
            if len(degrees) != len(points) or len({len(shape_of(x)) for x in points}) > 1:
                refuse("these points do not match their degrees.")
            return composition(*points, degrees[0] if len(points) == 1 else degrees)
        _require_plain(*points, last)
        _require_short(shape_of(last)[: len(points)])
        return composition(*given)

    def of_call(result: Any, *args: Any, **kwargs: Any) -> Any:
        given = arguments(args, kwargs)
        return composition(*given[:-1], constant_option("deg", given[-1]) if names[-1] == "deg" else given[-1])

    implements(function)(traced)
    derivative_of(function)(by_composition(of_call))


def _mapped(c: Any, axis: int, function: Callable[[np.ndarray], np.ndarray]) -> Any:
    """Return a linear function of coefficients, by the matrix that it makes of the identity."""
    c = _inexact(c)
    return np.moveaxis(np.tensordot(function(np.eye(int(c.shape[axis]))), c, (1, axis)), 0, axis)


def _differentiated(function: Callable[..., Any], result: Any, c: Any, m: Any = 1, scl: Any = 1, axis: int = 0) -> Any:
    m = constant_option("m", m)
    return _mapped(c, axis, partial(function, m=m)) * as_array(scl) ** m


def _integrated(
    function: Callable[..., Any],
    result: Any,
    c: Any,
    m: Any = 1,
    k: Any = (),
    lbnd: Any = 0,
    scl: Any = 1,
    axis: int = 0,
) -> Any:
    m, _, lbnd, scl = map(constant_option, ("m", "k", "lbnd", "scl"), (m, k, lbnd, scl))
    integral = _mapped(c, axis, partial(function, m=m, lbnd=lbnd, scl=scl))
    return integral[(slice(None),) * (axis % result.ndim) + (slice(result.shape[axis]),)]  # that of zero is no longer


for _prefix, _basis in _BASES.items():
    _register(getattr(_basis.module, f"{_prefix}val"), partial(_value, _basis), ["x", "c"])
    _register(getattr(_basis.module, f"{_prefix}vander"), partial(_vandermonde, _basis), ["x", "deg"])
    for _points in "xy", "xyz":
        for _name, _composition, _last in (
            ("val", _value_at_points, "c"),
            ("grid", _value_on_grid, "c"),
            ("vander", _product_vandermonde, "deg"),
        ):
            _function = getattr(_basis.module, f"{_prefix}{_name}{len(_points)}d")
            _register(_function, partial(_composition, _basis), [*_points, _last])
    _der, _int = (getattr(_basis.module, _prefix + _name) for _name in ("der", "int"))
    derivative_of(_der)(by_composition(partial(_differentiated, _der)))
    derivative_of(_int)(by_composition(partial(_integrated, _int)))


@derivative_of(polynomial.polyvalfromroots)
@by_composition
def _value_from_roots(result: Any, x: Any, r: Any, tensor: bool = True) -> Any:
    x, r = _against(x, r, tensor)
    return np.prod(x - r, 0)


@derivative_of(np.polyder)
@by_composition
def _differentiated_powers(result: Any, p: Any, m: Any = 1) -> Any:
    p = as_array(p)
    for _ in range(int(constant_option("m", m))):
        p = (p * counting(p.shape[0])[::-1])[:-1]
    return p


@derivative_of(np.polyint)
@by_composition
def _integrated_powers(result: Any, p: Any, m: Any = 1, k: Any = None) -> Any:
    p, m = as_array(p), int(constant_option("m", m))
    constants = np.atleast_1d(as_array(0.0 if k is None else k))
    for number in range(m):
        constant = constants[min(number, constants.shape[0] - 1)]
        p = np.append(p / (counting(p.shape[0])[::-1] + 1), constant)
    return p
