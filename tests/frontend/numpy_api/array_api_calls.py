"""Calls of every function of the array API standard, 2024.12, with the keywords that the standard gives them.

A row is an expression over the namespace `xp` and the arrays that `arguments` makes. Rows of `SMOOTH` have a derivative
in `x`, `v`, `a` and `s`.
"""

import numpy as np

from tests.support import normal


def arguments():
    """Return the arrays by name. `x` lies between 0.1 and 0.9, and `s` is a stack of positive definite matrices."""
    a = normal(2, 3, 3)
    return {
        "x": 0.1 + 0.8 * np.random.default_rng(3).random((3, 4)),
        "v": normal(6),
        "a": a,
        "s": a @ a.mT + 3 * np.eye(3),
        "k": np.array([[3, 1, 0, 1], [2, 2, 0, 3], [1, 0, 3, 2]]),
        "b": normal(3, 4) > 0,
    }


def _rows(text):
    return [row.strip() for line in text.strip().splitlines() for row in line.split(" ; ")]


_UNARY = "abs acos asin asinh atan atanh cos cosh exp expm1 log log1p log2 log10 negative positive reciprocal sin sinh"
_BINARY = "add atan2 copysign divide hypot logaddexp maximum minimum multiply pow remainder subtract"
_COMPARING = "equal floor_divide greater greater_equal less less_equal nextafter not_equal"
_ON_INTEGERS = "bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor"
_TRANSFORMS = "fft ifft rfft irfft hfft ihfft"

SMOOTH = {
    "elementwise": [
        *[f"xp.{name}(x)" for name in f"{_UNARY} sqrt square tan tanh".split()],
        *[f"xp.{name}(x, x[0] + 0.013), xp.{name}(0.7, x), xp.{name}(x, 2)" for name in _BINARY.split()],
        *_rows("""
        xp.acosh(x + 1) ; xp.real(x * 1j + x), xp.imag(x * 1j), xp.conj(x * 1j), xp.sign(x + 1j)
        xp.clip(x, min=0.3, max=0.6), xp.clip(x, max=x[0] + 0.01), xp.clip(x, min=0.5), xp.clip(x)
        xp.clip(x, 0.2, None)
        xp.where(b, x, 0.0), xp.where(b, 1, x)
        """),
    ],
    "creation": _rows("""
        xp.asarray(x, dtype=xp.float64, device=x.device, copy=True), xp.asarray(x, copy=False), xp.asarray([v[0], 1.0])
        xp.astype(x, xp.complex128, copy=False, device=x.device) ; x.to_device(x.device), v[0].to_device("cpu")
        xp.from_dlpack(x), xp.from_dlpack(x, device=x.device, copy=True)
        xp.full((2, 3), v[0], dtype=x.dtype, device=x.device) ; xp.full_like(x, v[0], dtype=x.dtype, device=x.device)
        xp.linspace(v[0], v[1], num=5, dtype=x.dtype, device=x.device, endpoint=False)
        xp.meshgrid(v, x[0], indexing="ij") ; xp.tril(a, k=-1), xp.triu(a, k=1)
        """),
    "manipulation": _rows("""
        xp.broadcast_arrays(x, x[0]) ; xp.broadcast_to(v, shape=(2, 6))
        xp.concat([x, x], axis=1), xp.concat((x, v), axis=None)
        xp.expand_dims(x, axis=1), xp.expand_dims(x, axis=(0, -1))
        xp.flip(x, axis=1), xp.flip(x) ; xp.moveaxis(a, (0, 1), (2, 0)) ; xp.permute_dims(a, axes=(2, 0, 1))
        xp.repeat(x, 2, axis=0), xp.repeat(x, 2) ; xp.repeat(x, xp.asarray([1, 0, 2]), axis=0)
        xp.repeat(x, k[0], axis=1)
        xp.reshape(x, shape=(-1, 2), copy=True), xp.reshape(x, (12,), copy=False), xp.reshape(x.T, (12,), copy=None)
        xp.roll(x, shift=(1, 2), axis=(0, 1)), xp.roll(x, 5) ; xp.squeeze(x[None], axis=0)
        xp.stack([x, x * x], axis=-1)
        xp.tile(x, (2, 1, 2)) ; xp.unstack(x, axis=1) ; xp.take(x, k[0], axis=1), xp.take(v, k[0])
        xp.take_along_axis(x, k, axis=1), xp.take_along_axis(x, k) ; x[b], x[k[0] % 3, k[1]], x[..., None, ::-1]
        """),
    "statistics": _rows("""
        xp.cumulative_sum(x, axis=1, dtype=x.dtype, include_initial=True), xp.cumulative_sum(v)
        xp.cumulative_prod(x, axis=0, dtype=x.dtype, include_initial=True), xp.cumulative_prod(v)
        xp.max(x, axis=0, keepdims=True), xp.min(a, axis=(0, 2)) ; xp.mean(x, axis=1, keepdims=True)
        xp.sum(x, axis=(0, 1), dtype=x.dtype, keepdims=True), xp.prod(x, axis=0, dtype=x.dtype, keepdims=True)
        xp.std(x, axis=0, correction=1, keepdims=True), xp.var(x, correction=1.5), xp.var(x, axis=1, correction=0.0)
        xp.diff(x, axis=0, n=2, prepend=x[:1] * 2, append=x[1:] * 3), xp.diff(v)
        xp.sort(x, axis=0, stable=True), xp.sort(v, stable=False)
        xp.unique_values(v) ; xp.unique_counts(v).values ; xp.unique_inverse(x).values ; xp.unique_all(x).values
        """),
    "products": _rows("""
        xp.matmul(a, x), xp.linalg.matmul(a, x), a @ x
        xp.matrix_transpose(a), xp.linalg.matrix_transpose(a), a.mT, x.T
        xp.tensordot(a, x, axes=1), xp.linalg.tensordot(a, s, axes=((0, 1), (0, 2)))
        xp.vecdot(x, x * x, axis=0), xp.linalg.vecdot(x * 1j, x, axis=-1)
        xp.linalg.cross(a, s, axis=-2) ; xp.linalg.outer(v, x[0]) ; xp.linalg.diagonal(a, offset=1)
        xp.linalg.trace(a, offset=-1, dtype=a.dtype) ; xp.linalg.matrix_power(s, 3), xp.linalg.matrix_power(s, -2)
        [xp.linalg.vector_norm(a, axis=(0, 2), keepdims=True, ord=p) for p in (2, 1, 3, -1, xp.inf, -xp.inf)]
        [xp.linalg.matrix_norm(a, keepdims=True, ord=p) for p in ("fro", "nuc", 1, 2, -2, xp.inf)]
        """),
    "linalg": _rows("""
        xp.linalg.cholesky(s + s.mT) ; xp.linalg.cholesky(s + s.mT, upper=True) ; xp.linalg.det(a) ; xp.linalg.inv(a)
        xp.linalg.eigh(s + s.mT).eigenvalues, xp.linalg.eigh(s + s.mT).eigenvectors ** 2 ; xp.linalg.eigvalsh(s + s.mT)
        xp.linalg.pinv(x, rtol=1e-3) ; xp.linalg.qr(x.T, mode="reduced")
        xp.linalg.slogdet(a).logabsdet ; xp.linalg.solve(s, x), xp.linalg.solve(s, v[:3])
        [part ** 2 for part in xp.linalg.svd(x, full_matrices=False)] ; xp.linalg.svd(x).S ; xp.linalg.svdvals(a)
        """),
    "fft": [
        *[f'xp.fft.{name}(x, n=6, axis=0, norm="ortho"), xp.fft.{name}(v)' for name in _TRANSFORMS.split()],
        *[f'xp.fft.{name}n(a, s=(2, 4), axes=(0, 2), norm="forward")' for name in _TRANSFORMS.split()[:4]],
        "xp.fft.fftshift(x, axes=1), xp.fft.ifftshift(x)",
    ],
}

DISCRETE = {
    "rounding and logic": [
        *[f"xp.{name}(v * 3), xp.{name}(k)" for name in "ceil floor round sign signbit trunc".split()],
        *[f"xp.{name}(xp.where(b, x, xp.inf)), xp.{name}(xp.nan * v)" for name in ("isfinite", "isinf", "isnan")],
        *[f"xp.{name}(x, x[0]), xp.{name}(x, 0.5)" for name in _COMPARING.split()],
        *[f"xp.{name}(k, k[0]), xp.{name}(2, k)" for name in _ON_INTEGERS.split()],
        *[f"xp.logical_{name}(b, b[0]), xp.logical_{name}(b, True)" for name in ("and", "or", "xor")],
        "xp.bitwise_invert(k), xp.logical_not(b)",
    ],
    "constants": _rows("""
        xp.e, xp.pi, xp.inf, xp.newaxis, xp.__name__, xp.__array_api_version__
        xp.arange(1, stop=7, step=2, dtype=xp.int16, device=x.device), xp.arange(0.5, 2.0, 0.25, device=x.device)
        xp.empty((2, 3), dtype=xp.int8, device=x.device).shape, xp.empty_like(x, dtype=xp.uint8, device=x.device).dtype
        xp.eye(3, 4, k=1, dtype=xp.float32, device=x.device) ; xp.linspace(0, 1, 5, device=x.device)
        xp.zeros(3, dtype=xp.bool, device=x.device), xp.zeros_like(k, dtype=xp.uint16, device=k.device)
        xp.ones((2, 1), dtype=xp.complex64, device=x.device), xp.ones_like(b, dtype=xp.uint32, device=b.device)
        xp.asarray([1, 2], dtype=xp.int32, device=x.device), xp.asarray(2, dtype=xp.uint64), xp.astype(x, xp.int64)
        xp.fft.fftfreq(6, d=0.5, device=x.device), xp.fft.rfftfreq(6, d=0.5, device=x.device)
        """),
    "dtypes": _rows("""
        xp.can_cast(k, xp.float64), xp.can_cast(x.dtype, xp.float32), xp.result_type(x, k, xp.float32, 1j)
        xp.finfo(x.dtype).eps, xp.finfo(xp.float32).smallest_normal, xp.iinfo(k.dtype).max, xp.finfo(x.dtype).dtype
        xp.isdtype(x.dtype, "real floating"), xp.isdtype(k.dtype, ("bool", xp.int64))
        xp.broadcast_shapes(x.shape, (1, 4))
        xp.__array_namespace_info__().capabilities(), xp.__array_namespace_info__().default_device()
        xp.__array_namespace_info__().default_dtypes(device=x.device), xp.__array_namespace_info__().devices()
        xp.__array_namespace_info__().dtypes(kind="integral"), x.device, x.ndim, x.size, x.__dlpack_device__()
        """),
    "searching": _rows("""
        xp.argmax(x, axis=1, keepdims=True), xp.argmin(x) ; xp.nonzero(k) ; xp.count_nonzero(k, axis=0, keepdims=True)
        xp.count_nonzero(b) ; xp.all(b, axis=0, keepdims=True), xp.any(k, axis=(0, 1))
        xp.argsort(k, axis=0, stable=True)
        xp.searchsorted(v, x, side="right", sorter=xp.argsort(v)) ; xp.isin(k, k[0, :2], invert=True)
        xp.unique_all(k), xp.unique_counts(k), xp.unique_inverse(k), xp.sort(xp.unique_values(k))
        xp.cumulative_sum(b, axis=0, include_initial=True), xp.cumulative_prod(xp.astype(k, xp.int8), axis=1)
        xp.linalg.matrix_rank(a, rtol=0.5), xp.linalg.slogdet(a).sign, xp.linalg.pinv(a, rtol=1e-3)
        xp.linalg.qr(x.T, mode="complete").R
        """),
}
