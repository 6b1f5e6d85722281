"""The derivatives of the recursive and smoothing filters of `scipy.signal`, and of running sums of exponentials."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from tracejit import tree
from tracejit.frontend.core.registry import Registry
from tracejit.frontend.library.tangents import require_options
from tracejit.frontend.numpy_api.derivatives import by_composition, constant_option, gathered
from tracejit.frontend.numpy_api.matrices import counting
from tracejit.frontend.numpy_api.signals.image_filters import convolution
from tracejit.frontend.numpy_api.signals.linear_operators import LinearOperator, correlated, padded_along
from tracejit.frontend.operands import as_array

derivative_of = Registry()

Section = tuple[Any, Any]  # a numerator and a denominator that begins with 1


def _convolved(taps: Any, x: Any) -> Any:
    """Return the response of a finite filter that starts from rest, along the last axis."""
    return correlated(padded_along(x, -1, taps.shape[0] - 1, 0), taps[::-1], (-1,))


@dataclass(frozen=True)
class _Feedback(LinearOperator):
    """The solution y of convolve(a, y) = x along the last axis, for (a, x). Its transpose runs backwards in time."""

    name = "lfilter"

    def apply(self, a: np.ndarray, x: np.ndarray) -> np.ndarray:
        return importlib.import_module("scipy.signal").lfilter(np.ones(1, a.dtype), a, x)

    def adjoint(self, a: Any, y: Any) -> Any:
        return self(a, y[..., ::-1])[..., ::-1]

    def variation(self, change: Any, y: Any, a: Any, x: Any) -> Any:
        return self(a, -_convolved(change, y))


def _wide(x: Any, result: Any) -> Any:
    """Return an array in double precision, since a numerator may cancel most of what its denominator has amplified."""
    return as_array(x, np.result_type(tree.leaves(result)[0].dtype, float))


def _section(b: Any, a: Any, result: Any) -> Section:
    b, a = (np.atleast_1d(_wide(x, result)) for x in (b, a))
    return b / a[0], np.where(counting(a.shape[0]) == 0, 1, a / a[0])


def _sections(sos: Any, result: Any) -> list[Section]:
    return [_section(row[:3], row[3:], result) for row in np.atleast_2d(as_array(sos))]


def _equally_long(section: Section) -> list[Any]:
    count = max(x.shape[0] for x in section)
    return [padded_along(x, 0, 0, count - x.shape[0]) for x in section]


def _response(section: Section, x: Any, state: Any = None) -> Any:
    """Return a filter's response along the last axis. The state adds to the first samples, before feedback."""
    (b, a), count = section, x.shape[-1]
    if not count:
        return x
    driven = _convolved(b, x)
    if state is not None:
        driven = driven + padded_along(state[..., :count], -1, 0, max(count - state.shape[-1], 0))
    return _Feedback((-1,))(a, driven) if a.shape[0] > 1 else driven


def _final_state(section: Section, x: Any, y: Any, state: Any) -> Any:
    """Return what the samples so far will add to those that follow."""
    order, count = state.shape[-1], x.shape[-1]
    total = padded_along(state[..., count:], -1, 0, count) if count < order else 0
    for taps, samples, sign in zip(_equally_long(section), (x, y), (1, -1)) if order else ():
        last = padded_along(samples[..., max(count - order, 0) :], -1, max(order - count, 0), order)
        total = total + sign * correlated(last, taps[::-1], (-1,))
    return total if order else x[..., :0]


def _steady_states(sections: list[Section]) -> list[Any]:
    """Return the state of each section once a constant input of 1 has settled."""
    states, level = [], 1
    for b, a in map(_equally_long, sections):
        gain = b.sum() / a.sum()
        states.append(level * np.cumsum((b - gain * a)[:0:-1])[::-1])
        level = level * gain
    return states


@derivative_of("scipy.signal.lfilter")
@by_composition
def _lfilter(result: Any, b: Any, a: Any, x: Any, axis: int = -1, zi: Any = None) -> Any:
    section, x = _section(b, a, result), np.moveaxis(_wide(x, result), axis, -1)
    if zi is None:
        return np.moveaxis(_response(section, x), -1, axis)
    state = np.moveaxis(_wide(zi, result), axis, -1)
    y = _response(section, x, state)
    return np.moveaxis(y, -1, axis), np.moveaxis(_final_state(section, x, y, state), -1, axis)


def sosfilt(result: Any, sos: Any, x: Any, axis: int = -1, zi: Any = None) -> Any:
    x, finals = np.moveaxis(_wide(x, result), axis, -1), []
    for number, section in enumerate(_sections(sos, result)):
        state = None if zi is None else np.moveaxis(_wide(zi, result)[number], axis, -1)
        before, x = x, _response(section, x, state)
        if state is not None:
            finals.append(np.moveaxis(_final_state(section, before, x, state), -1, axis))
    return (np.moveaxis(x, -1, axis), np.stack(finals)) if finals else np.moveaxis(x, -1, axis)


@derivative_of("scipy.signal.lfilter_zi")
@by_composition
def _lfilter_zi(result: Any, b: Any, a: Any) -> Any:
    return _steady_states([_section(b, a, result)])[0]


@derivative_of("scipy.signal.sosfilt_zi")
@by_composition
def _sosfilt_zi(result: Any, sos: Any) -> Any:
    return np.stack(_steady_states(_sections(sos, result)))


def _taken(x: Any, positions: Any) -> Any:
    return np.moveaxis(gathered(np.moveaxis(x, -1, 0), positions), 0, -1)


def _both_ways(sections: list[Section], x: Any, padtype: str | None, margin: int, used: Any) -> Any:
    """Return a signal filtered forwards and then backwards, with `used` samples added at each end.

    That number may depend on the data, and is at most `margin`. Each pass starts in the steady state of its first
    sample, so holding that sample for the rest of the margin changes nothing.
    """

    def settled(signal: Any) -> Any:
        first = signal[..., :1]
        for section, state in zip(sections, _steady_states(sections)):
            signal = _response(section, signal, state * first)
        return signal

    if padtype is None or margin == 0:
        return settled(settled(x)[..., ::-1])[..., ::-1]
    distances, count = np.minimum(counting(margin) + 1, used), x.shape[-1]

    def border(signal: Any) -> Any:
        inner = _taken(signal, distances * (padtype != "constant"))
        return 2 * signal[..., :1] - inner if padtype == "odd" else inner

    y = settled(np.concatenate([border(x)[..., ::-1], x, border(x[..., ::-1])], -1))[..., margin:]
    y = np.concatenate([y[..., :count], _taken(y[..., count:], distances - 1)], -1)
    return settled(y[..., ::-1])[..., ::-1][..., :count]


@derivative_of("scipy.signal.filtfilt")
@by_composition
def _filtfilt(
    result: Any,
    b: Any,
    a: Any,
    x: Any,
    axis: int = -1,
    padtype: str | None = "odd",
    padlen: Any = None,
    method: str = "pad",
    irlen: Any = None,
) -> Any:
    require_options({"method": method}, method=("pad",))
    section, x = _section(b, a, result), np.moveaxis(_wide(x, result), axis, -1)
    margin = 3 * max(taps.shape[0] for taps in section) if padlen is None else constant_option("padlen", padlen)
    return np.moveaxis(_both_ways([section], x, padtype, margin, as_array(margin)), -1, axis)


def sosfiltfilt(result: Any, sos: Any, x: Any, axis: int = -1, padtype: str | None = "odd", padlen: Any = None) -> Any:
    sections, x = _sections(sos, result), np.moveaxis(_wide(x, result), axis, -1)
    margin = used = 3 * (2 * len(sections) + 1) if padlen is None else constant_option("padlen", padlen)
    if padlen is None:  # SciPy pads by the true order, which is less if a section is of the first
        used = margin - 3 * (np.atleast_2d(as_array(sos))[:, 2::3] == 0).sum(0).min()
    return np.moveaxis(_both_ways(sections, x, padtype, margin, used), -1, axis)


derivative_of("scipy.signal.sosfilt")(by_composition(sosfilt))
derivative_of("scipy.signal.sosfiltfilt")(by_composition(sosfiltfilt))


@derivative_of("scipy.signal.savgol_filter")
@by_composition
def _savgol_filter(
    result: Any,
    x: Any,
    window_length: Any,
    polyorder: Any,
    deriv: Any = 0,
    delta: Any = 1.0,
    axis: int = -1,
    mode: str = "interp",
    cval: Any = 0.0,
) -> Any:
    signal, x = importlib.import_module("scipy.signal"), np.moveaxis(as_array(x, result.dtype), axis, -1)
    width, *fit = map(constant_option, ("window_length", "polyorder", "deriv"), (window_length, polyorder, deriv))
    border = ("constant", 0) if mode == "interp" else (mode, cval)
    y = convolution(x, signal.savgol_coeffs(width, *fit), (x.ndim - 1,), [0], *border)
    if mode == "interp" and (half := width // 2):
        fitted, count = signal.savgol_filter(np.eye(width), width, *fit), x.shape[-1]
        ends = x[..., :width] @ fitted[:, :half], x[..., count - width :] @ fitted[:, -half:]
        y = np.concatenate([ends[0], y[..., half : count - half], ends[1]], -1)
    return np.moveaxis(y, -1, axis) / as_array(delta, float) ** fit[1]


def _without_line(x: Any) -> Any:
    count = x.shape[-1]
    centred, ramp = x - x.mean(-1, keepdims=True), counting(count) - as_array(count - 1, float) / 2
    return centred - ramp * ((x * ramp).sum(-1, keepdims=True) / (ramp * ramp).sum()) if count > 1 else centred


@derivative_of("scipy.signal.detrend")
@by_composition
def _detrend(
    result: Any, data: Any, axis: int = -1, type: str = "linear", bp: Any = 0, overwrite_data: bool = False
) -> Any:
    x = np.moveaxis(as_array(data, result.dtype), axis, -1)
    if type in ("constant", "c"):
        return np.moveaxis(x - x.mean(-1, keepdims=True), -1, axis)
    breaks = [int(place) for place in np.unique(constant_option("bp", bp)) if 0 < int(place) < x.shape[-1]]
    pieces = [_without_line(x[..., start:stop]) for start, stop in pairwise([0, *breaks, None])]
    return np.moveaxis(np.concatenate(pieces, -1), -1, axis)


@dataclass(frozen=True)
class _Recurrence(LinearOperator):
    """The solution of y[i] = rates[i] * y[i - 1] + x[i] along the last axis, for (rates, x)."""

    name = "accumulate"

    def apply(self, rates: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Solve for every second element by a recurrence of half the length, and then for those between."""
        if x.shape[-1] < 2:
            return x.copy()
        y, even, odd, later = np.empty_like(x), np.s_[..., :-1:2], np.s_[..., 1::2], np.s_[..., 2::2]
        y[odd] = self.apply(rates[odd] * rates[even], rates[odd] * x[even] + x[odd])
        y[..., 0], y[later] = x[..., 0], rates[later] * y[..., 1:-1:2] + x[later]
        return y

    def adjoint(self, rates: Any, y: Any) -> Any:
        return self(_delayed(rates[..., ::-1]), y[..., ::-1])[..., ::-1]

    def variation(self, change: Any, y: Any, rates: Any, x: Any) -> Any:
        return self(rates, change * _delayed(y))

    def vectorized(self, is_batched: tuple[bool, ...], size: int) -> Callable[..., Any]:
        return lambda *operands: self.run(*np.broadcast_arrays(*operands))


def _delayed(x: Any) -> Any:
    return padded_along(x, -1, 1, 0)[..., :-1]


def _running_log_sum(unit: float, result: Any, d: Any, array: Any, axis: int = 0, dtype: Any = None) -> Any:
    """Return the tangent of `logaddexp.accumulate`: a running mean of the tangents, weighted by the exponentials."""
    x, y, change = (np.moveaxis(as_array(z, float), axis or 0, -1) for z in (array, result, d(array)))
    earlier = np.where(counting(y.shape[-1]) == 0, -math.inf, _delayed(y))

    def share(term: Any) -> Any:
        return np.where(term == -math.inf, 0, np.exp((term - y) * unit))

    own = np.where(x == -math.inf, 0, share(x) * change)
    return np.moveaxis(_Recurrence((-1,))(share(earlier), own), -1, axis or 0)


derivative_of(np.logaddexp.accumulate)(partial(_running_log_sum, 1.0))
derivative_of(np.logaddexp2.accumulate)(partial(_running_log_sum, math.log(2)))
