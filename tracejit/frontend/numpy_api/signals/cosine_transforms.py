"""The derivatives of the discrete cosine and sine transforms."""

from __future__ import annotations

import importlib
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tracejit.frontend.core.registry import Registry
from tracejit.frontend.library.tangents import NoDerivative
from tracejit.frontend.numpy_api.derivatives import constant_option
from tracejit.frontend.numpy_api.matrices import counting
from tracejit.frontend.numpy_api.sample_derivatives import resized
from tracejit.frontend.numpy_api.signals.linear_operators import LinearOperator, on_axis
from tracejit.frontend.operands import shape_of

derivative_of = Registry()

_TRANSPOSED_TYPES = {1: 1, 2: 3, 3: 2, 4: 4}
_INVERSE_NORMS = {"backward": "forward", "forward": "backward", "ortho": "ortho"}
# To be orthogonal, a transform multiplies these ends of its input by the root of 2, and divides these of its result.
_SCALED_ENDS: dict[tuple[str, int], tuple[tuple[int, ...], tuple[int, ...]]] = {
    ("dct", 1): ((0, -1), (0, -1)),
    ("dct", 2): ((), (0,)),
    ("dct", 3): ((0,), ()),
    ("dst", 2): ((), (-1,)),
    ("dst", 3): ((-1,), ()),
}


@dataclass(frozen=True)
class _CosineTransform(LinearOperator):
    """A multiple of an orthogonal cosine or sine transform. Its transpose differs only in the type."""

    family: str
    type: int
    norm: str

    name = "dct"

    def apply(self, x: np.ndarray) -> np.ndarray:
        transform = getattr(importlib.import_module("scipy.fft"), f"{self.family}n")
        if x.dtype.kind == "c":  # for which SciPy ignores `orthogonalize`
            return self.apply(x.real) + 1j * self.apply(x.imag)
        return transform(x, self.type, axes=self.axes, norm=self.norm, orthogonalize=True)

    def adjoint(self, y: Any) -> Any:
        return replace(self, type=_TRANSPOSED_TYPES[self.type])(y)


def _with_ends_scaled(x: Any, axes: tuple[int, ...], ends: tuple[int, ...], factor: float) -> Any:
    for axis in axes:
        places = counting(x.shape[axis])
        for end in ends:
            x = x * on_axis(np.where((places[::-1] if end else places) == 0, factor, 1).astype(x.dtype), axis, x.ndim)
    return x


def _transform(package: str, name: str, result: Any, d: Any, *args: Any, **options: Any) -> Any:
    family, is_single = name.strip("in"), name.endswith("t")
    length, axis = ("n", "axis") if is_single else ("s" if package == "fft" else "shape", "axes")
    given = dict(zip(("x", "type", length, axis, "norm", "overwrite_x", "workers", "orthogonalize"), args), **options)
    kind, norm = constant_option("type", given.get("type", 2)), given.get("norm") or "backward"
    if name.startswith("i"):  # which in `fftpack` is not scaled
        kind, norm = _TRANSPOSED_TYPES[kind], _INVERSE_NORMS[norm] if package == "fft" else norm
    if (axes := given.get(axis)) is None:
        lengths = given.get(length)
        count = 1 if is_single else result.ndim if lengths is None else math.prod(shape_of(lengths))
        axes = range(-count, 0)
    axes = normalize_axis_tuple(constant_option("axes", axes), result.ndim)
    change = resized(d(given["x"]).astype(result.dtype), {axis: result.shape[axis] for axis in axes})
    if not axes:
        return change
    is_orthogonal = norm == "ortho" if given.get("orthogonalize") is None else given["orthogonalize"]
    if result.dtype.kind == "c" and is_orthogonal != (norm == "ortho"):
        raise NoDerivative(f"with `orthogonalize` for {result.dtype}")
    before, after = ((), ()) if is_orthogonal else _SCALED_ENDS.get((family, kind), ((), ()))
    transform = _CosineTransform(tuple(axis - result.ndim for axis in axes), family, kind, norm)
    change = transform(_with_ends_scaled(change, axes, before, math.sqrt(0.5)))
    return _with_ends_scaled(change, axes, after, math.sqrt(2))


for _package in "fft", "fftpack":
    for _name in [f"{way}{family}{axes}" for way in ("", "i") for family in ("dct", "dst") for axes in ("", "n")]:
        derivative_of(f"scipy.{_package}.{_name}")(partial(_transform, _package, _name))
