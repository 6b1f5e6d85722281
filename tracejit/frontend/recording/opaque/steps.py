"""Makes a library step of a call that the trace cannot see into.

Unlike a pure function, it is run once only, so the run that shows its outcome is the call's own. A token keeps the
steps in order, and each waits on the tests before it. The token is a float, and so is the *mark* that stands for a
step's objects in the graph, so the ordinary rules find whether a derivative would have to pass through a step.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from types import CellType
from typing import Any

import numpy as np

from tracejit.errors import TraceError
from tracejit.frontend.capture.holders import read_slot
from tracejit.frontend.capture.immutables import is_fixed
from tracejit.frontend.core.mentions import ANY
from tracejit.frontend.core.numbers import Number
from tracejit.frontend.core.opaque import Opaque, Referent, has_opaque, referent_of
from tracejit.frontend.core.poison import Poison
from tracejit.frontend.core.trace import Trace, refuse, refuse_opaque
from tracejit.frontend.core.tracer import Storage, Tracer
from tracejit.frontend.effects.journal import opaque_calls
from tracejit.frontend.library import purity, shapes
from tracejit.frontend.library.extents import own_formulas
from tracejit.frontend.library.patterns import FixedPart, Leaf, NestedPart, pattern_of, with_leaves
from tracejit.frontend.library.steps import SparseStandIn, is_callback
from tracejit.frontend.library.trials import Trial, is_operand, kept_strides
from tracejit.frontend.recording.opaque import running
from tracejit.frontend.recording.opaque.arguments import OpaqueArguments
from tracejit.frontend.recording.opaque.blame import has_passed
from tracejit.frontend.recording.opaque.capturing import OpaqueCapture
from tracejit.frontend.recording.opaque.opening import opened_form
from tracejit.frontend.recording.opaque.running import CHANGED, Fact, OpaqueRoutine, StepOutcome, StepRequest, Unopened
from tracejit.frontend.recording.opaque.watching import Reachable, is_same, state_of
from tracejit.frontend.recording.results import Results
from tracejit.ir import ops
from tracejit.ir.assumptions import has_symbols
from tracejit.ir.dtypes import FLOAT64, is_inexact
from tracejit.ir.graph import BOOL, ArrayType, Node, Value, current_builder
from tracejit.ir.index import dense_strides
from tracejit.ir.ops.library import OpaqueStep, Tangents, no_derivative

_MARK, _FLAG, _ZERO = ArrayType((), FLOAT64), ArrayType((), BOOL), np.zeros(())
_STOP = ops.Map("stop_gradient")
_UNCOVERED = "with respect to what it closes over, or is given as an object or among its `nondiff_argnums`"
_KEPT = "in what an earlier opaque call was given, and may have kept"

_COPY = "`{}` would keep only a copy of an argument or of a result of this function. Give it a copy yourself."
_TIE = (
    "a branch is so near a tie that compiled code and NumPy take different sides, and an opaque call has been made on "
    "the other. Give the comparison a tolerance."
)

StepItem = tuple[Hashable, Fact, int]  # a step's key, and which of its arguments it keeps or of its results it shares


def _tangents(node: Node, tangents: Tangents) -> Tangents:
    """Return tangents that raise if they are needed. Later steps get one only if this may have stored something."""
    op: Any = node.op
    lacking = _KEPT if not any(tangents[1:]) else _UNCOVERED if op.routine.request.is_rule else ""
    *found, token = op.unknown_tangents(node, tangents, lacking)
    may_store = not op.routine.request.is_differentiated or (Fact.STORES, None) in op.routine.facts
    return [*found, token if may_store or tangents[0] else None]


def _tuple_of(names: Any) -> str:
    return f"({''.join(f'{name}, ' for name in names)})"


class NeedsRehearsal(TraceError):
    """The refusal of a call that is only being looked at, and that has come to an opaque step."""


class OpaqueSteps(OpaqueCapture):
    """The effect of calling what the trace cannot see into."""

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.rules: list[Any] = []  # the backward rules that run in Python, which a pullback has to keep alive
        self._token: Value | None = None
        self._runs = Counter[Hashable]()
        self._open_rules: list[Hashable] = []
        self._differentiated: set[Value] = set()
        self._surveyed = 0
        self._kept: dict[StepItem, tuple[Any, Any]] = {}  # what some object has a copy of, with its state at the time
        self._shared: dict[StepItem, weakref.ref[Storage]] = {}  # the results whose memory is some object's
        self._outdated: dict[Storage, tuple[int, TraceError]] = {}  # which may have no more uses than this
        # The expression for the real array that an object has of a storage, and the contents that it has.
        self._held = weakref.WeakKeyDictionary[Storage, tuple[str, Value]]()
        self._made: list[Opaque] = []

    @property
    def count(self) -> int:
        return self._runs.total()

    @contextmanager
    def in_rule(self, rule: Hashable) -> Iterator[None]:
        """Enclose a rule of the user's which, if it uses anything opaque, is to be one step as a whole."""
        self._open_rules.append(rule)
        try:
            yield
        except TraceError as refusal:
            if refusal.is_opaque and self.trace.options.calls_opaque:
                self.stop_opening(rule)
            raise
        finally:
            self._open_rules.pop()

    def is_unopened(self, rule: Hashable) -> bool:
        return self.trace.options.calls_opaque and rule in self.run.unopened

    def call_library(
        self, name: str, function: Callable[..., Any], args: tuple, kwargs: dict, purely: Callable[[], Any]
    ) -> Any:
        """Trace a call to one of NumPy's or SciPy's functions `purely`, or else as an opaque step.

        SciPy's may call back very often, so a callback is traced only if it has a derivative to lose.
        """
        verdict, calls_back = self.trace.verdict, any(map(is_callback, (*args, *kwargs.values())))
        if has_opaque((args, kwargs)):
            return self.call(name, function, args, kwargs)
        if calls_back and purity.module_of(function).startswith("scipy"):
            (taken := OpaqueArguments(self.environment, name)).spell((args, kwargs))
            if not self._has_derivative([*taken.taken.values, *taken.marks]):
                return self.call(name, function, args, kwargs)
        earlier = verdict.refusal
        try:
            return purely()
        except TraceError as refusal:
            is_opaque = calls_back or has_passed(refusal, refuse_opaque)  # not merely refused within a library
            if not is_opaque or verdict.misjudged or self.trace.loops.is_revised:
                raise
        verdict.refusal = earlier
        return self.call(name, function, args, kwargs)

    def call(self, name: str, function: Callable[..., Any], args: tuple, kwargs: dict, is_rule: bool = False) -> Any:
        """Trace function(*args, **kwargs) as a step. The lists and dicts that a rule returns are data."""
        trace = self.trace
        form = None if kwargs else opened_form(function, args)
        if form and self._has_derivative([x.read() for x in args if type(x) is Tracer]):
            return form(*args)
        self._require_certain(name)
        spelled = OpaqueArguments(self.environment, name)
        arguments = _tuple_of(map(spelled.spell, args)), {key: spelled.spell(item) for key, item in kwargs.items()}
        values = [*spelled.taken.values, *spelled.marks]
        for region in trace.open_regions():
            if any(map(region.varies, values)):
                self.stop_opening(region.rule)
        request = self._request(name, function, arguments, spelled, is_rule)
        outcome = self._outcome(request, spelled)
        innermost, trace.region = trace.region, None  # a backward rule's step is made once, ahead of the rule
        try:
            pattern, results, mark = self._add_step(request, spelled, outcome)
        finally:
            trace.region = innermost
        self._follow_changes(request, spelled, outcome, results)
        if outcome.error is not None:
            if request.is_differentiated and not all(type(x) is str for x in outcome.error.args):
                trace.verdict.late_refusal = TraceError(no_derivative(name, "in the exception that it raises"))
            raise self._as_traced(outcome.error)
        return self._result(request, spelled, outcome, pattern, results, mark)

    def _require_certain(self, name: str) -> None:
        """Refuse a step that plain Python might not have got to, or would make more than once."""
        trace = self.trace
        if (refusal := trace.verdict.refusal or trace.verdict.late_refusal) is not None:
            raise refusal
        if self.is_revised or trace.identity.has_hidden_booleans or trace.only_if is not None:
            refuse(f"`{name}` cannot be compiled under a condition that is not known yet.")
        if current_builder() is not trace.builder:
            refuse(f"`{name}` cannot be compiled here. Call it outside the function.")
        for rule in self._open_rules:
            self.stop_opening(rule)
        self.require_users_frame()
        if any(region.rule is None for region in trace.open_regions()):
            trace.require_no_region(f"a call to `{name}`")

    def _has_derivative(self, values: Sequence[Value]) -> bool:
        """Return whether any of them may depend on an argument that is being differentiated."""
        found, nodes = self._differentiated, self.trace.builder.nodes
        for node in nodes[self._surveyed :] if self.trace.tapes else ():
            inputs = node.inputs[type(node.op) is OpaqueStep :]
            if type(node.op) is ops.Independent or (node.op is not _STOP and not found.isdisjoint(inputs)):
                found.update(value for value in node.outputs if is_inexact(value.dtype))
            self._surveyed += 1
        return bool(self.trace.tapes) and not found.isdisjoint(values)

    def _newly_stale(self) -> frozenset[Hashable]:
        """Return the names of the kept copies whose originals have changed, and forget those."""
        stale = frozenset(name for name, (x, state) in self._kept.items() if not is_same(state, self._state_of(x)))
        for name in stale:
            del self._kept[name]
        return stale

    def _state_of(self, x: Any) -> Any:
        if issubclass(type(x), SparseStandIn):  # which cannot be changed, but for its arrays
            return []
        return [self.contents_of(x.storage), x.storage in self._outdated] if type(x) is Tracer else state_of(x)

    def real_array(self, storage: Storage) -> str | None:
        """Return the expression for a real array that stands for a storage and has its present contents, if any."""
        for name, x in self.environment.arrays.items():
            if x.storage is storage:
                return None if storage.written_at or name in self.environment.on_device else name
        expression, value = self._held.get(storage, (None, None))
        return expression if value is self.contents_of(storage) else None

    def _outcome_at(self, key: Hashable) -> str:
        return f"opaque.outcomes[{self.trace.guard_function.constant(key)}]"

    def _request(
        self, name: str, function: Any, arguments: tuple[str, dict], spelled: OpaqueArguments, is_rule: bool
    ) -> StepRequest:
        trace, taken, source = self.trace, spelled.taken, current_builder().source
        kinds = [type(referent_of(x).real) for x in spelled.given.values() if type(x) is Opaque]
        self._runs[site := (source.file, source.line, name, *kinds)] += 1
        keywords = "".join(f"{key!r}: {item}, " for key, item in arguments[1].items())
        others = ", ".join(map(_tuple_of, (spelled.given, spelled.made, self.unseen_changes())))
        call = f"call = {trace.guard_function.constant(function)}, {arguments[0]}, {{{keywords}}}, {others}"
        layouts = taken.layouts(as_they_are=False)
        arrays = [(taken.given[copy.number], taken.values[copy.number]) for copy in layouts]
        return StepRequest(
            (*site, self._runs[site]),
            name,
            source,
            "\n".join([*spelled.lines, call]),
            tuple((variable, leaf) for leaf, variable in spelled.operands.items()),
            tuple((copy, x.writable if type(x) is Tracer else False) for copy, (x, _) in zip(layouts, arrays)),
            frozenset(spelled.lent),
            tuple(number for number, (_, value) in enumerate(arrays) if type(value.op) is ops.Full),
            self._newly_stale(),
            self._has_derivative([*taken.values, *spelled.marks]),
            is_rule,
            trace.filters,
        )

    def _outcome(self, request: StepRequest, spelled: OpaqueArguments) -> StepOutcome:
        """Make the step's call, unless an earlier trace or run of this call has."""
        trace, run = self.trace, self.run
        arrays = [trace.actual(value) for value in spelled.taken.values]
        trace.actual(self._token or self._first_token())  # which ends a trace that has run past an error
        if not (trace.options.is_called or opaque_calls.is_rehearsal):
            trace.verdict.refusal = NeedsRehearsal("an opaque call is made only by a call, or by a rehearsal of one.")
            raise trace.verdict.refusal
        is_new, changed = request.key not in run.outcomes, {*run.changed}
        run.enter(trace.guard_function.namespace, trace.guard_function.evaluate("locals()"), self.watch())
        items = [x if leaf.kind is np.ndarray else leaf.kind(x[()]) for leaf, x in zip(spelled.operands, arrays)]
        try:
            outcome = run.run(request, items)
        except TraceError as refusal:
            refuse(*refusal.args)
        outcome.is_on_numpys_path |= is_new and not trace.tests.was_overruled
        if run.changed.keys() != changed:
            self.start_again()
        return outcome

    def _first_token(self) -> Value:
        self._token = self.trace.input(self.trace.guard_function.constant(_ZERO), _MARK, (), _ZERO)
        return self._token

    def _add_step(
        self, request: StepRequest, spelled: OpaqueArguments, outcome: StepOutcome
    ) -> tuple[Any, list[Any], Value]:
        """Add the step and its guard. Return the pattern of its result, the tracers of its leaves, and its mark."""
        trace, taken, leaves, contents = self.trace, spelled.taken, list[Leaf](), list[np.ndarray]()

        def describe(x: Any) -> Any:
            if not is_operand(x):
                return x if type(x) is Unopened else FixedPart.of(x)
            contents.append(array := np.asarray(x))
            leaves.append(Leaf(len(leaves), type(x), ArrayType(array.shape, array.dtype)))
            return leaves[-1]

        pattern = outcome.result if outcome.error is not None else pattern_of(outcome.result, describe)
        trial, items = Trial((), pattern, leaves, [], [], [], [], [], []), taken.items()
        prediction = shapes.from_history(trial, items, request.name, may_vary=True) if leaves else shapes.Prediction({})
        results = shapes.results_of(trial, prediction, items)
        written = [taken.leaves[request.layouts[number][0].number] for number in outcome.written]
        formulas = (
            *results.formulas,
            *[formula for leaf in written for formula in own_formulas(leaf.number, leaf.type)],
        )
        expected = with_leaves(pattern, results.leaves), [leaf.type for leaf in (*results.leaves, *written)]
        routine = OpaqueRoutine(request, outcome, *expected, formulas)
        routine.facts.update((Fact.CHANGES, label) for label in self.run.changed)
        types = (*results.types, *[taken.values[leaf.number].type for leaf in written], _FLAG, _MARK, _MARK)
        operands = [self._token, *taken.values, *spelled.marks, trace.gate() or ops.full(True, _FLAG)]
        values = OpaqueStep(request.name, routine, types, _tangents).results(*operands)  # type: ignore[arg-type]
        for value, array in zip(values, [*contents, *outcome.written.values(), np.array(True), _ZERO, _ZERO]):
            trace.remember(value, array)
        *_, flag, mark, self._token = values
        trace.lengths.define(flag, results.lengths, results.guards) if results.lengths else trace.expect(flag)
        for leaf, value in zip(written, values[len(leaves) :]):
            target = taken.given[leaf.number]
            if sum(type(x) is Tracer and x.storage is target.storage for x in taken.given) > 1:
                refuse(f"`{request.name}` writes to an array that overlaps another of its arguments. Pass a copy.")
            target.write_changes(value)
        if request.is_differentiated:
            pairs = [(taken.given[copy.number], real) for (copy, _), real in zip(request.layouts, outcome.own)]
            constants = [(x, real) for x, real in pairs if type(x) is Tracer and not self._has_derivative([x.read()])]
            self._note_stores(request.name, outcome.stores, (flag, mark), constants)
        tracers = []
        for leaf, value, array in zip(leaves, values, contents):
            layout = kept_strides(array)
            layout = dense_strides(value.shape, shapes.axis_order(layout)) if has_symbols() else layout
            tracers.append(Tracer.holding(value, layout, leaf.kind))
        return pattern, tracers, mark

    def _follow_changes(
        self, request: StepRequest, spelled: OpaqueArguments, outcome: StepOutcome, results: list[Any]
    ) -> None:
        """See to it that traced code does not go on with a copy of something that the step has changed, or may."""
        own = [*[spelled.taken.given[copy.number] for copy, _ in request.layouts], *spelled.made.values()]
        arrays = [x for x in results if x.python_type is np.ndarray]
        for fact, which in outcome.facts:
            if fact is Fact.WRITES and which not in outcome.written:
                self._give_up_copy(request, own[which])
            elif fact is Fact.OUTDATES and which in self._kept:
                self._give_up_copy(request, self._kept.pop(which)[0])
            elif fact is Fact.OUTDATES and which in self._shared:
                self._give_up_copy(request, self._shared.pop(which)())
            elif fact is Fact.SHARES:  # so it may not be written to
                self._shared[request.key, fact, which] = weakref.ref(storage := arrays[which].storage)
                self._held[storage] = f"{self._outcome_at(request.key)}.arrays[{which}]", storage.value
                storage.untracked_views.append(lambda: True)
            elif fact is Fact.SHOWS and type(shown := own[which[1]]) is Tracer:
                arrays[which[0]].storage.share_memory(shown.storage)
        for which in sorted(which for fact, which in outcome.facts if fact is Fact.KEEPS):
            self._kept[request.key, Fact.KEEPS, which] = (x := own[which]), self._state_of(x)
            if type(x) is Tracer and not x.views and x.writable:
                self._held[x.storage] = f"{self._outcome_at(request.key)}.own[{which}]", self.contents_of(x.storage)

    def _give_up_copy(self, request: StepRequest, x: Any) -> None:
        """Refuse any further use of something that traced code holds, and whose real counterpart a step has changed."""
        storage = x.storage if type(x) is Tracer else x
        if type(storage) is Storage and all(storage is not other.storage for other in self.environment.arrays.values()):
            self._outdated.setdefault(storage, (storage.uses, TraceError(CHANGED.format(request.name, "an array"))))
        elif type(x) is CellType and type(read_slot(x, "cell_contents")) in (int, float, Number):
            x.cell_contents = Poison(None, CHANGED.format(request.name, "a variable"), is_opaque=False)
        elif x is not None:
            what = (
                "a variable" if type(x) is CellType else "an array" if storage is not x else f"a {x.__class__.__name__}"
            )
            refuse(CHANGED.format(request.name, what))

    def _as_traced(self, error: Exception) -> Exception:
        """Return a step's exception as one of the class that an `except` in traced code names."""
        if (kind := self.class_of(error)) is not type(error):
            real, error = error, kind.__new__(kind, *error.args).with_traceback(error.__traceback__)
            error.args = real.args
            vars(error).update(vars(real))
        self._raised = error
        return error

    def _result(
        self,
        request: StepRequest,
        spelled: OpaqueArguments,
        outcome: StepOutcome,
        pattern: Any,
        leaves: list,
        mark: Value,
    ) -> Any:
        """Return what traced code gets from a step: tracers, constants, and an `Opaque` for each object."""
        objects, table = iter(enumerate(outcome.objects)), f"{self._outcome_at(request.key)}.objects"
        given = [*[spelled.taken.given[copy.number] for copy, _ in request.layouts], *spelled.given.values()]

        def traced(part: Any) -> Any:
            if type(part) is Leaf:
                return leaves[part.number]
            if type(part) is FixedPart:
                is_plain = part.value is None or type(part.value) is str or is_fixed(part.value)
                return part.value if is_plain else self.environment.capture_constant(part.value)
            if type(part) is NestedPart:
                return NestedPart(part.kind, tuple(FixedPart(traced(x), None) for x in part.parts), part.keys).build(())
            number, real = next(objects)
            if part.argument is not None:
                return given[part.argument]
            self._made.append(Opaque(Referent(real, f"{table}[{number}]", mark)))
            return self._made[-1]

        return traced(pattern)

    def leaving(self, results: Results) -> dict[Storage, str]:
        """Return the real arrays that the function's results have to be, since objects hold them too.

        Refuse if an object outlives the call with a copy of something that does too, or that has changed.
        """
        if self._token is None:
            return {}
        environment = self.environment
        storages = {x.storage for x in results.tracers.values() if type(x) is Tracer}
        hosted = {x.storage for name, x in environment.arrays.items() if name not in environment.on_device}
        real = {x: name for x in storages - hosted if (name := self.real_array(x)) is not None}
        lasting = Reachable(referent_of(x).real for x in (*self.captured, *results.opaque))
        if self.run.sees_stale(lasting, self._newly_stale()):
            refuse("an object keeps an array or a variable that this function changes afterwards. Give it a copy.")
        if environment.has_device_arrays:  # where the results lie too, so the objects' are copies in any case
            storages, real = set(), {}
        for (key, _, which), (x, _) in self._kept.items():
            if type(x) is Tracer:
                is_apart = x.storage in hosted or (x.storage in storages and bool(x.views or not x.writable))
            else:
                is_apart = results.has_spelled(x)
            if is_apart and lasting.has((outcome := self.run.outcomes[key]).own[which]):
                refuse(_COPY.format(outcome.request.name), outcome.request.source)
        return real

    def outputs(self) -> dict[str, Value]:
        if self.trace.options.single_use and self.has_run:  # a trace that no program checks, and that follows NumPy
            for (*site, number), outcome in self.run.outcomes.items():
                if not outcome.is_on_numpys_path and number > self._runs[(*site,)]:
                    refuse(_TIE, outcome.request.source)
        if self._token is None:
            return {}
        for storage, (uses, refusal) in self._outdated.items():
            if storage.uses != uses:
                raise refusal
        if not self.trace.identity.compared.isdisjoint([ANY, *self.names]):
            reals = [id(referent_of(x).real) for x in (*self.captured, *self._made)]
            if len({*reals}) < len(reals):
                refuse("`is` cannot be compiled beside an object that opaque calls return twice. Compare with `==`.")
        return {"last_opaque_step": self._token}

    def prologue(self) -> list[str]:
        if self._token is None:
            return []
        begin, watch, unopened = map(
            self.trace.guard_function.constant, (running.begin, self.watch(), frozenset(self.run.unopened))
        )
        return [
            f"opaque = {begin}(kwargs, globals(), locals(), {watch}, {unopened}, {_tuple_of(self.written_arrays())})"
        ]

    def epilogue(self) -> list[str]:
        return [] if self._token is None else [f"{self.trace.guard_function.constant(running.end)}(opaque)"]
