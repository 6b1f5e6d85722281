"""What the array API standard has beyond NumPy's classic functions. Most of its names are aliases of those."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracejit.frontend.core.registry import Registry
from tracejit.frontend.core.trace import current_trace, refuse
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.library.tangents import NoDerivative
from tracejit.frontend.operands import as_array, as_value, specimen
from tracejit.ir import ops
from tracejit.ir.graph import INT64

implements, derivative_of = Registry(), Registry()


def _namespace(self: Any, /, **options: Any) -> Any:
    """Return the array API namespace, which is the stand-in that traced code has for `numpy`."""
    return current_trace().environment.capture_constant(np.empty(0).__array_namespace__(**options), "numpy")


def _to_device(self: Any, /, *args: Any, **options: Any) -> Any:
    np.empty(0).to_device(*args, **options)  # for its errors
    return self


# Of arrays and of NumPy's scalars. A tracer stands for a NumPy array, so its device is "cpu" wherever the kernels run.
STANDARD_ATTRIBUTES: dict[str, Any] = {
    "__array_namespace__": _namespace,
    "__dlpack_device__": lambda self: np.empty(0).__dlpack_device__(),
    "device": property(lambda self: "cpu"),
    "to_device": _to_device,
}


@implements(np.from_dlpack)
def from_dlpack(x: Any, /, *, copy: bool | None = None) -> Any:
    if type(x) is not Tracer:
        refuse("`from_dlpack` of this cannot be compiled. Call it outside the function.")
    np.from_dlpack(np.empty(0, x.dtype) if x.python_type is np.ndarray else specimen(x))  # for its errors
    return np.copy(x) if copy else x[...]


def _opposite(norm: str | None) -> Any:
    """Return the scaling that gives the inverse of a Fourier transform the factor that `norm` gives the transform."""
    if norm not in (None, "backward", "ortho", "forward"):
        raise ValueError(f'Invalid norm value {norm}; should be "backward", "ortho" or "forward".')
    return "ortho" if norm == "ortho" else "backward" if norm == "forward" else "forward"


@implements(np.fft.hfft)
def hfft(a: Any, n: Any = None, axis: int = -1, norm: Any = None) -> Any:
    return np.fft.irfft(np.conjugate(as_array(a)), n, axis, _opposite(norm))


@implements(np.fft.ihfft)
def ihfft(a: Any, n: Any = None, axis: int = -1, norm: Any = None) -> Any:
    return np.conjugate(np.fft.rfft(as_array(a), n, axis, _opposite(norm)))


@derivative_of(np.unique, np.unique_values, np.unique_counts, np.unique_inverse, np.unique_all)
def _unique(result: Any, d: Any, ar: Any, *flags: Any, axis: Any = None, **options: Any) -> Any:
    """Return the tangent of the distinct values. Each moves with the first element that has it."""
    if axis is not None or flags[3:] not in ((), (None,)):
        raise NoDerivative("with `axis`")
    values, *others = result if isinstance(result, tuple) else [result]
    elements, changes = as_array(ar).ravel(), d(ar).ravel()
    order = as_value(np.argsort(elements, kind="stable"), INT64)
    ranks = np.searchsorted(Tracer.holding(ops.Gather()(elements.read(), order)), values)
    tangent = Tracer.holding(ops.Gather()(changes.read(), ops.Gather()(order, as_value(ranks, INT64))))
    return (tangent, *[None] * len(others)) if others else tangent
