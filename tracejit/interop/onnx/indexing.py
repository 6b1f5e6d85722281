"""ONNX's gathers, scatters and sorts, and the operators whose results have lengths that come from the data."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tracejit.frontend.core.trace import run_operation
from tracejit.frontend.library.steps import call_step
from tracejit.interop.onnx.table import OnnxTable
from tracejit.interop.operators import indexing
from tracejit.interop.operators.indexing import along, element_subscript, scattered
from tracejit.interop.operators.values import array, contents, positions, require, sizes

implements = OnnxTable()

implements("Gather")(lambda x, indices, axis=0: np.take(x, indices, axis))
implements("GatherElements")(lambda x, indices, axis=0: x[element_subscript(x, indices, axis)])
implements("TopK")(lambda x, k, axis=-1, largest=1, sorted=1: indexing.top_k(x, sizes(k)[0], axis, bool(largest)))
implements("NonZero")(lambda x: np.stack(np.nonzero(x if x.ndim else x[None]))[: x.ndim])
implements("Compress")(lambda x, condition, axis=None: np.compress(condition, x, axis))


@implements("Scatter", "ScatterElements")
def scatter_elements(x: Any, indices: Any, updates: Any, axis: int = 0, reduction: str = "none") -> Any:
    return scattered(x, element_subscript(x, indices, axis), updates, None if reduction == "none" else reduction)


def _coordinates(indices: Any) -> tuple[Any, ...]:
    return tuple(indices[..., place] for place in range(indices.shape[-1]))


@implements("GatherND")
def gather_nd(x: Any, indices: Any, batch_dims: int = 0) -> Any:
    return x[(*[positions(indices.shape[:-1], axis) for axis in range(batch_dims)], *_coordinates(indices))]


@implements("ScatterND")
def scatter_nd(x: Any, indices: Any, updates: Any, reduction: str = "none") -> Any:
    return scattered(x, _coordinates(indices[None]), updates[None], None if reduction == "none" else reduction)


@implements("TensorScatter")
def tensor_scatter(cache: Any, update: Any, starts: Any = None, axis: int = -2, mode: str = "linear") -> Any:
    axis = normalize_axis_index(axis, cache.ndim)
    places = positions(update.shape[: axis + 1], axis)
    places = places if starts is None else places + starts.reshape(-1, *[1] * axis)
    if {"linear": False, "circular": True}[mode]:
        places = places % array(cache.shape[axis])
    require(places < 0, places, IndexError, "{} is before the start of the cache")
    return scattered(cache, (*[positions(update.shape[: axis + 1], n) for n in range(axis)], places), update)


@implements("OneHot")
def one_hot(indices: Any, depth: Any, values: Any, axis: int = -1) -> Any:
    (depth,) = sizes(array(depth, np.int64))
    indices = np.expand_dims(array(indices, np.int64), axis)
    shape = [depth if place == axis % indices.ndim else 1 for place in range(indices.ndim)]
    return np.where(
        positions(shape, axis) == np.where(indices < 0, indices + array(depth), indices), values[1], values[0]
    )


@implements("ReverseSequence")
def reverse_sequence(x: Any, lengths: Any, batch_axis: int = 1, time_axis: int = 0) -> Any:
    require(lengths < 0, lengths, ValueError, "a sequence cannot have the length {}")
    times, lengths = positions(x.shape, time_axis), lengths[positions(x.shape, batch_axis)]
    return np.take_along_axis(x, np.where(times < lengths, lengths - 1 - times, times), time_axis)


@implements("Unique")
def unique(x: Any, axis: int | None = None, sorted: int = 1) -> tuple[Any, ...]:
    values, first, inverse, counts = np.unique(x, True, True, True, axis)
    if sorted:
        return values, first, inverse.reshape(-1), counts
    order = np.argsort(first)
    return values[along(values, axis or 0, order)], first[order], np.argsort(order)[inverse.reshape(-1)], counts[order]


def _suppressed(corners: np.ndarray, scores: np.ndarray, limit: Any, overlap: Any, least: Any) -> np.ndarray:
    """Return the image, class and number of each box that survives. Boxes are (y, x) of two opposite corners."""
    chosen: list[tuple[int, ...]] = []
    lows, highs = np.minimum(corners[..., :2], corners[..., 2:]), np.maximum(corners[..., :2], corners[..., 2:])
    for image, kind in np.ndindex(scores.shape[:2]):
        low, high, own = lows[image], highs[image], scores[image, kind]
        areas, left, end = (high - low).prod(-1), np.argsort(-own, kind="stable"), len(chosen) + limit
        left = left[own[left] > least]
        while len(left) and len(chosen) < end:
            best, left = left[0], left[1:]
            chosen.append((image, kind, best))
            shared = np.maximum(np.minimum(high[best], high[left]) - np.maximum(low[best], low[left]), 0).prod(-1)
            with np.errstate(invalid="ignore"):
                left = left[~(shared / (areas[best] + areas[left] - shared) > overlap)]
    return np.array(chosen, np.int64).reshape(-1, 3)


@implements("NonMaxSuppression")
def non_max_suppression(
    boxes: Any, scores: Any, limit: Any = None, overlap: Any = None, least: Any = None, center_point_box: int = 0
) -> Any:
    if center_point_box:
        boxes = np.concatenate([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], -1)
    bounds = [default if x is None else x.reshape(()) for x, default in ((overlap, 0.0), (least, -np.inf))]
    arguments = boxes, scores, 0 if limit is None else min(contents(limit)[0], 1 << 40), *bounds
    return run_operation("NonMaxSuppression", call_step, "NonMaxSuppression", _suppressed, arguments, {})
