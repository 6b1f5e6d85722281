"""What traced code gets when it reaches for a library.

NumPy's dispatch never sees `np.zeros` or `np.array`, so traced code is given a stand-in for the module. NumPy
itself is never patched, and other threads are unaffected. Anything not known to be pure is a tripwire.
"""

from __future__ import annotations

import builtins
import sys
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from tracejit.errors import is_user_file
from tracejit.frontend.capture.flow import asked_for, is_being_called
from tracejit.frontend.capture.tripwire import is_tripwire, trip, untraceable
from tracejit.frontend.dispatch import IMPLEMENTATIONS, dispatch
from tracejit.frontend.library.filters import FILTERING
from tracejit.frontend.library.purity import takes_a_seed
from tracejit.frontend.library.steps import ORIGINALS, Assembled
from tracejit.frontend.numpy_api.assembling import SUBSCRIPTED
from tracejit.frontend.numpy_api.complex_numbers import to_complex
from tracejit.frontend.numpy_api.creation import trace_conversions_to
from tracejit.frontend.numpy_api.protocols import to_float
from tracejit.frontend.numpy_api.special import recognise
from tracejit.frontend.operands import as_array, python_type, specimen, traced_within
from tracejit.frontend.random.distributions import Distribution, is_distribution, is_frozen_distribution
from tracejit.frontend.random.draws import GENERATORS, CapturedGenerator, random_stand_in
from tracejit.frontend.scalars import choices
from tracejit.frontend.scalars.numbers import Number, compute
from tracejit.frontend.trace import operation, refuse, run_operation
from tracejit.frontend.tracer import Tracer
from tracejit.ir.dtypes import bfloat16_type

# Pure, and indifferent to what their arguments are: these are handed tracers.
_TRANSPARENT = frozenset(
    "__future__ abc argparse bisect builtins collections contextlib copy dataclasses decimal enum fractions functools "
    "heapq itertools numbers operator re reprlib string struct tracejit types typing warnings".split()
)
# Pure, but they need real values: calls go through `dispatch`.
_NUMERIC = frozenset("cmath math ml_dtypes numpy scipy statistics".split())
_IMPURE_MODULES = ("scipy.io", "scipy.datasets", "scipy.optimize", "scipy.linalg.interpolative")
_PURE_OPTIMIZERS = frozenset(("nnls", "linear_sum_assignment"))
_MATRIX_QUESTIONS = frozenset(("issparse", "isspmatrix"))
_MATRIX_FUNCTIONS = frozenset(
    "bicg bicgstab block_diag bmat cg connected_components diags dijkstra eye gmres hstack identity kron kronsum "
    "laplacian lsqr minres norm shortest_path spdiags spsolve spsolve_triangular tril triu vstack".split()
)
_IMPURE_NAMES = frozenset(
    "DataSource breakpoint eval exec fromfile fromregex genfromtxt globals input load loadtxt memmap open open_memmap "
    "save savetxt savez savez_compressed seterr seterrcall warn warn_explicit chdir get_printoptions getbufsize geterr "
    "geterrcall info printoptions redirect_stderr redirect_stdout resetwarnings set_printoptions setbufsize setcontext "
    "show_config show_runtime showwarning".split()
)
_UFUNC_METHODS = ("accumulate", "outer", "reduce", "reduceat")


def is_library(module_name: str | None) -> bool:
    """Whether a module's code is trusted to stay as it is. Any other module is the user's, and is followed."""
    package = (module_name or "").partition(".")[0]
    if package in ("ml_dtypes", "numpy", "scipy", "tracejit"):
        return True
    return package in sys.stdlib_module_names and not is_user_file(
        getattr(sys.modules.get(package), "__file__", None) or "<frozen built-in>"
    )


def _converter(kind: type) -> Callable[..., Any]:
    return lambda *args, **kwargs: compute(kind, *args) if args and type(args[0]) is Number else kind(*args, **kwargs)


def _type(*args: Any, **kwargs: Any) -> type:
    if len(args) != 1:
        return type(*args, **kwargs)
    if issubclass(type(args[0]), CapturedGenerator | Distribution | Assembled):
        refuse("asking for the `type` of this cannot be compiled. Use isinstance.")
    return trip(*args) if is_tripwire(args[0]) else python_type(*args)


def _callable(x: Any) -> bool:
    return trip(x) if is_tripwire(x) else callable(x)


def _asking_a_specimen(question: Callable[[Any, Any], bool]) -> Callable[[Any, Any], bool]:
    """A tracer has an array's methods, `__len__` among them, even when it stands for a scalar."""
    return lambda x, subject: question(specimen(x) if type(x) in (Tracer, Number) else x, subject)


CALLED_BUILTINS: dict[str, Callable[..., Any]] = {
    "float": operation("float", lambda x=0.0: to_float(x)),
    "complex": operation("complex", to_complex),
    "int": _converter(int),
    "type": _type,
    "hasattr": _asking_a_specimen(hasattr),
    "isinstance": _asking_a_specimen(isinstance),
    "callable": _callable,
}
IMPURE_BUILTINS = {name: getattr(builtins, name) for name in _IMPURE_NAMES if hasattr(builtins, name)}


def _error_state(**modes: Any) -> np.errstate:
    if {"raise", "call", "log"} & set(modes.values()):
        refuse("compiled code does not trap floating-point errors. Test the result with np.isfinite instead.")
    return np.errstate(**modes)


def _moment(*args: Any) -> np.datetime64:
    if args and isinstance(args[0], str) and args[0].lower() in ("now", "today"):
        refuse("reading the date cannot be compiled. Do that outside the function.")
    return np.datetime64(*args)


def _call_ufunc(ufunc: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """NumPy does not look inside a list for tracers."""
    if choices.Choice in map(type, args) and type(ufunc) is np.ufunc:
        return choices.call_ufunc(ufunc, *args, **kwargs)
    operands = {"outer": 2, "reduceat": 2}.get(ufunc.__name__, getattr(ufunc, "nargs", 1))  # an axis may follow
    listed = [n < operands and issubclass(type(x), list | tuple) and bool(traced_within(x)) for n, x in enumerate(args)]
    return ufunc(
        *[run_operation("array", as_array, x) if is_listed else x for x, is_listed in zip(args, listed)], **kwargs
    )


def _is_pure(member: Any, module_name: str, name: str) -> bool:
    if not module_name.startswith("scipy"):
        return name not in _IMPURE_NAMES and module_name != "numpy.matlib"
    if name in _IMPURE_NAMES or name == "errstate" or takes_a_seed(member):
        return False
    if module_name.startswith("scipy.sparse"):
        return name in _MATRIX_FUNCTIONS or (name.endswith(("_array", "_matrix")) and name[:3] not in ("lil", "dok"))
    if module_name.startswith("scipy.stats"):
        return not isinstance(member, type)
    return name in _PURE_OPTIMIZERS or not module_name.startswith(_IMPURE_MODULES)


def _is_converter(kind: type) -> bool:
    return (type(kind) is type and kind in IMPLEMENTATIONS) or kind.__module__.startswith("scipy.sparse")


def library_object(real: Any, attribute: Callable[[str], Any]) -> Any:
    """The stand-in for one of SciPy's callables that is no plain function. None for anything else.

    `attribute` lifts one of its attributes.
    """
    if is_frozen_distribution(real) and type(real.dist).__module__.startswith("scipy."):
        return Distribution(real.dist, (attribute("args"), attribute("kwds")))
    if is_distribution(real):
        return Distribution(real)
    module = getattr(real, "__module__", None) if type(real).__module__ == "uarray" else None
    return stand_in(real, module, real.__name__) if module else None


def stand_in(member: Any, module_name: str, name: str, called: bool = False) -> Any:
    """The version of a library's function or class that traced code may use."""
    package = module_name.partition(".")[0].lstrip("_")
    if isinstance(member, np.ufunc) and called:
        return partial(_call_ufunc, member)
    if isinstance(member, np.ufunc) or (isinstance(member, type) and issubclass(member, BaseException)):
        return member
    if module_name.startswith("numpy.random") or package == "random":
        copy = random_stand_in(member, name)
        return untraceable(member, f"`{module_name}.{name}`") if copy is None else copy
    if is_distribution(member):
        return Distribution(member)
    if package == "scipy" and name in _MATRIX_QUESTIONS:
        return member
    if not _is_pure(member, module_name, name) or package not in _TRANSPARENT | _NUMERIC:
        return untraceable(member, f"`{module_name}.{name}`")
    if isinstance(member, type) and member is bfloat16_type():
        trace_conversions_to(member)  # only now, since it may have been loaded after this package
    if package == "scipy":
        recognise(member)
    if member is np.errstate:
        return _error_state
    if member is np.datetime64 and called:
        return _moment
    if package == "warnings" and name in FILTERING:
        return FILTERING[name]
    if package in _TRANSPARENT or (isinstance(member, type) and not (called and _is_converter(member))):
        return member
    return _dispatched(member)


@cache
def _dispatched(function: Callable[..., Any]) -> Callable[..., Any]:
    """One stand-in for each function, so that `reduction is np.sum` still holds."""
    ORIGINALS[copy := partial(dispatch, function)] = function
    return copy


def called_form(member: Any) -> Any:
    """What replaces a type such as np.float32 where it is called. None for anything else."""
    return _dispatched(member) if issubclass(type(member), type) and _is_converter(member) else None


def stood_in_for(x: Any) -> Any:
    """The library's function, if `x` is its stand-in."""
    return x.args[0] if type(x) is partial and x.func is dispatch and len(x.args) == 1 and not x.keywords else None


class LibraryModule(ModuleType):
    """`lift(member, name)` deals with whatever is neither a function nor a class.

    In a `rehearsal` it is the library as it is, less what would leave a mark, such as files and random state.
    """

    def __init__(self, real: ModuleType, lift: Callable[[Any, str], Any], rehearsal: bool) -> None:
        super().__init__(real.__name__)
        vars(self).update(_real=real, _lift=lift, _rehearsal=rehearsal)

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._real, name)
        if isinstance(member, np.ufunc) and not self._rehearsal and asked_for(sys._getframe(1)) in _UFUNC_METHODS:
            return SimpleNamespace(**{key: partial(_call_ufunc, getattr(member, key)) for key in _UFUNC_METHODS})
        if callable(member):
            called = isinstance(member, type | np.ufunc) and is_being_called(sys._getframe(1))
            copy = stand_in(member, self.__name__, name, called)
            return member if self._rehearsal and not is_tripwire(copy) else copy
        if id(member) in SUBSCRIPTED and not self._rehearsal:
            return SUBSCRIPTED[id(member)]
        is_constant = self.__name__.partition(".")[0] in _NUMERIC | _TRANSPARENT and type(member) not in GENERATORS
        return member if is_constant and not isinstance(member, ModuleType) else self._lift(member, name)

    def __setattr__(self, name: str, value: Any) -> None:
        refuse(f"assigning to `{self.__name__}.{name}` cannot be compiled. Do that outside the function.")
