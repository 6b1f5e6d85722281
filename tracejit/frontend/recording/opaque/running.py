"""Runs opaque steps on real objects, each once in a call, however often that call is traced or begun.

A step's outcome is kept under a key that every trace gives it alike. Whichever run reaches the step first makes the
call, and later ones are handed the outcome. The objects that it returns stay there too, where later steps find them.
"""

from __future__ import annotations

import builtins
import enum
import itertools
import time
import types
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tracejit.errors import Source, TraceError
from tracejit.frontend.capture.immutables import is_constant, is_fixed
from tracejit.frontend.core.trace import outside_trace
from tracejit.frontend.effects.journal import opaque_calls
from tracejit.frontend.library.calls import Copied, Raised, laid_out
from tracejit.frontend.library.extents import ANY, FROM_DATA, evaluate, filled
from tracejit.frontend.library.filters import filtered
from tracejit.frontend.library.patterns import Leaf
from tracejit.frontend.library.trials import MOST_RESULTS, is_operand
from tracejit.frontend.recording.opaque.stores import PossibleStores, StoreDetector, can_hold
from tracejit.frontend.recording.opaque.watching import (
    CopyState,
    Reachable,
    Watch,
    compiled,
    owner_of,
)
from tracejit.ir.graph import ArrayType
from tracejit.ir.ops.library import Routine

_UNSEEN = (
    "`{}` can reach something that this function has changed, and would not see the change. "
    "Pass it the new value as an argument, or make the change outside the function."
)
CHANGED = (
    "`{}` changes {}, which this function uses too, and would not see the change. "
    "Return the new value instead, or leave that variable to the call alone."
)
_ALIASED = "what `{}` returns shares memory with an array that this function writes to. Give the object a copy."
_SWAPPED = "an opaque call changes an array that `{}` is given, which would not see the change. Give that a copy."
_LOOKS_UP = "`{}` looks for a variable in its caller's frame, which compiled code lacks. Pass the value to the call."
_NAMED = (type, enum.Enum, types.ModuleType, np.dtype, np.ufunc)
# Its frame is bare, since `frame.query("x > @args")` would take one of this module's variables for the user's.
_BARE_GLOBALS = {"__name__": __name__, "__builtins__": builtins}
_bare_call = types.FunctionType((lambda _f, _a, _k: _f(*_a, **_k)).__code__, _BARE_GLOBALS)
_numbers = itertools.count()


class Fact(enum.Enum):
    """What a step may do besides returning. A trace serves the calls in which it does no more than when traced."""

    WRITES = enum.auto()  # to an argument that was made for it
    KEEPS = enum.auto()  # a reference to one
    SHARES = enum.auto()  # a result's memory with some object or other array
    SHOWS = enum.auto()  # in a result, the memory of one of its arguments
    OUTDATES = enum.auto()  # what an earlier step has kept or shared
    CHANGES = enum.auto()  # the user's state, by its label
    STORES = enum.auto()  # in some object, what may come from a differentiated value


@dataclass(frozen=True)
class Unopened:
    """The place of an object in a step's result. It is its own pattern."""

    kind: tuple[str, str]  # the module and name of its class, which a library may make anew on each call
    argument: int | None  # which it is of the arrays and then the objects that the step was given, if any

    def collect(self, x: Any, found: list[Any]) -> bool:
        return type(x) is Unopened and x == self


class StepRequest(NamedTuple):
    """How to make a step's call from the guard function's variables."""

    key: Hashable
    name: str
    source: Source
    code: str  # sets `call` to: function, args, kwargs, the objects given, those made, and those with unseen changes
    operands: tuple[tuple[str, Leaf], ...]  # the variable for each
    layouts: tuple[tuple[Copied, bool], ...]  # of those that are arrays, and whether each is writable
    lent: frozenset[int]  # the operands that `code` replaces with real arrays
    blank: tuple[int, ...]  # the arrays that hold nothing yet
    stale: frozenset[Hashable]  # the copies whose originals traced code has changed since the previous step
    is_differentiated: bool
    is_rule: bool  # of a `custom_vjp`, so lists, dicts and named tuples in the result are data, not objects
    filters: tuple


@dataclass
class StepOutcome:
    """What a step did on one call."""

    request: StepRequest  # by which it was made
    result: Any = None  # with copies of its arrays and `Unopened` for its objects, or else `Raised`
    objects: list[Any] = field(default_factory=list)
    arrays: list[np.ndarray] = field(default_factory=list)  # the originals of the result's
    own: list[Any] = field(default_factory=list)  # the arrays that it was given, and what else was made for it
    returns_argument: bool = False
    written: dict[int, np.ndarray] = field(default_factory=dict)
    facts: set[tuple[Fact, Any]] = field(default_factory=set)
    stores: PossibleStores = PossibleStores()  # noqa: RUF009
    error: Exception | None = None
    refusal: TraceError | None = None
    seconds: float = 0.0
    is_on_numpys_path: bool = False  # no kernel has decided a branch that led to it

    @property
    def operands(self) -> list[np.ndarray]:
        return self.own[: len(self.request.layouts)]

    def has_facts_of_own(self) -> bool:
        return any(fact in (Fact.WRITES, Fact.KEEPS, Fact.SHOWS) for fact, _ in self.facts)

    def open(self, x: Any, given: Sequence[Any]) -> Any:
        """Return what a trace may know of a result."""
        request = self.request
        kind, argument = type(x), next((number for number, other in enumerate(given) if other is x), None)
        if is_operand(x) and argument is None:
            self.arrays += [x] if kind is np.ndarray else []
            return x.copy(order="K") if kind is np.ndarray else x
        if request.is_rule and kind is dict and all(type(key) is str for key in x):
            return {key: self.open(item, given) for key, item in x.items()}
        is_sequence = kind is tuple or (request.is_rule and (kind is list or hasattr(kind, "_fields")))
        if is_sequence and (len(x) <= MOST_RESULTS or request.is_rule):
            items = [self.open(item, given) for item in x]
            return items if kind is list else tuple.__new__(kind, items)
        # Text that is a constant of the trace could carry a number past the derivative.
        if x is None or issubclass(kind, _NAMED) or is_fixed(x) or (kind is str and not request.is_differentiated):
            return x
        self.objects.append(x)
        self.returns_argument |= argument is not None
        return Unopened((kind.__module__, kind.__qualname__), argument)


@dataclass
class _Mirror:
    """A real object of which traced code holds a copy, under one or more names."""

    snapshot: CopyState
    names: list[Hashable] = field(default_factory=list)


class OpaqueCall:
    """The opaque steps of one call of a compiled function, and what its traces have learnt from them."""

    def __init__(self, kwargs: dict) -> None:
        self.kwargs = kwargs  # which is the same object in each run of the call, and in no other call
        self.outcomes: dict[Any, StepOutcome] = {}
        self.unopened: set[Hashable] = set()  # the packages, classes and rules that are not to be traced into
        self.changed: dict[str, bool] = {}  # see `Watch.changes`
        self._mirrors: dict[int, dict[Hashable, _Mirror]] = {}  # by the id of their owner
        self._stale: set[Hashable] = set()

    @staticmethod
    def of(kwargs: dict) -> OpaqueCall:
        return opaque_calls.by_call.get(id(kwargs)) or opaque_calls.by_call.setdefault(id(kwargs), OpaqueCall(kwargs))

    def enter(self, namespace: dict, variables: dict, watch: Watch, stored: tuple = ()) -> OpaqueCall:
        """Run the steps that follow with a guard function's globals and variables. It will write to `stored`."""
        self._namespace, self._variables, self._watch, self._stored = namespace, variables, watch, stored
        opaque_calls.running = self
        return self

    def run(self, request: StepRequest, operands: Sequence[Any]) -> StepOutcome:
        """Return a step's outcome, making its call unless that has been made."""
        self._stale |= request.stale
        if (outcome := self.outcomes.get(request.key)) is None:
            outcome = self.outcomes[request.key] = self._perform(request, operands)
        if outcome.refusal is not None:
            raise outcome.refusal
        # Traces differ in a step's operands if one of them has learnt that some step changes an array.
        if len(outcome.operands) != len(request.layouts) and (outcome.returns_argument or outcome.has_facts_of_own()):
            raise TraceError(_SWAPPED.format(request.name), request.source)
        shown = {which[0] for fact, which in outcome.facts if fact is Fact.SHOWS}
        for x in [x for number, x in enumerate(outcome.arrays) if number not in shown] if self._stored else ():
            if any(np.may_share_memory(x, other) for other in self._stored):
                raise TraceError(_ALIASED.format(request.name), request.source)
        return outcome

    def _mirrors_in(self, reachable: Reachable) -> list[_Mirror]:
        return [mirror for key in self._mirrors.keys() & reachable.owners for mirror in self._mirrors[key].values()]

    def _add_mirror(self, name: Hashable, real: Any) -> None:
        view = (real.ctypes.data, real.shape, real.strides) if type(real) is np.ndarray else None
        mirrors = self._mirrors.setdefault(id(owner_of(real)), {})
        (mirrors.get(view) or mirrors.setdefault(view, _Mirror(CopyState(real)))).names.append(name)

    def sees_stale(self, reachable: Reachable, more: frozenset[Hashable] = frozenset()) -> bool:
        """Return whether these objects hold a copy of something that traced code has changed since."""
        return any(name in self._stale or name in more for each in self._mirrors_in(reachable) for name in each.names)

    def _perform(self, request: StepRequest, operands: Sequence[Any]) -> StepOutcome:
        outcome, namespace, scope = StepOutcome(request), self._namespace, {**self._variables, "opaque": self}
        scope.update((name, x) for (name, _), x in zip(request.operands, operands))
        for (number, strides, _, order), is_writable in request.layouts:
            if number not in request.lent:
                copy = scope[request.operands[number][0]] = laid_out(operands[number], strides, order)
                copy.flags.writeable = is_writable
        exec(compiled(request.code, "exec"), namespace, scope)
        function, args, kwargs, given, made, unseen = scope["call"]
        arrays = [scope[request.operands[copy.number][0]] for copy, _ in request.layouts]
        lent = {n for n, (copy, _) in enumerate(request.layouts) if copy.number in request.lent}
        reachable = Reachable([*args, *kwargs.values()])
        if any(reachable.has(*each) for each in unseen) or self.sees_stale(reachable):
            return StepOutcome(request, refusal=TraceError(_UNSEEN.format(request.name), request.source))
        own, mirrors = [*arrays, *made], self._mirrors_in(reachable)
        outcome.own = own
        snapshots, observed = [*map(CopyState, own)], self._watch.observe(namespace, scope, reachable)
        detector = StoreDetector(reachable, own, "out" in kwargs) if request.is_differentiated else None

        result = _call(filtered(function, request.filters), args, kwargs, outcome)

        facts = outcome.facts
        outcome.result = outcome.result or outcome.open(result, [*arrays, *given])
        if any(snapshot.is_reshaped() for snapshot in (*snapshots, *[mirror.snapshot for mirror in mirrors])):
            return StepOutcome(request, refusal=TraceError(CHANGED.format(request.name, "a shape"), request.source))
        changed = {n for n, snapshot in enumerate(snapshots) if snapshot.has_changed()}
        changed -= {n for n in lent if not arrays[n].flags.writeable}  # by another name, which the watch will see
        written = changed | (_presumed_writes(outcome, detector) if detector else set())
        outcome.written = {n: x.copy() for n, x in enumerate(arrays) if n in written}
        for n in changed & lent:  # kernels have yet to read the old contents, and the program stores the new
            snapshots[n].restore()
        facts.update((Fact.WRITES, n) for n in written)
        for mirror in mirrors:
            if mirror.snapshot.has_changed():
                facts.update((Fact.OUTDATES, name) for name in mirror.names)
                mirror.snapshot = CopyState(mirror.snapshot.real)
                mirror.names = [name for name in mirror.names if name[1] is Fact.KEEPS]  # type: ignore[index]
        if own or outcome.arrays:
            objects = [x for x in outcome.objects if not any(x is array for array in arrays)]
            self._note_sharing(outcome, lent, Reachable([*given, *objects]))
        try:
            changes = self._watch.changes(observed, self._watch.observe(namespace, scope, reachable))
        except (LookupError, AttributeError, ValueError):  # something has been deleted
            changes = {None: True}
        if None in changes:
            outcome.refusal = TraceError(CHANGED.format(request.name, "a variable or a generator"), request.source)
        self.changed.update(changes)  # type: ignore[arg-type]
        facts.update((Fact.CHANGES, label) for label in changes)
        return outcome

    def _note_sharing(self, outcome: StepOutcome, lent: set[int], held: Reachable) -> None:
        """Find which of a step's own arguments and resulting arrays some object holds, now that it has returned."""
        for fact, items in (Fact.KEEPS, outcome.own), (Fact.SHARES, outcome.arrays):
            for number, x in enumerate(items):
                if not (fact is Fact.KEEPS and number in lent) and held.has(x):
                    outcome.facts.add((fact, number))
                    self._add_mirror((outcome.request.key, fact, number), x)
        for number, x in enumerate(outcome.arrays):
            shown = [n for n, other in enumerate(outcome.operands) if np.may_share_memory(x, other)]
            outcome.facts.update((Fact.SHOWS, (number, n)) for n in shown)
            twins = [n for n, other in enumerate(outcome.arrays[:number]) if np.may_share_memory(x, other)]
            outcome.facts.update((Fact.SHARES, n) for n in [*twins, number] if shown or twins)


def _call(function: Any, args: tuple, kwargs: dict, outcome: StepOutcome) -> Any:
    """Make a step's call, which may call compiled functions that have steps of their own. Note what it raises."""
    saved, opaque_calls.by_call = (opaque_calls.by_call, opaque_calls.running), {}
    start = time.perf_counter()
    try:
        return outside_trace(np.errstate(all="ignore")(_bare_call), function, args, kwargs)
    except Exception as error:
        if isinstance(error, NameError) and type(error).__module__ != "builtins":
            outcome.refusal = TraceError(_LOOKS_UP.format(outcome.request.name), outcome.request.source)
        details = (error.args, *vars(error).values())  # which the trace may read, so another call must have the same
        outcome.error = error
        outcome.result = Raised(type(error), repr(details) if is_constant(details) else str(next(_numbers)))
    finally:
        outcome.seconds = time.perf_counter() - start
        opaque_calls.by_call, opaque_calls.running = saved


def _presumed_writes(outcome: StepOutcome, detector: StoreDetector) -> set[int]:
    """Note where a differentiated step may have stored, and return the arguments that it is taken to have filled.

    They are those that were blank or that it returns, or all of them if it seems to have done nothing else.
    """
    arrays, result = outcome.operands, outcome.result
    outcome.stores = detector.stores(is_silent=result is None)
    returns_object = type(result) is Unopened and result.argument is not None and result.argument >= len(arrays)
    if outcome.stores.in_objects or returns_object:
        outcome.facts.add((Fact.STORES, None))
    is_idle = result is None and not outcome.stores.has_changed
    returned, blank = {*map(id, outcome.objects)}, outcome.request.blank
    return {n for n, x in enumerate(arrays) if can_hold(x) and (is_idle or n in blank or id(x) in returned)}


def begin(
    kwargs: dict, namespace: dict, variables: dict, watch: Watch, unopened: frozenset, stored: tuple
) -> OpaqueCall:
    """Start a run of a program that has opaque steps. Should it fail, the next trace must make the same ones."""
    call = OpaqueCall.of(kwargs).enter(namespace, {**variables}, watch, stored)
    call.unopened |= unopened
    return call


def end(call: OpaqueCall) -> None:
    """Let go of a call whose program has passed its tests."""
    opaque_calls.by_call.pop(id(call.kwargs), None)
    opaque_calls.running = None


class OpaqueRoutine(Routine):
    """The routine of an opaque step.

    Its operands are a token, those of the `request`, the marks of the objects that it is given, and a gate. Its results
    are the leaves of `pattern`, the written operands, whether the outcome was like the `traced` one, a mark and the
    next token. `types` has those of the leaves and the written operands, and `formulas` their extents that are `ANY`.
    """

    is_gated = True

    def __init__(
        self, request: StepRequest, traced: StepOutcome, pattern: Any, types: Sequence[ArrayType], formulas: tuple
    ) -> None:
        self.request, self.pattern, self.types, self.formulas = request, pattern, types, formulas
        self.facts, self.written, self.replayed_seconds = {*traced.facts}, [*traced.written], traced.seconds

    def run(self, token: np.ndarray, *operands: np.ndarray) -> list[Any]:
        request, found = self.request, list[Any]()
        items = [x if leaf.kind is np.ndarray else leaf.kind(x[()]) for (_, leaf), x in zip(request.operands, operands)]
        extents = [evaluate(formula, items) for formula in self.formulas]
        if operands[-1] and self._matches(outcome := opaque_calls.running.run(request, items), found):
            found += [outcome.written.get(n, items[request.layouts[n][0].number]) for n in self.written]
            real = [n for x, type in zip(found, self.types) for n, own in zip(np.shape(x), type.shape) if own == ANY]
            if all(formula == FROM_DATA or n == extent for formula, n, extent in zip(self.formulas, real, extents)):
                return [*found, True, token, token]
        return [*[np.zeros(*type) for type in filled(self.types, [max(n, 0) for n in extents])], False, token, token]

    def _matches(self, outcome: StepOutcome, found: list[Any]) -> bool:
        if isinstance(self.pattern, Raised) or type(outcome.result) is Raised:
            is_alike = type(outcome.result) is type(self.pattern) and outcome.result == self.pattern
        else:
            is_alike = self.pattern.collect(outcome.result, found)
        return is_alike and outcome.facts <= self.facts
