"""Copies of the user's functions, and of the things that hold or wrap one."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tracejit.errors import is_library
from tracejit.frontend.capture import cached, libraries
from tracejit.frontend.capture.holders import UNREAD, NamespaceHolder, cell_holder, read_slot, slots_holder
from tracejit.frontend.capture.modules import capture_globals
from tracejit.frontend.capture.sets import with_literal_sets
from tracejit.frontend.capture.sparse import CapturedMatrix
from tracejit.frontend.core import bytecode
from tracejit.frontend.core.mentions import ANY, EVERYTHING, names_used_by
from tracejit.frontend.core.opaque import Opaque
from tracejit.frontend.core.poison import is_poison, untraceable
from tracejit.frontend.core.trace import Trace, refuse
from tracejit.frontend.core.wrapper import Wrapper
from tracejit.frontend.effects.distributions import Distribution
from tracejit.frontend.effects.draws import CapturedGenerator
from tracejit.frontend.effects.output import with_templates
from tracejit.frontend.library import known
from tracejit.frontend.rolling.rewriting import rewritten

if TYPE_CHECKING:
    from tracejit.frontend.capture.environment import Environment

_DESCRIPTIVE = ("__name__", "__qualname__", "__module__", "__doc__")
_CAPTURED_WHEN_NAMED = tuple(key for key in ("__annotations__", "__type_params__") if key in vars(types.FunctionType))
_HAS_LAZY_ANNOTATIONS = "__annotate__" in vars(types.FunctionType)  # from Python 3.14 on
_DEFAULTS = ("__defaults__", "__kwdefaults__")


def _function(environment: Environment, real: types.FunctionType, name: str, label: str) -> Any:
    module = real.__globals__.get("__name__", "")
    if cached.is_dispatcher(real):
        environment.guard_when_named(real, name, _DESCRIPTIVE)
        return cached.capture_dispatcher(environment, real, name, label)
    if not is_library(module) or module == "builtins":
        return _clone(environment, real, name, capture_globals)
    if module.startswith("tracejit"):
        environment.require_same(name, real)
        return real
    # A library made this one on the fly. It may be a decorator's wrapper round the user's function, so it is followed.
    if known.is_transparent_module(module) or (real.__closure__ and _wraps_user_code(real)):
        return _clone(environment, real, name, None)
    environment.require_same(name, real)
    return environment.remember(real, name, untraceable(real, f"`{module}.{real.__qualname__}`"))


def _clone(
    environment: Environment, real: Any, name: str, capture_globals: Callable[[Environment, dict], Any] | None
) -> Any:
    """Clone a function. Without `capture_globals`, it is a library's, and keeps its own globals."""
    guard_function, trace, code = environment.guard_function, environment.trace, real.__code__
    guard_function.require(
        f"{name}.__code__ is {guard_function.constant(code)} "
        f"and {name}.__globals__ is {guard_function.constant(real.__globals__)}"
    )
    originals = real.__closure__ or ()
    fresh = [environment.copy_of(cell) is None for cell in originals]
    names = guard_function.unpack(f"{name}.__closure__", len(originals)) if originals else []
    cells = [
        environment.remember(cell, part, types.CellType(), mutable=True)
        if is_fresh
        else environment.capture(cell, part, "")
        for cell, part, is_fresh in zip(originals, names, fresh)
    ]
    variables = capture_globals(environment, real.__globals__) if capture_globals else real.__globals__
    running = rewritten(code) if capture_globals and trace.loops.choices.rewrites else code
    running = with_literal_sets(with_templates(running))
    clone = types.FunctionType(running, variables, real.__name__, None, tuple(cells) or None)
    environment.remember(real, name, clone, mutable=not cells)
    for cell, copy, part, key, is_fresh in zip(originals, cells, names, code.co_freevars, fresh):
        if is_fresh:
            if (contents := read_slot(cell, "cell_contents")) is not UNREAD:
                copy.cell_contents = environment.capture(
                    contents, f"{part}.cell_contents", f"{real.__qualname__}.{key}"
                )
            else:
                guard_function.require(
                    f"{guard_function.constant(read_slot)}({part}, 'cell_contents') "
                    f"is {guard_function.constant(UNREAD)}"
                )
            environment.holders.append(cell_holder(part, copy))
    _capture_attributes(environment, real, name, clone)
    if capture_globals is None:
        message = "the globals of a library's function cannot be compiled. Read them outside the function."
        trace.mentions.when(["__globals__", "__builtins__"], partial(refuse, message))
        return clone
    environment.require_no_traps()
    _note_identity_tests(trace, code)
    trace.mentions.add(names_used_by(code))
    for key in bytecode.globals_accessed_directly(code):
        variables.holder.load(key)
    return clone


def _note_identity_tests(trace: Trace, code: types.CodeType) -> None:
    """Tell the trace what the code compares with `is`, since a stand-in does not have its original's identity."""
    tests = bytecode.identity_tests_in(code)
    trace.identity.compared |= tests.names
    if tests.has_others:
        trace.identity.compared.add(ANY)
    if tests.has_python_booleans:
        trace.identity.identified_booleans.add(bool)
    if tests.has_numpy_booleans:
        trace.identity.identified_booleans.add(np.bool_)


def _capture_attributes(environment: Environment, real: Any, name: str, clone: Any) -> None:
    """Capture a function's attributes.

    Those that a call needs are captured now, and the others when traced code first names them.
    """
    guard_function, when = environment.guard_function, environment.trace.mentions.when

    def capture(key: str) -> None:
        copy = environment.capture_whole(getattr(real, key), f"{name}.{key}", f"{real.__qualname__}.{key}")
        holder.before[key] = copy
        if key == "__annotations__" and _HAS_LAZY_ANNOTATIONS:
            clone.__annotate__ = lambda _: copy  # which is what `functools.wraps` passes on
        else:
            setattr(clone, key, copy)

    for key in _DESCRIPTIVE:
        setattr(clone, key, getattr(real, key))
    environment.guard_when_named(real, name, _DESCRIPTIVE)
    environment.holders.append(holder := slots_holder(name, clone, [*_DESCRIPTIVE, *_DEFAULTS, "__code__", "__dict__"]))
    for key in _DEFAULTS:
        capture(key) if getattr(real, key) else when([key], partial(capture, key))
    for key in _CAPTURED_WHEN_NAMED:
        when([key], partial(capture, key))
    if _HAS_LAZY_ANNOTATIONS:
        when(["__annotate__"], partial(refuse, "`__annotate__` cannot be compiled. Use `__annotations__`."))
    if vars(real):
        capture("__dict__")
    else:
        guard_function.require(f"not {name}.__dict__")
        environment.namespace(vars(real), f"{name}.__dict__", vars(clone), real.__qualname__)


def _capture_when_named(
    environment: Environment, real: Any, name: str, copy: Any, keys: Iterable[str]
) -> NamespaceHolder:
    """Capture these entries of a wrapper's `__dict__` when traced code names them.

    Few are ever read, and they lead to all that it wraps.
    """
    holder, when = (
        environment.namespace(vars(real), f"{name}.__dict__", vars(copy), ""),
        environment.trace.mentions.when,
    )
    for key in {*keys, *_DESCRIPTIVE, "__wrapped__"}:
        when([key], partial(holder.load, key))
    return holder


def _built_in_method(environment: Environment, real: Any, name: str, label: str) -> Any:
    """Capture a method of a built-in type, whether or not it is bound."""
    if (owner := getattr(real, "__self__", None)) is not None and not isinstance(owner, types.ModuleType | type):
        environment.guard_function.require(f"{name}.__name__ == {real.__name__!r}")
        copy = environment.capture(owner, f"{name}.__self__", label)
        if is_poison(copy) and not hasattr(type(copy), "methods") and type(copy) not in (CapturedMatrix, Opaque):
            return copy
        is_overridden = known.is_users_class(type(owner)) and getattr(owner, real.__name__) != real
        return untraceable(real, f"`{real.__qualname__}`") if is_overridden else getattr(copy, real.__name__)
    kind = owner if isinstance(owner, type) else getattr(real, "__objclass__", None)
    environment.guard_function.require(f"{name} == {environment.guard_function.constant(real)}")
    if kind is None or (home := known.home_of(kind)) is None:
        return untraceable(real, f"`{real.__qualname__}`")
    return libraries.capture_callable(
        environment, real, home, environment.guard_function.constant(real), judged_by=kind
    )


def capture_method(environment: Environment, real: types.MethodType, name: str, label: str) -> Any:
    environment.require_type(name, real)
    owner = environment.capture(real.__self__, f"{name}.__self__", label)
    if type(owner) in (CapturedGenerator, CapturedMatrix, Distribution):
        environment.guard_function.require(f"{name}.__func__ is {environment.guard_function.constant(real.__func__)}")
        return getattr(owner, real.__name__)
    if type(owner) is Opaque:
        return untraceable(real, f"`{real.__name__}`")
    if is_poison(owner):
        return owner
    method = types.MethodType(environment.capture(real.__func__, f"{name}.__func__", label), owner)
    environment.note_origin(real, name, method)
    return method


def _partial(environment: Environment, real: functools.partial, name: str, label: str) -> Any:
    environment.require_type(name, real)
    if known.is_users_class(type(real)):
        return environment.remember(real, name, untraceable(real, f"using a {type(real).__qualname__}"), mutable=True)
    function, args, keywords = (
        environment.capture_whole(getattr(real, key), f"{name}.{key}", f"{label}.{key}")
        for key in ("func", "args", "keywords")
    )
    if is_poison(function) and type(function) is not Opaque:
        return function
    copy = environment.remember(real, name, partial(function, *args, **keywords), mutable=True, rarely_aliased=True)
    if copy.func is function and type(keywords) is dict:
        copy.__setstate__((function, args, keywords, None))  # which keeps the dict itself
    holder = _capture_when_named(environment, real, name, copy, vars(real))
    environment.holders.append(slots_holder(name, copy, ["__dict__"]))
    if not str(getattr(real.func, "__module__", "")).startswith("tracejit."):  # a transform keeps its own to itself
        environment.guard_function.require(f"[*{name}.__dict__] == {list(vars(real))!r}")
        environment.trace.mentions.when(EVERYTHING, holder.load_all)
    return copy


class SealedWrapper(Wrapper):
    """The copy of a compiled or cached function. It can be called and described, and anything else is refused."""

    __slots__ = ("_real", "function", "precision")

    def __init__(self, real: Any) -> None:
        object.__setattr__(self, "_real", real)
        object.__setattr__(self, "precision", getattr(real, "precision", "default"))

    def __getattribute__(self, name: str) -> Any:
        own = partial(object.__getattribute__, self)
        if name in ("function", "precision", "__call__"):
            return own(name)
        if name == "__annotations__" and _HAS_LAZY_ANNOTATIONS:
            refuse("the annotations of a compiled or cached function cannot be compiled. Read them outside it.")
        if name in own("__dict__"):
            return own("__dict__")[name]
        found = getattr(own("_real"), name) if name.startswith("__") else None
        if name in ("__class__", *_DESCRIPTIVE):
            return found
        if name in (*_CAPTURED_WHEN_NAMED, "__dict__"):  # for `functools.wraps`; code that names them has captured them
            return own(name) if name == "__dict__" else type(found)()
        if name == "__annotate__":
            return lambda _: dict(self.__annotations__)
        refuse(f"`.{name}` of a compiled or cached function cannot be compiled. Use it outside the function.")

    def __setattr__(self, name: str, *_: Any) -> None:
        refuse(f"changing `.{name}` of a compiled or cached function cannot be compiled. Do that outside it.")

    __delattr__ = __setattr__

    def __repr__(self) -> str:
        refuse("describing a compiled or cached function cannot be compiled. Use its `__name__`.")

    __dir__ = __repr__


def _sealed(environment: Environment, real: Any, name: str, make_function: Callable[[], Any]) -> Any:
    copy = environment.remember(real, name, SealedWrapper(real), mutable=True, rarely_aliased=True)
    object.__setattr__(copy, "function", make_function())
    _capture_when_named(environment, real, name, copy, _CAPTURED_WHEN_NAMED)
    return copy


def _wrapper(environment: Environment, real: Wrapper, name: str, label: str) -> Any:
    environment.require_type(name, real)
    environment.guard_function.require(f"{name}.precision == {real.precision!r}")
    return _sealed(environment, real, name, lambda: environment.capture(real.function, f"{name}.function", label))


def _cached_function(environment: Environment, real: Any, name: str, label: str) -> Any:
    environment.require_same(name, real)
    return _sealed(environment, real, name, lambda: partial(cached.call_cached, environment, real, label))


def _wraps_user_code(function: types.FunctionType) -> bool:
    inner = getattr(function, "__wrapped__", None)
    return inner is not None and not is_library(getattr(inner, "__module__", None))


CAPTURERS: list[tuple[Any, Callable[..., Any]]] = [
    (types.FunctionType, _function),
    (functools.partial, _partial),
    (Wrapper, _wrapper),
    (cached.CACHED_FUNCTION, _cached_function),
    (
        (
            *(types.BuiltinFunctionType, types.MethodDescriptorType, types.ClassMethodDescriptorType),
            *(types.WrapperDescriptorType, types.MethodWrapperType, type(np.random.default_rng)),
        ),
        _built_in_method,
    ),
]
