"""Copies of the user's functions, and of the things that hold or wrap one."""

from __future__ import annotations

import contextvars
import functools
import inspect
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from tracejit.frontend.capture.flow import identifies_booleans
from tracejit.frontend.capture.holders import UNREAD, DictHolder, SealedWrapper, cell_holder, read_slot
from tracejit.frontend.capture.libraries import is_library, stand_in
from tracejit.frontend.capture.sparse import CapturedMatrix
from tracejit.frontend.capture.tripwire import is_tripwire
from tracejit.frontend.random.distributions import Distribution
from tracejit.frontend.random.draws import CapturedGenerator
from tracejit.frontend.replay.output import with_templates
from tracejit.frontend.wrapper import Wrapper

if TYPE_CHECKING:
    from tracejit.frontend.capture.world import World

_CACHED_FUNCTION = type(functools.cache(id))


def _function(world: World, real: types.FunctionType, name: str, label: str) -> Any:
    module = real.__globals__.get("__name__", "")
    library = is_library(module)
    # A library's closure may be a decorator's wrapper around the user's function, so it is followed.
    if library and (real.__closure__ is None or module.startswith("tracejit") or not _wraps_user_code(real)):
        return _library_function(world, real, name, label)
    script = world.script
    script.require(
        f"{name}.__code__ is {script.constant(real.__code__)} "
        f"and {name}.__globals__ is {script.constant(real.__globals__)}"
    )
    originals = real.__closure__ or ()
    fresh = [world.copy_of(cell) is None for cell in originals]
    names = script.unpack(f"{name}.__closure__", len(originals)) if originals else []
    cells = [
        world.remember(cell, part, types.CellType(), mutable=True) if is_fresh else world.lift(cell, part, "")
        for cell, part, is_fresh in zip(originals, names, fresh)
    ]
    if not library and identifies_booleans(real.__code__):
        world.trace.identifies_booleans = True
    variables: Any = real.__globals__ if library else world.globals(real.__globals__)
    clone = world.remember(
        real, name, types.FunctionType(with_templates(real.__code__), variables, real.__name__, None, tuple(cells))
    )
    clone.__qualname__, clone.__doc__ = real.__qualname__, real.__doc__
    for cell, copy, part, key, is_fresh in zip(originals, cells, names, real.__code__.co_freevars, fresh):
        if is_fresh:
            if (contents := read_slot(cell, "cell_contents")) is not UNREAD:
                copy.cell_contents = world.lift(contents, f"{part}.cell_contents", f"{real.__qualname__}.{key}")
            world.holders.append(cell_holder(part, copy))
    for key in ("__defaults__", "__kwdefaults__", "__dict__"):
        if getattr(real, key):
            setattr(clone, key, world.lift(getattr(real, key), f"{name}.{key}", f"{real.__qualname__}.{key}"))
    if not vars(real):
        script.require(f"not {name}.__dict__")
        world.holders.append(DictHolder(f"{name}.__dict__", vars(clone), {}, dict))
    if not library:
        for key in _names_in_class_bodies(real.__code__):
            variables.holder.load(key)
    return clone


def _library_function(world: World, real: Any, name: str, label: str) -> Any:
    owner = getattr(real, "__self__", None)
    if owner is not None and not isinstance(owner, types.ModuleType | type):
        world.script.require(f"{name}.__name__ == {real.__name__!r}")
        copy = world.lift(owner, f"{name}.__self__", label)
        return copy if is_tripwire(copy) and type(copy) is not CapturedMatrix else getattr(copy, real.__name__)
    world.script.require(f"{name} == {world.script.constant(real)}")
    module = getattr(real, "__module__", None) or getattr(
        owner or getattr(real, "__objclass__", None), "__module__", ""
    )
    copy = stand_in(real, module, real.__name__)
    return real if world.is_rehearsal and not is_tripwire(copy) else copy


def _method(world: World, real: types.MethodType, name: str, label: str) -> Any:
    world.require_type(name, real)
    owner = world.lift(real.__self__, f"{name}.__self__", label)
    if type(owner) in (CapturedGenerator, CapturedMatrix, Distribution):
        world.script.require(f"{name}.__func__ is {world.script.constant(real.__func__)}")
        return getattr(owner, real.__name__)
    if is_tripwire(owner):
        return owner
    return types.MethodType(world.lift(real.__func__, f"{name}.__func__", label), owner)


def _partial(world: World, real: functools.partial, name: str, label: str) -> Any:
    world.require_type(name, real)
    function, args, keywords = (
        world.lift(getattr(real, key), f"{name}.{key}", f"{label}.{key}") for key in ("func", "args", "keywords")
    )
    return (
        function
        if is_tripwire(function)
        else world.remember(real, name, functools.partial(function, *args, **keywords))
    )


def _wrapper(world: World, real: Wrapper, name: str, label: str) -> Any:
    copy = world.remember(real, name, SealedWrapper(real))
    world.require_type(name, real)
    world.script.require(f"{name}.precision == {real.precision!r}")
    copy.function = world.lift(real.function, f"{name}.function", label)
    return copy


def _cached_function(world: World, real: Any, name: str, label: str) -> Any:
    """What is in the cache is state like any other, so the script asks the real function for it."""
    world.require_same(name, real)

    def call(*args: Any, **kwargs: Any) -> Any:
        (values, spelled), (pairs, spelled_pairs) = map(world.counterpart, (args, tuple(kwargs.items())))
        result = outside_trace(real, *values, **dict(pairs))
        return world.lift(result, f"{name}(*{spelled}, **dict({spelled_pairs}))", f"{label}()")

    copy = world.remember(real, name, SealedWrapper(real))
    copy.function = call
    return copy


def _wraps_user_code(function: types.FunctionType) -> bool:
    inner = getattr(function, "__wrapped__", None)
    return inner is not None and not is_library(getattr(inner, "__module__", None))


def outside_trace(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return contextvars.Context().run(function, *args, **kwargs)


def _names_in_class_bodies(code: types.CodeType) -> list[str]:
    """Unlike a function, a class body reads its globals without going through `__missing__`."""
    inner = [name for item in code.co_consts if type(item) is types.CodeType for name in _names_in_class_bodies(item)]
    return inner if code.co_flags & inspect.CO_OPTIMIZED else [*code.co_names, *inner]


LIFTERS: list[tuple[Any, Callable[..., Any]]] = [
    (types.FunctionType, _function),
    (types.MethodType, _method),
    (functools.partial, _partial),
    (Wrapper, _wrapper),
    (_CACHED_FUNCTION, _cached_function),
    (
        (
            types.BuiltinFunctionType,
            types.MethodDescriptorType,
            types.WrapperDescriptorType,
            type(np.sum),
            type(np.random.default_rng),
        ),
        _library_function,
    ),
]
