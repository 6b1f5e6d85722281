"""The libraries' functions and classes that are known to be pure. Traced code is refused all the others.

A callable is judged by where it is defined, not by where it was found, so an alias or a patch cannot disguise one.
"""

from __future__ import annotations

import sys
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tracejit.errors import is_library
from tracejit.frontend.library.purity import has_impure_parameter


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


class _AllBut(NamedTuple):
    """Every name of a module but these, and but those that set something up."""

    names: frozenset[str] = frozenset()

    def __contains__(self, name: Any) -> bool:
        return name not in self.names and not name.startswith(("set_", "register_", "skip_"))


_ALL = _AllBut()

# These are indifferent to what their arguments are, so they are handed tracers.
_TRANSPARENT: dict[str, Any] = {
    **dict.fromkeys(_names("__future__ abc bisect collections copy dataclasses fractions functools"), _ALL),
    **dict.fromkeys(_names("heapq itertools numbers operator re reprlib string struct tracejit types"), _ALL),
    "argparse": _names("Namespace"),
    "builtins": _names(
        "__build_class__ abs all any ascii bin callable chr delattr dir divmod format getattr hasattr hash hex "
        "isinstance issubclass iter len locals max min next oct ord pow repr round setattr sorted sum vars"
    ),
    "contextlib": _names(
        "AbstractContextManager ContextDecorator ExitStack _GeneratorContextManager closing contextmanager "
        "nullcontext suppress"
    ),
    "decimal": _names("Context Decimal localcontext"),
    "enum": _AllBut(_names("global_enum")),
    "typing": _AllBut(_names("get_type_hints reveal_type")),
}
_MATRICES = [f"{form}_{kind}" for form in ("bsr", "coo", "csc", "csr", "dia") for kind in ("array", "matrix")]
# These need real values, so their calls are dispatched. An entry covers the modules within it that have none.
_NUMERIC: dict[str, Any] = {
    **dict.fromkeys(_names("cmath math ml_dtypes statistics"), _ALL),
    # Besides its scalar types, its ufuncs, and the functions of arrays that `__array_function__` can override.
    "numpy": _names(
        "arange array asanyarray asarray asarray_chkfinite ascontiguousarray asfortranarray asmatrix bartlett "
        "base_repr binary_repr blackman broadcast broadcast_shapes busdaycalendar datetime_data diag_indices dtype "
        "empty errstate eye finfo flatiter format_float_positional format_float_scientific from_dlpack "
        "frombuffer fromfunction "
        "fromiter fromstring full hamming hanning identity iinfo indices isdtype isfortran isscalar "
        "issubdtype iterable kaiser mask_indices matrix mintypecode ndarray ndenumerate ndindex nditer nested_iters "
        "ones poly1d promote_types recarray require row_stack tri tril_indices triu_indices typename ufunc vectorize "
        "zeros __array_namespace_info__ _CopyMode"
    ),
    **{f"numpy.{name}": _ALL for name in _names("char dtypes fft linalg ma polynomial strings")},
    **{f"numpy.lib.{name}": _ALL for name in _names("array_utils recfunctions scimath stride_tricks")},
    "numpy.lib": _names("NumpyVersion"),
    "numpy.rec": _names("array fromarrays fromrecords"),
    "numpy.testing": _names(
        "assert_ assert_allclose assert_almost_equal assert_approx_equal assert_array_almost_equal "
        "assert_array_almost_equal_nulp assert_array_equal assert_array_less assert_array_max_ulp assert_equal"
    ),
    **{f"scipy.{name}": _ALL for name in _names("cluster constants differentiate fftpack integrate interpolate")},
    **{f"scipy.{name}": _ALL for name in _names("linalg ndimage signal spatial stats")},
    "scipy.fft": _AllBut(_names("get_workers")),
    "scipy.linalg.interpolative": (),
    "scipy.optimize": _names("linear_sum_assignment nnls rosen rosen_der rosen_hess rosen_hess_prod"),
    "scipy.sparse": _names(
        "bicg bicgstab block_diag bmat cg connected_components diags diags_array dijkstra eye eye_array gmres hstack "
        "block_array identity kron kronsum laplacian lsqr matrix_power minres norm shortest_path spdiags spsolve "
        "spsolve_triangular tril triu vstack cgs gcrotmk lgmres lsmr qmr tfqmr " + " ".join(_MATRICES)
    ),
    "scipy.special": _AllBut(_names("errstate geterr seterr")),
}
_WRITE_OR_FORMAT = _names("array2string array_repr array_str save savetxt savez savez_compressed")
_OF_ARRAYS = type(np.sum)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


class Home(NamedTuple):
    """The module that offers a callable, and its name there. For a method that is its class's name."""

    module: str
    name: str

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    def __str__(self) -> str:
        return self.name if self.module == "builtins" else f"{self.module}.{self.name}"


def _offers(module_name: str, path: list[str], member: Any) -> bool:
    found = getattr(sys.modules.get(module_name), "__dict__", {}).get(path[0])
    for name in path[1:]:
        found = getattr(found, name, None)
    return found is member or getattr(found, "__func__", None) is member


def home_of(member: Any) -> Home | None:
    """Return where a library offers this function or class by name.

    None for one that is the user's or was made later.
    """
    kind = type(member)
    if not issubclass(kind, type) and is_users_class(kind):  # whose attributes may run the user's code
        return None
    if kind.__name__ == "fortran":
        return Home("scipy.linalg", member.__name__) if "scipy.linalg" in sys.modules else None
    module = getattr(member, "__module__", None)
    if not is_library(module):
        return None
    name = getattr(member, "__qualname__", None) or getattr(member, "__name__", "")
    packages, path = str(module).split("."), name.split(".")
    candidates = [".".join(packages[:count]) for count in range(1, len(packages) + 1)]
    for candidate in ("builtins", packages[0].removeprefix("_py_").lstrip("_"), *candidates):
        if _offers(candidate, path, member):
            return Home(candidate, path[0])
    is_built_in = issubclass(kind, type) and member.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE
    return Home(str(module).lstrip("_"), name) if is_built_in else None


def is_users_class(kind: type) -> bool:
    """Return whether it is written in Python and no library offers it.

    One from `make_dataclass` only claims to be theirs.
    """
    if kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE:
        return False
    return not str(kind.__module__).startswith("tracejit.") and home_of(kind) is None


def is_transparent(member: Any, home: Home) -> bool:
    """Return whether it is pure, and may be handed tracers."""
    is_built_in_type = home.module == "builtins" and isinstance(member, type)
    return is_built_in_type or home.name in _TRANSPARENT.get(home.package, ())


def is_transparent_module(module_name: str) -> bool:
    return module_name.partition(".")[0] in _TRANSPARENT


def is_numeric(member: Any, home: Home) -> bool:
    """Return whether it is pure, given real numbers and arrays."""
    if isinstance(member, type):
        if issubclass(member, np.generic):
            return True
        if home.module.startswith("scipy.stats"):  # most of them draw, and not all say so
            return False
    elif type(member) is _OF_ARRAYS:
        return home.name not in _WRITE_OR_FORMAT
    module = home.module
    while module and module not in _NUMERIC:
        module = module.rpartition(".")[0]
    if module == "numpy" and home.module != module:
        return False
    return home.name in _NUMERIC.get(module, ()) and not has_impure_parameter(member)


def is_pure_ufunc(ufunc: np.ufunc) -> bool:
    """Return whether a ufunc is pure. One from `np.frompyfunc` is not, since it calls a Python function."""
    return not ufunc.types or any("O" not in loop for loop in ufunc.types)


@lru_cache(maxsize=1024)
def impure_methods(kind: type) -> tuple[str, ...]:
    """Return the methods of a numeric library's class that draw random numbers or pictures."""
    if kind.__module__.partition(".")[0] not in ("scipy", "statistics"):
        return ()
    methods = {name: getattr(kind, name, None) for name in dir(kind) if not name.startswith("_")}
    return tuple(name for name, x in methods.items() if callable(x) and (name == "rvs" or has_impure_parameter(x)))
