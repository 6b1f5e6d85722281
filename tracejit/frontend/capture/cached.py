"""Functions that keep a table of their own: `functools.lru_cache` and `functools.singledispatch`.

What is in the table is state like any other, so the guard function asks the real function for it on every call.
"""

from __future__ import annotations

import functools
import gc
import itertools
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from tracejit.frontend.capture.builtin_functions import class_of
from tracejit.frontend.capture.immutables import is_constant
from tracejit.frontend.core.bytecode import assigns_globals
from tracejit.frontend.core.mentions import names_used_by
from tracejit.frontend.core.trace import outside_trace, refuse
from tracejit.frontend.library import known
from tracejit.frontend.library.replacement import Replacement

if TYPE_CHECKING:
    from tracejit.frontend.capture.environment import Environment

CACHED_FUNCTION = type(functools.cache(id))
_DISPATCHER: Any = functools.singledispatch(id)
_WITH_EFFECTS = frozenset(("__import__", "exec", "globals", "input", "open", "print", "random", "rvs"))


def _table_of(cached: Any) -> dict:
    """Return the dict in which a cached function keeps its results, which has no name in Python."""
    return next(item for item in gc.get_referents(cached) if type(item) is dict and item is not vars(cached))


def _keyword_mark() -> Any:
    """Return what stands between the positional arguments and the keywords in a key."""
    cached: Any = functools.cache(dict)
    cached(name=None)
    return next(iter(_table_of(cached)))[0]


_KEYWORD_MARK = _keyword_mark()


def _is_cached(table: dict, is_typed: bool, args: tuple, keywords: tuple) -> bool:
    """Return whether a call would be a hit. Were the keys to change their form, it would only ever say no."""
    if len(args) == 1 and type(args[0]) in (int, str) and not (keywords or is_typed):
        return args[0] in table
    key = (*args, _KEYWORD_MARK, *itertools.chain(*keywords)) if keywords else args
    return key + tuple(map(type, [*args, *[item for _, item in keywords]] if is_typed else ())) in table


def _is_value(x: Any) -> bool:
    """Return whether it is a constant or a pure piece of a numeric library."""
    if is_constant(x) or issubclass(type(x), np.dtype):
        return True
    if type(x) is np.ufunc:
        return known.is_pure_ufunc(x)
    home = known.home_of(x) if callable(x) else None
    return home is not None and (known.is_numeric(x, home) or (home.module == "builtins" and type(x) is type))


def _is_self_contained(function: Any, environment: Environment) -> bool:
    """Return whether it reaches nothing but NumPy, SciPy, `math` and unchanged constants, so that it may run at any
    time.
    """
    if type(function) is not types.FunctionType or function.__closure__:
        return False
    if not is_constant((function.__defaults__, *(function.__kwdefaults__ or {}).values())):
        return False
    names, variables = names_used_by(function.__code__), function.__globals__
    for item in (variables[name] for name in names & variables.keys()):
        if type(item) is types.ModuleType:
            if item.__name__.partition(".")[0] not in ("math", "numpy", "scipy"):
                return False
        elif not _is_value(item):
            return False
    changed = {key for change in environment.changes() for key in change.objects[:1] if type(key) is str}
    return not assigns_globals(function.__code__) and names.isdisjoint(_WITH_EFFECTS | (changed & variables.keys()))


def call_cached(environment: Environment, real: Any, label: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call a cached function from traced code.

    A miss runs the user's code on the real objects, which have yet to see what this call has changed.
    """
    guard_function = environment.guard_function
    (values, spelled), (pairs, spelled_pairs) = map(environment.counterpart, (args, tuple(kwargs.items())))
    is_plain = all(map(_is_value, (*values, *dict(pairs).values())))
    if not (is_plain and _is_self_contained(real.__wrapped__, environment)):
        is_cached = functools.partial(_is_cached, _table_of(real), real.cache_parameters()["typed"])
        if not is_cached(values, pairs) and (
            environment.may_leave or environment.is_dry_run or environment.has_effects()
        ):
            environment.leave_call(
                f"`{real.__name__}` has no result for these arguments in its cache, and has to run in plain Python. "
                "Call it once beforehand."
            )
        reason = f"the cache of {real.__name__} lacks the arguments"
        guard_function.require(f"{guard_function.constant(is_cached)}({spelled}, {spelled_pairs})", reason)
    try:
        result = outside_trace(real, *values, **dict(pairs))
    except Exception as error:
        environment.leave_call(f"`{real.__name__}` raises {type(error).__name__}. Call it outside the function.")
    return environment.capture(
        result, f"{guard_function.constant(real)}(*{spelled}, **dict({spelled_pairs}))", f"{label}()"
    )


def is_dispatcher(function: Callable[..., Any]) -> bool:
    return function.__code__ in (_DISPATCHER.__code__, _DISPATCHER.dispatch.__code__)


def capture_dispatcher(environment: Environment, real: Any, name: str, label: str) -> Any:
    """Capture what `singledispatch` returns, or its `dispatch`."""
    environment.require_same(name, real)
    choose = getattr(real, "dispatch", real)

    def implementation(kind: type) -> Any:
        if (original := environment.original_of(kind)) is kind and known.is_users_class(kind):
            refuse("dispatching on a class that is made in the function cannot be compiled. Define it outside.")
        spelled = f"{environment.guard_function.constant(choose)}({environment.guard_function.constant(original)})"
        return environment.capture(choose(original), spelled, label)

    def call(*args: Any, **kwargs: Any) -> Any:
        return implementation(class_of(args[0]))(*args, **kwargs) if args else real()

    if real is choose:
        return environment.remember(real, name, Replacement(real, implementation))
    return environment.remember(real, name, Replacement(real, call, dispatch=implementation))
