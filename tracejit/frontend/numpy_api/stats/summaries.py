"""The derivatives of the descriptive statistics of `scipy.stats`, and of the quantiles that skip NaN."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tracejit.frontend.core.registry import Registry
from tracejit.frontend.library.tangents import NoDerivative, require_options, require_real
from tracejit.frontend.numpy_api.derivatives import by_composition, constant_option, gathered, held
from tracejit.frontend.numpy_api.matrices import counting
from tracejit.frontend.numpy_api.signals.linear_operators import on_axis
from tracejit.frontend.numpy_api.stats.families import special
from tracejit.frontend.operands import as_array, traced_within
from tracejit.ir.graph import INT64

derivative_of = Registry()

# By method: the place of quantile q among n sorted values, which may lie between two.
_PLACES: dict[str, Callable[[Any, Any], Any]] = {
    "linear": lambda n, q: (n - 1) * q,
    "lower": lambda n, q: np.floor((n - 1) * q),
    "higher": lambda n, q: np.ceil((n - 1) * q),
    "nearest": lambda n, q: np.rint((n - 1) * q),
    "midpoint": lambda n, q: (np.floor((n - 1) * q) + np.ceil((n - 1) * q)) / 2,
    "interpolated_inverted_cdf": lambda n, q: n * q - 1,
    "hazen": lambda n, q: n * q - 0.5,
    "weibull": lambda n, q: (n + 1) * q - 1,
    "median_unbiased": lambda n, q: (n + 1 / 3) * q - 2 / 3,
    "normal_unbiased": lambda n, q: (n + 0.25) * q - 0.625,
}
_NORMAL_QUARTILE = 0.6744897501960817


def _summary(*keys: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return a decorator that files a composition as a rule. It may keep reduced axes or not, as it finds easier.

    Where the statistic is NaN, so is its derivative.
    """

    def register(composition: Callable[..., Any]) -> Callable[..., Any]:
        def of_call(result: Any, *args: Any, keepdims: Any = False, **kwargs: Any) -> Any:
            found = as_array(composition(*args, **kwargs)).reshape(result.shape)
            return found * np.where(np.isnan(result), math.nan, 1)

        derivative_of(*keys)(by_composition(of_call))
        return composition

    return register


def _floats(a: Any) -> Any:
    require_real(a)
    return np.atleast_1d(as_array(a, float))


class _Observations:
    """Values with the axes that a statistic reduces, and those of them that it omits."""

    def __init__(self, a: Any, axis: Any, nan_policy: str, weights: Any = None) -> None:
        a, self.axis = _floats(a), axis
        self._weights = np.ones_like(a) if weights is None else _floats(weights)
        self._kept = ~(np.isnan(a) | np.isnan(self._weights)) if nan_policy == "omit" else None
        self.values = a if self._kept is None else np.where(self._kept, a, 1)
        self.count = self.total(np.ones_like(a))

    def total(self, x: Any) -> Any:
        terms = x * self._weights if self._kept is None else x * np.where(self._kept, self._weights, 0)
        return np.sum(terms, self.axis, keepdims=True)

    def mean(self, x: Any) -> Any:
        return self.total(x) / self.count

    def moment(self, order: int) -> Any:
        return self.mean((self.values - self.mean(self.values)) ** order)

    def deviation(self, ddof: Any) -> Any:
        return np.sqrt(self.moment(2) * (self.count / (self.count - ddof)))


@_summary("scipy.stats.zmap")
def _zmap(scores: Any, compare: Any, axis: Any = 0, ddof: Any = 0, nan_policy: str = "propagate") -> Any:
    sample, scores = _Observations(compare, axis, nan_policy), _floats(scores)
    return (np.where(np.isnan(scores), 0, scores) - sample.mean(sample.values)) / sample.deviation(ddof)


@_summary("scipy.stats.zscore")
def _zscore(a: Any, *args: Any, **options: Any) -> Any:
    return _zmap(a, a, *args, **options)


@_summary("scipy.stats.gzscore")
def _geometric_zscore(a: Any, **options: Any) -> Any:
    return _zscore(np.log(_floats(a)), **options)


@_summary("scipy.stats.sem")
def _standard_error(a: Any, axis: Any = 0, ddof: Any = 1, nan_policy: str = "propagate") -> Any:
    sample = _Observations(a, axis, nan_policy)
    return sample.deviation(ddof) / np.sqrt(sample.count)


@_summary("scipy.stats.variation")
def _variation(a: Any, axis: Any = 0, nan_policy: str = "propagate", ddof: Any = 0) -> Any:
    sample = _Observations(a, axis, nan_policy)
    return sample.deviation(ddof) / sample.mean(sample.values)


@_summary("scipy.stats.skew")
def _skewness(a: Any, axis: Any = 0, bias: bool = True, nan_policy: str = "propagate") -> Any:
    sample = _Observations(a, axis, nan_policy)
    n, biased = sample.count, sample.moment(3) / sample.moment(2) ** 1.5
    return biased if bias else biased * np.where(n > 2, np.sqrt(n * (n - 1)) / (n - 2), 1)


@_summary("scipy.stats.kurtosis")
def _kurtosis(a: Any, axis: Any = 0, fisher: bool = True, bias: bool = True, nan_policy: str = "propagate") -> Any:
    sample = _Observations(a, axis, nan_policy)
    n, biased = sample.count, sample.moment(4) / sample.moment(2) ** 2
    return biased if bias else biased * np.where(n > 3, (n * n - 1) / ((n - 2) * (n - 3)), 1)


@_summary("scipy.stats.moment")
def _moment(a: Any, order: Any = 1, axis: Any = 0, nan_policy: str = "propagate", *, center: Any = None) -> Any:
    sample = _Observations(a, axis, nan_policy)
    gaps = sample.values - (sample.mean(sample.values) if center is None else center)
    return np.stack([sample.mean(gaps ** int(each)) for each in np.ravel(constant_option("order", order))])


@_summary("scipy.stats.pmean")
def _power_mean(
    a: Any, p: Any, axis: Any = 0, dtype: Any = None, weights: Any = None, nan_policy: str = "propagate"
) -> Any:
    sample, p = _Observations(a, axis, nan_policy, weights), constant_option("p", p)
    return sample.mean(sample.values**p) ** (1 / p) if p else np.exp(sample.mean(np.log(sample.values)))


_summary("scipy.stats.gmean")(lambda a, *args, **options: _power_mean(a, 0, *args, **options))
_summary("scipy.stats.hmean")(lambda a, *args, **options: _power_mean(a, -1, *args, **options))


@_summary("scipy.stats.entropy")
def _entropy(pk: Any, qk: Any = None, base: Any = None, axis: Any = 0, nan_policy: str = "propagate") -> Any:
    require_options({"nan_policy": nan_policy}, nan_policy=("propagate", "raise"))
    # The sums are divided out last. Otherwise the infinite slope at a zero would reach the other elements through them.
    given = np.broadcast_arrays(*[_floats(x) for x in (pk, qk) if x is not None])
    p, *q = (x / held(x.sum(axis, keepdims=True)) for x in given)
    total = p.sum(axis)
    nats = np.log(total) + special("entr", p).sum(axis) / total
    if q:
        nats = np.log(q[0].sum(axis)) - np.where(p == 0, 0, p * np.log(q[0])).sum(axis) / total - nats
    return nats / (1 if base is None else np.log(base))


def _correlation_test(r: Any, count: Any, alternative: str) -> Any:
    """Return the p-value of a correlation coefficient, under the hypothesis that there is none."""
    freedom = as_array(count - 2, float)
    t = r * np.sqrt(freedom / (1 - r * r))
    if alternative == "two-sided":
        return 2 * special("stdtr", freedom, -abs(t))
    return special("stdtr", freedom, t if alternative == "less" else -t)


def _covariances(x: Any, y: Any, axis: Any) -> tuple[Any, list[Any], list[Any]]:
    """Return the number of pairs, both means, and the variances with the covariance between them."""
    x, y = (z.ravel() if axis is None else z for z in map(_floats, (x, y)))
    pairs = [np.moveaxis(z, axis or 0, 0) for z in np.broadcast_arrays(x, y)]
    means = [z.mean(0) for z in pairs]
    a, b = (z - mean for z, mean in zip(pairs, means))
    return pairs[0].shape[0], means, [(a * a).mean(0), (a * b).mean(0), (b * b).mean(0)]


def _with_fields(key: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return a decorator that files a composition which gives the fields of a result object by name."""

    def register(composition: Callable[..., Any]) -> Callable[..., Any]:
        def rule(result: Any, d: Any, /, *args: Any, **kwargs: Any) -> Any:
            changes = by_composition(composition)(result, d, *args, **kwargs)
            fields = [*vars(result).items(), *zip(result._fields, result)]  # in the order of the step's results
            return [changes.get(name, NoDerivative(f"for `{name}`")) for name, x in fields for _ in traced_within(x)]

        derivative_of(key)(rule)
        return composition

    return register


@_with_fields("scipy.stats.pearsonr")
def _pearson(result: Any, x: Any, y: Any, *, alternative: str = "two-sided", method: Any = None, axis: Any = 0) -> Any:
    require_options({"method": method}, method=(None,))
    count, _, (xx, xy, yy) = _covariances(x, y, axis)
    r = xy / (np.sqrt(xx) * np.sqrt(yy))
    return {"statistic": r, "correlation": r, "pvalue": _correlation_test(r, count, alternative)}


@_with_fields("scipy.stats.linregress")
def _regression(result: Any, x: Any, y: Any, alternative: str = "two-sided", *, axis: Any = 0) -> Any:
    count, (x_mean, y_mean), (xx, xy, yy) = _covariances(x, y, axis)
    slope, r = xy / xx, xy / (np.sqrt(xx) * np.sqrt(yy))
    error = np.sqrt((yy - slope * xy) / xx / as_array(count - 2, float))
    return {
        "slope": slope,
        "intercept": y_mean - slope * x_mean,
        "rvalue": r,
        "pvalue": _correlation_test(r, count, alternative),
        "stderr": error,
        "intercept_stderr": error * np.sqrt(xx + x_mean * x_mean),
    }


def _sorted_columns(a: Any, axis: Any) -> Any:
    """Return a matrix with a sorted column for each result of a reduction over `axis`. NaN comes last."""
    axes = tuple(range(a.ndim)) if axis is None else normalize_axis_tuple(axis, a.ndim)
    rows = math.prod(a.shape[number] for number in axes)
    columns = math.prod(extent for number, extent in enumerate(a.shape) if number not in axes)
    return np.sort(np.moveaxis(a, axes, range(len(axes))).reshape(rows, columns), 0)


def _quantiles(ordered: Any, q: Any, method: str = "linear") -> Any:
    """Return a row for each quantile of sorted columns, leaving out NaN."""
    q, count = as_array(q, float).reshape(-1, 1), as_array((~np.isnan(ordered)).sum(0), float)
    if not ordered.shape[0]:
        return q * count
    place = np.clip(_PLACES[method](count, q), 0, count - 1)
    below = np.clip(np.floor(place), 0, np.maximum(count - 2, 0))
    low, high = (
        gathered(ordered, row.astype(INT64), counting(ordered.shape[1]))
        for row in (below, np.minimum(below + 1, count - 1))
    )
    return low + (place - below) * (high - low)


@_summary(np.nanmedian)
def _median_without_nan(a: Any, axis: Any = None, *args: Any, **options: Any) -> Any:
    return _quantiles(_sorted_columns(_floats(a), axis), 0.5)


def _quantile_without_nan(whole: int, a: Any, q: Any, axis: Any = None, *args: Any, **options: Any) -> Any:
    given = dict(zip(("out", "overwrite_input", "method"), args), **options)
    require_options(given, method=tuple(_PLACES), weights=(None,))
    return _quantiles(_sorted_columns(_floats(a), axis), as_array(q, float) / whole, given.get("method", "linear"))


_summary(np.nanquantile)(partial(_quantile_without_nan, 1))
_summary(np.nanpercentile)(partial(_quantile_without_nan, 100))


@_summary("scipy.stats.median_abs_deviation")
def _median_deviation(
    x: Any, axis: Any = 0, center: Any = None, scale: Any = 1.0, nan_policy: str = "propagate"
) -> Any:
    require_options({"center": None if center is np.median else center}, center=(None,))
    ordered = _sorted_columns(_floats(x), axis)
    gaps = np.where(np.isnan(ordered), math.nan, abs(ordered - _quantiles(ordered, 0.5)))
    return _quantiles(np.sort(gaps, 0), 0.5) / (_NORMAL_QUARTILE if isinstance(scale, str) else scale)


@_summary("scipy.stats.trim_mean")
def _trimmed_mean(a: Any, proportiontocut: Any, axis: Any = 0, nan_policy: str = "propagate") -> Any:
    ordered = _sorted_columns(_floats(a), axis)
    count, rank = (~np.isnan(ordered)).sum(0), on_axis(counting(ordered.shape[0]), 0, 2)
    cut = np.floor(proportiontocut * count)
    return np.mean(ordered, 0, where=(rank >= cut) & (rank < count - cut))
