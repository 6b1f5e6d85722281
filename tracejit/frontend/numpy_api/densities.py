"""Densities of `scipy.stats`. The normal distribution is compiled; the others are library steps with derivatives."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tracejit.frontend.core.registry import Registry
from tracejit.frontend.core.trace import refuse
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.library.tangents import NoDerivative, require_options
from tracejit.frontend.numpy_api.linalg.parts import mirrored
from tracejit.frontend.numpy_api.linalg.systems import solved
from tracejit.frontend.numpy_api.special_derivatives import NEAR_EDGE
from tracejit.frontend.operands import as_array, as_value
from tracejit.ir import ops

derivative_of = Registry()

_ROOT_TAU = math.sqrt(math.tau)


def _special(name: str, *operands: Any) -> Any:
    return getattr(sys.modules["scipy.special"], name)(*operands)


_psi, _gammaln = partial(_special, "psi"), partial(_special, "gammaln")

# By method: a function of the standardised point and the scale.
NORMAL: dict[str, Callable[[Any, Any], Any]] = {
    "pdf": lambda z, scale: np.exp(-(z * z) / 2) / _ROOT_TAU / scale,
    "logpdf": lambda z, scale: -(z * z) / 2 - math.log(_ROOT_TAU) - np.log(scale),
    "cdf": lambda z, scale: _special("ndtr", z),
    "sf": lambda z, scale: _special("ndtr", -z),
    "logcdf": lambda z, scale: _special("log_ndtr", z),
    "logsf": lambda z, scale: _special("log_ndtr", -z),
}


def _unfrozen(frozen: Any, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
    """Return the arguments of a frozen distribution's method, as the distribution's own method takes them."""
    return (args, kwargs) if frozen is None else ((*args, *kwargs.values(), *frozen[0]), frozen[1])


def normal(method: str, frozen: Any, /, *args: Any, **kwargs: Any) -> Any:
    if frozen is not None and (len(args), *kwargs) not in ((1,), (0, "x")):
        raise TypeError(f"`{method}` of a frozen distribution takes one argument")
    args, kwargs = _unfrozen(frozen, args, kwargs)
    x, loc, scale = (lambda x, loc=0, scale=1: map(as_array, (x, loc, scale)))(*args, **kwargs)
    if any(array.dtype.kind not in "iuf" for array in (x, loc, scale)):
        refuse(f"`{method}` compiles only for real numbers.")
    result = np.where(scale > 0, NORMAL[method](as_array((x - loc) / scale, float), scale), math.nan)
    return result.copy() if result.ndim > 1 else result if result.ndim else result[()]


def _student(z: Any, df: Any) -> list[Any]:
    pull = (1 + 1 / df) * z / (1 + z * z / df)
    return [-pull, (_psi((df + 1) / 2) - _psi(df / 2) + (pull * z - 1) / df - np.log1p(z * z / df)) / 2]


def _weighted(weight: Any, x: Any) -> Any:
    """Return weight * x, which is 0 when the weight is, whatever x."""
    shape = np.broadcast_shapes(np.shape(weight), np.shape(x))
    return Tracer.holding(ops.scale(*[as_value(y, np.dtype(float), shape) for y in (weight, x)]))


def _ratio(count: Any, x: Any) -> Any:
    """Return the slope of count * log(x)."""
    return _weighted(count, 1 / x)


def _power_slope(count: Any, x: Any) -> Any:
    """Return the slope of x ** count."""
    return _weighted(count, x ** (count - 1))


def _beta(z: Any, a: Any, b: Any) -> list[Any]:
    both = _psi(a + b)
    return [_ratio(a - 1, z) - _ratio(b - 1, 1 - z), np.log(z) - _psi(a) + both, np.log1p(-z) - _psi(b) + both]


# The names of the shape parameters, and the slopes of the standard form's logarithm in the point and in each of them.
_CONTINUOUS: dict[str, tuple[tuple[str, ...], Callable[..., list[Any]]]] = {
    "beta": (("a", "b"), _beta),
    "cauchy": ((), lambda z: [-2 * z / (1 + z * z)]),
    "expon": ((), lambda z: [-1.0]),
    "gamma": (("a",), lambda z, a: [_ratio(a - 1, z) - 1, np.log(z) - _psi(a)]),
    "laplace": ((), lambda z: [-np.sign(z)]),
    "logistic": ((), lambda z: [-np.tanh(z / 2)]),
    "lognorm": (("s",), lambda z, s: [-(np.log(z) / (s * s) + 1) / z, ((np.log(z) / s) ** 2 - 1) / s]),
    "t": (("df",), _student),
    "uniform": ((), lambda z: [0.0]),
}


def _gamma_edge(z: Any, a: Any) -> tuple[Any, Any]:
    return (z >= 0) & (z < NEAR_EDGE), (_power_slope(a - 1, z) - z ** (a - 1)) * np.exp(-z - _gammaln(a))


def _beta_edge(z: Any, a: Any, b: Any) -> tuple[Any, Any]:
    powers = _power_slope(a - 1, z) * (1 - z) ** (b - 1) - z ** (a - 1) * _power_slope(b - 1, 1 - z)
    gap = np.minimum(z, 1 - z)
    return (gap >= 0) & (gap * (a + b) < NEAR_EDGE), _weighted(powers, np.exp(-_special("betaln", a, b)))


# Where a density is a power of the distance from an edge, the slope of its logarithm is infinite or cancels to noise.
# These say whether the point is that close, and give the slope of the standard density itself there.
_EDGES: dict[str, Callable[..., tuple[Any, Any]]] = {"beta": _beta_edge, "gamma": _gamma_edge}


def _binomial(k: Any, n: Any, p: Any) -> tuple[Any, ...]:
    is_near, slope = _beta_edge(p, k + 1, n - k + 1)
    return k <= n, _ratio(k, p) - _ratio(n - k, 1 - p), is_near, slope / (n + 1)


# A mass has a slope only in its last parameter, since the others are whole numbers. Each function says whether the
# point is within the upper bound, and gives the slope of the mass's logarithm, and then what an edge does.
_DISCRETE: dict[str, tuple[tuple[str, ...], Callable[..., tuple[Any, ...]]]] = {
    "bernoulli": (("p",), lambda k, p: _binomial(k, as_array(1.0), p)),
    "binom": (("n", "p"), _binomial),
    "poisson": (("mu",), lambda k, mu: (True, _ratio(k, mu) - 1, *_gamma_edge(mu, k + 1))),
}


def _named(shapes: tuple[str, ...], frozen: Any, args: tuple, kwargs: dict) -> list[Any]:
    """Return the point, the shape parameters, the location and the scale."""
    args, kwargs = _unfrozen(frozen, args, {"x" if key == "k" else key: item for key, item in kwargs.items()})
    names = ("x", *shapes, "loc", "scale")
    given = {"loc": 0, "scale": 1} | dict(zip(names, args)) | kwargs
    return [given[key] for key in names]


def _density(name: str, is_log: bool, result: Any, d: Any, frozen: Any, /, *args: Any, **kwargs: Any) -> Any:
    shapes, slopes = _CONTINUOUS[name]
    given = _named(shapes, frozen, args, kwargs)
    (x, *parameters, loc, scale), (dx, *changes, dloc, dscale) = [as_array(y, float) for y in given], map(d, given)
    z = (x - loc) / scale
    along, *others = slopes(z, *parameters)
    inside, weight = result != (-math.inf if is_log else 0), 1.0 if is_log else result
    along = weight * along
    if name in _EDGES and not is_log:
        is_near, at_edge = _EDGES[name](z, *parameters)
        inside, along = inside | is_near, np.where(is_near, at_edge / scale, along)
    change = (along * (dx - dloc) - (_weighted(z, along) + weight) * dscale) / scale
    # Outside the support nothing changes, and the slopes may not exist.
    return np.where(inside, change + sum(_weighted(weight, a) * b for a, b in zip(others, changes)), 0)


def _mass(name: str, is_log: bool, result: Any, d: Any, frozen: Any, /, *args: Any, **kwargs: Any) -> Any:
    shapes, slopes = _DISCRETE[name]
    given = _named(shapes, frozen, args, kwargs)
    x, *parameters, loc, _ = (as_array(y, float) for y in given)
    k = x - loc
    d.ignore(given)
    is_bounded, of_logarithm, is_near, at_edge = slopes(k, *parameters)
    slope = of_logarithm if is_log else np.where(is_near, at_edge, result * of_logarithm)
    return np.where((k >= 0) & (k == np.floor(k)) & is_bounded, slope * d(given[-3]), 0)


def _multivariate(is_log: bool, result: Any, d: Any, frozen: Any, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = _unfrozen(frozen, args, kwargs)
    given = dict(zip(("x", "mean", "cov", "allow_singular"), args)) | kwargs
    x, cov, mean = given["x"], given.get("cov", 1), given.get("mean")
    points, matrix, change = as_array(x, float), as_array(cov, float), d(cov)
    require_options(given, allow_singular=(False,))
    if mean is None and matrix.ndim < 2:
        raise NoDerivative("without `mean`, unless `cov` is a matrix")
    size = len(matrix) if mean is None else as_array(mean).size
    mean, identity = 0 if mean is None else mean, as_array(np.eye(size))
    if points.size != result.size * size or as_array(mean).ndim > 1:
        raise NoDerivative("for these shapes of `x` and `mean`")
    matrix, change = (mirrored(part, True) if part.ndim == 2 else identity * part for part in (matrix, change))
    inverse = solved(matrix, identity)
    pull = (points.reshape(-1, size) - as_array(mean)) @ inverse
    moved = (pull * (pull @ change / 2 - d(x).reshape(-1, size) + d(mean))).sum(1) - (inverse * change).sum() / 2
    return moved.reshape(result.shape) * (1 if is_log else result)


for _prefix in ("", "log"):
    derivative_of(f"scipy.stats.multivariate_normal.{_prefix}pdf")(partial(_multivariate, bool(_prefix)))
    for _name in _CONTINUOUS:
        derivative_of(f"scipy.stats.{_name}.{_prefix}pdf")(partial(_density, _name, bool(_prefix)))
    for _name in _DISCRETE:
        derivative_of(f"scipy.stats.{_name}.{_prefix}pmf")(partial(_mass, _name, bool(_prefix)))
