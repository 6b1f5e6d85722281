"""`compile`, and the choice of device."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from typing import Any, overload

import numpy as np

from tracejit import foreign
from tracejit.errors import DeviceError, printable
from tracejit.frontend.core.trace import active_trace, refuse
from tracejit.frontend.core.tracer import Tracer
from tracejit.ir.dtypes import is_float
from tracejit.jit.compiled import Compiled, Parameters, Result
from tracejit.jit.options import Options
from tracejit.runtime import memory
from tracejit.runtime.devices import device_view, release_spare, to_gpu
from tracejit.tree import is_frozen, map_leaves

Function = Callable[..., Any]


@overload
def compile(  # a ufunc's signature is a set of overloads, of which `Parameters` would keep only the first
    fn: np.ufunc, *, device: str | None = ..., strict: bool = ..., precision: str = ..., debug_nans: bool = ...
) -> Compiled[..., Any]: ...


@overload
def compile(
    fn: Callable[Parameters, Result],
    *,
    device: str | None = ...,
    strict: bool = ...,
    precision: str = ...,
    debug_nans: bool = ...,
) -> Compiled[Parameters, Result]: ...


@overload
def compile(
    fn: None = None, *, device: str | None = ..., strict: bool = ..., precision: str = ..., debug_nans: bool = ...
) -> Callable[[Callable[Parameters, Result]], Compiled[Parameters, Result]]: ...


def compile(
    fn: Function | None = None,
    *,
    device: str | None = None,
    strict: bool = False,
    precision: str = "default",
    debug_nans: bool = False,
) -> Any:
    """Compile a NumPy function. It is traced once for each signature, on first use.

    Code that cannot be compiled runs in NumPy with a FallbackWarning; with `strict` it raises TraceError.
    `device` is "cpu", "cuda", or None for wherever the inputs live.
    `precision` is "default", "fast" or "highest": how much accuracy the compiler may trade for speed.
    With `debug_nans`, a call that would give a NaN raises FloatingPointError, naming the line that made it.
    """
    if device is not None:
        _require_device(device)
    if precision not in ("default", "fast", "highest"):
        raise ValueError(f"precision must be 'default', 'fast' or 'highest', not {precision!r}.")
    if fn is None:
        return functools.partial(compile, device=device, strict=strict, precision=precision, debug_nans=debug_nans)
    require_callable("compile", fn)
    if foreign.is_module(fn):
        raise TypeError(f"compile takes a function of NumPy arrays. {foreign.FOR_MODULES}")
    options = Options(strict=strict, device=device, precision=precision, debug_nans=debug_nans)
    if isinstance(fn, staticmethod | classmethod):
        return type(fn)(Compiled(fn.__func__, options))
    return wrapping(fn, fn, options)


def wrapping(inner: Any, function: Function, options: Options) -> Compiled:
    """Compile `function`, which wraps `inner`. If that is compiled already, its options stand where none is given."""
    return Compiled(function, options.around(inner.options) if issubclass(type(inner), Compiled) else options)


def _require_device(device: Any) -> None:
    if device not in ("cpu", "cuda"):
        raise ValueError(f"device must be 'cpu' or 'cuda', not {device!r}.")


def devices() -> tuple[str, ...]:
    """Return the devices that can be used, the fastest first: ("cuda", "cpu") or ("cpu",)."""
    from tracejit.runtime.cuda.driver import gpu

    try:
        gpu()
    except DeviceError:
        return ("cpu",)
    return ("cuda", "cpu") if importlib.util.find_spec("numba_cuda") else ("cpu",)


def to_device(tree: Any, device: str) -> Any:
    """Return nested arrays, moved to "cpu" or "cuda". Those already there, frozen ones and other leaves stay as they
    are.
    """
    _require_device(device)

    def moved(leaf: Any) -> Any:
        if type(leaf) is Tracer:
            refuse("`to_device` cannot be compiled. Move arrays outside the function.")
        leaf = foreign.as_numpy(leaf)
        if device == "cpu":
            return leaf if (view := device_view(leaf)) is None else np.asarray(view)
        if not isinstance(leaf, np.ndarray) or is_frozen(leaf):
            return leaf
        if type(leaf) not in (np.ndarray, np.memmap) or not (leaf.dtype.kind in "biuc" or is_float(leaf.dtype)):
            raise TypeError(
                f"only plain arrays of numbers can go to the GPU, not {printable(type(leaf).__name__)} of {leaf.dtype}."
            )
        return to_gpu(leaf)

    return map_leaves(moved, tree)


def empty_cache() -> None:
    """Give pooled memory back to the system and to the GPU's driver. Arrays and compiled functions stay valid."""
    if active_trace.get() is not None:
        refuse("`empty_cache` cannot be compiled. Call it outside the function.")
    memory.release_spare()
    release_spare()


def require_callable(transform: str, fn: Any) -> None:
    if not callable(fn) and not isinstance(fn, classmethod):
        raise TypeError(printable(f"{transform} takes a function, not {type(fn).__name__}. Its options are keywords."))
