"""Makes a library step of any pure function of arrays.

The function is run once while tracing, on the call's real values, to find its outcome: the nesting, shapes and dtypes
of its results, or its exception. At run time the step never raises. It reports whether the outcome was the same, and
that is guarded. So another shape or an error leads to a new trace, where the user's code meets the real thing.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tracejit import tree
from tracejit.errors import passed_on
from tracejit.frontend.core import strides
from tracejit.frontend.core.numbers import Number, number_of, size_of
from tracejit.frontend.core.overlap import strides_of
from tracejit.frontend.core.trace import Trace, current_trace, refuse, refuse_opaque
from tracejit.frontend.core.tracer import Origin, Tracer
from tracejit.frontend.library import purity, shapes
from tracejit.frontend.library.calls import BoundCall, CallStep, Copied, Raised
from tracejit.frontend.library.extents import Item, own_formulas, without_sizes
from tracejit.frontend.library.generators import global_generator, state_of, taken_back
from tracejit.frontend.library.patterns import (
    FixedPart,
    Instance,
    Leaf,
    NestedPart,
    ValuePattern,
    is_plain,
    pattern_of,
    with_leaves,
)
from tracejit.frontend.library.replacement import Replacement, replaced_by
from tracejit.frontend.library.routines import decomposed_routine, graph_for, routine_for
from tracejit.frontend.library.tangents import ArgumentTangents, NoDerivative
from tracejit.frontend.library.trials import ADVICE, Trial, try_call
from tracejit.frontend.operands import as_array, as_value, python_type, traced_within
from tracejit.ir import ops
from tracejit.ir.assumptions import has_symbols
from tracejit.ir.dtypes import is_inexact
from tracejit.ir.graph import BOOL, DTYPES, INT64, ArrayType, Node, Value, current_builder, has_sizes
from tracejit.ir.index import dense_strides
from tracejit.ir.ops.library import Library, Tangents
from tracejit.ir.sizes import Size
from tracejit.ir.specialize import specialized

TOKEN = ArrayType((), INT64)
# These do whenever their result has the argument's type. Others may do so for some contents only.
_RETURN_THEIR_ARGUMENT = ("asarray_chkfinite", "real_if_close")
_WRITE_ALL = ("sort", "partition", "shuffle")  # others, unless they fill an `out`, may leave elements as they were

# The guarded steps of each trace. Equal ones have to be merged here, since each has another gate.
_made: weakref.WeakKeyDictionary[Trace, dict[tuple, tuple[Trial, tuple[Value, ...]]]] = weakref.WeakKeyDictionary()


class SparseStandIn:
    """Stands for a sparse matrix, which is no more than its attributes. `sparse` supplies the rest."""

    def parts(self) -> tuple[type, dict[str, Any]]:
        raise NotImplementedError


class StepArguments:
    """Takes the operands out of a call's arguments. One array given twice is one operand.

    `keeps` says of an integer that may change whether it is an operand too, or has to be pinned. None keeps them all.
    """

    def __init__(self, name: str, keeps: Callable[[Any], bool] | None) -> None:
        self._name, self._keeps = name, keeps
        self.given: list[Any] = []
        self.values: list[Value] = []
        self.leaves: list[Leaf] = []
        self.options: list[Any] = []  # the keys of the plain constants
        self._numbers: dict[int, int] = {}

    def describe(self, x: Any) -> ValuePattern:
        kind = type(x := number_of(x))
        if kind is Number and (x.is_pinned or (isinstance(x, int | np.integer) and self._keeps and not self._keeps(x))):
            return self._option(x.pin())
        if kind in (Tracer, Number) or (kind is np.ndarray and x.dtype in DTYPES):
            return self.operand(x)
        if issubclass(kind, SparseStandIn):
            real, attributes = kind.parts(x)
            return Instance(real, pattern_of(attributes, self.describe), None)  # type: ignore[arg-type]
        if kind is np.ndarray and not x.dtype.hasobject:
            (frozen := x.copy()).flags.writeable = False
            return FixedPart.of(frozen)
        if kind is slice and all(map(is_plain, (x.start, x.stop, x.step))):
            return FixedPart(x, repr(x))
        if is_plain(x) or kind is np.ufunc or (kind is type and x.__module__ in ("builtins", "numpy", "ml_dtypes")):
            return self._option(x)
        if kind is Replacement:
            return FixedPart.of(replaced_by(x))
        what = "a function to call back" if callable(x) else f"a {python_type(x).__qualname__}"
        refuse_opaque(f"`{self._name}` cannot be compiled with {what}. {ADVICE}")

    def _option(self, x: Any) -> FixedPart:
        self.options.append((pattern := FixedPart.of(x)).key)
        return pattern

    def operand(self, x: Any) -> Leaf:
        if self._numbers.setdefault(id(x), len(self.given)) == len(self.given):
            value = as_array(x).read()
            self.leaves.append(Leaf(len(self.given), python_type(x), without_sizes(value.type)))
            self.given.append(x)
            self.values.append(value)
        return self.leaves[self._numbers[id(x)]]

    def items(self) -> tuple[Item, ...]:
        """Return what the formulas for the results' extents may read."""
        return tuple(
            value.type if leaf.kind is np.ndarray else _size_in(leaf, value)
            for leaf, value in zip(self.leaves, self.values)
        )

    def layouts(self, as_they_are: bool) -> tuple[Copied, ...]:
        """Return each array's strides. If it has sizes that vary, that is only their order, unless `as_they_are`."""
        found = []
        for leaf, x in zip(self.leaves, self.given):
            if leaf.kind is np.ndarray:
                given = x.element_strides if type(x) is Tracer else strides_of(x)
                if not (has_symbols() and has_sizes((given, self.values[leaf.number].shape))):
                    found.append(Copied(leaf.number, given))
                elif as_they_are:
                    found.append(Copied(leaf.number, specialized(given)))
                else:
                    found.append(Copied(leaf.number, (), order=shapes.axis_order(strides.compact(x.shape, given))))
        return tuple(found)

    def pin_gaps(self) -> bool:
        """If some array is not dense, pin every layout and return True. It is for a function that can tell."""
        layouts = [(x.shape, x.element_strides) for x in self.given if type(x) is Tracer]
        if not has_sizes(layouts) or all(given == strides.compact(shape, given) for shape, given in layouts):
            return False
        specialized(layouts, Size.pin)
        return True


def _size_in(leaf: Leaf, value: Value) -> int | None:
    """Return the symbolic size that an operand is, if it is one."""
    op = value.op
    return op.size if isinstance(op, ops.SizeValue) and issubclass(leaf.kind, int | np.integer) else None


def _is_kept(function: Callable[..., Any], args: tuple, kwargs: dict, number: Number) -> bool:
    """Return whether an integer is passed to a step on each call, as a size. It is a constant until it first changes.

    An axis is pinned, since all else depends on it. So is what would make a step need a test, where it can have none.
    """
    trace, named = current_trace(), [*zip(purity.parameter_names(function), args), *kwargs.items()]
    if any(number is axis for axis in traced_within([x for key, x in named if key in ("axis", "axes")])):
        return False
    if trace.region is not None or (current_builder() is not trace.builder and not purity.takes_lengths(function)):
        return False
    return type(size_of(number)) is Size


def is_callback(x: Any) -> bool:
    """Return whether an argument is a function that a library could call, and that may be the user's."""
    return callable(x) and type(x) not in (type, np.ufunc, Replacement) and not issubclass(type(x), SparseStandIn)


def without_drawing(name: str, function: Callable[..., Any], run: Callable[[], Any]) -> Any:
    """Run a call, and refuse it if it draws random numbers.

    Some of SciPy's functions draw from NumPy's global generator without saying so, to estimate a norm, say.
    """
    if not purity.module_of(function).startswith("scipy"):
        return run()
    with taken_back():
        words = state_of(global_generator())["state"]
        result = run()
        new_words = state_of(global_generator())["state"]
    if not all(np.array_equal(words[key], new_words[key]) for key in words):
        refuse_opaque(f"`{name}` cannot be compiled, since it draws random numbers by itself. {ADVICE}")
    return result


def call_step(
    name: str,
    function: Callable[..., Any],
    args: tuple,
    kwargs: dict,
    *,
    on_draw: Callable[[Value], None] | None = None,
    harmless: int | None = None,
    keeps_integers: bool = False,
) -> Any:
    """Trace function(*args, **kwargs), as a step. It needs no guard if only the first `harmless` arguments can vary.

    A step that draws random numbers takes a token first, and gives `on_draw` the token for the next draw.
    """
    draws = on_draw is not None
    if purity.sees_memory(name):
        refuse(f"`{name}` depends on where an array lies in memory, and cannot be compiled. {ADVICE}")
    keeps_all = keeps_integers or isinstance(function, np.ufunc)
    trace, taken = (
        current_trace(),
        StepArguments(name, None if keeps_all else partial(_is_kept, function, args, kwargs)),
    )
    harmless = purity.harmless_arguments(function) if harmless is None else harmless
    leading: Any = pattern_of(args[:harmless], taken.describe)
    safe = len(taken.leaves)
    rest: Any = pattern_of(args[harmless:], taken.describe)
    keywords: Any = pattern_of(kwargs, taken.describe)
    call = BoundCall(function, NestedPart(tuple, leading.parts + rest.parts), keywords, tuple(taken.leaves))
    others = traced_within([args[harmless:], kwargs])
    varies = not all(x.is_pinned if type(x) is Number else x.known for x in others)
    checked = varies or not harmless or any(leaf.kind is int for leaf in call.leaves)  # which may overflow
    overwrites, reads_layout = purity.may_overwrite(function, args, kwargs), "order" in kwargs or name == "view"
    layouts = taken.layouts(as_they_are=(overwrites or reads_layout) and taken.pin_gaps())
    made, key = _made.setdefault(trace, {}), (call, layouts, trace.filters, trace.region, *taken.values)
    if key in made:
        return _deliver(name, taken, call, False, *made[key])
    trial, prediction, items = None, None, taken.items()
    is_total = bool(harmless) and not (draws or overwrites)  # if nothing else varies
    if has_symbols() and has_sizes(items):
        has_only_lengths = purity.takes_lengths(function) and all(type(item) is Size for item in items[safe:])
        if is_total and (has_only_lengths or not (checked or items[safe:])) and purity.suits_any_size(function):
            trial, prediction = shapes.probe(name, call, layouts, items) or (None, None)
        if trial is None and current_builder() is not trace.builder:  # a tangent rule cannot add a test
            items = specialized(items, Size.pin)
        else:
            checked = trial is None
    if trial is None and is_total and not (checked or items[safe:]):
        trial = shapes.on_specimens(name, call, layouts, items)
    if trial is None or isinstance(trial.outcome, Raised):
        arrays = [trace.actual(value) for value in taken.values]
        real = taken.layouts(as_they_are=True) if has_symbols() else layouts
        trial = without_drawing(name, function, partial(try_call, name, call, real, arrays, overwrites))
        is_single = type(trial.outcome) is Leaf or trial.outcome == FixedPart.of(None)
        checked = checked or trial.error is not None or (draws and not is_single)
    if trial.error is not None:  # the sample may be one that never runs
        trace.require_no_region(f"a call to `{name}` that fails")
    if not draws and _spells_floats(name, taken.values, trial):
        end = refuse if trace.options.calls_opaque and trace.differentiates else refuse_opaque  # a step would too
        end(f"`{name}` turns floats into bits or text, which would hide their derivative. {ADVICE}")
    copied = [copy for copy in layouts if copy.number in trial.written or reads_layout]
    if purity.only_asks_to_write(function):
        trial = trial._replace(written=(), contents=trial.contents[: len(trial.leaves)])
    call = call._replace(copied=tuple(copy._replace(is_written=copy.number in trial.written) for copy in copied))
    if draws:  # what it has picked this time says nothing of the next
        trial = trial._replace(bases=[bases and [copy.number for copy in layouts] for bases in trial.bases])
    if name not in _RETURN_THEIR_ARGUMENT:
        trial = trial._replace(same_as=[number if number in trial.written else None for number in trial.same_as])
    if checked and trial.leaves:
        is_sparse = type(trial.outcome) is Instance and trial.outcome.kind.__module__.startswith("scipy.sparse")
        prediction = shapes.from_history(trial, items, tuple(taken.options), may_vary=not is_sparse)
    results = shapes.results_of(trial, prediction or shapes.Prediction({}), items)
    if results.leaves != trial.leaves:
        trial = trial._replace(leaves=results.leaves, outcome=with_leaves(trial.outcome, results.leaves))
    # A gate would keep the draws of a loop apart, so they have one only if they take what may be a size.
    sizes = [x for x in taken.given[1:] if type(x) is Tracer and x.dtype.kind in "iu" and x.ndim == 0]
    inputs: list[Any] = sizes if draws else taken.values
    gated = checked and (trace.tests.holds or trace.region) is not None and not all(x.known for x in inputs)
    written = [call.leaves[number] for number in call.written]
    types = tuple(leaf.type for leaf in (*trial.leaves, *written))
    formulas = (*results.formulas, *[formula for leaf in written for formula in own_formulas(leaf.number, leaf.type)])
    step = CallStep(call, trial.outcome, types, checked, draws, gated, trace.filters, formulas)
    values = _add_step(name, step, taken.values, trial.contents, results)
    if on_draw is not None:
        on_draw(values[-1])
    if trial.error is not None:
        raise passed_on(trial.error)  # Cython's frames would be taken for the user's
    if checked and not draws:
        made[key] = trial._replace(contents=[]), values
    return _deliver(name, taken, call, draws, trial, values)


def _spells_floats(name: str, operands: Sequence[Value], trial: Trial) -> bool:
    if not any(is_inexact(value.dtype) and not value.known for value in operands):
        return False
    if name == "view" and not current_trace().differentiates:
        return False
    if name in ("view", "as_integer_ratio"):
        return not all(is_inexact(leaf.type.dtype) for leaf in trial.leaves)
    return isinstance(trial.outcome, FixedPart) and isinstance(trial.outcome.value, str | bytes)


def _add_step(
    name: str, step: CallStep, operands: list[Value], contents: Sequence[np.ndarray], results: shapes.ResultShapes
) -> tuple[Value, ...]:
    trace, written = current_trace(), [operands[number].type for number in step.call.written]
    types = (*results.types, *written, *(ArrayType((), BOOL),) * step.checked, *(TOKEN,) * step.draws)
    if step.gated and (gate := trace.gate()) is not None:
        trace.remember(gate, np.array(True))
        operands = [*operands, gate]
    tangent = _tangent if _rule_for(step.call.function) else None
    on_gpu = trace.options.asks_for_gpu or trace.environment.has_device_arrays
    decomposed = on_gpu and graph_for(step, specialized(tuple(x.type for x in operands))) is not None
    values = Library(name, (decomposed_routine if decomposed else routine_for)(step), types, tangent).results(*operands)
    for value, array in zip(values, () if decomposed else contents):
        trace.remember(value, array, keep=False)
    if results.lengths:
        trace.lengths.define(values[len(step.types)], results.lengths, results.guards)
    elif step.checked:
        trace.expect(values[len(step.types)])
    if step.draws:
        trace.remember(values[-1], np.asarray(trace.actual(operands[0]) + 1))
    return values


def _deliver(
    name: str, taken: StepArguments, call: BoundCall, draws: bool, trial: Trial, values: Sequence[Value]
) -> Any:
    given, keywords = taken.given, call.keywords.keys or ()
    writes_all = name in _WRITE_ALL or ("out" in keywords and "where" not in keywords)
    for number, value in zip(trial.written, values[len(trial.leaves) :]):
        if type(target := given[number]) is not Tracer:
            refuse("this writes into an array that NumPy made by itself. Make it with np.zeros, np.empty or np.array.")
        if name != "at" and sum(type(x) is Tracer and x.storage is target.storage for x in given) > 1:
            refuse(f"`{name}` cannot be compiled when it writes to an array that overlaps another. Pass a copy.")
        (target.write if writes_all else target.write_changes)(value)
    results = []
    for leaf, value, layout, writable, same_as in zip(
        trial.leaves, values, trial.layouts, trial.writable, trial.same_as
    ):
        layout = dense_strides(value.shape, shapes.axis_order(layout)) if has_symbols() else layout
        result = Tracer.holding(value, layout, leaf.kind, writable) if same_as is None else given[same_as]
        results.append(result)
    if any(trial.bases) or any(trial.twins):
        _link_views(name, taken, trial, results, None if draws else call)
    assert not isinstance(trial.outcome, Raised)
    built = trial.outcome.build(results)
    return current_trace().environment.sparse_stand_in(built) if tree.is_sparse(built) else built


def _link_views(name: str, taken: StepArguments, trial: Trial, results: list[Any], call: BoundCall | None) -> None:
    """Note which memory each result shares, and how the guard function can make it anew if it leaves the function."""
    assert not isinstance(trial.outcome, Raised)
    shown = {number for bases in trial.bases for number in bases if type(taken.given[number]) is Tracer}
    operands = tuple(taken.given[n].stand_in() if n in shown else value for n, value in enumerate(taken.values))
    repeat = None if call is None or trial.written else partial(_repeat, call, trial.outcome)
    siblings = {result.storage for result, same_as in zip(results, trial.same_as) if same_as is None}
    twinned = {n for twins in trial.twins for n in twins}
    for number, (result, bases, twins) in enumerate(zip(results, trial.bases, trial.twins)):
        owners = [taken.given[n] for n in bases if n in shown] + [results[n] for n in twins]
        if trial.same_as[number] is None and (owners or number in twinned):
            result.storage.origin = Origin(name, current_builder().source, repeat, operands, number)
            for owner in owners:
                result.storage.share_memory(owner.storage, apart=siblings - {owner.storage})


def _repeat(call: BoundCall, outcome: ValuePattern, *operands: np.ndarray) -> list[Any]:
    """Makes a call again, without copying its operands, and returns the leaves of its result."""
    args, kwargs = call.build([*map(np.asarray, operands)])
    found: list[Any] = []
    with np.errstate(all="ignore"):
        outcome.collect(call.function(*args, **kwargs), found)
    return found


def _rule_for(function: Callable[..., Any]) -> Callable[..., Any] | None:
    """Return a library function's tangent rule, if it has one. SciPy's are filed by name, since it is never imported.

    `tangents` says what a rule takes and returns.
    """
    package = ".".join(purity.module_of(function).split(".")[:2])
    rules = current_trace().semantics.derivatives
    if type(function).__name__ == "fortran":  # a routine of LAPACK, whose name has a first letter for its dtype
        return rules.get(f"scipy.linalg.lapack.?{function.__name__.split()[-1][1:]}")
    if isinstance(function, np.ufunc) and not package:  # NumPy's own name their module
        package = "scipy.special"
    return rules.get(function) or rules.get(f"{package}.{getattr(function, '__name__', '')}")


def _tangent(node: Node, tangents: Tangents) -> Tangents:
    op: Any = node.op
    step: CallStep = op.routine.step
    call, rule = step.call, _rule_for(step.call.function)
    operands = [
        Tracer.holding(value, None, leaf.kind) if (size := _size_in(leaf, value)) is None else number_of(size)
        for value, leaf in zip(node.inputs, call.leaves)
    ]
    if rule is None or isinstance(step.outcome, Raised):
        return op.unknown_tangents(node, tangents)
    if call.written:
        return op.unknown_tangents(node, tangents, "when it writes to an argument")
    result = step.outcome.build([Tracer.holding(value) for value in node.outputs])
    args, kwargs = call.arguments.build(operands), call.keywords.build(operands)
    tests, d = len(current_trace().tests.sites), ArgumentTangents(operands, tangents)
    try:
        found = rule(result, d, *args, **kwargs)
        d.require_all_read(call.function, args, kwargs)
    except NoDerivative as lack:
        return op.unknown_tangents(node, tangents, str(lack))
    assert len(current_trace().tests.sites) == tests, "what a rule computes may be dropped, so it cannot be tested"

    def tangent_of(position: int, x: Any) -> Value | None:
        if type(x) is NoDerivative:
            return op.unknown_tangents(node, tangents, str(x))[position]
        return None if x is None else as_value(x, node.outputs[position].dtype, node.outputs[position].shape)

    parts = [tangent_of(position, x) for position, x in enumerate(tree.leaves(found)[: len(node.outputs)])]
    return parts + [None] * (len(node.outputs) - len(parts))
