"""A stand-in for CuPy: NumPy on the emulator's memory, with only the names that tracejit may use.

It differs from NumPy wherever CuPy does, so that a form which leans on NumPy's behaviour gives a wrong result here too.
"""

import contextlib
import types

import numpy as np

from tests.emulator import access
from tracejit.ir.index import reach

_AS_IN_NUMPY = "arange ascontiguousarray broadcast_to concatenate exp eye isfinite moveaxis sin".split()


def _solve(a, b):
    """cuSOLVER does not broadcast, and its rounding can turn a pivot of zero into a tiny one."""
    assert a.shape[:-1] == b.shape[:-1] and a.dtype in (np.float64, np.complex128)
    return np.linalg.solve(a + 1e-15 * abs(a).max() * np.eye(a.shape[-1]), b)


def _cholesky(a):
    return np.linalg.cholesky(a + 1e-15 * abs(a).max() * np.eye(a.shape[-1]))


def _irfft(a, n, axis, norm):
    """cuFFT's result is undefined unless the spectrum is that of a real signal."""
    impossible = np.moveaxis(a, axis, 0).imag[: n // 2 + 1 : n // 2 if n % 2 == 0 else n]
    return np.fft.irfft(a, n, axis, norm) + abs(impossible).sum()


def modules(emulator):
    """Return the stand-ins for `cupy` and `cupyx`."""

    def asarray(array):
        described = array.__cuda_array_interface__
        (address, is_read_only), dtype = described["data"], np.dtype(described["typestr"])
        shape, strides = described["shape"], described["strides"] or ()
        low, high = reach(shape, strides)
        data, state = emulator.memory.span(address + low, high - low + dtype.itemsize, writing=not is_read_only)
        shadow = np.ndarray((*shape, dtype.itemsize), np.uint8, state, -low, (*strides, 1))
        if not is_read_only:
            shadow[...] = access.WRITTEN
        assert shadow.all(), "read of unwritten memory"
        view = np.ndarray(shape, dtype, data, -low, strides)
        view.flags.writeable = not is_read_only
        return view

    class Streams:
        @property
        @contextlib.contextmanager
        def null(self):
            with emulator.operation(0), np.errstate(all="ignore"):
                yield

    cupy, cupyx = types.ModuleType("cupy"), types.ModuleType("cupyx")
    vars(cupy).update({name: getattr(np, name) for name in _AS_IN_NUMPY}, asarray=asarray)
    cupy.cuda = types.SimpleNamespace(Stream=Streams())
    cupy.fft = types.SimpleNamespace(fftn=np.fft.fftn, ifftn=np.fft.ifftn, rfftn=np.fft.rfftn, irfft=_irfft)
    cupy.linalg = types.SimpleNamespace(solve=_solve, cholesky=_cholesky)
    vars(cupy.linalg).update({name: getattr(np.linalg, name) for name in ("slogdet", "eigvalsh", "svd")})
    cupyx.errstate = lambda linalg: contextlib.nullcontext()
    return cupy, cupyx
