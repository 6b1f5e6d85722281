"""The distribution functions of `scipy.stats`.

Most of the normal distribution's are compiled. All others are library steps, whose derivatives follow from `families`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tracejit import tree
from tracejit.frontend.core.registry import Registry
from tracejit.frontend.core.trace import refuse
from tracejit.frontend.library.tangents import NoDerivative, require_options
from tracejit.frontend.numpy_api.derivatives import held, tangent_through, weighted
from tracejit.frontend.numpy_api.linalg.parts import mirrored
from tracejit.frontend.numpy_api.linalg.systems import solved
from tracejit.frontend.numpy_api.matrices import counting
from tracejit.frontend.numpy_api.stats.families import CONTINUOUS, DISCRETE, StandardForm, special
from tracejit.frontend.numpy_api.stats.moments import MOMENTS, Moments
from tracejit.frontend.operands import as_array

derivative_of = Registry()

_ROOT_TAU = math.sqrt(math.tau)

# By method: a function of the standardised point and the scale.
NORMAL: dict[str, Callable[[Any, Any], Any]] = {
    "pdf": lambda z, scale: np.exp(-(z * z) / 2) / _ROOT_TAU / scale,
    "logpdf": lambda z, scale: -(z * z) / 2 - math.log(_ROOT_TAU) - np.log(scale),
    "cdf": lambda z, scale: special("ndtr", z),
    "sf": lambda z, scale: special("ndtr", -z),
    "logcdf": lambda z, scale: special("log_ndtr", z),
    "logsf": lambda z, scale: special("log_ndtr", -z),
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
    z = as_array((x - loc) / scale, float)
    value = NORMAL[method](z, scale)
    # An infinite point moves infinitely fast with the scale, yet the value there stays as it is.
    result = np.where(scale > 0, np.where(np.isinf(z), held(value), value), math.nan)
    return result.copy() if result.ndim > 1 else result if result.ndim else result[()]


def _named(names: list[str], frozen: Any, args: tuple, kwargs: dict) -> dict[str, Any]:
    """Return the arguments of a method by name. The point is `x`, whatever the method calls it."""
    renamed = {"x" if key in ("k", "q", "confidence") else key: item for key, item in kwargs.items()}
    args, kwargs = _unfrozen(frozen, args, renamed)
    return dict(zip(("x", *names), args)) | kwargs


class _Evaluation:
    """A call of a method of a family: its arguments in double precision, and their tangents."""

    def __init__(self, name: str, d: Any, frozen: Any, args: tuple, kwargs: dict) -> None:
        self.name, self.is_discrete, self._d = name, name in DISCRETE, d
        self.family: StandardForm = (CONTINUOUS | DISCRETE)[name]
        names = self.family.shapes.split()
        self._given = {"loc": 0, "scale": 1} | _named([*names, "loc", "scale"], frozen, args, kwargs)
        # These are values of their own, so that a function which closes over them holds them still.
        self.x, self.loc, self.scale, *self.shapes = (
            as_array(self._given[key], float) * 1 for key in ("x", "loc", "scale", *names)
        )
        counts = ["n"] if name in ("binom", "betabinom") else []  # whole numbers have no slope
        self.varying = [key for key, x in self._given.items() if d.varies(x) and key not in counts]
        self.varying_shapes = [key for key in names if key in self.varying]
        d.ignore(self._given)

    def tangent(self, function: Callable[..., Any]) -> Any:
        """Return the tangent of function(x, loc, scale, *shapes)."""

        def of_varying(*values: Any) -> Any:
            given = dict(zip(names, (self.x, self.loc, self.scale, *self.shapes)))
            given |= {key: as_array(x, float) for key, x in zip(self.varying, values)}
            return function(*given.values())

        names = ["x", "loc", "scale", *self.family.shapes.split()]
        return tangent_through(self._d, of_varying, *[self._given[key] for key in self.varying])

    def standardized(self, x: Any, loc: Any, scale: Any) -> Any:
        return np.floor(x - loc) if self.is_discrete else (x - loc) / scale

    @property
    def is_shifted(self) -> bool:
        return "x" in self.varying or "loc" in self.varying

    def is_at_origin(self, z: Any) -> Any:
        """Return whether z is an end of the support that no scale or shape moves.

        The formulas would multiply that zero by a slope which may be infinite.
        """
        ends = [end for end in self.family.support(*self.shapes) if type(end) is int]
        return (z == 0) & (0 in ends and not self.is_discrete)

    def is_inside(self, z: Any) -> Any:
        """Return whether the distribution function may change at z."""
        low, high = self.family.support(*self.shapes)
        if self.is_discrete:
            return (z >= low) & (z < high)
        is_still = self.is_at_origin(z) & (self.density(z, *self.shapes) == 0 if self.is_shifted else True)
        return (z >= low) & (z <= high) & np.isfinite(z) & ~is_still

    def density(self, z: Any, *shapes: Any) -> Any:
        usual = _exp_or_zero(self.family.logpdf(z, *shapes))
        return usual if self.family.near_edge is None else np.where(*self.family.near_edge(z, *shapes), usual)

    def change_by_shapes(self, z: Any) -> Any:
        """Return the tangent of the distribution function at a fixed standardised point."""
        family = self.family
        if not self.varying_shapes:
            return 0
        if (cdf := family.cdf) is not None:
            return self.tangent(lambda x, loc, scale, *shapes: cdf(z, *shapes))
        if (tail := family.logcdf or family.logsf) is None:
            raise NoDerivative(f"with respect to `{self.varying_shapes[0]}`")
        change = self.tangent(lambda x, loc, scale, *shapes: _exp_or_zero(tail(z, *shapes)))
        return change if family.logcdf else -change


def _exp_or_zero(x: Any) -> Any:
    """Return exp(x). Where that is zero so is its slope, even if that of x is infinite."""
    return np.where(np.exp(x) > 0, np.exp(x), 0)


def _density(is_log: bool, call: _Evaluation, result: Any) -> Any:
    def density(x: Any, loc: Any, scale: Any, *shapes: Any) -> Any:
        z = call.standardized(x, loc, scale)
        low, high = call.family.support(*shapes)
        is_inside = (z >= low) & (z <= high) & (z == x - loc if call.is_discrete else np.isfinite(z))
        if is_log:
            is_inside = is_inside if call.is_discrete else is_inside & (result != -math.inf)
            return np.where(is_inside, call.family.logpdf(z, *shapes) - np.log(scale), 0)
        is_inside = is_inside if call.is_shifted else is_inside & ~(call.is_at_origin(z) & (result == 0))
        return np.where(is_inside, call.density(z, *shapes) / scale, 0)

    return call.tangent(density)


def _probability(sign: int, is_log: bool, call: _Evaluation, result: Any) -> Any:
    """Return the tangent of the distribution function, or with a `sign` of -1 of the survival function."""
    family, z = call.family, call.standardized(call.x, call.loc, call.scale)
    is_inside = call.is_inside(z) & (result != -math.inf)
    if is_log and (tail := family.logcdf if sign > 0 else family.logsf) is not None:
        change = call.tangent(lambda x, loc, scale, *shapes: tail(call.standardized(x, loc, scale), *shapes))
        return np.where(is_inside, change, 0)
    change = call.change_by_shapes(z)
    change = change * np.exp(-result) if is_log and call.varying_shapes else change
    if not call.is_discrete and {"x", "loc", "scale"}.intersection(call.varying):
        slope = _exp_or_zero(family.logpdf(z, *call.shapes) - result) if is_log else call.density(z, *call.shapes)
        change = change + slope * call.tangent(lambda x, loc, scale, *shapes: (x - loc) / scale)
    return np.where(is_inside, sign * change, 0)


def _quantile(sign: int, call: _Evaluation, result: Any, chance: Callable[[Any], Any] = lambda q: q) -> Any:
    """Return the tangent of the point at which the distribution function, or the survival function, is chance(x)."""
    if call.is_discrete:
        return call.tangent(lambda q, loc, *rest: loc)
    z = (result - call.loc) / call.scale
    change = call.tangent(lambda q, loc, scale, *shapes: loc + weighted(scale, z))
    slope = call.scale / call.density(z, *call.shapes)
    if "x" in call.varying:
        change = change + sign * slope * call.tangent(lambda q, *rest: chance(q))
    if call.varying_shapes:
        # At 0 and 1 it is an end of the support.
        low, high = (
            call.tangent(lambda q, loc, scale, *shapes, n=n: call.family.support(*shapes)[n] * 1.0) for n in (0, 1)
        )
        q = chance(call.x)
        at_end = call.scale * np.where((q == 0) == (sign > 0), low, high)
        change = change + np.where((q == 0) | (q == 1), at_end, -slope * call.change_by_shapes(z))
    return change


def _change_of_standard(call: _Evaluation, name: str) -> Any:
    """Return the tangent of the mean, variance or entropy at location 0 and scale 1."""
    if not call.varying_shapes:
        return 0
    if (formula := getattr(MOMENTS.get(call.name, Moments()), name)) is None:
        raise NoDerivative(f"with respect to `{call.varying_shapes[0]}`")
    return call.tangent(lambda x, loc, scale, *shapes: formula(*shapes))


def _change_of_log_scale(call: _Evaluation) -> Any:
    return call.tangent(lambda x, loc, scale, *shapes: np.log(scale))


def _mean(call: _Evaluation, result: Any) -> Any:
    z = (result - call.loc) / call.scale
    return call.tangent(lambda x, loc, scale, *shapes: loc + scale * z) + call.scale * _change_of_standard(call, "mean")


def _variance(call: _Evaluation, result: Any) -> Any:
    return 2 * result * _change_of_log_scale(call) + call.scale**2 * _change_of_standard(call, "variance")


# The methods that take no point. The median is the quantile of a half.
_SUMMARIES: dict[str, Callable[[_Evaluation, Any], Any]] = {
    "mean": _mean,
    "median": partial(_quantile, 1),
    "var": _variance,
    "std": lambda call, result: _variance(call, result * result) / (2 * result),
    "entropy": lambda call, result: _change_of_log_scale(call) + _change_of_standard(call, "entropy"),
}


def _summary(
    method: Callable[..., Any], name: str, result: Any, d: Any, frozen: Any, /, *args: Any, **kwargs: Any
) -> Any:
    change = _univariate(method, name, result, d, frozen, 0.5, *args, **kwargs)
    return change * np.where(np.isinf(result), math.nan, 1)


def _statistics(name: str, result: Any, d: Any, frozen: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Return the tangents of `stats`, whose letters ask for the mean, the variance, the skewness and the kurtosis."""
    letters = kwargs.pop("moments", "mv")
    if args and isinstance(args[-1], str):
        args, letters = args[:-1], args[-1]

    def of_shapes_alone(call: _Evaluation, result: Any) -> Any:
        if call.varying_shapes:
            raise NoDerivative(f"with `moments={letters!r}` and with respect to `{call.varying_shapes[0]}`")
        return 0

    methods = [{"m": _mean, "v": _variance}.get(letter, of_shapes_alone) for letter in "mvsk" if letter in letters]
    return [_summary(method, name, x, d, frozen, *args, **kwargs) for method, x in zip(methods, tree.leaves(result))]


def _interval(name: str, result: Any, d: Any, frozen: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Return the tangents of the ends of an interval, which leave equal tails on either side."""
    methods = [partial(_quantile, sign, chance=lambda confidence: (1 - confidence) / 2) for sign in (1, -1)]
    return [_univariate(method, name, end, d, frozen, *args, **kwargs) for method, end in zip(methods, result)]


def _univariate(
    method: Callable[..., Any], name: str, result: Any, d: Any, frozen: Any, /, *args: Any, **kwargs: Any
) -> Any:
    change = method(_Evaluation(name, d, frozen, args, kwargs), as_array(result, float))
    return change * np.where(np.isnan(result), math.nan, 1)


def _dirichlet(is_log: bool, result: Any, d: Any, frozen: Any, /, *args: Any, **kwargs: Any) -> Any:
    def logpdf(x: Any, alpha: Any) -> Any:
        x, alpha = as_array(x, float), as_array(alpha, float)
        if x.shape[0] < alpha.shape[0]:
            x = np.concatenate([x, 1 - x.sum(0, keepdims=True)])
        log_norm = special("gammaln", alpha).sum() - special("gammaln", alpha.sum())
        return weighted(alpha - 1, np.log(x.T)).T.sum(0) - log_norm

    given = _named(["alpha"], frozen, args, kwargs)
    return tangent_through(d, logpdf, given["x"], given["alpha"]).reshape(result.shape) * (1 if is_log else result)


def _multinomial(is_log: bool, result: Any, d: Any, frozen: Any, /, *args: Any, **kwargs: Any) -> Any:
    def logpmf(p: Any) -> Any:
        # SciPy replaces the last probability by what the others leave, unless they add up to 1 already.
        tolerance, p = 10 * np.finfo(np.result_type(as_array(p).dtype, 1.0)).eps, as_array(p, float)
        lack = 1 - p.sum(-1, keepdims=True)
        p = np.where((counting(p.shape[-1])[::-1] == 0) & (abs(lack) > tolerance), p + lack, p)
        return np.where(counts > 0, counts * np.log(p), 0).sum(-1)

    given = _named(["n", "p"], frozen, args, kwargs)
    d.ignore(given["x"], given["n"])
    counts = as_array(given["x"], float)
    change = tangent_through(d, logpmf, given["p"]) * (1 if is_log else result)
    is_possible = np.all((counts >= 0) & (counts == np.floor(counts)), -1) & (counts.sum(-1) == as_array(given["n"]))
    return np.where(is_possible, change, 0)


def _precision(d: Any, given: dict[str, Any]) -> tuple[Any, Any]:
    """Return the inverse of a multivariate normal distribution's covariance matrix, and the tangent of that matrix."""
    cov, mean = given.get("cov", 1), given.get("mean")
    matrix, change = as_array(cov, float), d(cov)
    require_options(given, allow_singular=(False,))
    if mean is None and matrix.ndim < 2:
        raise NoDerivative("without `mean`, unless `cov` is a matrix")
    identity = as_array(np.eye(len(matrix) if mean is None else as_array(mean).size))
    matrix, change = (mirrored(part, True) if part.ndim == 2 else identity * part for part in (matrix, change))
    return solved(matrix, identity), change


@derivative_of("scipy.stats.multivariate_normal.entropy")
def _multivariate_entropy(result: Any, d: Any, frozen: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = _named(["mean", "cov", "allow_singular"], frozen, (None, *args), kwargs)
    d.ignore(given.get("mean"))
    inverse, change = _precision(d, given)
    return (inverse * change).sum() / 2


def _multivariate(is_log: bool, result: Any, d: Any, frozen: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = _named(["mean", "cov", "allow_singular"], frozen, args, kwargs)
    x, mean = given["x"], 0 if given.get("mean") is None else given["mean"]
    inverse, change = _precision(d, given)
    points, size = as_array(x, float), inverse.shape[0]
    if points.size != result.size * size or as_array(mean).ndim > 1:
        raise NoDerivative("for these shapes of `x` and `mean`")
    pull = (points.reshape(-1, size) - as_array(mean)) @ inverse
    moved = (pull * (pull @ change / 2 - d(x).reshape(-1, size) + d(mean))).sum(1) - (inverse * change).sum() / 2
    return moved.reshape(result.shape) * (1 if is_log else result)


for _prefix, _is_log in ("", False), ("log", True):
    derivative_of(f"scipy.stats.multivariate_normal.{_prefix}pdf")(partial(_multivariate, _is_log))
    derivative_of(f"scipy.stats.dirichlet.{_prefix}pdf")(partial(_dirichlet, _is_log))
    derivative_of(f"scipy.stats.multinomial.{_prefix}pmf")(partial(_multinomial, _is_log))
for _name in *CONTINUOUS, *DISCRETE:
    _methods = {"ppf": partial(_quantile, 1), "isf": partial(_quantile, -1)}
    for _prefix, _is_log in ("", False), ("log", True):
        _methods[_prefix + ("pmf" if _name in DISCRETE else "pdf")] = partial(_density, _is_log)
        _methods |= {
            f"{_prefix}cdf": partial(_probability, 1, _is_log),
            f"{_prefix}sf": partial(_probability, -1, _is_log),
        }
    for _method, _rule in _methods.items():
        derivative_of(f"scipy.stats.{_name}.{_method}")(partial(_univariate, _rule, _name))
    for _method, _change in _SUMMARIES.items():
        derivative_of(f"scipy.stats.{_name}.{_method}")(partial(_summary, _change, _name))
    derivative_of(f"scipy.stats.{_name}.interval")(partial(_interval, _name))
    derivative_of(f"scipy.stats.{_name}.stats")(partial(_statistics, _name))
