"""The `nn` operators written out plainly, one output at a time, sharing nothing with the compiler."""

import math

import numpy as np


def per_axis(option, rank):
    return tuple(option) if np.iterable(option) else (option,) * rank


def pairs(padding, extents, spans, strides):
    if padding == "same":
        totals = [max((math.ceil(n / s) - 1) * s + k - n, 0) for n, k, s in zip(extents, spans, strides)]
        return [(total // 2, total - total // 2) for total in totals]
    return [per_axis(entry, 2) for entry in per_axis(0 if padding == "valid" else padding, len(extents))]


def conv(x, w, b=None, *, stride=1, padding=0, dilation=1, groups=1):
    rank = x.ndim - 2
    strides, dilations = per_axis(stride, rank), per_axis(dilation, rank)
    spans = [d * (k - 1) + 1 for d, k in zip(dilations, w.shape[2:])]
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), *pairs(padding, x.shape[2:], spans, strides)])
    counts = [(n - k) // s + 1 for n, k, s in zip(padded.shape[2:], spans, strides)]
    y = np.zeros((len(x), len(w), *counts))
    filters = w.astype(float).reshape(groups, len(w) // groups, -1)
    for place in np.ndindex(*counts):
        window = padded[(..., *[slice(o * s, o * s + k, d) for o, s, k, d in zip(place, strides, spans, dilations)])]
        window = window.reshape(len(x), groups, filters.shape[2])
        y[(..., *place)] = np.einsum("ngk,gfk->ngf", window, filters).reshape(len(x), len(w))
    return (y if b is None else y + b.reshape(-1, *[1] * rank)).astype(x.dtype)


def conv_transpose(x, w, b=None, *, stride=1, padding=0, dilation=1, groups=1, output_size=None):
    rank = x.ndim - 2
    strides, dilations = per_axis(stride, rank), per_axis(dilation, rank)
    spans = [d * (k - 1) + 1 for d, k in zip(dilations, w.shape[2:])]
    if padding == "same":
        output_size = output_size or [n * s for n, s in zip(x.shape[2:], strides)]
    margins = pairs(padding, output_size or x.shape[2:], spans, strides)
    sizes = output_size or [s * (n - 1) + k - sum(p) for n, k, s, p in zip(x.shape[2:], spans, strides, margins)]
    y = np.zeros((len(x), w.shape[1] * groups, *sizes))
    inputs = x.astype(float).reshape(len(x), groups, -1, *x.shape[2:])
    filters = w.astype(float).reshape(groups, -1, *w.shape[1:])
    for place in np.ndindex(x.shape[2:]):
        for tap in np.ndindex(w.shape[2:]):
            target = [s * t + d * u - p[0] for t, u, s, d, p in zip(place, tap, strides, dilations, margins)]
            if all(0 <= position < size for position, size in zip(target, sizes)):
                terms = np.einsum("ngc,gcf->ngf", inputs[(..., *place)], filters[(..., *tap)])
                y[(..., *target)] += terms.reshape(len(x), -1)
    return (y if b is None else y + b.reshape(-1, *[1] * rank)).astype(x.dtype)


def _pool(x, combine, size, stride, padding, ceil_mode):
    rank = x.ndim - 2
    sizes, strides = per_axis(size, rank), per_axis(size if stride is None else stride, rank)
    axes = list(zip(x.shape[2:], sizes, strides, pairs(padding, x.shape[2:], sizes, strides)))
    counts = [(math.ceil if ceil_mode else math.floor)((n + sum(p) - k) / s) + 1 for n, k, s, p in axes]
    counts = [count - ((count - 1) * s >= n + p[0]) for count, (n, k, s, p) in zip(counts, axes)]
    y = np.zeros((*x.shape[:2], *counts), x.dtype)
    for place in np.ndindex(*counts):
        spans = [(o * s - p[0], min(o * s - p[0] + k, n + p[1])) for o, (n, k, s, p) in zip(place, axes)]
        window = x[(..., *[slice(max(start, 0), stop) for start, stop in spans])].reshape(*x.shape[:2], -1)
        y[(..., *place)] = combine(window, math.prod(stop - start for start, stop in spans))
    return y


def max_pool(x, size, *, stride=None, padding=0, ceil_mode=False):
    return _pool(x, lambda window, cells: window.max(-1), size, stride, padding, ceil_mode)


def avg_pool(x, size, *, stride=None, padding=0, ceil_mode=False, count_padding=True):
    def average(window, cells):
        return window.sum(-1) / (cells if count_padding else window.shape[-1])

    return _pool(x, average, size, stride, padding, ceil_mode)


def batch_norm(x, scale, bias, mean, var, *, eps=1e-5):
    scale, bias, mean, var = (a.reshape(a.shape + (1,) * (x.ndim - 1 - a.ndim)) for a in (scale, bias, mean, var))
    return scale * (x - mean) / np.sqrt(var + eps) + bias


def batch_norm_train(x, scale, bias, *, eps=1e-5, axes=None):
    axes = (0, *range(2, x.ndim)) if axes is None else axes
    mean, var = x.mean(axes), x.var(axes)
    scale, bias, centre, spread = (np.expand_dims(a, axes) for a in (scale, bias, mean, var))
    return scale * (x - centre) / np.sqrt(spread + eps) + bias, mean, var


def relu(x):
    return np.maximum(x, 0)


def leaky_relu(x, slope=0.01):
    return np.where(x > 0, x, slope * x)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def log_softmax(x, axis=-1):
    return x - np.logaddexp.reduce(x, axis, keepdims=True)


def softmax(x, axis=-1):
    return np.exp(log_softmax(x, axis))


def softmax_cross_entropy(logits, targets):
    if targets.shape != logits.shape:
        targets = np.eye(logits.shape[1], dtype=logits.dtype)[targets]
    return -(targets * log_softmax(logits, 1)).sum(1)


def global_max_pool(x):
    return x.max(tuple(range(2, x.ndim)), keepdims=True)


def global_avg_pool(x):
    return x.mean(tuple(range(2, x.ndim)), keepdims=True)


def reorg(x, stride=2):
    return np.concatenate([x[:, :, a::stride, b::stride] for a in range(stride) for b in range(stride)], axis=1)


def rectified_sigmoid(x):
    return 2 / (1 + np.exp(-x)) - 1


def power_law(x, power, *, scale=1, shift=0):
    return (shift + scale * x) ** power


def rrelu(x, *, r):
    return np.where(x >= 0, x, r * x)


def cross_entropy(probabilities, targets):
    return -(targets * np.log(probabilities)).sum(1)


def binary_cross_entropy(probabilities, targets):
    return -(targets * np.log(probabilities) + (1 - targets) * np.log(1 - probabilities)).sum(1)


def l1_loss(x, targets=0):
    return np.abs(x - targets).sum(1)


def l2_loss(x, targets=0):
    return ((x - targets) ** 2).sum(1) / 2


def spectral_norm(w, u):
    matrix = w.reshape(len(w), -1)
    v = matrix.T @ u / (np.linalg.norm(matrix.T @ u) + 1e-12)
    u = matrix @ v / (np.linalg.norm(matrix @ v) + 1e-12)
    return w / (u @ matrix @ v)
