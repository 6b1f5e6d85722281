"""Copies of the user's functions, and of the things that hold or wrap one."""

from __future__ import annotations

import dis
import functools
import inspect
import types
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tracejit.frontend.capture import cached, libraries
from tracejit.frontend.capture.holders import UNREAD, NamespaceHolder, cell_holder, read_slot, slots_holder
from tracejit.frontend.capture.immutables import comparisons_in
from tracejit.frontend.capture.modules import lift_globals
from tracejit.frontend.capture.sparse import CapturedMatrix
from tracejit.frontend.capture.tripwire import is_tripwire, untraceable
from tracejit.frontend.library import known
from tracejit.frontend.mentions import EVERYTHING, names_used_by
from tracejit.frontend.random.distributions import Distribution
from tracejit.frontend.random.draws import CapturedGenerator
from tracejit.frontend.replay.output import with_templates
from tracejit.frontend.trace import refuse
from tracejit.frontend.wrapper import Wrapper

if TYPE_CHECKING:
    from tracejit.frontend.capture.world import World

_DESCRIPTIVE = ("__name__", "__qualname__", "__module__", "__doc__")
_LIFTED_WHEN_NAMED = ("__annotations__", *["__type_params__"] * hasattr(types.FunctionType, "__type_params__"))
_DEFAULTS = ("__defaults__", "__kwdefaults__")


def _function(world: World, real: types.FunctionType, name: str, label: str) -> Any:
    module = real.__globals__.get("__name__", "")
    if cached.is_dispatcher(real):
        world.guard_when_named(real, name, _DESCRIPTIVE)
        return cached.lift_dispatcher(world, real, name, label)
    if not known.is_library(module) or module == "builtins":
        return _clone(world, real, name, lift_globals)
    if module.startswith("tracejit"):
        world.require_same(name, real)
        return real
    # A library made this one on the fly. It may be a decorator's wrapper round the user's function, so it is followed.
    if known.is_transparent_module(module) or (real.__closure__ and _wraps_user_code(real)):
        return _clone(world, real, name, None)
    world.require_same(name, real)
    return world.remember(real, name, untraceable(real, f"`{module}.{real.__qualname__}`"))


def _clone(world: World, real: Any, name: str, lift_globals: Callable[[World, dict], Any] | None) -> Any:
    """Without `lift_globals`, it is a library's, and keeps its own."""
    script, trace, code = world.script, world.trace, real.__code__
    script.require(
        f"{name}.__code__ is {script.constant(code)} and {name}.__globals__ is {script.constant(real.__globals__)}"
    )
    originals = real.__closure__ or ()
    fresh = [world.copy_of(cell) is None for cell in originals]
    names = script.unpack(f"{name}.__closure__", len(originals)) if originals else []
    cells = [
        world.remember(cell, part, types.CellType(), mutable=True) if is_fresh else world.lift(cell, part, "")
        for cell, part, is_fresh in zip(originals, names, fresh)
    ]
    variables = lift_globals(world, real.__globals__) if lift_globals else real.__globals__
    clone = types.FunctionType(with_templates(code), variables, real.__name__, None, tuple(cells) or None)
    world.remember(real, name, clone, mutable=not cells)
    for cell, copy, part, key, is_fresh in zip(originals, cells, names, code.co_freevars, fresh):
        if is_fresh:
            if (contents := read_slot(cell, "cell_contents")) is not UNREAD:
                copy.cell_contents = world.lift(contents, f"{part}.cell_contents", f"{real.__qualname__}.{key}")
            else:
                script.require(f"{script.constant(read_slot)}({part}, 'cell_contents') is {script.constant(UNREAD)}")
            world.holders.append(cell_holder(part, copy))
    _lift_attributes(world, real, name, clone)
    if lift_globals is None:
        message = "the globals of a library's function cannot be compiled. Read them outside the function."
        trace.mentions.when(["__globals__", "__builtins__"], partial(refuse, message))
        return clone
    world.require_no_traps()
    comparisons = comparisons_in(code)
    trace.compared |= comparisons.names
    trace.identified_booleans |= comparisons.booleans
    trace.mentions.add(names_used_by(code))
    for key in _names_needed_at_once(code):
        variables.holder.load(key)
    return clone


def _lift_attributes(world: World, real: Any, name: str, clone: Any) -> None:
    """Those that a call needs are lifted now, and the others when traced code first names them."""
    script, when = world.script, world.trace.mentions.when

    def lift(key: str) -> None:
        holder.before[key] = world.lift_whole(getattr(real, key), f"{name}.{key}", f"{real.__qualname__}.{key}")
        setattr(clone, key, holder.before[key])

    for key in _DESCRIPTIVE:
        setattr(clone, key, getattr(real, key))
    world.guard_when_named(real, name, _DESCRIPTIVE)
    world.holders.append(holder := slots_holder(name, clone, [*_DESCRIPTIVE, *_DEFAULTS, "__code__", "__dict__"]))
    for key in _DEFAULTS:
        lift(key) if getattr(real, key) else when([key], partial(lift, key))
    for key in _LIFTED_WHEN_NAMED:
        when([key], partial(lift, key))
    if vars(real):
        lift("__dict__")
    else:
        script.require(f"not {name}.__dict__")
        world.namespace(vars(real), f"{name}.__dict__", vars(clone), real.__qualname__)


def _lift_when_named(world: World, real: Any, name: str, copy: Any, keys: Iterable[str]) -> NamespaceHolder:
    """These entries of a wrapper's `__dict__`. Few are ever read, and they lead to all that it wraps."""
    holder, when = world.namespace(vars(real), f"{name}.__dict__", vars(copy), ""), world.trace.mentions.when
    for key in {*keys, *_DESCRIPTIVE, "__wrapped__"}:
        when([key], partial(holder.load, key))
    return holder


def _built_in_method(world: World, real: Any, name: str, label: str) -> Any:
    """A method of a built-in type, whether or not it is bound."""
    if (owner := getattr(real, "__self__", None)) is not None and not isinstance(owner, types.ModuleType | type):
        world.script.require(f"{name}.__name__ == {real.__name__!r}")
        copy = world.lift(owner, f"{name}.__self__", label)
        if is_tripwire(copy) and not hasattr(type(copy), "methods") and type(copy) is not CapturedMatrix:
            return copy
        is_overridden = known.is_users_class(type(owner)) and getattr(owner, real.__name__) != real
        return untraceable(real, f"`{real.__qualname__}`") if is_overridden else getattr(copy, real.__name__)
    kind = owner if isinstance(owner, type) else getattr(real, "__objclass__", None)
    world.script.require(f"{name} == {world.script.constant(real)}")
    if kind is None or (home := known.home_of(kind)) is None:
        return untraceable(real, f"`{real.__qualname__}`")
    return libraries.lift_callable(world, real, home, world.script.constant(real), judged_by=kind)


def lift_method(world: World, real: types.MethodType, name: str, label: str) -> Any:
    world.require_type(name, real)
    owner = world.lift(real.__self__, f"{name}.__self__", label)
    if type(owner) in (CapturedGenerator, CapturedMatrix, Distribution):
        world.script.require(f"{name}.__func__ is {world.script.constant(real.__func__)}")
        return getattr(owner, real.__name__)
    if is_tripwire(owner):
        return owner
    method = types.MethodType(world.lift(real.__func__, f"{name}.__func__", label), owner)
    world.note_origin(real, name, method)
    return method


def _partial(world: World, real: functools.partial, name: str, label: str) -> Any:
    world.require_type(name, real)
    if known.is_users_class(type(real)):
        return world.remember(real, name, untraceable(real, f"using a {type(real).__qualname__}"), mutable=True)
    function, args, keywords = (
        world.lift_whole(getattr(real, key), f"{name}.{key}", f"{label}.{key}") for key in ("func", "args", "keywords")
    )
    if is_tripwire(function):
        return function
    copy = world.remember(real, name, partial(function, *args, **keywords), mutable=True, rarely_aliased=True)
    if copy.func is function and type(keywords) is dict:
        copy.__setstate__((function, args, keywords, None))  # which keeps the dict itself
    holder = _lift_when_named(world, real, name, copy, vars(real))
    world.holders.append(slots_holder(name, copy, ["__dict__"]))
    if not str(getattr(real.func, "__module__", "")).startswith("tracejit."):  # a transform keeps its own to itself
        world.script.require(f"[*{name}.__dict__] == {list(vars(real))!r}")
        world.trace.mentions.when(EVERYTHING, holder.load_all)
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
        if name in own("__dict__"):
            return own("__dict__")[name]
        found = getattr(own("_real"), name) if name.startswith("__") else None
        if name in ("__class__", *_DESCRIPTIVE):
            return found
        if name in (*_LIFTED_WHEN_NAMED, "__dict__"):  # for `functools.wraps`; code that names them has lifted them
            return own(name) if name == "__dict__" else type(found)()
        refuse(f"`.{name}` of a compiled or cached function cannot be compiled. Use it outside the function.")

    def __setattr__(self, name: str, *_: Any) -> None:
        refuse(f"changing `.{name}` of a compiled or cached function cannot be compiled. Do that outside it.")

    __delattr__ = __setattr__

    def __repr__(self) -> str:
        refuse("describing a compiled or cached function cannot be compiled. Use its `__name__`.")

    __dir__ = __repr__


def _sealed(world: World, real: Any, name: str, make_function: Callable[[], Any]) -> Any:
    copy = world.remember(real, name, SealedWrapper(real), mutable=True, rarely_aliased=True)
    object.__setattr__(copy, "function", make_function())
    _lift_when_named(world, real, name, copy, _LIFTED_WHEN_NAMED)
    return copy


def _wrapper(world: World, real: Wrapper, name: str, label: str) -> Any:
    world.require_type(name, real)
    world.script.require(f"{name}.precision == {real.precision!r}")
    return _sealed(world, real, name, lambda: world.lift(real.function, f"{name}.function", label))


def _cached_function(world: World, real: Any, name: str, label: str) -> Any:
    world.require_same(name, real)
    return _sealed(world, real, name, lambda: partial(cached.call_cached, world, real, label))


def _wraps_user_code(function: types.FunctionType) -> bool:
    inner = getattr(function, "__wrapped__", None)
    return inner is not None and not known.is_library(getattr(inner, "__module__", None))


def _names_needed_at_once(code: types.CodeType) -> list[str]:
    """The globals that a class body reads and that `del` removes, neither of which goes through `__missing__`."""
    inner = [name for item in code.co_consts if type(item) is types.CodeType for name in _names_needed_at_once(item)]
    if dis.opmap["DELETE_GLOBAL"] in code.co_code[::2]:
        inner += [step.argval for step in dis.get_instructions(code) if step.opname == "DELETE_GLOBAL"]
    return inner if code.co_flags & inspect.CO_OPTIMIZED else [*code.co_names, *inner]


LIFTERS: list[tuple[Any, Callable[..., Any]]] = [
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
