"""The derivatives of the functions of `scipy.signal` that change a signal's rate, and of the analytic signal."""

from __future__ import annotations

import importlib
import math
from typing import Any

import numpy as np

from tracejit.frontend.core.registry import Registry
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.library.tangents import require_options
from tracejit.frontend.numpy_api.derivatives import by_composition, constant_option, gathered
from tracejit.frontend.numpy_api.matrices import counting
from tracejit.frontend.numpy_api.sample_derivatives import fourier, resized
from tracejit.frontend.numpy_api.signals.linear_operators import padded_along
from tracejit.frontend.numpy_api.signals.time_series import sosfilt, sosfiltfilt
from tracejit.frontend.operands import as_array, shape_of

derivative_of = Registry()


def _transformed(x: Any, inverse: bool = False) -> Any:
    return fourier(as_array(x, complex), (x.ndim - 1,), inverse)


@derivative_of("scipy.signal.hilbert")
@by_composition
def _hilbert(result: Any, x: Any, N: Any = None, axis: int = -1) -> Any:
    x, count = np.moveaxis(as_array(x), axis, -1), as_array(result.shape[axis])
    twice = 2 * counting(result.shape[axis])
    gains = np.where(twice % count == 0, 1, np.where(twice < count, 2, 0)) / count
    return np.moveaxis(_transformed(_transformed(resized(x, {x.ndim - 1: result.shape[axis]})) * gains, True), -1, axis)


@derivative_of("scipy.signal.resample")
@by_composition
def _resample(
    result: Any, x: Any, num: Any, t: Any = None, axis: int = 0, window: Any = None, domain: str = "time"
) -> Any:
    require_options({"window": window, "domain": domain}, window=(None,), domain=("time",))
    y, x = result if t is None else result[0], np.moveaxis(as_array(x), axis, -1)
    old, new = x.shape[-1], y.shape[axis]
    # The highest frequency of an even length is shared between its two signs.
    spectrum = _transformed(x) * (np.where(2 * counting(old) == as_array(old), 0.5, 1) / as_array(old))
    half = min(old, new) // 2
    positive, negative = spectrum[..., : half + 1], spectrum[..., old - half :]
    samples = _transformed(
        padded_along(positive, -1, 0, new - half - 1) + padded_along(negative, -1, new - half, 0), True
    )
    samples = np.moveaxis(samples if y.dtype.kind == "c" else samples.real, -1, axis)
    if t is None:
        return samples
    first, second = (gathered(as_array(t), position) for position in (0, 1))
    return samples, first + (second - first) * (counting(new) * (as_array(old) / as_array(new)))


def _polyphase(result: Any, taps: Any, x: Any, up: int, down: int, axis: int, delay: Any = 0) -> Any:
    """Return every `down`-th sample from `delay` on, of the filtered signal that has `up` samples for each of x."""
    x, taps = np.moveaxis(as_array(x, result.dtype), axis, 0), as_array(taps, result.dtype)
    places, lags = counting(result.shape[axis])[:, None] * down + as_array(delay), counting(-(-taps.shape[0] // up))
    sources, numbers = places // up - lags, places % up + lags * up
    is_used = (sources >= 0) & (sources < as_array(x.shape[0])) & (numbers < as_array(taps.shape[0]))
    rest = (..., *[None] * (x.ndim - 1))
    terms = np.where(is_used[rest], gathered(x, sources) * gathered(taps, numbers)[rest], 0)
    return np.moveaxis(terms.sum(1), 0, axis)


def _require_zero_border(name: str, mode: str, cval: Any) -> None:
    require_options({name: mode, "cval": cval}, **{name: ("constant",), "cval": (None, 0)})


@derivative_of("scipy.signal.upfirdn")
@by_composition
def _upfirdn(
    result: Any, h: Any, x: Any, up: Any = 1, down: Any = 1, axis: int = -1, mode: str = "constant", cval: Any = 0
) -> Any:
    _require_zero_border("mode", mode, cval)
    return _polyphase(result, h, x, int(constant_option("up", up)), int(constant_option("down", down)), axis)


@derivative_of("scipy.signal.resample_poly")
@by_composition
def _resample_poly(
    result: Any,
    x: Any,
    up: Any,
    down: Any,
    axis: int = 0,
    window: Any = ("kaiser", 5.0),
    padtype: str = "constant",
    cval: Any = None,
) -> Any:
    _require_zero_border("padtype", padtype, cval)
    up, down = int(constant_option("up", up)), int(constant_option("down", down))
    up, down = (rate // math.gcd(up, down) for rate in (up, down))
    if (rate := max(up, down)) == 1:
        return x
    if not (type(window) is Tracer or isinstance(window, list | np.ndarray)):
        window = constant_option("window", window)
        design = importlib.import_module("scipy.signal").firwin
        window = design(20 * rate + 1, 1 / rate, window=tuple(window) if type(window) is list else window)
    return _polyphase(result, as_array(window) * up, x, up, down, axis, (shape_of(window)[0] - 1) // 2)


@derivative_of("scipy.signal.decimate")
@by_composition
def _decimate(
    result: Any, x: Any, q: Any, n: Any = None, ftype: Any = "iir", axis: int = -1, zero_phase: bool = True
) -> Any:
    require_options({"ftype": ftype}, ftype=("iir", "fir"))
    signal, q, n = importlib.import_module("scipy.signal"), int(constant_option("q", q)), constant_option("n", n)
    if ftype == "fir":
        taps = signal.firwin((20 * q if n is None else n) + 1, 1 / q)
        return _polyphase(result, taps, x, 1, q, axis, (len(taps) - 1) // 2 if zero_phase else 0)
    sections = signal.cheby1(8 if n is None else n, 0.05, 0.8 / q, output="sos").astype(result.dtype)
    y = (sosfiltfilt if zero_phase else sosfilt)(result, sections, x, axis)
    return y[(slice(None),) * (axis % y.ndim) + (slice(None, None, q),)]
