"""Plain NumPy for the names that a program imports from tracejit. The reference runs with these."""

import sys

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def _windows(x, size, stride, padding, filler):
    """With axes (N, C, *places, *window)."""
    rank = x.ndim - 2
    padded = np.pad(x, [(0, 0)] * 2 + [(padding, padding)] * rank, constant_values=filler)
    windows = sliding_window_view(padded, np.broadcast_to(size, rank), tuple(range(2, x.ndim)))
    return windows[:, :, *[slice(None, None, stride)] * rank]


def _floating(x):
    if x.dtype.kind != "f":
        raise TypeError("only real floating-point arrays are convolved and pooled")
    return x


def conv(x, w, *, stride=1, padding=0):
    windows = _windows(_floating(x).astype(float), w.shape[2:], stride, padding, 0)
    summed = np.tensordot(windows, _floating(w).astype(float), ([1, *range(x.ndim, windows.ndim)], range(1, w.ndim)))
    return np.ascontiguousarray(np.moveaxis(summed, -1, 1), x.dtype)


def max_pool(x, size, *, stride, padding=0):
    return _windows(_floating(x), size, stride, padding, -np.inf).max(axis=tuple(range(2 - x.ndim, 0))).copy()


def avg_pool(x, size, *, stride, padding=0):
    windows = _windows(_floating(x).astype(float), size, stride, padding, 0)
    return np.ascontiguousarray(windows.mean(axis=tuple(range(2 - x.ndim, 0))), x.dtype)


def vmap(function):
    def mapped(*arrays):
        if len(arrays[0]):
            return np.stack([function(*rows) for rows in zip(*arrays, strict=True)])
        example = function(*[np.ones(array.shape[1:], array.dtype) for array in arrays])
        return np.empty((0, *example.shape), example.dtype)

    return mapped


def in_plain_numpy(namespace):
    """Return a program's namespace, with these in place of tracejit's."""
    namespace.update(nn=sys.modules[__name__], vmap=vmap)
    return namespace
