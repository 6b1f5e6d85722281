"""Every attribute and protocol of each kind of stand-in gives Python's answer, or is refused.

The walk takes `dir` of the real thing, so a new version of Python or NumPy adds its new attributes by itself. Each is
read, called, changed between two calls, and assigned and deleted by traced code. Then come the protocols, which
Python looks up without going through attributes. Exceptions are caught inside, since a call that raises is run plainly.
"""

import functools
import re
import sys
import types
import warnings

import numpy as np
import pytest

import tracejit
from tests.support import interpreting

IMPORTS = """
import abc, argparse, collections, collections.abc, copy, dataclasses, decimal, enum, fractions, functools, io
import logging, math, numbers, operator, random, re, sys, types, typing
import numpy as np
import scipy.sparse, scipy.stats
import tracejit

def holding(subject, **attributes):
    for key, item in attributes.items():
        setattr(subject, key, item)
    return subject
"""
DEFINITIONS = {
    "function": "def function(x: int = 1, *, y=2.0) -> float:\n 'Its text.'\n return x + y\nfunction.tag = 3",
    "Base": "class Base:\n size: int = 1\n __version__ = 1.5\n def method(self, x=1): return self.size * x",
    "Abstract": "class Abstract(abc.ABC): pass",
    "Failure": "class Failure(Exception): limit = 1.0",
    "Slotted": "class Slotted: __slots__ = ('first', 'second')",
    "Mode": "class Mode(enum.Enum): ON, OFF = 1, 2.5",
    "Level": "class Level(enum.IntFlag): LOW, HIGH = 1, 2",
    "Table": "class Table(dict): pass",
    "Pair": "Pair = collections.namedtuple('Pair', 'first second')",
    "Record": "@dataclasses.dataclass\nclass Record: rate: float = dataclasses.field(default=0.5, metadata={'a': 1})",
}

# What is passed in, and what traced code makes of it.
KINDS = {
    "module": ("holding(types.ModuleType('settings', 'Its text.'), rate=0.5)", "x"),
    "globals": ("holding(types.ModuleType('settings'), rate=0.5)", "vars(x)"),
    "library module": ("operator", "x"),
    "numeric module": ("np.fft", "x"),
    "class": ("Base", "x"),
    "abstract class": ("Abstract", "x"),
    "exception class": ("Failure", "x"),
    "enumeration": ("Mode", "x"),
    "dataclass": ("Record", "x"),
    "function": ("function", "x"),
    "method": ("Base().method", "x"),
    "partial": ("functools.partial(function, y=4.0)", "x"),
    "compiled function": ("tracejit.compile(function)", "x"),
    "cached function": ("functools.cache(function)", "x"),
    "dispatching function": ("functools.singledispatch(function)", "x"),
    "library function": ("np.ones", "x"),
    "function of arrays": ("np.sum", "x"),
    "builtin": ("len", "x"),
    "instance": ("holding(type('Derived', (Base,), {})(), weight=2.0)", "x"),
    "slots": ("holding(Slotted(), first=1.5)", "x"),
    "member": ("Mode.OFF", "x"),
    "flag": ("Level.LOW", "x"),
    "record": ("Record()", "x"),
    "field": ("dataclasses.fields(Record)[0]", "x"),
    "namespace": ("types.SimpleNamespace(rate=0.5)", "x"),
    "named tuple": ("Pair(1.5, 'text')", "x"),
    "tuple": ("(1.5, 1)", "x"),
    "list": ("[1.5, 1, 0]", "x"),
    "deque": ("collections.deque([1.5, 1, 0], 3)", "x"),
    "dict": ("{1: 1.5, 0: 2}", "x"),
    "ordered dict": ("collections.OrderedDict({1: 1.5, 0: 2})", "x"),
    "default dict": ("collections.defaultdict(list, {0: 2})", "x"),
    "subclass of dict": ("holding(Table({1: 1.5}), name='text')", "x"),
    "set": ("{8, 0, 1}", "x"),
    "float": ("1.5", "x"),
    "complex": ("1.5 + 1j", "x"),
    "NumPy float": ("np.float32(1.5)", "x"),
    "NumPy integer": ("np.int64(3)", "x"),
    "array": ("np.array([[1.0, 2.0], [4.0, 3.0]])", "x"),
    "array of integers": ("np.array([1, 0])", "x"),
    "swapped array": ("np.array([1.0, 2.0], '>f8')", "x"),
    "flags": ("np.array([1.0, 2.0])", "x.flags"),
    "flat": ("np.array([1.0, 2.0])", "x.flat"),
    "computed scalar": ("np.array([1.5])", "x[0]"),
    "computed float": ("np.array([1.5])", "float(x[0])"),
    "computed integer": ("np.array([3])", "int(x[0])"),
    "computed boolean": ("np.array([1.5])", "float(x[0]) > 1"),
    "choice of types": ("np.array([1.5])", "max(0, x[0])"),
    "generator": ("np.random.default_rng(0)", "x"),
    "distribution": ("scipy.stats.norm(0.0, 2.0)", "x"),
    "sparse matrix": ("scipy.sparse.csr_array(np.eye(2))", "x"),
    "logger": ("logging.Logger('quiet', 100)", "x"),
    "index trick": ("np.ogrid", "x"),
    "unknown object": ("io.StringIO('text')", "x"),
}
SHARED = ("library module", "numeric module", "library function", "function of arrays", "builtin", "index trick")
BINARY = "+ - * / // % ** @ & | ^ << >> < <= == != > >=".split()
PROTOCOLS = [
    *[f"s {symbol} 1" for symbol in BINARY],
    *[f"1 {symbol} s" for symbol in BINARY],
    *[f"operator.{name}(s, 1)" for name in "iadd imul ior contains getitem delitem".split()],
    *[f"{name}(s)" for name in "abs bool bytes callable complex float int len repr round str vars".split()],
    *[f"{name}(s)" for name in "list dict set sorted sum max next np.asarray np.ndim np.isscalar".split()],
    *[f"{name}(s)" for name in "operator.index operator.neg operator.invert math.floor math.trunc".split()],
    *[f"isinstance(s, {kind})" for kind in "float int dict list type np.ndarray np.generic numbers.Number".split()],
    *[f"isinstance(s, collections.abc.{kind})" for kind in "Callable Hashable Iterable Mapping Sequence Sized".split()],
    *["isinstance(s, types.FunctionType)", "isinstance(s, logging.Logger)", "isinstance(s, np.random.Generator)"],
    *["type(s).__name__", "[kind.__name__ for kind in map(type, [s])]", "sorted(set(dir(s)))", "hash(s) == hash(s)"],
    *["s()", "s(1)", "s[0]", "s[:1]", "operator.setitem(s, 0, 7)", "list(reversed(s))", "divmod(s, 2)", "f'{s:>3}'"],
    *["copy.copy(s)", "copy.deepcopy(s)", "s == s", "s is x", "[s].index(s)", "getattr(s, 'storage', None)"],
]
ARGUMENTS = ["", "1", "0, 1", "s"]
# Their values are addresses, sizes in memory or bytes of code, which differ between any two objects.
INCOMPARABLE = {"__hash__", "__sizeof__", "__code__", "__array_interface__", "__array_struct__", "ctypes", "data"}
# These make objects, or list names in no set order. The protocols cover their uses.
INCOMPARABLE |= {"__init__", "__new__", "__class__", "__dir__"}
# These reach beyond the object: to files, the test's own modules or the interpreter.
UNSAFE = {
    "tofile",
    "dump",
    "test",
    "__builtins__",
    "__globals__",
    "__subclasses__",
    "__loader__",
    "__spec__",
    "_dump_registry",
}

exec(IMPORTS, IMPORTED := {})


@functools.cache
def code_of(source):
    return compile(source, "surface.py", "exec")


class Scene:
    """A fresh module, with a subject and a function that puts one question to it."""

    def __init__(self, kind, statement):
        made, taken = KINDS[kind]
        self.names = IMPORTED | {"__name__": "surface"}
        definitions = [source for name, source in DEFINITIONS.items() if name in made]
        exec(code_of("\n".join([*definitions, f"x = {made}", f"subject = {taken}"])), self.names)
        caught = "except Exception as error:\n  return error.__class__.__name__"
        exec(code_of(f"def ask(x):\n s = {taken}\n try:\n  {statement}\n {caught}"), self.names)
        self.given, self.subject, self.ask = (self.names[name] for name in ("x", "subject", "ask"))
        getattr(self.given, "__dict__", None)  # which Python makes when it is first asked for

    def outcome(self, ask):
        np.random.seed(0)
        result = ask(self.given)
        return described("TypeError" if result is NotImplemented else result), described(self.given)


def described(x, depth=0):
    """Its type, its text without addresses, and the same for its attributes."""
    text = re.sub(r"0x[0-9a-fA-F]+", "", repr(sorted(map(repr, x)) if type(x) is set else x))
    attributes = getattr(x, "__dict__", {}) if depth < 1 and not isinstance(x, type(tracejit.compile(id))) else {}
    if isinstance(x, np.random.Generator):
        text += repr(x.bit_generator.state)
    extra = [getattr(x, key, None) for key in ("__name__", "__qualname__", "__defaults__", "first", "second")]
    kept = {key: item for key, item in attributes.items() if not str(key).startswith(("__slotnames", "_has_"))}
    return type(x).__name__, text, repr(extra), [(key, described(item, depth + 1)[:2]) for key, item in kept.items()]


def altered(value):
    """The source of another value that may take its place."""
    if isinstance(value, str | None):
        return "'other'"
    return "{'x': 5}" if isinstance(value, dict) else "(5,)" if isinstance(value, tuple) else "5"


def difference(kind, statement, change=None):
    """How compiled code differs from Python, on a first call and on one after the `change`. None if it does not."""
    ours, theirs = Scene(kind, statement), Scene(kind, statement)
    compiled = tracejit.compile(ours.ask, strict=True)
    for step in (None, change)[: 1 + bool(change)]:
        for scene in (ours, theirs) if step else ():
            exec(step, scene.names | {"s": scene.subject})
        try:
            got = ours.outcome(compiled)
        except tracejit.TraceError:
            return None
        if got != (want := theirs.outcome(theirs.ask)):
            return f"{statement} {'after ' + step if step else ''}: {got} != {want}"
    return None


def works(kind, statement):
    scene = Scene(kind, f"{statement}; return True")
    try:
        return scene.ask(scene.given) is True and bool(described(scene.given))
    except Exception:
        return False


def probes(kind):
    """Statements to trace, each with a change to make between two calls, if there is one."""
    subject = Scene(kind, "pass").subject
    for name in sorted({*dir(subject), *dir(type(subject)), "absent"} - UNSAFE):
        value = getattr(subject, name, None) if works(kind, f"s.{name}") else None
        store = f"s.{name} = {altered(value)}"
        is_method = callable(value) and name.startswith("_") and name not in ("__class__", "__eq__", "__call__")
        is_settable = kind not in SHARED and not is_method and works(kind, store)
        calls = (f"s.{name}({arguments})" for arguments in ARGUMENTS)
        may_call = callable(value) and name not in INCOMPARABLE and not (kind in SHARED and name.startswith("__"))
        if call := may_call and next((call for call in calls if works(kind, call)), None):
            yield f"return {call}", None
        elif name in INCOMPARABLE or callable(value):
            yield f"return s.{name} is None, hasattr(s, {name!r})", None
        if name not in INCOMPARABLE and (is_settable or not callable(value)):
            yield f"return s.{name}", store if is_settable and KINDS[kind][1] == "x" else None
        if is_settable:
            yield store, None
        if kind not in SHARED and works(kind, f"del s.{name}"):
            yield f"del s.{name}", None
    for expression in PROTOCOLS:
        yield f"return {expression}", None


@pytest.mark.parametrize("kind", KINDS)
def test_the_whole_surface_is_modelled_guarded_or_refused(kind, monkeypatch):
    monkeypatch.setitem(sys.modules, "surface", types.ModuleType("surface"))
    with interpreting(), warnings.catch_warnings(action="ignore"):
        found = [difference(kind, *probe) for probe in probes(kind)]
    assert len(found) > len(PROTOCOLS)
    assert not any(found), "\n".join(filter(None, found))
