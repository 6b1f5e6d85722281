"""Routes a NumPy call on traced arguments: to its implementation, to NumPy itself now, or to a library step."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from tracejit.errors import TraceError
from tracejit.frontend.core.numbers import Number, compute, with_numbers
from tracejit.frontend.core.opaque import has_opaque, opaque_call
from tracejit.frontend.core.overlap import may_overlap
from tracejit.frontend.core.poison import contents_of, is_list_stand_in
from tracejit.frontend.core.registry import Registry
from tracejit.frontend.core.trace import Trace, called_back, current_trace, refuse, refuse_opaque, run_operation
from tracejit.frontend.core.tracer import Origin, Tracer
from tracejit.frontend.library.known import impure_methods
from tracejit.frontend.library.purity import module_of
from tracejit.frontend.library.steps import SparseStandIn, call_step, is_callback, without_drawing
from tracejit.frontend.library.trials import ADVICE, is_compressed
from tracejit.frontend.operands import from_array, specimen, traced_within
from tracejit.frontend.records import RecordArray, adopted_records, has_separate_fields
from tracejit.frontend.scalars import choices
from tracejit.ir.assumptions import has_symbols
from tracejit.ir.dtypes import DTYPES
from tracejit.ir.graph import current_builder
from tracejit.ir.sizes import Size

# `@implements(np.function)` registers a traced form at run time, over any that `numpy_api` has. A program may do so,
# and capture does when it first reaches SciPy or bfloat16. A call is refused if it uses a parameter that the
# implementation leaves out, except for `out=`, which is handled here.
implements = Registry()

_CAST_TO_OUT = frozenset(("concatenate", "stack", "clip", "round"))  # the others compute in its dtype
_LENIENT = (None, "same_kind", "unsafe")  # of the values of `casting`
_TAKE_A_DEVICE = frozenset(
    "arange asanyarray asarray astype empty empty_like eye from_dlpack full full_like linspace ones ones_like zeros "
    "zeros_like".split()
)
_signature = cache(inspect.signature)


def registry_for(function: Callable[..., Any]) -> Registry | None:
    """Return the table that has a traced form of `function`, if one does."""
    registry = implements if function in implements else current_trace().semantics.functions
    return registry if function in registry else None


def dispatch(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    name = getattr(function, "__name__", "call")
    if current_trace().options.calls_opaque and has_opaque((args, kwargs)):
        return opaque_call(name, function, *args, **kwargs)
    for x in filter(is_list_stand_in, args):
        return run_operation(name, contents_of(x).passed_to, function, args, kwargs, partial(dispatch, function))
    if args and type(args[0]) is RecordArray:
        return RecordArray.__array_function__(args[0], function, (), args, kwargs)
    if deque in map(type, args):  # to NumPy it is a sequence like any other
        args = tuple(list(x) if type(x) is deque else x for x in args)
    if choices.is_among(function, args, kwargs):
        return run_operation(name, choices.call_library, dispatch, function, args, kwargs)
    registry = registry_for(function)
    if registry is not None and (function in registry.creators or _needs_tracing(args, kwargs)):
        compiled = partial(_call_implementation, name, function, registry[function])
        return run_operation(name, attempt, name, compiled, function, args, kwargs)
    return run_operation(name, call_library, name, function, *args, **kwargs)


def _needs_tracing(args: tuple, kwargs: dict) -> bool:
    """Return whether there is a tracer, or a changing number meets an array, so that NumPy's own function would
    pin it.
    """
    if Tracer in map(type, args):
        return True
    traced = traced_within([args, kwargs])
    return Tracer in map(type, traced) or (bool(traced) and not are_scalars([*args, *kwargs.values()]))


def are_scalars(values: Any) -> bool:
    return all(type(x) in (Number, int, float, complex, bool) or issubclass(type(x), np.generic) for x in values)


def _are_known(traced: list[Any]) -> bool:
    return all(type(x) is Number or x.known for x in traced)


def attempt(name: str, compiled: Callable[..., Any], function: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    """Call `compiled`; or, if it refuses, NumPy's own `function`. If that cannot be done either, it was right."""
    trace = current_trace()
    earlier = trace.verdict.refusal
    try:
        return compiled(*args, **kwargs)
    except TraceError as error:
        refusal, remembered = error, trace.verdict.refusal
    if name == "as_strided":  # on a copy, it would read beyond the end
        raise refusal
    trace.verdict.refusal = earlier
    try:
        return call_library(name, function, *args, **kwargs)
    except TraceError as error:
        if error.is_opaque:
            raise
        trace.verdict.refusal = remembered or trace.verdict.refusal
    raise refusal


@cache
def _positional_names(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = _signature(function).parameters.values()
    except ValueError:  # older versions of NumPy do not describe their C functions
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


@lru_cache(maxsize=4096)
def _objection(function: Callable[..., Any], count: int, keywords: tuple[str, ...]) -> str | None:
    """Return why `function` cannot be called with this many positional arguments and these keywords."""
    try:
        _signature(function).bind(*range(count), **dict.fromkeys(keywords))
    except TypeError as error:
        return str(error)
    return None


def _call_implementation(
    name: str, function: Callable[..., Any], implementation: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    names = _positional_names(function)
    is_described = kwargs and names and inspect.isfunction(inspect.unwrap(function))
    if is_described and (mistake := _objection(function, len(args), tuple(kwargs))):
        raise TypeError(mistake)  # what NumPy would reject too is a mistake, not a refusal
    # An implementation's positional parameters stop short of `out`. NumPy knows the names from there on.
    if "out" in names and len(args) <= len(names):
        place = names.index("out")
        args, kwargs = args[:place], dict(zip(names[place:], args[place:]), **kwargs)
    out = kwargs.pop("out", None)
    kwargs.pop("subok", None)  # no subclass of ndarray is ever traced
    if name in _TAKE_A_DEVICE and kwargs.get("device") in (None, "cpu"):
        kwargs.pop("device", None)
    if name.endswith(("var", "std")) and "correction" in kwargs and kwargs.get("ddof", 0) == 0:
        kwargs["ddof"] = kwargs.pop("correction")  # the array API standard's name for it
    if objection := _objection(implementation, len(args), tuple(kwargs)):
        refuse(f"this form of `{name}` cannot be compiled ({objection}). Leave that argument out.")
    result = implementation(*args, **kwargs)
    if out is None:
        return result
    out = out[0] if type(out) is tuple and len(out) == 1 else out
    casting: Any = "same_kind" if name in _CAST_TO_OUT and kwargs.get("casting") in _LENIENT else "no"
    if type(out) is not Tracer or out.shape != result.shape or not np.can_cast(result.dtype, out.dtype, casting):
        refuse(f"`{name}` can only be compiled with an `out` of the result's own shape and dtype.")
    out[...] = result
    return out


def call_library(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a pure function: now, if its arguments are known, and otherwise as a step of the program."""
    trace, purely = current_trace(), partial(_call_pure, name, function, args, kwargs)
    return trace.opaque.call_library(name, function, args, kwargs, purely) if trace.options.calls_opaque else purely()


def _call_pure(name: str, function: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    if has_symbols():
        args, kwargs = with_numbers(args), {key: with_numbers(item) for key, item in kwargs.items()}
    if _names_the_present(args):
        refuse_opaque("reading the date cannot be compiled. Do that outside the function.")
    traced = traced_within([args, kwargs])
    if _are_known(traced) and _makes_arrays_of_a_size(name, function, args, kwargs, traced):
        return _step_or_now(name, function, args, kwargs)
    if are_scalars([*args, *kwargs.values()]):
        by_position = partial(_with_keywords, function, tuple(kwargs)) if kwargs else function
        return _adopt(
            name, without_drawing(name, function, partial(compute, by_position, *args, *kwargs.values())), [], []
        )
    if not _are_known(traced) or _has_sparse([*args, *kwargs.values()]):
        return call_step(name, function, args, kwargs)
    if Tracer in map(type, traced) and any(type(x) is Number and isinstance(x, float | np.floating) for x in traced):
        return _step_or_now(name, function, args, kwargs)  # a float that meets an array may well change
    return call_now(name, function, args, kwargs)


def _has_sparse(x: Any) -> bool:
    return any(map(_has_sparse, x)) if type(x) in (list, tuple) else issubclass(type(x), SparseStandIn)


def _makes_arrays_of_a_size(name: str, function: Callable[..., Any], args: tuple, kwargs: dict, traced: list) -> bool:
    """Return whether a call such as `np.hanning(len(x))` takes a symbolic size, and returns arrays."""
    has_size = any(type(x) is Number and type(x.formula) is Size and not x.is_pinned for x in traced)
    if not (has_size and current_trace().lengths.may_define and current_trace().region is None):
        return False
    if not all(are_scalars(x if type(x) is tuple else [x]) for x in (*args, *kwargs.values())):
        return Tracer in map(type, traced)
    try:
        call = partial(function, *map(specimen, args), **{key: specimen(item) for key, item in kwargs.items()})
        result = without_drawing(name, function, call)
    except Exception:
        return False
    return {*map(type, result if type(result) is tuple else [result])} == {np.ndarray}


def _step_or_now(name: str, function: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    """Make a step of a call on known arrays, so that its numbers may change. If that is refused, they are pinned."""
    trace = current_trace()
    earlier = trace.verdict.refusal
    try:
        return call_step(name, function, args, kwargs)
    except TraceError:
        trace.verdict.refusal = earlier
    return call_now(name, function, args, kwargs)


def _names_the_present(x: Any) -> bool:
    """Return whether x is the string "now" or "today".

    NumPy takes these two strings for dates.
    """
    if type(x) in (list, tuple):
        return not {str, list, tuple}.isdisjoint(map(type, x)) and any(map(_names_the_present, x))
    return type(x) is str and x.lower() in ("now", "today")


def refuse_impure_methods(trace: Trace, kind: type) -> None:
    """Refuse a library's class once traced code names one of its impure methods.

    A library's class and its instances are used as they are, for as long as no impure method is named.
    """
    for method in impure_methods(kind):
        message = f"`{kind.__name__}.{method}` cannot be compiled, since it is not pure. Use it outside the function."
        trace.mentions.when([method], partial(refuse_opaque, message))


def _with_keywords(function: Callable[..., Any], keywords: tuple[str, ...], *values: Any) -> Any:
    return function(*values[: -len(keywords)], **dict(zip(keywords, values[-len(keywords) :])))


def call_now(name: str, function: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    """Run a function on known values. Arrays that it returns become constants of the trace."""
    passed: list[tuple[Tracer | None, np.ndarray]] = []

    def real(x: Any) -> Any:
        if type(x) is Number:
            return x.pin()
        if issubclass(type(x), list | tuple) and (traced_within(x) or any(type(i) is np.ndarray for i in x)):
            return [*map(real, x)] if isinstance(x, list) else tuple(map(real, x))
        if type(x) is dict:
            return {key: real(item) for key, item in x.items()}
        array = x.concrete(name) if type(x) is Tracer else x
        if type(array) is np.ndarray:
            passed.append((x if type(x) is Tracer else None, array))
        return array

    call = partial(function, *map(real, args), **{key: real(value) for key, value in kwargs.items()})
    if any(map(is_callback, (*args, *kwargs.values()))):
        # SciPy may call back very often, and would need the value of whatever the callback reads.
        if module_of(function).startswith("scipy") and not current_trace().options.calls_opaque:
            refuse_opaque(f"`{name}` cannot be compiled with a function to call back. {ADVICE}")
        call = partial(called_back, call)
    result = without_drawing(name, function, call)
    for tracer, array in passed:
        if tracer is not None and array.tobytes() != tracer.concrete(name).tobytes():
            tracer.write(from_array(array).read())
    return _adopt(name, result, passed, [])


def _adopt(
    name: str, result: Any, passed: list[tuple[Tracer | None, np.ndarray]], earlier: list[tuple[Tracer, np.ndarray]]
) -> Any:
    """Make constants of the arrays in a call's result. `earlier` collects them, each with its tracer."""
    if type(result) is not Number and is_compressed(result):
        return current_trace().environment.sparse_stand_in(result)
    if (
        isinstance(result, list | tuple)
        and not hasattr(result, "__dict__")
        and any(type(item) is np.ndarray for item in result)
    ):
        items = [_adopt(name, item, passed, earlier) for item in result]
        return items if isinstance(result, list) else tuple.__new__(type(result), items)
    if type(result) in (np.ndarray, np.recarray) and has_separate_fields(result.dtype):
        is_new = not any(np.may_share_memory(array, result) for _, array in passed) and result.flags.carray
        if is_new and not result.dtype.hasobject and current_trace().may_roll(source := current_builder().source):
            return adopted_records(result, source)
    if type(result) is not np.ndarray or result.dtype not in DTYPES:
        if current_trace().opaque.claims(result):
            refuse_opaque(f"`{name}` returns an opaque object.")
        refuse_impure_methods(current_trace(), type(result))
        return result
    owners: list[Any] = [tracer for tracer, array in passed if np.may_share_memory(array, result)]
    if any(owner is None for owner in owners):
        return result
    for tracer, array in passed:
        if array is result:
            return tracer
    adopted = from_array(result).with_writable(result.flags.writeable and all(owner.writable for owner in owners))
    owners += [tracer for tracer, array in earlier if may_overlap(array, result)]
    for owner in owners:
        adopted.storage.origin = Origin(name, current_builder().source)
        adopted.storage.share_memory(owner.storage, apart={tracer.storage for tracer, _ in earlier} - {owner.storage})
    earlier.append((adopted, result))
    return adopted
