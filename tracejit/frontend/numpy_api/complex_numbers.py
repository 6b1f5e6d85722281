"""The parts of complex arrays, and the functions that are about them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tracejit.frontend.core import strides
from tracejit.frontend.core.numbers import compute
from tracejit.frontend.core.registry import Registry
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.operands import as_array, as_result, as_value, is_weak, python_type, specimen
from tracejit.ir import ops
from tracejit.ir.dtypes import is_complex
from tracejit.ir.ops.complex import Component, conjugate, imaginary_part, join, real_part

implements = Registry()


def _component(z: Tracer, component: Component) -> Any:
    if z.python_type is np.ndarray:
        return z.viewed(component, z.shape, tuple(2 * stride for stride in z.element_strides))
    return Tracer.holding(component(z.read()), (), float) if is_weak(z) else as_result(component(z.read()))


def _traced(x: Any) -> Tracer:
    return x if type(x) is Tracer else as_array(x)


@implements(np.real)
def real(val: Any) -> Any:
    z = _traced(val)
    return _component(z, real_part) if is_complex(z.dtype) else z


@implements(np.imag)
def imag(val: Any) -> Any:
    z = _traced(val)
    if is_complex(z.dtype):
        return _component(z, imaginary_part)
    if z.python_type is not np.ndarray:
        return specimen(z).imag
    return Tracer.holding(ops.full(0, z.read().type), strides.compact(z.shape, z.element_strides), writable=False)


def set_part(z: Tracer, name: str, new: Any) -> None:
    """Trace `z.real = new` or `z.imag = new`."""
    if z.python_type is not np.ndarray:
        raise AttributeError(f"attribute '{name}' of '{z.python_type.__name__}' objects is not writable")
    if name == "imag" and not is_complex(z.dtype):
        raise TypeError("array does not have imaginary part to set")
    getattr(z, name)[...] = new


def conjugated(z: Any) -> Any:
    """Trace the method `conjugate`, which unlike the ufunc returns a real array itself."""
    if not is_complex(z.dtype):
        return z
    return Tracer.holding(conjugate(z.read()), (), complex) if is_weak(z) else np.conjugate(z)


def squared_modulus(z: Any) -> Any:
    return z.real * z.real + z.imag * z.imag if is_complex(z.dtype) else z * z


def to_complex(real: Any = 0, imag: Any = None) -> Any:
    """Return `complex(real, imag)`, which stays traced."""
    given = [real] if imag is None else [real, imag]
    if not any(type(x) is Tracer and not x.known for x in given):
        return compute(complex, *given)
    complex(*map(specimen, given))  # which arrays convert depends on NumPy's version
    if imag is None:
        return Tracer.holding(ops.reshape(as_value(real, np.dtype(complex)), ()), (), complex)
    if any(issubclass(python_type(x), complex | np.complexfloating) for x in given):
        return to_complex(real) + to_complex(imag) * 1j
    return Tracer.holding(join(*[ops.reshape(as_value(x, np.dtype(float)), ()) for x in given]), (), complex)


@implements(np.angle)
def angle(z: Any, deg: bool = False) -> Any:
    z = as_array(z)
    radians = np.arctan2(z.imag if is_complex(z.dtype) else 0, z.real)
    return radians * (180 / math.pi) if deg else radians


implements(np.isreal)(lambda x: as_array(x).imag == 0)
implements(np.iscomplex)(lambda x: as_array(x).imag != 0)
