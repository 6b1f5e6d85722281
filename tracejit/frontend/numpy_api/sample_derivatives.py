"""The derivatives of library steps that filter, transform, bin and place samples. `library.tangents` has their form."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tracejit.frontend.core.extents import as_size
from tracejit.frontend.core.registry import Registry
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.library.device_forms import transform_form
from tracejit.frontend.library.tangents import NoDerivative, require_fixed, require_options, require_real
from tracejit.frontend.numpy_api.derivatives import constant_option
from tracejit.frontend.numpy_api.matrices import counting
from tracejit.frontend.numpy_api.signals.linear_operators import correlated
from tracejit.frontend.numpy_api.signals.long_convolutions import full_convolution
from tracejit.frontend.operands import as_array, as_value
from tracejit.ir import ops
from tracejit.ir.dtypes import part_dtype
from tracejit.ir.graph import BOOL, INT64, ArrayType, Node, Shape, Value
from tracejit.ir.ops.library import DeviceForm, Library, Routine, Tangents

derivative_of = Registry()

# What `np.pad` calls each boundary of `convolve2d`.
_BOUNDARIES = {"fill": "constant", "wrap": "wrap", "circular": "wrap", "symm": "symmetric", "symmetric": "symmetric"}
_MOST_DIRECT_TAPS = 256  # a longer filter is quicker by Fourier transforms


@derivative_of(np.bincount)
def _bincount(result: Any, d: Any, x: Any, weights: Any = None, minlength: Any = 0) -> Any:
    zeros, change = as_value(0, result.dtype, result.shape), as_value(d(weights), result.dtype)
    return Tracer.holding(ops.Scatter(accumulate=True)(zeros, change, as_value(x, INT64)))


@derivative_of(np.unwrap)
def _unwrap(result: Any, d: Any, p: Any, *args: Any, **options: Any) -> Any:
    d.ignore(args[:1], options.get("discont"))
    return d(p)


def _convolved(starts: list[int], shape: Shape, padding: Any, a: Any, b: Any) -> Any:
    """Return the box of the full convolution that has `shape` and begins at `starts`. `padding` continues `a`."""
    image, taps = (a, b) if padding != "constant" or a.size >= b.size else (b, a)
    padded = np.pad(image, [(extent - 1, extent - 1) for extent in taps.shape], padding)
    needed = tuple(slice(start, start + count + extent - 1) for start, count, extent in zip(starts, shape, taps.shape))
    return correlated(padded[needed], np.flip(taps), tuple(range(taps.ndim)))


def _convolved_by_transform(axes: tuple[int, ...], like: Any, a: Any, b: Any) -> Any:
    """Return the middle of the full convolution along `axes`, with the shape of `like`. The other axes broadcast."""
    ends, dtype = tuple(range(-len(axes), 0)), np.result_type(like.dtype, np.float32)
    a, b = (np.moveaxis(as_array(x, dtype), axes, ends) for x in (a, b))
    stack = ops.broadcast_shapes(a.shape[: ends[0]], b.shape[: ends[0]])
    values = [as_value(x, dtype, (*stack, *x.shape[ends[0] :])) for x in (a, b)]
    full = np.moveaxis(Tracer.holding(full_convolution(len(axes), *values)), ends, axes)
    return full[tuple(slice((m - n) // 2, (m - n) // 2 + n) for m, n in zip(full.shape, like.shape))]


def _filtered(name: str, result: Any, d: Any, in1: Any, in2: Any, mode: Any = None, *args: Any, **options: Any) -> Any:
    a, b, change = as_array(in1), as_array(in2), d(in2)
    names = ("boundary", "fillvalue") if name.endswith("2d") else ("axes",) if name[:2] in ("ff", "oa") else ("method",)
    given = dict(zip(names, args), **options)
    require_options(given, boundary=tuple(_BOUNDARIES), fillvalue=(0,))
    if not (result.ndim and result.size):
        raise NoDerivative("for scalars or empty arrays")
    if name.startswith("correlate"):
        b, change = np.flip(b).conj(), np.flip(change).conj()
    # Every mode keeps the middle of the full result. Where there are two middles, `correlate2d` takes the later.
    starts = [(m + n - 1 - kept + (name == "correlate2d")) // 2 for m, n, kept in zip(a.shape, b.shape, result.shape)]
    padding = "constant" if mode == "valid" else _BOUNDARIES[given.get("boundary", "fill")]
    may_transform = not name.endswith("2d") and given.get("method") != "direct"
    if (axes := given.get("axes")) is not None or (may_transform and min(a.size, b.size) > _MOST_DIRECT_TAPS):
        axes = normalize_axis_tuple(range(a.ndim) if axes is None else constant_option("axes", axes), a.ndim)
        convolved = partial(_convolved_by_transform, axes, result)
    else:
        convolved = partial(_convolved, starts, result.shape, padding)
    if not d.varies(in1):
        return convolved(a, change)
    return convolved(d(in1), b) + convolved(a, change) if d.varies(in2) else convolved(d(in1), b)


for _name in ("convolve", "convolve2d", "correlate", "correlate2d", "fftconvolve", "oaconvolve"):
    derivative_of(f"scipy.signal.{_name}")(partial(_filtered, _name))


def _kinked(change: Any, x: Any, at: Any) -> Any:
    """Return the tangent of `x`, whose length is zero `at` some places."""
    operands = [as_value(y, dtype, x.shape) for y, dtype in ((change, x.dtype), (x, x.dtype), (at, BOOL))]
    return Tracer.holding(ops.Kink()(*operands))


def _change_of_length(length: Any, x: Any, change: Any, axis: Any) -> Any:
    """Return the tangent of a length.

    `length` has kept its axes. Where it has underflowed or overflowed, the direction of `x` is lost.
    """
    inverse = as_value(np.where(length == np.inf, np.nan, 1 / length), x.dtype, x.shape)
    direction: Any = Tracer.holding(ops.scale(x.read(), inverse))
    return (direction.conj() * _kinked(change, x, length == 0)).real.sum(axis)


def _change_of_distances(distances: Any, gaps: Any, change: Any, metric: Any) -> Any:
    """Return the tangent of distances.

    Between equal points it is 0, like that of `abs`.
    """
    if metric == "cityblock":
        return (np.sign(gaps) * _kinked(change, gaps, gaps == 0)).sum(-1)
    if metric == "euclidean":
        return _change_of_length(distances[..., None], gaps, change, -1)
    require_options({"metric": metric}, metric=("sqeuclidean",))
    return 2 * (gaps * change).sum(-1)


@derivative_of("scipy.spatial.cdist")
def _cross_distances(result: Any, d: Any, XA: Any, XB: Any, metric: Any = "euclidean", **options: Any) -> Any:
    gaps, change = as_array(XA, float)[:, None] - as_array(XB, float), d(XA)[:, None] - d(XB)
    require_options(options, w=(None,))
    return _change_of_distances(result, gaps, change, metric)


@derivative_of("scipy.spatial.pdist")
def _pair_distances(result: Any, d: Any, X: Any, metric: Any = "euclidean", **options: Any) -> Any:
    first, second = np.triu_indices(len(X), 1)
    gaps, change = (x[first] - x[second] for x in (as_array(X, float), d(X)))
    require_options(options, w=(None,))
    return _change_of_distances(result, gaps, change, metric)


@derivative_of("scipy.linalg.norm")
def _norm(result: Any, d: Any, a: Any, ord: Any = None, axis: Any = None, *args: Any, **options: Any) -> Any:
    require_fixed(ord=ord)
    require_options({"ord": ord}, ord=(None, 2) if as_array(a).ndim == 1 else (None,))
    x = as_array(a, np.result_type(as_array(a).dtype, result.dtype))
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    length = as_array(result).reshape([1 if n in axes else extent for n, extent in enumerate(x.shape)])
    return _change_of_length(length, x, d(a), axis).reshape(result.shape)


def _rearranged(module: str, name: str, result: Any, d: Any, *arrays: Any, **options: Any) -> Any:
    """Return the tangent of a function that only places elements among zeros.

    It is given their numbers, and so shows where they go.
    """
    if options or any(x is None or isinstance(x, str) for x in arrays):
        raise NoDerivative(f"with `{next(iter(options))}` as a keyword" if options else "with options")
    require_real(*arrays)
    changes = [d(x) for x in arrays]
    starts = np.cumsum([1, *[change.size for change in changes]])
    numbers = [np.arange(start, start + x.size).reshape(x.shape) for start, x in zip(starts, changes)]
    if name == "squareform" and result.ndim == 1:
        numbers = [np.triu(numbers[0], 1) + np.triu(numbers[0], 1).T]  # it insists on symmetry
    sources = getattr(sys.modules[module], name)(*numbers)
    return np.concatenate([np.zeros(1, result.dtype), *changes], None)[sources]


for _name in ("block_diag", "circulant", "hankel", "toeplitz"):
    derivative_of(f"scipy.linalg.{_name}")(partial(_rearranged, "scipy.linalg", _name))
derivative_of("scipy.spatial.squareform")(partial(_rearranged, "scipy.spatial.distance", "squareform"))


@dataclass(frozen=True)
class Fourier(Routine):
    """A discrete Fourier transform without scaling. Its matrix is symmetric, so it is its own transpose."""

    axes: tuple[int, ...]
    inverse: bool

    def run(self, z: np.ndarray) -> np.ndarray:
        return np.fft.ifftn(z, axes=self.axes, norm="forward") if self.inverse else np.fft.fftn(z, axes=self.axes)

    def on_device(self, first: ArrayType) -> DeviceForm | None:
        name, norm = ("ifftn", "forward") if self.inverse else ("fftn", None)
        return transform_form(name, first, first, norm, axes=self.axes)

    def vectorized(self, is_batched: tuple[bool, ...], size: int) -> Callable[..., Any]:
        return Fourier(tuple(axis + 1 for axis in self.axes), self.inverse).run


def _same_on_tangent(node: Node, tangents: Tangents) -> Tangents:
    return [tangents[0] and node.op(tangents[0])]


def _same_on_cotangent(node: Node, cotangent: Value, position: int) -> Value:
    return node.op(cotangent)


def fourier(z: Any, axes: tuple[int, ...], inverse: bool) -> Any:
    """Return the unscaled transform of a complex array, along axes that are counted from the front."""
    value = z.read()
    op = Library("fft", Fourier(axes, inverse), (value.type,), _same_on_tangent, _same_on_cotangent, min(axes))
    return Tracer.holding(op(value))


def resized(x: Any, extents: dict[int, int]) -> Any:
    """Return an array with some axes cut, or padded with zeros, to these extents."""
    x = x[tuple(slice(extents.get(axis)) for axis in range(x.ndim))]
    return np.pad(x, [(0, extents.get(axis, extent) - extent) for axis, extent in enumerate(x.shape)])


def _transform(name: str, result: Any, d: Any, /, *args: Any, **options: Any) -> Any:
    inverse, real, single = name.startswith("i"), "r" in name, name.endswith("t")
    given = dict(zip(("a", "n", "axis", "norm") if single else ("a", "s", "axes", "norm"), args), **options)
    sizes, change = given.get("n" if single else "s"), d(given.get("a", given.get("x")))  # SciPy calls it `x`
    sizes = sizes if sizes is None else [*map(as_size, sizes if np.iterable(sizes) else [sizes])]
    last = 1 if single else 2 if name.endswith("2") else change.ndim if sizes is None else len(sizes)
    axes = given.get("axis" if single else "axes")
    axes = normalize_axis_tuple(range(-last, 0) if axes is None else axes, change.ndim, allow_duplicate=True)
    if len(set(axes)) < len(axes):
        raise NoDerivative("when `axes` has an axis twice")
    extents, halved = {axis: result.shape[axis] for axis in axes}, axes[-1]
    if real and inverse:  # each frequency but the first and the highest stands for its mirror image too
        count = extents[halved] // 2 + 1
        weights = np.where(counting(count) * 2 % extents[halved], 2, 1).astype(np.float32)
        change = resized(change, {halved: count}) * weights.reshape(-1, *[1] * (change.ndim - 1 - halved))
    elif real:
        extents[halved] = change.shape[halved] if sizes is None or sizes[-1] < 0 else sizes[-1]
    z = as_array(resized(change, extents), np.result_type(result.dtype, np.complex64))
    power = {"ortho": 0.5, "forward": 1 - inverse}.get(given.get("norm"), inverse)  # type: ignore[arg-type]
    spectrum, points = fourier(z, axes, inverse), as_array(math.prod(extents.values()), float)
    if power:
        spectrum = spectrum / as_array(points if power == 1 else np.sqrt(points), part_dtype(z.dtype))
    return spectrum.real if real and inverse else resized(spectrum, {halved: result.shape[halved]})


def _legacy_transform(name: str, result: Any, d: Any, x: Any, *args: Any, **options: Any) -> Any:
    """Return the tangent of a complex transform of `scipy.fftpack`, which has no `norm` and says `shape` for `s`."""
    return _transform(
        name, result, d, x, *args[:2], **{"s" if key == "shape" else key: options[key] for key in options}
    )


@derivative_of(*[f"{package}.fft.{name}" for package in ("numpy", "scipy") for name in ("fftfreq", "rfftfreq")])
def _frequencies(result: Any, tangent: Any, /, n: Any, d: Any = 1.0, **options: Any) -> Any:
    return -result / d * tangent(d)


def _hermitian_transform(name: str, result: Any, d: Any, *args: Any, **options: Any) -> Any:
    """Return the tangent of `hfft` and its relatives, which are the real transforms the other way with a conjugate."""
    norm = args[3] if len(args) > 3 else options.get("norm")
    options["norm"] = {"ortho": "ortho", "forward": "backward"}.get(norm, "forward")  # type: ignore[arg-type]
    if name.startswith("i"):
        return _transform(name.replace("ih", "r"), result, d, *args[:3], **options).conj()
    return _transform(name.replace("h", "ir"), result, lambda x: d(x).conj(), *args[:3], **options)


for _name in [f"{way}hfft{axes}" for way in ("", "i") for axes in ("", "2", "n")]:
    _packages = ["scipy", "numpy"] if _name.endswith("t") else ["scipy"]
    derivative_of(*[f"{package}.fft.{_name}" for package in _packages])(partial(_hermitian_transform, _name))
for _name in [f"{way}{kind}fft{axes}" for way in ("", "i") for kind in ("", "r") for axes in ("", "2", "n")]:
    derivative_of(f"numpy.fft.{_name}", f"scipy.fft.{_name}")(partial(_transform, _name))
    if "r" not in _name:
        derivative_of(f"scipy.fftpack.{_name}")(partial(_legacy_transform, _name))
derivative_of("scipy.fft.fftshift")(lambda result, d, x, axes=None: np.fft.fftshift(d(x), axes))
derivative_of("scipy.fft.ifftshift")(lambda result, d, x, axes=None: np.fft.ifftshift(d(x), axes))
