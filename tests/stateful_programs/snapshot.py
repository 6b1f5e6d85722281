"""Describes all the state that a script can reach, as plain data that two runs can be compared by."""

import array
import collections
import contextvars
import decimal
import functools
import io
import itertools
import queue
import random
import re
import types
import weakref
from contextlib import suppress

import numpy as np
import pandas as pd
from scipy import interpolate, sparse
from scipy.spatial.transform import Rotation
from sklearn.linear_model import Ridge

from tracejit.jit.compiled import Compiled

MODULE = "stateful_program"
_NUMBERS = (int, float, complex, np.number, np.bool_)
_NUMBER_IN_TEXT = re.compile(r"(-?\d+\.?\d*(?:e[-+]?\d+)?)")

# The state of libraries' objects, where their attributes do not show it or show caches too.
_CONTENTS = {
    np.random.Generator: lambda x: repr(x.bit_generator.state),
    np.random.RandomState: lambda x: hash((x.get_state()[1].tobytes(), *x.get_state()[2:])),
    random.Random: lambda x: hash(x.getstate()[1]),
    decimal.Context: lambda x: (x.prec, x.rounding),
    io.StringIO: lambda x: x.getvalue(),
    itertools.count: repr,
    contextvars.ContextVar: lambda x: x.get(),
    queue.Queue: lambda x: x.queue,
    weakref.ref: lambda x: x(),
    Rotation: lambda x: x.as_quat(),
    pd.DataFrame: lambda x: {name: x[name].to_numpy().copy() for name in x},
    Ridge: lambda x: (x.coef_, x.alpha),
    np.ma.MaskedArray: lambda x: np.ma.getmaskarray(x).copy(),
    interpolate.PPoly: lambda x: x.c,
    (sparse.sparray, sparse.spmatrix): lambda x: (x.data, x.toarray()),
    (bytearray, memoryview, array.array): list,
    functools.partial: lambda x: (x.func, x.args, x.keywords),
    types.CellType: lambda x: x.cell_contents,
    types.GeneratorType: lambda x: x.gi_frame and dict(x.gi_frame.f_locals),
    types.MethodType: lambda x: (x.__self__, x.__func__),
    (types.BuiltinMethodType, types.MethodWrapperType): lambda x: (x.__name__, x.__self__),
    (classmethod, staticmethod): lambda x: x.__func__,
    property: lambda x: x.fget,
}
_OPEN_LIBRARIES = ("argparse", "collections", "_thread", "functools", "numpy.polynomial", "types", "builtins")


def _is_programs(x):
    """Whether the program defined this function or class. `type(...)` can give a class its metaclass's module."""
    return any(each.__module__ in (MODULE, "options") for each in getattr(x, "__mro__", [x]))


def _parts(x):
    """The objects that `x` refers to, each with the text that leads there from it."""
    if isinstance(x, types.ModuleType):
        is_own = x.__name__ in (MODULE, "options") or x.__name__.startswith("settings_")
        return [(f".{name}", value) for name, value in sorted(vars(x).items()) if is_own and name[0] != "_"]
    if isinstance(x, type):
        items = sorted(vars(x).items()) if _is_programs(x) else []
        return [(f".{name}", value) for name, value in items if name[0] != "_" or name == "__version__"]
    if isinstance(x, types.FunctionType):
        names = ["__dict__", "__defaults__", "__kwdefaults__", "__closure__"] if _is_programs(x) else []
        return [(f".{name}", getattr(x, name)) for name in names]
    for kinds, contents in _CONTENTS.items():
        if isinstance(x, kinds):
            return [(".<contents>", contents(x))]
    parts = [(".__class__", type(x))] if _is_programs(type(x)) else []
    if isinstance(x, dict):
        parts += [(".<keys>", tuple(x)), *[(f"[{key!r}]", value) for key, value in x.items()]]
    for base in list, tuple, collections.deque, set, frozenset:
        if isinstance(x, base):
            parts += [(f"[{position}]", value) for position, value in enumerate(base.__iter__(x))]
    if isinstance(x, np.ndarray) and x.dtype == object:
        parts += [(f"[{position}]", value) for position, value in enumerate(x.flat)]
    if _is_programs(type(x)) or type(x).__module__.startswith(_OPEN_LIBRARIES):
        slots = [slot for base in type(x).__mro__ if _is_programs(base) for slot in vars(base).values()]
        for name in ["__dict__", *[slot.__name__ for slot in slots if type(slot) is types.MemberDescriptorType]]:
            with suppress(AttributeError):
                parts.append((f".{name}", object.__getattribute__(x, name)))
    return parts


def _summary(x):
    """What `x` is, apart from the objects that it refers to."""
    kind = type(x)
    name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
    if issubclass(kind, np.ndarray):
        values = None if x.dtype == object else x.tolist() if x.dtype.names else np.array(x)
        return name, str(x.dtype), x.shape, "writeable" if x.flags.writeable else "read-only", values
    if issubclass(kind, _NUMBERS):
        return name, np.array(x) if isinstance(x, float | np.floating) else repr(x)
    if issubclass(kind, type | types.FunctionType | types.ModuleType | np.ufunc):
        return name, x.__name__
    is_value = kind.__module__ in ("datetime", "fractions", "re", "operator") or kind is decimal.Decimal
    return (name, repr(x)) if is_value or issubclass(kind, str | range | slice | np.dtype) else (name,)


def _has_identity(x):
    """Whether Python promises anything about which references to it are to one object."""
    immutable = (*_NUMBERS, str, tuple, frozenset, range, slice, np.dtype, types.NoneType, decimal.Decimal)
    methods = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
    return not issubclass(type(x), immutable + methods) and type(x).__module__ not in ("datetime", "fractions")


def _overlaps(x, arrays):
    """Where the elements of `x` lie in each earlier array that shares memory with it."""
    return [
        f"at {x.ctypes.data - other.ctypes.data} in {path}, by {np.compress(np.greater(x.shape, 1), x.strides)}"
        for path, other in arrays
        if np.shares_memory(x, other)
    ]


def snapshot(roots):
    """A description of each object, by the shortest path to it. Any other path to it says which that is."""
    described, paths, arrays, pending = {}, {}, [], collections.deque(roots.items())
    while pending:
        path, x = pending.popleft()
        if issubclass(type(x), functools.partial) and type(x.func) is Compiled:  # a compiled method
            x = types.MethodType(x.func, *x.args)
        x = getattr(x, "__wrapped__", x) if type(x) in (Compiled, types.FunctionType) else x
        if _has_identity(x) and paths.setdefault(id(x), (path, x))[0] != path:
            described[path] = ("the same object as", paths[id(x)][0])
            continue
        described[path] = _summary(x)
        if issubclass(type(x), np.ndarray):
            described[path] += tuple(_overlaps(x, arrays))
            arrays.append((path, x))
        if not type(x).__module__.startswith("tracejit"):  # a stand-in that has escaped may raise when it is touched
            pending += [(path + step, part) for step, part in _parts(x)]
    return described


def is_same(a, b):
    """Whether two descriptions are equal but for rounding, which shows in printed numbers too."""
    if type(a) is not type(b):
        return False
    if isinstance(a, tuple | list):
        return len(a) == len(b) and all(map(is_same, a, b))
    if isinstance(a, np.ndarray):
        is_close = np.allclose(a, b, rtol=1e-5, atol=1e-9, equal_nan=True) if a.dtype.kind == "f" else np.all(a == b)
        return a.shape == b.shape and bool(is_close)
    if isinstance(a, str) and a != b:
        first, second = _NUMBER_IN_TEXT.split(a), _NUMBER_IN_TEXT.split(b)
        return first[::2] == second[::2] and all(map(_is_same_numeral, first[1::2], second[1::2]))
    return a == b or (a != a and b != b)


def _is_same_numeral(a, b):
    return a == b or (min(len(a), len(b)) > 7 and "." in a and "." in b and np.isclose(float(a), float(b), 1e-5, 0))
