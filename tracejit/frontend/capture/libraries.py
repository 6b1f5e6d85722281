"""What traced code gets when it reaches for one of a library's functions, classes or objects.

Whatever `library.known` does not list as pure is a poison value.
"""

from __future__ import annotations

import decimal
import inspect
import threading
import types
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tracejit.frontend.capture import sparse
from tracejit.frontend.capture.builtin_functions import REPLACEMENTS
from tracejit.frontend.capture.holders import Change, Holder
from tracejit.frontend.core.poison import contents_of, is_list_stand_in, untraceable
from tracejit.frontend.core.trace import current_trace, refuse_opaque, run_operation
from tracejit.frontend.dispatch import dispatch, implements, refuse_impure_methods, registry_for
from tracejit.frontend.effects.distributions import Distribution, is_distribution, is_frozen_distribution
from tracejit.frontend.effects.draws import random_stand_in
from tracejit.frontend.library import known
from tracejit.frontend.library.filters import FILTERING
from tracejit.frontend.library.generators import shared_generators
from tracejit.frontend.library.known import Home
from tracejit.frontend.library.replacement import Replacement, replaced_by
from tracejit.frontend.numpy_api.assembling import SUBSCRIPTED
from tracejit.frontend.numpy_api.creation import convert_scalar
from tracejit.frontend.numpy_api.tables import SCIPY_FUNCTIONS
from tracejit.frontend.operands import as_array, traced_within
from tracejit.frontend.scalars import choices
from tracejit.ir.dtypes import bfloat16_type

if TYPE_CHECKING:
    from tracejit.frontend.capture.environment import Environment

_MATRIX_QUESTIONS = ("issparse", "isspmatrix")


def _call_ufunc(ufunc: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a ufunc from traced code.

    NumPy does not look inside a list for tracers.
    """
    for x in filter(is_list_stand_in, args):
        return run_operation("array", contents_of(x).passed_to, ufunc, args, kwargs, partial(_call_ufunc, ufunc))
    if choices.Choice in map(type, args) and type(ufunc) is np.ufunc:
        return choices.call_ufunc(ufunc, *args, **kwargs)
    operands = {"outer": 2, "reduceat": 2}.get(ufunc.__name__, getattr(ufunc, "nargs", 1))  # an axis may follow
    listed = [n < operands and issubclass(type(x), list | tuple) and bool(traced_within(x)) for n, x in enumerate(args)]
    return ufunc(
        *[run_operation("array", as_array, x) if is_listed else x for x, is_listed in zip(args, listed)], **kwargs
    )


@cache
def _dispatched(function: Callable[..., Any]) -> Replacement:
    """Return the stand-in for a NumPy function.

    One stand-in for each function, so that `reduction is np.sum` still holds.
    """
    is_sparse = str(getattr(function, "__module__", "")).startswith("scipy.sparse")
    return Replacement(function, sparse.call_function if is_sparse else dispatch, function)


def _signature(function: Any, **options: Any) -> Any:
    """Return a function's signature, by which portable code finds out which keywords it may pass."""
    if type(function) is types.FunctionType and not options:  # a clone has these once they have been named
        current_trace().mentions.add(("__annotations__", "__defaults__", "__kwdefaults__"))
        return inspect.signature(function)
    if type(function) is not Replacement or options:
        refuse_opaque("the signature of this function cannot be compiled. Read it outside the function.")
    return inspect.signature(replaced_by(function))


def called_form(member: Any) -> Any:
    """Return what replaces a type such as np.float32, or a ufunc or its method, where it is called.

    None for anything else.
    """
    kind = type(member)
    if kind is np.ufunc or (kind is types.BuiltinMethodType and type(member.__self__) is np.ufunc):
        return partial(_call_ufunc, member)
    if not issubclass(kind, type):
        return None
    converts = (kind is type and registry_for(member) is not None) or member is np.datetime64
    return _dispatched(member) if converts or str(member.__module__).startswith("scipy.sparse") else None


def _stand_in(environment: Environment, member: Any, home: Home, judged: Any) -> Any:
    """Return the stand-in for a library's member, or None if it may not be used."""
    is_class = isinstance(member, type)
    if is_class and issubclass(member, BaseException):
        return member
    if home.module.startswith("numpy.random") or home.package == "random":
        return random_stand_in(member, getattr(member, "__name__", home.name))
    if member is id:
        return Replacement(member, environment.real_id)
    if member is inspect.signature:
        return Replacement(member, _signature)
    if member is threading.get_ident:  # by which libraries file their settings
        call = f"{environment.guard_function.constant(member)}()"
        return Replacement(member, lambda: environment.capture(member(), call, "the thread"))
    if home.module == "builtins" and home.name in REPLACEMENTS and not isinstance(judged, type):
        return Replacement(member, REPLACEMENTS[home.name])
    if home.module == "warnings" and home.name in FILTERING:
        return Replacement(member, FILTERING[home.name])
    if known.is_transparent(judged, home) or (home.package == "scipy" and home.name in _MATRIX_QUESTIONS):
        if home.package == "decimal":
            watch_decimals(environment)
        return member
    if not known.is_numeric(judged, home):
        return None
    environment.require_no_traps()
    if is_class:
        if member is bfloat16_type():
            implements(judged)(partial(convert_scalar, judged))  # ml_dtypes may be loaded after this package
        refuse_impure_methods(environment.trace, member)
        return member
    if str(home) in SCIPY_FUNCTIONS and member not in implements:
        implements(member)(SCIPY_FUNCTIONS[str(home)])
    return _dispatched(member)


def capture_callable(environment: Environment, real: Any, home: Home, name: str, judged_by: type | None = None) -> Any:
    """Return the version of a library's function or class that traced code may use. A method is judged by its class."""
    environment.require_same(name, real)
    if (copy := _stand_in(environment, real, home, judged_by or real)) is None:
        return environment.remember(real, name, untraceable(real, f"`{home}`"))
    # A dry run has the library as it is, less what would leave a mark, such as files and random state.
    is_itself = copy is real or (environment.is_dry_run and real is not id)
    return real if is_itself else environment.remember(real, name, copy)


def capture_member(environment: Environment, real: Any, expression: str, label: str) -> Any:
    """Capture something from a library's module.

    Its numbers are constants, and its tables are read an entry at a time.
    """
    if type(real) in (float, complex):
        environment.require_same(expression, real)
        return environment.identities.note(real, environment.guard_function.constant(real), label, real)
    if type(real) in (types.MethodType, types.BuiltinMethodType) and id(real.__self__) in map(id, shared_generators()):
        return capture_callable(environment, real, Home("random", label), environment.guard_function.assign(expression))
    if type(real) is dict:
        environment.history.presume_log(label)
    return environment.capture(real, expression, label)


def capture_object(environment: Environment, real: Any, name: str, label: str) -> Any:
    """Return the stand-in for one of a library's objects that is no function and no class. None if there is none."""

    def attribute(key: str) -> Any:
        return environment.capture(getattr(real, key), f"{name}.{key}", f"{label}.{key}")

    if id(real) in SUBSCRIPTED:
        copy: Any = SUBSCRIPTED[id(real)]
    elif is_frozen_distribution(real) and type(real.dist).__module__.startswith("scipy."):
        copy = Distribution(real.dist, (attribute("args"), attribute("kwds")))
    elif is_distribution(real):
        copy = Distribution(real)
    else:
        return None
    environment.require_same(name, real)
    return real if environment.is_dry_run else environment.remember(real, name, copy)


def _decimal_context() -> str:
    return repr(decimal.getcontext())


@dataclass(eq=False)
class _DecimalHolder(Holder):
    environment: Environment

    def changes(self) -> list[Change]:
        if _decimal_context() != self.copy:  # its flags stay set, so this happens once
            self.environment.leave_call("this sets a flag of the decimal context. Compute it outside the function.")
        return []


def watch_decimals(environment: Environment) -> None:
    """Guard the context of `decimal`.

    Arithmetic on decimals is pure, but for its context.
    """
    if not any(type(holder) is _DecimalHolder for holder in environment.holders):
        now = _decimal_context()
        environment.guard_function.require(
            f"{environment.guard_function.constant(_decimal_context)}() == {now!r}", "the decimal context changes"
        )
        environment.holders.append(_DecimalHolder("", now, environment))
