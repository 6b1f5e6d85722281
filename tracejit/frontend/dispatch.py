"""Routes a NumPy call on traced arguments: to its implementation, to NumPy itself, or to a refusal."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np

from tracejit.errors import TraceError
from tracejit.frontend.numbers import Number, compute
from tracejit.frontend.operands import from_array, traced_within
from tracejit.frontend.trace import current_trace, refuse, run_operation
from tracejit.frontend.tracer import Tracer
from tracejit.ir.graph import DTYPES

Function = TypeVar("Function", bound=Callable[..., Any])

IMPLEMENTATIONS: dict[Callable[..., Any], Callable[..., Any]] = {}
_CREATORS: set[Callable[..., Any]] = set()
_signature = cache(inspect.signature)


def implements(*functions: Callable[..., Any], creates: bool = False) -> Callable[[Function], Function]:
    """Parameters that the implementation leaves out are refused. `out=` is handled here.

    One that `creates` arrays is used even when no argument is traced.
    """

    def register(implementation: Function) -> Function:
        IMPLEMENTATIONS.update(dict.fromkeys(functions, implementation))
        _CREATORS.update(functions if creates else ())
        return implementation

    return register


def dispatch(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    name = getattr(function, "__name__", "call")
    implementation = IMPLEMENTATIONS.get(function)
    has_tracer = any(type(found) is Tracer for found in traced_within([args, kwargs]))
    if implementation is None or not (has_tracer or function in _CREATORS or _mixes_numbers(args, kwargs)):
        return run_operation(name, call_library, name, function, *args, **kwargs)
    return run_operation(name, attempt, name, partial(_call_implementation, name, function), function, args, kwargs)


def _mixes_numbers(args: tuple, kwargs: dict) -> bool:
    """Whether a changing number meets an array, so that NumPy's own function would pin it."""
    return bool(traced_within([args, kwargs])) and not are_scalars([*args, *kwargs.values()])


def are_scalars(values: Any) -> bool:
    return all(type(x) in (Number, int, float, complex, bool) or issubclass(type(x), np.generic) for x in values)


def attempt(name: str, compiled: Callable[..., Any], function: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    """Call `compiled`; or, if it refuses and every argument is known, NumPy's own `function`."""
    trace = current_trace()
    earlier = trace.refusal
    try:
        return compiled(*args, **kwargs)
    except TraceError:
        if not all(type(found) is Number or found.known for found in traced_within([args, kwargs])):
            raise
    trace.refusal = earlier
    return call_library(name, function, *args, **kwargs)


@cache
def _positional_names(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = _signature(function).parameters.values()
    except ValueError:  # older versions of NumPy do not describe their C functions
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _call_implementation(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    implementation = IMPLEMENTATIONS[function]
    if kwargs and inspect.isfunction(inspect.unwrap(function)) and _positional_names(function):
        _signature(function).bind(*args, **kwargs)  # what NumPy would reject too is a mistake, not a refusal
    # An implementation's positional parameters stop short of `out`. NumPy knows the names from there on.
    if "out" in (names := _positional_names(function)) and len(args) <= len(names):
        place = names.index("out")
        args, kwargs = args[:place], dict(zip(names[place:], args[place:]), **kwargs)
    out = kwargs.pop("out", None)
    kwargs.pop("subok", None)  # no subclass of ndarray is ever traced
    try:
        _signature(implementation).bind(*args, **kwargs)
    except TypeError as error:
        refuse(f"this form of `{name}` cannot be compiled ({error}). Leave that argument out.")
    result = implementation(*args, **kwargs)
    if out is None:
        return result
    if type(out) is not Tracer or (out.shape, out.dtype) != (result.shape, result.dtype):
        refuse(f"`{name}` can only be compiled with an `out` of the result's own shape and dtype.")
    out[...] = result  # type: ignore[index]
    return out


def call_library(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run a pure function now, on real values. Arrays that it returns become constants of the trace."""
    if not kwargs and are_scalars(args):
        return _adopt(compute(function, *args), [])
    lent: list[tuple[Tracer | None, np.ndarray]] = []

    def real(x: Any) -> Any:
        if type(x) is Number:
            return x.pin()
        if type(x) in (list, tuple):
            return type(x)(map(real, x)) if traced_within(x) or any(type(i) is np.ndarray for i in x) else x
        if type(x) is Tracer and not x.known:
            refuse(
                f"`{name}` cannot be compiled on values that depend on the arguments. "
                "Call it outside the function, or write it with operations that can."
            )
        array = x.concrete(name) if type(x) is Tracer else x
        if type(array) is np.ndarray:
            lent.append((x if type(x) is Tracer else None, array))
        return array

    result = function(*map(real, args), **{key: real(value) for key, value in kwargs.items()})
    for tracer, array in lent:
        if tracer is not None and array.tobytes() != tracer.concrete(name).tobytes():
            tracer.write(from_array(array).read())
    return _adopt(result, lent)


def _adopt(result: Any, lent: list[tuple[Tracer | None, np.ndarray]]) -> Any:
    if isinstance(result, list | tuple) and any(type(item) is np.ndarray for item in result):
        items = [_adopt(item, lent) for item in result]
        return items if isinstance(result, list) else tuple.__new__(type(result), items)
    if type(result) is not np.ndarray or result.dtype not in DTYPES:
        return result
    owners: list[Any] = [tracer for tracer, array in lent if np.may_share_memory(array, result)]
    if any(owner is None for owner in owners):
        return result
    for tracer, array in lent:
        if array is result:
            return tracer
    adopted = from_array(result)
    for owner in owners:
        owner.storage.untracked_views.append(weakref.ref(adopted.storage))
        adopted.storage.untracked_views.append(weakref.ref(owner.storage))
    return adopted
