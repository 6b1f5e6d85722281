"""Library steps of a program on the GPU: through CuPy where that gives NumPy's results, and otherwise on the host."""

from __future__ import annotations

import functools
import importlib
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from tracejit.ir.executable import ABSOLUTE, Addresses
from tracejit.ir.graph import Op, Shape
from tracejit.ir.ops.library import DeviceForm, form_on_device
from tracejit.ir.plan import LibraryCall, View
from tracejit.ir.sizes import named, substituted
from tracejit.ir.specialize import specialized
from tracejit.runtime.cuda.arrays import DeviceArray, copy_span, download, host_like, span_of
from tracejit.runtime.cuda.driver import ALIGNMENT, HOME_STREAM, gpu
from tracejit.runtime.cuda.launch import NUMBERS, Bases
from tracejit.runtime.formulas import Formulas

# On fewer elements than this, CuPy's many launches take longer than the trip to the host.
_FEWEST_ELEMENTS = 1 << 14


def locator(view: View, addresses: Addresses, formulas: Formulas) -> Callable[[Bases], DeviceArray]:
    """Return the function that finds a view's memory, given a call's base addresses."""
    dtype, rank = view.buffer.type.dtype, len(view.shape)
    slot, start = addresses.of(view.buffer, view.offset) if all(view.shape) else (ABSOLUTE, 0)
    sizes = formulas.getter([*view.shape, *[stride * dtype.itemsize for stride in view.strides], start])

    def located(bases: Bases) -> DeviceArray:
        numbers = sizes(bases[NUMBERS])
        return DeviceArray(bases[slot] + numbers[-1], numbers[:rank], dtype, numbers[rank:-1], None)

    return located


@functools.cache
def _cupy() -> Any:
    try:
        return importlib.import_module("cupy")
    except Exception:  # it is absent, or built for another version of CUDA
        return None


def cupy_form(op: Op, shapes: Iterable[Shape]) -> DeviceForm | None:
    """Return the function that runs a step on operands of these shapes through CuPy, or None if the host does."""
    sizes = [*map(math.prod, shapes)]
    form = form_on_device(op) if all(sizes) and sum(sizes) >= _FEWEST_ELEMENTS else None
    return form if form and _cupy() else None


class LocatedCall:
    """A library step, with the functions that find its operands, its results and the values of `symbols`."""

    def __init__(self, call: LibraryCall, addresses: Addresses, formulas: Formulas, symbols: Sequence[str]) -> None:
        self._op, self.source, self._symbols = call.op, call.source, symbols
        self.operands = [locator(view, addresses, formulas) for view in call.operands]
        self.results = [locator(view, addresses, formulas) for view in call.results]
        self._values = formulas.getter(map(named, symbols)) if specialized(call.op) is not call.op else None

    def op(self, bases: Bases) -> Op:
        if self._values is None:
            return self._op
        values = dict(zip(self._symbols, self._values(bases[NUMBERS])))
        return specialized(self._op, lambda size: substituted(size, values))


def library_step(call: LocatedCall, bases: Bases, stream: int) -> None:
    operands, results = ([find(bases) for find in finders] for finders in (call.operands, call.results))
    if (form := cupy_form(op := call.op(bases), [operand.shape for operand in operands])) is not None:
        try:
            return _through_cupy(form, operands, results, stream)
        except np.linalg.LinAlgError:
            pass
        except Exception as error:  # CuPy may lack one of NVIDIA's libraries, or the memory for its work
            message = (
                f"{call.source}: CuPy failed, so this step goes through the host ({type(error).__name__}: {error})"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=1)
    _through_host(op, operands, results, stream)


def _in_cupy(array: DeviceArray, is_read_only: bool) -> Any:
    """Return CuPy's view of an array. It names no stream, so CuPy waits for none."""
    described = {"shape": array.shape, "strides": array.strides or None, "typestr": array.dtype.str, "version": 2}
    described["data"] = array.address, is_read_only
    return _cupy().asarray(SimpleNamespace(__cuda_array_interface__=described))


def _through_cupy(form: DeviceForm, operands: list[DeviceArray], results: list[DeviceArray], stream: int) -> None:
    """Run a step on the home stream. Raises LinAlgError, with nothing stored, if NumPy might give another answer."""
    cupy, cupyx = _cupy(), importlib.import_module("cupyx")
    gpu().order(stream, HOME_STREAM)
    try:
        with cupy.cuda.Stream.null, cupyx.errstate(linalg="raise"):
            # cuFFT, and any view of pairs as complex numbers, need more than the alignment of an element.
            arrays = [_in_cupy(x, True).copy() if x.address % ALIGNMENT else _in_cupy(x, True) for x in operands]
            values = form(cupy, *arrays)
            if not all(value is True or cupy.isfinite(value).all() for value in values):
                raise np.linalg.LinAlgError("how infinities and NaN spread depends on the algorithm")
            for result, value in zip(results, values, strict=True):
                _in_cupy(result, False)[...] = value
    finally:
        gpu().order(HOME_STREAM, stream)


def _through_host(op: Op, operands: list[DeviceArray], results: list[DeviceArray], stream: int) -> None:
    arrays = [download(operand, stream) for operand in operands]
    for array in arrays:
        array.flags.writeable = False
    with np.errstate(all="ignore"):
        values = op.evaluate(*arrays)
    for target, value in zip(results, values if type(values) is list else [values]):
        if target.size:
            has_gaps = span_of(target)[1] != target.nbytes
            staged = download(target, stream) if has_gaps else host_like(target)  # gaps keep what they hold
            staged[...] = value
            copy_span(target, staged, stream)
