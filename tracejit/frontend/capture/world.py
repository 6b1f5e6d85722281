"""Builds the world that traced code runs in: a private copy of whatever it can reach.

Arguments, globals, closures and attributes are all lifted the same way. An array becomes a tracer and an input
of the graph, before the user's code can compute with it. A float becomes a `Number`. A function or class is
cloned, so that it too sees the copy. Each step adds to the script a guard on what was found there.
"""

from __future__ import annotations

import builtins
import enum
import functools
import itertools
import marshal
import re
import sys
import types
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Sized
from copy import deepcopy
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

from tracejit import foreign, tree
from tracejit.errors import DeviceError, Source, TraceError, is_user_file
from tracejit.frontend.capture import callables, classes, exporters
from tracejit.frontend.capture.holders import (
    DequeHolder,
    DictHolder,
    FixedHolder,
    Globals,
    Holder,
    ListHolder,
    LogHolder,
    NamespaceHolder,
    UserModule,
)
from tracejit.frontend.capture.libraries import IMPURE_BUILTINS, LibraryModule, is_library, library_object
from tracejit.frontend.capture.sparse import CapturedMatrix, Origin
from tracejit.frontend.capture.swapped import Swapped
from tracejit.frontend.capture.tripwire import Tripwire, is_tripwire, untraceable
from tracejit.frontend.operands import from_array
from tracejit.frontend.random.draws import GENERATORS, CapturedGenerator
from tracejit.frontend.replay.output import Output
from tracejit.frontend.replay.overlap import lies_in, offset_in, strides_of, view_like
from tracejit.frontend.scalars.numbers import Number, is_number_type
from tracejit.frontend.trace import Trace, refuse
from tracejit.frontend.tracer import Tracer
from tracejit.frontend.wrapper import Immutable
from tracejit.ir.dtypes import DTYPES
from tracejit.ir.graph import ArrayType

PLAIN = (type(None), bool, int, str, bytes, types.EllipsisType, np.bool_, range)
_BY_REPRESENTATION = (complex, np.generic, Decimal, Fraction, re.Pattern, np.finfo, np.iinfo)
_BY_IDENTITY = (
    *(Immutable, np.ufunc, np.errstate, types.GenericAlias, types.UnionType),
    *map(type, (np.s_, np.mgrid, sys.float_info, sys.version_info)),
)
_MOST_COMPARED = 6  # objects; up to here comparing each pair is quicker than a set
_ALIASED = "which of its inputs are one object changes"
_LONG_LIST = 64  # of numbers, beyond which it is compared as a whole instead of traced one by one
_ASSERTION_HELPERS = "_pytest.assertion.rewrite"  # which a failing `assert` in a test module calls for its message


# A view of any GPU array, with an ndarray's shape, dtype, strides, flags and base; None for anything else.
DeviceView = Callable[[Any], Any]


@dataclass
class History:
    """What a function's earlier traces found, by label. It lets later ones depend on less.

    An integer that has changed is traced as a `Number`, so a step counter does not cost a trace for each value.
    A list whose length has changed is taken for a log, which is only appended to, until it is seen to be read.
    """

    integers: dict[str, int | None] = field(default_factory=dict)
    read_lists: set[str] = field(default_factory=set)
    eager_lines: frozenset[Source] = frozenset()  # see `Trace`

    def has_changed(self, number: int, label: str) -> bool:
        if self.integers.setdefault(label, number) != number:
            self.integers[label] = None
        return self.integers[label] is None

    def is_log(self, items: Sized, label: str) -> bool:
        return self.has_changed(len(items), f"length of {label}") and label not in self.read_lists


class World:
    """With `rehearsal`, arrays are lifted to copies instead, to run the function in NumPy without effects."""

    def __init__(self, trace: Trace, history: History, device_view: DeviceView, rehearsal: bool = False) -> None:
        self._device_view, self.has_device_arrays = device_view, False
        self.trace, self.script, self._history, self.is_rehearsal = trace, trace.script, history, rehearsal
        self.holders: list[Holder] = []
        self.arrays: dict[str, Tracer] = {}  # by name in the script
        self.copied: list[str] = []  # the arrays that the program is given a copy of
        self.views: dict[int, str] = {}  # the script's NumPy view of another library's array, by its copy's id
        self.tuples_with_views: set[int] = set()  # the ids of copies
        self._inputs: dict[str, np.ndarray] = {}  # the originals of those `arrays` that are in main memory
        self.frozen: list[weakref.ref] = []
        self.output = Output(self.script)
        self.origins: dict[int, str] = {}  # the script's name for the original of each copy, by the copy's id
        self.attributes: dict[int, NamespaceHolder] = {}  # by the id of the object's copy
        self._copies: dict[int, tuple[Any, str, Any]] = {}  # by the original's id
        self._originals: dict[int, Any] = {}  # by the copy's id
        self._mutable: dict[type, list[str]] = {}  # by type, which other guards fix; all arrays count as one
        self._builtins = vars(builtins) | {name: untraceable(f, f"`{name}`") for name, f in IMPURE_BUILTINS.items()}
        self._builtins |= {"print": self.output.print, "__import__": self._import, "id": self._id}

    def release(self) -> None:
        """The copies form cycles, which would keep the user's arrays alive until the next collection."""
        for table in (self.holders, self.attributes, self._copies, self._originals, self._inputs):
            table.clear()

    def find_logs(self) -> bool:
        """Whether a list that was given the text of a value could be taken for a log, which cannot read it back."""
        names = [self.origins[id(items)] for items in self.trace.text_lists if id(items) in self.origins]
        labels = {self.script.labels[name] for name in names} - self._history.read_lists
        news = {
            f"length of {label}": None
            for label in labels
            if self._history.integers.get(f"length of {label}") is not None
        }
        self._history.integers.update(news)
        return bool(news)

    def require_distinct(self) -> None:
        """What were different objects while tracing must not be one object in a later call."""
        for names in self._mutable.values():
            if len(names) <= _MOST_COMPARED:
                for first, second in itertools.combinations(names, 2):
                    self.script.require(f"{first} is not {second}", _ALIASED)
            else:
                self.script.require(f"len({{{', '.join(f'id({name})' for name in names)}}}) == {len(names)}", _ALIASED)

    def remember(self, real: Any, name: str, copy: Any, mutable: bool = False) -> Any:
        self._copies[id(real)], self.origins[id(copy)] = (real, name, copy), name
        self._originals[id(copy)] = real
        if mutable:
            self._mutable.setdefault(Tracer if type(copy) is Tracer else type(real), []).append(name)
        return copy

    def copy_of(self, real: Any) -> Any:
        return self._copies.get(id(real), (None, None, None))[2]

    def original_of(self, copy: Any) -> Any:
        return self._originals.get(id(copy), copy)

    def require_type(self, name: str, real: Any) -> None:
        self.script.require(f"type({name}) is {self.script.constant(type(real))}")

    def require_same(self, name: str, real: Any) -> None:
        if name != self.script.constant(real):
            self.script.require(f"{name} is {self.script.constant(real)}")

    def lift(self, real: Any, expression: str, label: str) -> Any:
        """The copy of `real`, which the script reaches by `expression`. `label` is the same in every trace."""
        try:
            self.script.labels.setdefault(name := self.script.assign(expression), label)
            return self._lift(real, name, label)
        except (TraceError, DeviceError, MemoryError, foreign.NeedsAutograd):
            raise
        except Exception as error:  # it is not the user's mistake, and must not be raised as one
            refuse(f"using this {type(real).__qualname__} cannot be compiled ({type(error).__name__}: {error}).")

    def _lift(self, real: Any, name: str, label: str) -> Any:
        script, kind = self.script, type(real)
        if id(real) in self._copies:
            _, first, copy = self._copies[id(real)]
            script.require(f"{name} is {first}")
            return copy
        if (
            is_number_type(kind)
            and not self.is_rehearsal
            and (kind is not int or self._history.has_changed(real, label))
        ):
            self.require_type(name, real)
            return Number(real, name, self.trace)
        if kind in PLAIN or kind is float or isinstance(real, np.dtype):
            same = f"type({name}) is {script.constant(kind)} and {name} == {script.constant(real)}"
            script.require(same, "the value of {} changes")
            return real
        if kind in (np.ndarray, np.memmap):
            return self._array(real, name, label)
        if (kind is list or kind is deque) and self._history.is_log(real, label):
            self.require_type(name, real)
            self.holders.append(LogHolder(name, label, real, self.lift))
            return self.remember(real, name, self.holders[-1].copy, mutable=True)
        if kind is deque:
            self.script.require(f"type({name}) is {script.constant(deque)} and {name}.maxlen == {real.maxlen}")
            copy = self.remember(real, name, deque(maxlen=real.maxlen), mutable=True)
            copy.extend(self._items(list(real), name, label))
            self.holders.append(DequeHolder(name, copy, list(copy)))
            return copy
        if kind in (tuple, list, dict, Counter, OrderedDict, defaultdict):
            self.require_type(name, real)
            return self.container(real, kind, name, label)
        if (copy := self.output.stand_in(real, name)) is not None:
            return self.remember(real, name, copy)
        if isinstance(real, types.ModuleType):
            self.require_same(name, real)
            return self.remember(real, name, self._module(real, name))
        if isinstance(real, type):
            return classes.lift_class(self, real, name)
        for kinds, method in callables.LIFTERS:
            if isinstance(real, kinds):
                return method(self, real, name, label)
        if (view := self._device_view(real)) is not None:
            return self._device_array(real, view, name)
        if foreign.is_exporter(kind):
            return exporters.lift_exporter(self, real, name, label)
        return self._other(real, name, label)

    def _array(self, real: np.ndarray, name: str, label: str) -> Any:
        script = self.script
        if tree.is_frozen(real) and real.dtype in DTYPES and not self.is_rehearsal:
            # The program holds a view, and the guard a weak reference, so the trace can go when the original does.
            self.frozen.append(weakref.ref(real))
            script.require(f"{name} is {script.constant(self.frozen[-1])}() is not None")
            constant = from_array(real.view(), copy=False).read()
            return self.remember(real, name, Tracer.holding(constant, writable=False))
        self.require_type(name, real)
        return self.remember(real, name, self.contents(real, name, label), mutable=True)

    def contents(self, real: np.ndarray, name: str, label: str) -> Any:
        """The copy of an array that may change. Arrays that overlap are one input, so that each shows all writes."""
        if self.is_rehearsal:
            copy = real.copy(order="K")
            copy.flags.writeable = real.flags.writeable
            return copy
        if label in self.trace.joined and real.dtype in DTYPES:
            for whole in self._wholes(real, name, label):
                if (view := self._part(real, name, *whole)) is not None:
                    return view
        return self._input(real, name)

    def _wholes(self, real: np.ndarray, name: str, label: str) -> Iterator[tuple[np.ndarray, str, Any]]:
        """Arrays that it lies in, with their names and copies. Between libraries, only addresses tell."""

        def holds(whole: np.ndarray) -> bool:
            return whole.dtype == real.dtype and whole.flags.writeable and lies_in(real, whole)

        if type(base := real.base) is np.ndarray and holds(base):
            yield base, f"{name}.base", self.lift(base, f"{name}.base", f"{label}.base")
        yield from ((whole, key, self.arrays[key]) for key, whole in self._inputs.items() if holds(whole))

    def _part(self, real: np.ndarray, name: str, whole: np.ndarray, whole_name: str, whole_copy: Any) -> Any:
        if (view := view_like(real, whole, whole_copy)) is None:
            return None
        self._require_layout(real, name)
        self.script.require(
            f"{self.script.constant(offset_in)}({name}, {whole_name}) == {offset_in(real, whole)} "
            f"and {name}.flags.writeable is {real.flags.writeable}",
            "the way in which {} overlaps another array changes",
        )
        return Tracer(view.storage, view.views, view.shape, strides_of(real), np.ndarray, real.flags.writeable)

    def _device_array(self, real: Any, view: Any, name: str) -> Any:
        self.has_device_arrays = True
        if self.is_rehearsal:
            return self.remember(real, name, np.array(view))
        view_name = self.script.assign(f"{self.script.constant(self._device_view)}({name})")
        if foreign.is_tensor(real):
            self.require_type(name, real)
        exporters.report_writes(self, real, name, copy := self._input(view, view_name))
        return self.remember(real, name, copy, mutable=True)

    def _require_layout(self, real: Any, name: str) -> None:
        dtype = self.script.constant(real.dtype)
        self.script.require(
            f"{name}.shape == {real.shape} and ({name}.dtype is {dtype} or {name}.dtype == {dtype})"
            + f" and {name}.strides == {real.strides}" * bool(real.shape),
            "the shape, dtype or layout of {} changes",
        )

    def _input(self, real: Any, name: str) -> Any:
        self._require_layout(real, name)
        if isinstance(real, np.ndarray) and not real.dtype.isnative and (native := real.dtype.newbyteorder()) in DTYPES:
            self.copied.append(name)
            converted = self.script.assign(f"{name}.astype({self.script.constant(native)})")
            return Swapped(real.dtype, self._input(real.astype(native), converted))
        if real.dtype not in DTYPES or any(stride % real.itemsize for stride in real.strides):
            problem = f"the dtype {real.dtype}" if real.dtype not in DTYPES else "a field of a packed record"
            message = f"{problem} cannot be compiled. Convert the array to a native integer, float32 or float64 one."
            return Tripwire(real, message)
        strides = strides_of(real)
        if (contents := real if isinstance(real, np.ndarray) else None) is not None:
            self._inputs[name] = contents
        value = self.trace.input(name, ArrayType(real.shape, real.dtype), strides, contents)
        self.arrays[name] = Tracer.holding(value, strides, writable=real.flags.writeable)
        self.arrays[name].storage.region = None  # even if a loop's body was the first to reach it
        return self.arrays[name]

    def container(self, real: Any, kind: Any, name: str, label: str) -> Any:
        """A tuple, list or dict, as an instance of `kind`, which may be the clone of a subclass."""
        script = self.script
        if isinstance(real, tuple):
            copy = tuple.__new__(kind, items := self._items(list(tuple.__iter__(real)), name, label))
            if self.views and any(id(item) in self.views or id(item) in self.tuples_with_views for item in items):
                self.tuples_with_views.add(id(copy))
            # Equal tuples are often one object by chance, which is not worth a guard. So it is filed under the copy.
            self._originals[id(self.remember(copy, name, copy))] = real
            return copy
        base: Any = next(base for base in (OrderedDict, defaultdict, dict, list) if isinstance(real, base))
        copy = self.remember(real, name, base.__new__(kind), mutable=True)
        if base is list:
            list.extend(copy, self._items(list.copy(real), name, label))
            self.holders.append(ListHolder(name, copy, list.copy(copy)))
            return copy
        if base is defaultdict:
            copy.default_factory = self.lift(real.default_factory, f"{name}.default_factory", label)
        keys = list(base.keys(real))
        if all(type(key) is str for key in keys):
            script.require(f"list({name}) == {keys!r}")
        else:
            keys = [self._key(key, part, label) for key, part in zip(keys, script.unpack(name, len(keys)))]
        for key, item, part in zip(keys, base.values(real), script.unpack(f"{name}.values()", len(keys))):
            base.__setitem__(copy, key, self.lift(item, part, f"{label}[{key if type(key) in PLAIN else ''}]"))
        self.holders.append(DictHolder(name, copy, dict(base.items(copy)), base))
        return copy

    def _key(self, key: Any, name: str, label: str) -> Any:
        copy = self.lift(key, name, f"{label} key {key if type(key) in PLAIN else ''}")
        return copy.pin() if type(copy) is Number else copy

    def _items(self, items: list[Any], name: str, label: str) -> list[Any]:
        if len(items) > _LONG_LIST and all(type(item) in (int, float, bool, str) for item in items):
            # Version 2 has no back references, so equal lists give equal bytes; and it tells 1 from 1.0.
            dumps, snapshot = (self.script.constant(marshal.dumps), self.script.constant(marshal.dumps(items, 2)))
            self.script.require(f"{dumps}(list({name}), 2) == {snapshot}")
            return items
        parts = zip(items, self.script.unpack(name, len(items)))
        return [self.lift(item, part, f"{label}[{number}]") for number, (item, part) in enumerate(parts)]

    def namespace(self, real: dict[str, Any], name: str, copy: dict[str, Any], label: str) -> NamespaceHolder:
        def lift(item: Any, expression: str, key: str) -> Any:
            return self.lift(item, expression, f"{label}.{key}")

        holder = NamespaceHolder(name, copy, real, lift, self.script.require, before=dict(copy))
        self.holders.append(holder)
        return holder

    def globals(self, real: dict[str, Any]) -> Globals:
        if (copy := self.copy_of(real)) is None:
            described = ("__name__", "__file__", "__package__", "__spec__")
            copy = Globals({key: real[key] for key in described if key in real}, __builtins__=self._builtins)
            name = self.script.constant(real)
            copy.holder = self.namespace(real, name, copy, real.get("__name__", ""))
            copy.replaces_types, copy.types = not self.is_rehearsal, {}
            self.remember(real, name, copy)
        return copy

    def _module(self, real: types.ModuleType, name: str) -> Any:
        if self.is_rehearsal and real.__name__ == _ASSERTION_HELPERS:
            return real
        if not is_library(real.__name__):
            return UserModule(real.__name__, self.globals(vars(real)))

        def lift(member: Any, key: str) -> Any:
            fixed = isinstance(member, types.ModuleType)
            return self.lift(member, self.script.constant(member) if fixed else f"{name}.{key}", key)

        copy = LibraryModule(real, lift, self.is_rehearsal)
        vars(copy).update(self.output.members_of(real))
        return copy

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        module = callables.outside_trace(__import__, name, globals, None, fromlist, level)
        called_by_user = is_user_file(sys._getframe(1).f_code.co_filename) and not isinstance(fromlist, list)
        return self.lift(module, self.script.constant(module), name) if called_by_user else module

    def counterpart(self, copy: Any) -> tuple[Any, str]:
        """The real object that `copy` stands for, and the script's expression for it."""
        if id(copy) in self._originals:
            return self._originals[id(copy)], self.origins[id(copy)]
        if type(copy) is tuple:
            parts = [self.counterpart(item) for item in copy]
            return tuple(real for real, _ in parts), f"({''.join(f'{part}, ' for _, part in parts)})"
        real = copy.pin() if type(copy) is Number else copy
        is_type = isinstance(real, np.dtype) or (isinstance(real, type) and is_library(real.__module__))
        if not (is_type or type(real) in PLAIN or is_number_type(type(real)) or isinstance(real, enum.Enum)):
            refuse("this needs a value that is made anew on each call. Make it outside the function.")
        return real, self.script.constant(real)

    def _id(self, copy: Any) -> int:
        """State is often filed under the id of an array, so it has to be the real one's."""
        if id(copy) not in self._originals:
            refuse("the `id` of something made in the function cannot be compiled. Use a name or a position instead.")
        real, name = self.counterpart(copy)
        self.script.require(f"id({name}) == {id(real)}")
        return id(real)

    def _other(self, real: Any, name: str, label: str) -> Any:
        script, kind = self.script, type(real)
        if kind is object or isinstance(real, _BY_IDENTITY) or (isinstance(real, enum.Enum) and classes.is_fixed(kind)):
            self.require_same(name, real)
            return real
        self.require_type(name, real)
        if isinstance(real, _BY_REPRESENTATION) and not isinstance(real, np.void):
            script.require(f"repr({name}) == {repr(real)!r}")
            return real
        if kind is slice:
            return slice(
                *[self.lift(getattr(real, k), f"{name}.{k}", f"{label}.{k}") for k in ("start", "stop", "step")]
            )
        if kind is tree.FrozenDict:
            return self.remember(real, name, tree.FrozenDict(self.lift(real._items, f"{name}._items", label)))
        if kind in (set, frozenset) and all(type(item) in PLAIN for item in real):
            script.require(f"{name} == {script.constant(frozenset(real))}")
            self.holders.append(FixedHolder(name, kind(real), kind(real)))
            return self.remember(real, name, self.holders[-1].copy)
        if (copy := classes.lift_instance(self, real, name, label)) is not None:
            return copy
        if tree.is_sparse(real):
            matrix = CapturedMatrix(Origin(real, name, functools.partial(self.lift, label=label)))
            return self.remember(real, name, deepcopy(real) if self.is_rehearsal else matrix, mutable=True)
        if isinstance(real, np.ndarray):
            advice = (
                "Pass its data and its mask as plain arrays." if hasattr(real, "mask") else "Pass np.asarray of it."
            )
            message = f"a {kind.__qualname__} has its own arithmetic, which cannot be compiled. {advice}"
            return self.remember(real, name, Tripwire(real, message))
        if kind in GENERATORS:
            copy = deepcopy(real) if self.is_rehearsal else CapturedGenerator(real, name)
            return self.remember(real, name, copy, mutable=True)
        copy = library_object(real, lambda key: self.lift(getattr(real, key), f"{name}.{key}", f"{label}.{key}"))
        if copy is not None:
            self.require_same(name, real)
            return real if self.is_rehearsal and not is_tripwire(copy) else self.remember(real, name, copy)
        return self.remember(real, name, untraceable(real, f"using a {kind.__module__}.{kind.__qualname__}"))
