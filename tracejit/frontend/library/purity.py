"""What is known of NumPy's and SciPy's functions, beyond what running one shows."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

# Their answers depend on where an array lies in memory, or they keep it, or they read beyond it.
_SEE_MEMORY = frozenset(
    "as_strided byte_bounds from_dlpack frombuffer getfield info isfortran may_share_memory nditer nested_iters "
    "require setfield shares_memory".split()
)
_ALWAYS_OVERWRITE = ("axpy", "copy", "scal", "swap", "bev", "bevd", "bevx")  # of the routines of BLAS and LAPACK
_IMPURE_PARAMETERS = frozenset(("rng", "random_state", "seed", "ax"))
# Given shapes and other arguments that suit them, these cannot fail on any contents of this many leading arguments,
# and their results' types do not depend on those contents. A quantile's does: a NaN keeps the array's dtype.
_TOTAL = {
    **dict.fromkeys("sort argsort lexsort partition argpartition sort_complex median nanmedian".split(), 1),
    **dict.fromkeys(("det", "slogdet"), 1),
    **{f"{inverse}{kind}fft{axes}": 1 for inverse in ("", "i") for kind in ("", "r", "h") for axes in ("", "2", "n")},
    **dict.fromkeys("fftshift ifftshift dct idct dst idst dctn idctn dstn idstn".split(), 1),
    **dict.fromkeys(("searchsorted", "isin"), 2),
    "interp": 3,
}


@lru_cache(maxsize=4096)
def parameter_names(function: Callable[..., Any]) -> tuple[str, ...]:
    try:
        return tuple(inspect.signature(function).parameters)
    except (TypeError, ValueError):  # not every function written in C describes itself
        return ()


def module_of(function: Callable[..., Any]) -> str:
    return getattr(getattr(function, "__objclass__", function), "__module__", None) or ""


def sees_memory(name: str) -> bool:
    return name in _SEE_MEMORY


def has_impure_parameter(function: Callable[..., Any]) -> bool:
    """Return whether it takes a seed, or axes to plot on."""
    return not _IMPURE_PARAMETERS.isdisjoint(parameter_names(function))


def harmless_arguments(function: Callable[..., Any]) -> int:
    """Return how many leading arguments may hold anything, without the call failing or its results changing type."""
    if isinstance(function, np.ufunc):
        return 0 if function in (np.power, np.float_power) else function.nin
    known = module_of(function).startswith(("numpy", "scipy.fft")) and not module_of(function).startswith("numpy.ma")
    return _TOTAL.get(getattr(function, "__name__", ""), 0) if known else 0


def suits_any_size(function: Callable[..., Any]) -> bool:
    """Return whether a function with harmless arguments takes all extents from 2 on, if it takes some."""
    return not getattr(function, "__name__", "").endswith("partition")


def takes_lengths(function: Callable[..., Any]) -> bool:
    """Return whether its integer arguments, other than axes, are only lengths to cut or pad an array to."""
    return bool(harmless_arguments(function)) and getattr(function, "__name__", "").rstrip("2n").endswith("fft")


def only_asks_to_write(function: Callable[..., Any]) -> bool:
    """Return whether a function rejects a read-only array that it never writes to."""
    return module_of(function).startswith("scipy.signal") and function.__name__ in ("sosfilt", "sosfiltfilt")


def may_overwrite(function: Callable[..., Any], args: tuple, kwargs: dict) -> bool:
    """Return whether a call may write to an operand unnoticed.

    SciPy's wrappers of LAPACK then write to an array even if it is read-only, and so may `ufunc.at`.
    """
    if isinstance(getattr(function, "__self__", None), np.ufunc):
        return function.__name__ == "at"
    if type(function).__name__ == "fortran" and function.__name__.endswith(_ALWAYS_OVERWRITE):
        return True
    named = [*zip(parameter_names(function), args), *kwargs.items()]
    return any(key.startswith("overwrite") and value for key, value in named)
