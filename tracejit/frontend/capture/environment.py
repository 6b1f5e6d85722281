"""Builds the environment that traced code runs in: a private copy of whatever it can reach.

Arguments, globals, closures and attributes are all captured the same way. An array becomes a tracer and an input
of the graph, before the user's code can compute with it. A float becomes a `Number`. A function or class is
cloned, so that it too sees the copy. Each step adds to the guard function a guard on what was found there.

Only the kinds of object that are listed here have a copy. Anything else becomes a poison value, which refuses every
use.
"""

from __future__ import annotations

import functools
import gc
import re
import types
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from decimal import Decimal
from fractions import Fraction
from typing import Any, NoReturn

import numpy as np

from tracejit import foreign, tree
from tracejit.errors import DeviceError, TraceError
from tracejit.frontend.capture import callables, classes, containers, dlpack, instances, layouts, libraries, modules
from tracejit.frontend.capture.history import History
from tracejit.frontend.capture.holders import UNREAD, Change, Holder, NamespaceHolder, read_slot, slots_holder
from tracejit.frontend.capture.immutables import PLAIN, Identities, is_constant, is_fixed
from tracejit.frontend.capture.logs import GrowingLogHolder, Log, LogHolder, holder_of
from tracejit.frontend.capture.overlaps import view_of_another
from tracejit.frontend.capture.records import capture_records
from tracejit.frontend.capture.sets import capture_set
from tracejit.frontend.capture.snapshots import StateSnapshot
from tracejit.frontend.capture.sparse import CapturedMatrix, MadeMatrix, MatrixSource
from tracejit.frontend.capture.swapped import Swapped
from tracejit.frontend.core import error_state
from tracejit.frontend.core.guard_function import VALUE_CHANGES
from tracejit.frontend.core.mentions import DELETING
from tracejit.frontend.core.numbers import Number, is_number_type
from tracejit.frontend.core.poison import Poison, untraceable
from tracejit.frontend.core.trace import Trace, refuse, refuse_opaque
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.effects.draws import GENERATORS, CapturedGenerator
from tracejit.frontend.effects.output import Output
from tracejit.frontend.effects.packed_fields import PackedFields
from tracejit.frontend.library import known
from tracejit.frontend.library.replacement import Replacement, replaced_by
from tracejit.frontend.operands import from_array
from tracejit.frontend.records import has_separate_fields
from tracejit.frontend.rolling.lists import note_captured
from tracejit.ir.dtypes import DTYPES
from tracejit.ir.graph import ArrayType
from tracejit.ir.index import dense_strides

_BY_REPRESENTATION = (complex, range, Decimal, Fraction, np.finfo, np.iinfo)
_LONGEST_IN_PIECE = 1024  # items of a container
_ALIASED = "which of its inputs are one object changes"


# A view of any GPU array, with an ndarray's shape, dtype, strides, flags and base; None for anything else.
DeviceView = Callable[[Any], Any]


class Environment:
    """The private copy of all that a traced function can reach.

    With `dry_run`, arrays are captured to copies instead, to run the function in NumPy without effects.

    `shared` is for `Identities`. A function that `runs_plainly` has a meaning without tracing, so NumPy can run a call.
    """

    def __init__(
        self,
        trace: Trace,
        history: History,
        device_view: DeviceView,
        *,
        is_dry_run: bool = False,
        runs_plainly: bool = False,
        shared: dict[int, tuple[Any, bool]] | None = None,
    ) -> None:
        self.device_view, self.has_device_arrays, self._runs_plainly = device_view, False, runs_plainly
        self.trace, self.guard_function, self.history, self.is_dry_run = (
            trace,
            trace.guard_function,
            history,
            is_dry_run,
        )
        self.holders: list[Holder] = []
        self.arrays: dict[str, Tracer] = {}  # by name in the guard function
        self.on_device: set[str] = set()  # those of them that are on the GPU
        self.copied: list[str] = []  # the arrays that the program is given a copy of
        self.views: dict[int, str] = {}  # the guard function's NumPy view of another library's array, by its copy's id
        self.tuples_with_views: set[int] = set()  # the ids of copies
        self._inputs: dict[str, np.ndarray] = {}  # the originals of those `arrays` that are in main memory
        self.frozen: list[weakref.ref] = []
        self.output = trace.effect(Output)
        self.identities = Identities(self.guard_function, shared or {})
        self.origins: dict[int, str] = {}  # the guard function's name for the original of each copy, by the copy's id
        self.attributes: dict[int, NamespaceHolder] = {}  # by the id of the object's copy, and of its dict's
        self.builtins, self.is_cloning = modules.Builtins(self), False
        self._copies: dict[int, tuple[Any, str, Any]] = {}  # by the original's id
        self._originals: dict[int, tuple[Any, Any]] = {}  # with the copy, by its id
        # What might be one object in a later call, by the type or the code that other guards fix.
        self._mutable: dict[Any, list[str]] = defaultdict(list)
        self._rarely_aliased: dict[Any, list[str]] = defaultdict(list)
        self._traps_are_guarded, self._uses_of_labels = is_dry_run, Counter[str]()
        trace.environment = self

    def release(self) -> None:
        """Drop the copies.

        The copies form cycles, which would keep the user's arrays alive until the next collection.
        """
        for holder in self.holders:
            if isinstance(holder, LogHolder):
                holder.real = None
        for table in (self.holders, self.attributes, self._copies, self._originals, self._inputs):
            table.clear()
        self.identities = Identities(self.guard_function, {})

    @property
    def may_leave(self) -> bool:
        """Whether NumPy could run the call that is being traced."""
        is_on_host = self._runs_plainly and not self.has_device_arrays
        return is_on_host and self.trace.options.is_called and not self.trace.opaque.has_run

    def leave_call(self, refusal: str) -> NoReturn:
        """End the trace, so that NumPy runs this one call. It leaves a state in which the next one compiles."""
        self.trace.verdict.is_left_to_numpy = self.may_leave
        refuse(refusal)

    @contextmanager
    def cloning(self) -> Iterator[None]:
        self.is_cloning = True
        try:
            yield
        finally:
            self.is_cloning = False

    def find_logs(self) -> bool:
        """Return whether a list that was given the text of a value could be taken for a log, which cannot read
        it back.
        """
        names = [self.origins[id(items)] for items in self.output.text_lists if id(items) in self.origins]
        labels = {self.guard_function.labels[name] for name in names} - self.history.read_lists
        news = [label for label in labels if self.history.integers.get(f"length of {label}") is not None]
        for label in news:
            self.history.presume_log(label)
        return bool(news)

    def give_up_logs(self) -> None:
        for holder in self.holders:
            if isinstance(holder, LogHolder):
                holder.give_up()

    def misjudged_logs(self) -> set[str]:
        return {holder.label for holder in self.holders if isinstance(holder, LogHolder) and holder.was_read}

    def unshared(self) -> dict[int, tuple[Any, bool]]:
        """Return the numbers and tuples that have several stand-ins, which traced code may have compared."""
        return self.identities.unshared() if self.identities.matter(self.trace.identity.compared) else {}

    def changes(self) -> list[Change]:
        """Return the stores that would bring the user's objects to where traced code has brought their copies."""
        return [change for holder in list(self.holders) for change in holder.changes()]

    def history_key(self, label: str) -> str:
        self._uses_of_labels[label] += 1
        return f"{label} #{self._uses_of_labels[label]}"

    def changes_of(self, size: int, key: str) -> int | None:
        changes = self.history.changes_of(size, key)
        return None if self.trace.options.fixes_sizes else changes

    def snapshot(self, roots: Iterable[Any]) -> StateSnapshot:
        return StateSnapshot(self, [*roots])

    def load_attribute(self, copy: Any, name: str) -> None:
        if id(copy) in self.attributes:
            self.attributes[id(copy)].load(name)

    def sparse_stand_in(self, matrix: Any) -> MadeMatrix:
        if self.trace.opaque.claims(matrix):
            refuse_opaque("this sparse matrix is opaque.")
        return MadeMatrix.of(matrix)

    def effect_count(self) -> int:
        """Return a count of the arrays written, the lines printed and the generators drawn from."""
        written = sum(array.storage.written_at is not None for array in self.arrays.values())
        return written + sum(effect.count for effect in self.trace.effects.values())

    def has_effects(self) -> bool:
        return bool(self.effect_count() or self.changes())

    def require_no_finalizers(self) -> None:
        """Refuse a trace that lets go of an object with a `__del__`.

        An object that loses its last reference would run its `__del__` there and then.
        """
        for item in (self.original_of(item) for holder in self.holders for item in holder.dropped()):
            callbacks = [ref.__callback__ for ref in weakref.getweakrefs(item) if type(ref) is weakref.ref]
            has_hook = known.is_users_class(type(item)) and hasattr(type(item), "__del__")
            if has_hook or weakref.finalize in map(type, callbacks):
                kind = type(item).__qualname__
                refuse(f"letting go of a {kind} cannot be compiled, since it has a finalizer. Do that outside.")

    def require_distinct(self, has_changes: bool) -> None:
        """Guard that distinct objects stay distinct.

        What were different objects while tracing must not be one object in a later call.

        For some, that takes a guard only if they are changed or their identities are compared.
        """
        if compares := self.identities.matter(self.trace.identity.compared):
            self.identities.require_same_pattern()
        for key, names in self._rarely_aliased.items():
            self._mutable[key] += names * (
                compares or bool(self.trace.identity.compared) or (has_changes and key is dict)
            )
        for names in self._mutable.values():
            self.guard_function.require_distinct(names, _ALIASED)

    def require_no_traps(self) -> None:
        """Refuse code that NumPy's error state applies to, if that state has traps.

        This package's own operators are not such code.
        """
        if not self._traps_are_guarded:
            self._traps_are_guarded, constant = True, self.guard_function.constant
            current, traps = f"{constant(error_state.current)}()", f"{constant(error_state.traps)}()"
            same = f"{current} is {constant(self.trace.error_state)} or {traps} is {self.trace.traps}"
            self.guard_function.require(same, "NumPy's handling of floating-point errors changes")
            if self.trace.traps:
                refuse(error_state.REFUSAL)

    def note_origin(self, real: Any, name: str, copy: Any) -> None:
        """Remember which real object a copy stands for.

        Equal tuples are often one object by chance, which is not worth a guard. So one is filed under its copy.
        """
        self.origins[id(copy)], self._originals[id(copy)] = name, (real, copy)

    def remember(self, real: Any, name: str, copy: Any, mutable: bool = False, rarely_aliased: bool = False) -> Any:
        self._copies[id(real)] = real, name, copy
        self.note_origin(real, name, copy)
        if mutable:
            key = Tracer if type(copy) is Tracer else real.__code__ if type(real) is types.FunctionType else type(real)
            (self._rarely_aliased if rarely_aliased else self._mutable)[key].append(name)
        return copy

    def copy_of(self, real: Any) -> Any:
        return self._copies.get(id(real), (None, None, None))[2]

    def originals(self) -> list[Any]:
        """Return the real objects that have been captured."""
        return [real for real, _ in self._originals.values()]

    def original_of(self, copy: Any) -> Any:
        return self._originals.get(id(copy), (copy,))[0]

    def require_type(self, name: str, real: Any) -> None:
        self.guard_function.require(f"type({name}) is {self.guard_function.constant(type(real))}")

    def require_same(self, name: str, real: Any) -> None:
        if name != self.guard_function.constant(real):
            self.guard_function.require(f"{name} is {self.guard_function.constant(real)}")

    def guard_when_named(self, real: Any, name: str, keys: Iterable[str]) -> None:
        """Guard attributes that the copy has as they are now, once traced code names them."""

        def guard(key: str) -> None:
            same = f"{name}.{key} == {self.guard_function.constant(getattr(real, key))}"
            self.guard_function.require(same, f"`{key}` of {{}} changes")

        for key in keys:
            self.trace.mentions.when([key], functools.partial(guard, key))

    def capture(self, real: Any, expression: str, label: str) -> Any:
        """Return the copy of `real`, which the guard function reaches by `expression`.

        `label` is the same in every trace.
        """
        try:
            self.guard_function.labels.setdefault(name := self.guard_function.assign(expression), label)
            if self.trace.options.calls_opaque:
                return self.trace.opaque.capture(real, expression, name, label)
            return self.capture_plainly(real, name, label)
        except (TraceError, MemoryError):
            raise
        except (DeviceError, foreign.NeedsAutograd) as error:
            self.trace.verdict.usage_error = error
            raise
        except Exception as error:  # it is not the user's mistake, and must not be raised as one
            refuse(f"using this {type(real).__qualname__} cannot be compiled ({type(error).__name__}: {error}).")

    def capture_whole(self, real: Any, expression: str, label: str) -> Any:
        """Capture a dict that Python itself will read, so that no log can stand in for it."""
        self.history.read_lists.add(label)
        copy = self.capture(real, expression, label)
        return holder_of(copy).read_whole() if issubclass(type(copy), Log) else copy

    def capture_constant(self, real: Any, label: str = "") -> Any:
        """Return the copy of something that other guards have fixed."""
        return self.capture(real, self.guard_function.constant(real), label)

    def capture_plainly(self, real: Any, name: str, label: str) -> Any:
        """Return the copy of what the guard function has in a variable, or a poison value."""
        guard_function, kind = self.guard_function, type(real)
        if id(real) in self._copies:
            _, first, copy = self._copies[id(real)]
            if name != first:
                guard_function.require(f"{name} is {first}")
            if kind is dict and id(copy) in self.attributes:
                self.attributes[id(copy)].load_all()
            return copy
        if kind in (tuple, types.MethodType) or is_number_type(kind):
            shared = self.identities.stand_in(real, name)
            return self.identities.note(real, name, label, shared[0] if shared else self._immutable(real, name, label))
        if kind is not range and (kind in PLAIN or isinstance(real, np.dtype)):
            return self._equal(real, name)
        if kind in (np.ndarray, np.memmap):
            return self._array(real, name, label)
        if kind in (np.recarray, np.void, np.record) and has_separate_fields(real.dtype):
            self.require_type(name, real)
            copy = real.copy() if self.is_dry_run else capture_records(self, real, name, label)
            return self.remember(real, name, copy, mutable=True)
        if kind in (list, deque, dict, defaultdict):
            return self._container(real, name, label)
        if (copy := self.output.stand_in(real, name)) is not None:
            return self.remember(real, name, copy, mutable=True, rarely_aliased=True)
        if issubclass(kind, types.ModuleType):
            return modules.capture_module(self, real, name)
        if kind is np.ufunc and known.is_pure_ufunc(real):
            self.require_no_traps()
            self.require_same(name, real)
            return real
        if callable(real) and (home := known.home_of(real)) is not None:
            return libraries.capture_callable(self, real, home, name)
        if not self.trace.options.calls_opaque and classes.is_foreign_container(real, self.trace.options.home):
            return self._container_of_a_package(real, name)
        if issubclass(kind, type):
            return classes.capture_class(self, real, name)
        for kinds, method in callables.CAPTURERS:
            if issubclass(kind, kinds):
                return method(self, real, name, label)
        if self.trace.options.is_piece and foreign.is_dlpack_type(kind) and known.is_users_class(kind):
            self.require_type(name, real)
            return self.remember(real, name, _poison(real), mutable=True, rarely_aliased=True)
        if (view := self.device_view(real)) is not None:
            return self._device_array(real, view, name, label)
        if foreign.is_dlpack_type(kind):
            return dlpack.capture_dlpack_array(self, real, name, label)
        return self._other(real, name, label)

    def _container_of_a_package(self, real: Any, name: str) -> Poison:
        if issubclass(type(real), type):
            self.require_same(name, real)
            return self.remember(real, name, untraceable(real, f"the class {real.__qualname__}"))
        self.require_type(name, real)
        return self.remember(real, name, _poison(real), mutable=True, rarely_aliased=True)

    def _equal(self, real: Any, name: str) -> Any:
        guard_function = self.guard_function
        same = f"type({name}) is {guard_function.constant(type(real))} and {name} == {guard_function.constant(real)}"
        same = f"{name} is {real}" if real is None or type(real) is bool else same
        guard_function.require(same, VALUE_CHANGES)
        return real

    def _immutable(self, real: Any, name: str, label: str) -> Any:
        kind = type(real)
        if kind is types.MethodType:
            return callables.capture_method(self, real, name, label)
        if kind is not tuple and (self.is_dry_run or (kind is int and not self.history.has_changed(real, label))):
            return self._equal(real, name)
        self.require_type(name, real)
        if kind is tuple:
            return containers.capture_tuple(self, real, kind, name, label)
        return Number(real, name, self.trace, varies=kind is int)

    def _container(self, real: Any, name: str, label: str) -> Any:
        self.require_type(name, real)
        grows = (
            type(real) is list and label in self.trace.loops.choices.buffered and label not in self.history.read_lists
        )
        if type(real) is not defaultdict and (self.history.is_log(real, label) or grows):
            self.holders.append(holder := (GrowingLogHolder if grows else LogHolder)(self, real, name, label))
            if type(real) is list and not grows:
                note_captured(label, holder.added)
            return self.remember(real, name, holder.copy, mutable=True)
        if self.trace.options.is_piece and len(real) > _LONGEST_IN_PIECE:
            message = f"a {type(real).__name__} this long is quicker to read in Python than to guard item by item."
            return self.remember(real, name, Poison(real, message), mutable=True)
        if type(real) is deque:
            return containers.capture_deque(self, real, name, label)
        if type(real) is list:
            return note_captured(label, containers.capture_list(self, real, list, name, label))
        return containers.capture_dict(self, real, type(real), name, label)

    def _array(self, real: np.ndarray, name: str, label: str) -> Any:
        guard_function = self.guard_function
        if tree.is_frozen(real) and real.dtype in DTYPES and not self.is_dry_run:
            # The program holds a view, and the guard a weak reference, so the trace can go when the original does.
            self.frozen.append(weakref.ref(real))
            guard_function.require(f"{name} is {guard_function.constant(self.frozen[-1])}() is not None")
            constant = from_array(real.view(), copy=False).read()
            return self.remember(real, name, Tracer.holding(constant, writable=False))
        self.require_type(name, real)
        copy = self.remember(real, name, self.contents(real, name, label), mutable=True)
        self.trace.array_classes[id(copy)] = type(real)
        if type(real) is np.memmap:
            message = "the `__class__` of a memmap cannot be compiled. Use isinstance."
            self.trace.mentions.when(["__class__"], functools.partial(refuse, message))
        return copy

    def contents(self, real: np.ndarray, name: str, label: str) -> Any:
        """Return the copy of an array that may change.

        Arrays that overlap are one input, so that each shows all writes.
        """
        if self.is_dry_run:
            copy = real.copy(order="K")
            copy.flags.writeable = real.flags.writeable
            return copy
        if has_separate_fields(real.dtype):
            return capture_records(self, real, name, label)
        is_joined = label in self.trace.options.joined and real.dtype in DTYPES
        if is_joined and (view := view_of_another(self, real, name, label, self._inputs)) is not None:
            return view
        return self._input(real, name, label)

    def _device_array(self, real: Any, view: Any, name: str, label: str) -> Any:
        self.has_device_arrays = True
        if self.is_dry_run:
            return self.remember(real, name, np.array(view))
        view_name = self.guard_function.assign(f"{self.guard_function.constant(self.device_view)}({name})")
        self.on_device.add(view_name)
        if foreign.is_tensor(real):
            self.require_type(name, real)
        dlpack.report_writes(self, real, name, copy := self._input(view, view_name, label))
        return self.remember(real, name, copy, mutable=True)

    def _input(self, real: Any, name: str, label: str) -> Any:
        is_packed = real.dtype in DTYPES and layouts.is_packed(real)
        is_copied = is_packed and isinstance(real, np.ndarray)
        is_copied = is_copied and layouts.spacing_of(real.shape, real.strides, real.itemsize) is not None
        is_usable = real.dtype in DTYPES and (is_copied or not is_packed)
        if not is_usable:
            layouts.require_layout(self, real, name)
        if isinstance(real, np.ndarray) and not real.dtype.isnative and (native := real.dtype.newbyteorder()) in DTYPES:
            self.copied.append(name)
            converted = self.guard_function.assign(f"{name}.astype({self.guard_function.constant(native)})")
            return Swapped(real.dtype, self._input(real.astype(native), converted, ""))
        if not is_usable:
            problem = f"the dtype {real.dtype}" if real.dtype not in DTYPES else "this layout of a packed field"
            message = f"{problem} cannot be compiled. Convert the array to a native integer, float32 or float64 one."
            return Poison(real, message)
        shape, strides = layouts.capture_layout(self, real, name, label)
        if (contents := real if isinstance(real, np.ndarray) else None) is not None:
            self._inputs[name] = contents
        if is_copied:
            self.trace.effect(PackedFields).names.append(name)
        given = (dense_strides(shape), real.copy()) if is_copied else (strides, contents)
        value = self.trace.input(name, ArrayType(shape, real.dtype), *given)
        if contents is not None and contents.size == 1 and contents.dtype.kind in "iu":
            self.trace.integer_inputs[value] = name, label
        self.arrays[name] = Tracer.holding(value, strides, writable=real.flags.writeable)
        self.arrays[name].storage.region = None  # even if a loop's body was the first to reach it
        return self.arrays[name]

    def namespace(self, real: dict[str, Any], name: str, copy: dict[str, Any], label: str) -> NamespaceHolder:
        """Return the holder of a dict of attributes, whose entries are captured as they are read."""

        def capture(item: Any, expression: str, key: str) -> Any:
            return self.capture(item, expression, f"{label}.{key}")

        holder = NamespaceHolder(name, copy, real, capture, self.guard_function.require, before=dict(copy))
        self.holders.append(holder)
        self.trace.mentions.when(DELETING, holder.require_keys)
        self.attributes[id(self.remember(real, name, copy, mutable=True, rarely_aliased=True))] = holder
        return holder

    def capture_slots(self, real: Any, name: str, copy: Any, keys: Iterable[str], label: str) -> None:
        for key in (keys := list(keys)):
            if (item := read_slot(real, key)) is UNREAD:
                self.guard_function.require(
                    f"{self.guard_function.constant(read_slot)}({name}, {key!r}) "
                    f"is {self.guard_function.constant(item)}"
                )
            else:
                captured = self.capture(item, f"object.__getattribute__({name}, {key!r})", f"{label}.{key}")
                object.__setattr__(copy, key, captured)
        if keys:
            self.holders.append(slots_holder(name, copy, keys))

    def counterpart(self, copy: Any) -> tuple[Any, str]:
        """Return the real object that `copy` stands for, and the guard function's expression for it."""
        if id(copy) in self._originals:
            return self.original_of(copy), self.origins[id(copy)]
        if type(copy) is tuple:
            parts = [self.counterpart(item) for item in copy]
            return tuple(real for real, _ in parts), f"({''.join(f'{part}, ' for _, part in parts)})"
        if type(copy) is Tracer and copy.python_type in (int, bool):  # such as the length of a selection
            copy = copy.concrete("this call")
        real = copy.pin() if type(copy) is Number else replaced_by(copy) if type(copy) is Replacement else copy
        if not (is_constant(real) or isinstance(real, np.dtype | np.ufunc) or (callable(real) and known.home_of(real))):
            refuse("this needs a value that is made anew on each call. Make it outside the function.")
        return real, self.guard_function.constant(real)

    def real_id(self, copy: Any, /) -> int:
        """Return the `id` of the object that a copy stands for.

        State is often filed under the id of an array, so it has to be the real one's.
        """
        if id(copy) not in self._originals:
            refuse("the `id` of something made in the function cannot be compiled. Use a name or a position instead.")
        real, name = self.counterpart(copy)
        self.guard_function.require(f"id({name}) == {id(real)}")
        return id(real)

    def _other(self, real: Any, name: str, label: str) -> Any:
        guard_function, kind = self.guard_function, type(real)
        if is_fixed(real):
            self.require_same(name, real)
            return real
        self.require_type(name, real)
        if foreign.is_module(real):
            message = f"PyTorch's code cannot be traced. {foreign.FOR_MODULES}"
            return self.remember(real, name, Poison(real, message, is_opaque=self.trace.options.is_piece))
        if kind is re.Pattern:
            return self._equal(real, name)
        if kind in _BY_REPRESENTATION or (is_constant(real) and kind not in (frozenset, np.void)):
            if kind is Decimal:
                libraries.watch_decimals(self)
            guard_function.require(f"repr({name}) == {repr(real)!r}", VALUE_CHANGES)
            return real
        if kind is slice:
            return slice(
                *[self.capture(getattr(real, k), f"{name}.{k}", f"{label}.{k}") for k in ("start", "stop", "step")]
            )
        if kind is tree.FrozenDict:
            return self.remember(real, name, tree.FrozenDict(self.capture_whole(real._items, f"{name}._items", label)))
        if kind is types.MappingProxyType:
            shown = self.capture(
                gc.get_referents(real)[0], f"{guard_function.constant(gc.get_referents)}({name})[0]", label
            )
            self.note_origin(real, name, proxy := types.MappingProxyType(shown))
            return proxy
        if kind in (set, frozenset) and (copy := capture_set(self, real, name, label)) is not None:
            return copy
        if (copy := instances.capture_instance(self, real, name, label)) is not None:
            return copy
        if tree.is_sparse(real):
            matrix = CapturedMatrix(MatrixSource(real, name, label, self))
            return self.remember(real, name, deepcopy(real) if self.is_dry_run else matrix, mutable=True)
        if kind in GENERATORS:
            copy = deepcopy(real) if self.is_dry_run else CapturedGenerator(real, name)
            return self.remember(real, name, copy, mutable=True)
        if (copy := libraries.capture_object(self, real, name, label)) is not None:
            return copy
        return self.remember(real, name, _poison(real), mutable=True, rarely_aliased=True)


def _poison(real: Any) -> Poison:
    kind = type(real)
    if not issubclass(kind, np.ndarray):
        return untraceable(real, f"using a {kind.__module__}.{kind.__qualname__}")
    advice = "Pass its data and its mask as plain arrays." if hasattr(real, "mask") else "Pass np.asarray of it."
    return Poison(real, f"a {kind.__qualname__} has its own arithmetic, which cannot be compiled. {advice}")
