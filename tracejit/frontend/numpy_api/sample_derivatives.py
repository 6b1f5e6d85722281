"""The derivatives of library steps that filter, bin and compare samples. See `step_derivatives` for their form."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tracejit.frontend.numpy_api.step_derivatives import derivative_of
from tracejit.frontend.operands import as_array, as_value
from tracejit.frontend.tracer import Tracer
from tracejit.ir import ops
from tracejit.ir.graph import INT64, Shape


@derivative_of(np.bincount)
def _bincount(result: Any, d: Any, x: Any, weights: Any = None, minlength: Any = 0) -> Any:
    zeros, change = as_value(0, result.dtype, result.shape), as_value(d(weights), result.dtype)
    return Tracer.holding(ops.Scatter(accumulate=True)(zeros, change, as_value(x, INT64)))


@derivative_of(np.unwrap)
def _unwrap(result: Any, d: Any, p: Any, *args: Any, **options: Any) -> Any:
    return NotImplemented if "period" in options else d(p)


def _convolved(a: Any, b: Any, starts: list[int], shape: Shape) -> Any:
    """The box of the full convolution that has `shape` and begins at `starts`."""
    image, taps = (a, b) if a.size >= b.size else (b, a)
    padded = np.pad(image, [(extent - 1, extent - 1) for extent in taps.shape])
    needed = tuple(slice(start, start + count + extent - 1) for start, count, extent in zip(starts, shape, taps.shape))
    return np.tensordot(sliding_window_view(padded[needed], taps.shape), np.flip(taps), taps.ndim)


def _filtered(name: str, result: Any, d: Any, in1: Any, in2: Any, mode: Any = None, *args: Any, **options: Any) -> Any:
    a, b, change = as_array(in1), as_array(in2), d(in2)
    is_plain = not args and options.keys() <= {"method", "boundary"} and options.get("boundary", "fill") == "fill"
    if not (is_plain and result.ndim and result.size):
        return NotImplemented
    if name.startswith("correlate"):
        b, change = np.flip(b).conj(), np.flip(change).conj()
    # Every mode keeps the middle of the full result. Where there are two middles, `correlate2d` takes the later.
    starts = [(m + n - 1 - kept + (name == "correlate2d")) // 2 for m, n, kept in zip(a.shape, b.shape, result.shape)]
    return _convolved(d(in1), b, starts, result.shape) + _convolved(a, change, starts, result.shape)


for _name in ("convolve", "convolve2d", "correlate", "correlate2d", "fftconvolve"):
    derivative_of(f"scipy.signal.{_name}")(partial(_filtered, _name))


def _change_of_distances(distances: Any, gaps: Any, change: Any, metric: Any) -> Any:
    """Between equal points it is 0, like that of `abs`."""
    if metric == "cityblock":
        return (np.sign(gaps) * change).sum(-1)
    half = (gaps * change).sum(-1)
    if metric == "euclidean":
        return half / np.where(distances == 0, np.inf, distances)
    return 2 * half if metric == "sqeuclidean" else NotImplemented


@derivative_of("scipy.spatial.cdist")
def _cross_distances(result: Any, d: Any, XA: Any, XB: Any, metric: Any = "euclidean", **options: Any) -> Any:
    gaps, change = as_array(XA, float)[:, None] - as_array(XB, float), d(XA)[:, None] - d(XB)
    return NotImplemented if options else _change_of_distances(result, gaps, change, metric)


@derivative_of("scipy.spatial.pdist")
def _pair_distances(result: Any, d: Any, X: Any, metric: Any = "euclidean", **options: Any) -> Any:
    first, second = np.triu_indices(len(X), 1)
    gaps, change = (x[first] - x[second] for x in (as_array(X, float), d(X)))
    return NotImplemented if options else _change_of_distances(result, gaps, change, metric)


@derivative_of("scipy.spatial.squareform")
def _squareform(result: Any, d: Any, X: Any, *args: Any, **options: Any) -> Any:
    if result.ndim == 1:
        return d(X)[np.triu_indices(len(X), 1)]
    upper = np.zeros_like(result)
    upper[np.triu_indices(len(result), 1)] = d(X)
    return upper + upper.T
