"""Makes a library step of any pure function of arrays.

The function is run once while tracing, on the call's real values, to find its outcome: the nesting, shapes and dtypes
of its results, or its exception. At run time the step never raises. It reports whether the outcome was the same, and
that is guarded. So another shape or an error leads to a new trace, where the user's code meets the real thing.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from tracejit import tree
from tracejit.frontend.core import strides
from tracejit.frontend.core.numbers import Number
from tracejit.frontend.core.overlap import may_overlap, strides_of
from tracejit.frontend.core.trace import Trace, current_trace, outside_trace, refuse
from tracejit.frontend.core.tracer import Origin, Tracer
from tracejit.frontend.library import purity
from tracejit.frontend.library.calls import BoundCall, CallStep, Copied, Raised, laid_out
from tracejit.frontend.library.generators import global_generator, state_of, taken_back
from tracejit.frontend.library.patterns import (
    Fixed,
    Instance,
    Leaf,
    Nested,
    ValuePattern,
    attributes_of,
    is_plain,
    pattern_of,
)
from tracejit.frontend.library.replacement import Replacement, replaced_by
from tracejit.frontend.library.routines import decomposed_routine, routine_for
from tracejit.frontend.operands import as_array, as_value, python_type, traced_within
from tracejit.ir.dtypes import is_inexact
from tracejit.ir.graph import BOOL, DTYPES, INT64, ArrayType, Node, Shape, Value, current_builder
from tracejit.ir.ops.library import Library, Tangents

TOKEN = ArrayType((), INT64)
# These do whenever their result has the argument's type. Others may do so for some contents only.
_RETURN_THEIR_ARGUMENT = ("asarray_chkfinite", "real_if_close")
_MOST_RESULTS = 256
_WRITE_ALL = ("sort", "partition", "shuffle")  # others, unless they fill an `out`, may leave elements as they were
_ADVICE = "Call it outside the function, or write it with operations that can be."

# The guarded steps of each trace. Equal ones have to be merged here, since each has another gate.
_made: weakref.WeakKeyDictionary[Trace, dict[tuple, tuple[_Trial, tuple[Value, ...]]]] = weakref.WeakKeyDictionary()


class SparseStandIn:
    """Stands for a sparse matrix, which is no more than its attributes. `sparse` supplies the rest."""

    def parts(self) -> tuple[type, dict[str, Any]]:
        raise NotImplementedError


def is_compressed(x: Any) -> bool:
    """Return whether it is a sparse matrix that keeps its entries in arrays."""
    return tree.is_sparse(x) and x.format in ("csr", "csc", "bsr", "coo", "dia")


class _Arguments:
    """Takes the operands out of a call's arguments. One array given twice is one operand."""

    def __init__(self, name: str, keeps_integers: bool) -> None:
        self._name, self._keeps_integers = name, keeps_integers
        self.given: list[Any] = []
        self.values: list[Value] = []
        self.leaves: list[Leaf] = []
        self._numbers: dict[int, int] = {}

    def describe(self, x: Any) -> ValuePattern:
        kind = type(x)
        if kind is Number and (x.is_pinned or (isinstance(x, int | np.integer) and not self._keeps_integers)):
            return Fixed.of(x.pin())  # an integer is usually a size or an axis
        if kind in (Tracer, Number) or (kind is np.ndarray and x.dtype in DTYPES):
            return self._operand(x)
        if issubclass(kind, SparseStandIn):
            real, attributes = kind.parts(x)
            return Instance(real, pattern_of(attributes, self.describe), None)  # type: ignore[arg-type]
        if kind is np.ndarray and not x.dtype.hasobject:
            (frozen := x.copy()).flags.writeable = False
            return Fixed.of(frozen)
        if kind is slice and all(map(is_plain, (x.start, x.stop, x.step))):
            return Fixed(x, repr(x))
        if is_plain(x) or kind is np.ufunc or (kind is type and x.__module__ in ("builtins", "numpy", "ml_dtypes")):
            return Fixed.of(x)
        if kind is Replacement:
            return Fixed.of(replaced_by(x))
        what = "a function to call back" if callable(x) else f"a {python_type(x).__qualname__}"
        refuse(f"`{self._name}` cannot be compiled with {what}. {_ADVICE}")

    def _operand(self, x: Any) -> Leaf:
        if self._numbers.setdefault(id(x), len(self.given)) == len(self.given):
            value = as_array(x).read()
            self.leaves.append(Leaf(len(self.given), python_type(x), value.type))
            self.given.append(x)
            self.values.append(value)
        return self.leaves[self._numbers[id(x)]]

    def layouts(self) -> tuple[Copied, ...]:
        return tuple(
            Copied(leaf.number, x.element_strides if type(x) is Tracer else strides_of(x))
            for leaf, x in zip(self.leaves, self.given)
            if leaf.kind is np.ndarray
        )


class _Trial(NamedTuple):
    """What one run of a call showed."""

    written: tuple[int, ...]
    outcome: ValuePattern | Raised
    leaves: list[Leaf]
    layouts: list[Shape]
    writable: list[bool]
    bases: list[list[int]]  # the operands that each result shares memory with
    twins: list[list[int]]  # and the earlier results that it does
    same_as: list[int | None]  # the operand that each result is
    contents: list[Any]  # of the results, then the written operands
    error: Exception | None = None


def _containers(items: Iterable[Any]) -> dict[int, list[int]]:
    """Return the ids of the lists and dicts among nested items, each with the ids of what it holds."""
    found, pending = {}, list(items)
    while pending:
        if isinstance(x := pending.pop(), tuple | list | dict):
            pending += (held := list(x.values() if isinstance(x, dict) else x))
            if not isinstance(x, tuple):
                found[id(x)] = [*map(id, held)]
    return found


def _run_with(
    name: str, call: BoundCall, layouts: Sequence[Copied], arrays: Sequence[np.ndarray], writable: Sequence[int]
) -> Any:
    """Run a call, and return its result or exception, and its operands. Only the operands in `writable` are."""
    operands = list(arrays)
    for number, element_strides, _ in layouts:
        operands[number] = laid_out(arrays[number], element_strides)
        operands[number].flags.writeable = number in writable
    args, kwargs = call.build(operands)
    given = _containers(arguments := [*args, *kwargs.values()])
    try:
        result = outside_trace(np.errstate(all="ignore")(lambda: call.function(*args, **kwargs)))
    except Exception as error:
        return error, operands
    if given and (_containers(arguments) != given or not given.keys().isdisjoint(_containers([result]))):
        refuse(f"`{name}` cannot be compiled when it changes or returns a list or dict that it is given. {_ADVICE}")
    return result, operands


def _try(
    name: str, call: BoundCall, layouts: Sequence[Copied], arrays: Sequence[np.ndarray], overwrites: bool
) -> _Trial:
    """Run a call once, to find its outcome and what it writes.

    A function is found to write to an operand by its failing when that one is read-only.
    """
    everything = [copy.number for copy in layouts]
    written = everything[: 1 if getattr(call.function, "__name__", "") == "at" else None] if overwrites else []
    run = partial(_run_with, name, call, layouts, arrays)
    result, operands = run(written)
    if isinstance(result, Exception) and everything:
        result, operands = run(everything)
        if not isinstance(result, Exception):
            without = [(number, [other for other in everything if other != number]) for number in everything]
            written = [n for n, rest in without if isinstance(run(rest)[0], Exception)]
            result, operands = run(written)
    if isinstance(result, Exception):
        return _Trial((), Raised(type(result), str(result)), [], [], [], [], [], [], [], result)
    if any(operands[number].tobytes() != arrays[number].tobytes() for number in everything if number not in written):
        refuse(f"`{name}` cannot be compiled when it overwrites its argument. {_ADVICE}")
    contents: list[Any] = []
    leaves: list[Leaf] = []

    def describe(x: Any) -> ValuePattern:
        if x is result and is_compressed(x):
            attributes: Any = pattern_of(attributes_of(x), lambda y: Fixed.of(y) if is_plain(y) else describe(y))
            return Instance(type(x), attributes, None)
        is_number = type(x) in (bool, float, complex) or (type(x) is int and abs(x) < 2**63)
        if (is_number or type(x) is np.ndarray or isinstance(x, np.generic)) and np.asarray(x).dtype in DTYPES:
            leaves.append(Leaf(len(leaves), type(x), ArrayType(np.shape(x), np.asarray(x).dtype)))
            contents.append(x)
            return leaves[-1]
        if not is_plain(x) and type(x) is not ModuleType:  # some of SciPy's results note the library of their arrays
            what = f"an array of {x.dtype}" if type(x) is np.ndarray else f"a {type(x).__qualname__}"
            refuse(f"`{name}` cannot be compiled, since it returns {what}. {_ADVICE}")
        return Fixed.of(x)

    outcome = pattern_of(result, describe)
    if len(leaves) > _MOST_RESULTS:
        refuse(f"`{name}` cannot be compiled, since it returns {len(leaves):,} separate values. {_ADVICE}")
    found = [np.asarray(x) for x in contents]
    bases = [[number for number in everything if np.may_share_memory(x, operands[number])] for x in found]
    return _Trial(
        tuple(written),
        outcome,
        leaves,
        [_kept_strides(x) for x in found],
        [x.flags.writeable or bool(shared) for x, shared in zip(found, bases)],
        bases,
        [[n for n, other in enumerate(found[:place]) if may_overlap(x, other)] for place, x in enumerate(found)],
        [next((number for number in everything if operands[number] is x), None) for x in contents],
        found + [operands[number] for number in written],
    )


def _kept_strides(array: np.ndarray) -> Shape:
    return strides.compact(array.shape, strides_of(array))


@lru_cache(maxsize=1024)
def _try_on_specimens(name: str, call: BoundCall, layouts: tuple[Copied, ...]) -> _Trial:
    with warnings.catch_warnings(action="ignore"):
        trial = _try(name, call, layouts, [np.zeros(*leaf.type) for leaf in call.leaves], overwrites=False)
    return trial._replace(contents=[], error=None)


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
        refuse(f"`{name}` cannot be compiled, since it draws random numbers by itself. {_ADVICE}")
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
        refuse(f"`{name}` depends on where an array lies in memory, and cannot be compiled. {_ADVICE}")
    trace, taken = current_trace(), _Arguments(name, keeps_integers or isinstance(function, np.ufunc))
    if draws:
        trace.require_no_region("a random draw")
    harmless = purity.harmless_arguments(function) if harmless is None else harmless
    leading: Any = pattern_of(args[:harmless], taken.describe)
    safe = len(taken.leaves)
    rest: Any = pattern_of(args[harmless:], taken.describe)
    keywords: Any = pattern_of(kwargs, taken.describe)
    call = BoundCall(function, Nested(tuple, leading.parts + rest.parts), keywords, tuple(taken.leaves))
    others = traced_within([args[harmless:], kwargs])
    varies = not all(x.is_pinned if type(x) is Number else x.known for x in others)
    checked = varies or not harmless or any(leaf.kind is int for leaf in call.leaves)  # which may overflow
    layouts, overwrites = taken.layouts(), purity.may_overwrite(function, args, kwargs)
    made, key = _made.setdefault(trace, {}), (call, layouts, trace.filters, trace.region, *taken.values)
    if key in made:
        return _deliver(name, taken, call, False, *made[key])
    trial = None
    if not (checked or draws or overwrites or taken.leaves[safe:]):
        trial = _try_on_specimens(name, call, layouts)
    if trial is None or isinstance(trial.outcome, Raised):
        arrays = [trace.actual(value) for value in taken.values]
        trial = without_drawing(name, function, partial(_try, name, call, layouts, arrays, overwrites))
        is_single = type(trial.outcome) is Leaf or trial.outcome == Fixed.of(None)
        checked = checked or trial.error is not None or (draws and not is_single)
    if trial.error is not None:  # the sample may be one that never runs
        trace.require_no_region(f"a call to `{name}` that fails")
    if not draws and _spells_floats(name, taken.values, trial):
        refuse(f"`{name}` turns floats into bits or text, which would hide their derivative. {_ADVICE}")
    reads_layout = "order" in kwargs or name == "view"
    copied = [copy._replace(is_written=copy.number in trial.written) for copy in layouts]
    call = call._replace(copied=tuple(copy for copy in copied if copy.is_written or reads_layout))
    types = (*[leaf.type for leaf in trial.leaves], *[call.leaves[number].type for number in call.written])
    if draws:  # what it has picked this time says nothing of the next
        trial = trial._replace(bases=[bases and [copy.number for copy in layouts] for bases in trial.bases])
    if name not in _RETURN_THEIR_ARGUMENT:
        trial = trial._replace(same_as=[number if number in trial.written else None for number in trial.same_as])
    # A gate would keep the draws of a loop apart, so they have one only if they take what may be a size.
    sizes = [x for x in taken.given[1:] if type(x) is Tracer and x.dtype.kind in "iu" and x.ndim == 0]
    inputs: list[Any] = sizes if draws else taken.values
    gated = checked and (trace.tests.holds or trace.region) is not None and not all(x.known for x in inputs)
    step = CallStep(call, trial.outcome, types, checked, draws, gated, trace.filters)
    values = _add_step(name, step, taken.values, trial.contents)
    if on_draw is not None:
        on_draw(values[-1])
    if trial.error is not None:
        raise trial.error.with_traceback(None)  # Cython's frames would be taken for the user's
    if checked and not draws:
        made[key] = trial._replace(contents=[]), values
    return _deliver(name, taken, call, draws, trial, values)


def _spells_floats(name: str, operands: Sequence[Value], trial: _Trial) -> bool:
    if not any(is_inexact(value.dtype) and not value.known for value in operands):
        return False
    if name == "view" and not current_trace().differentiates:
        return False
    if name in ("view", "as_integer_ratio"):
        return not all(is_inexact(leaf.type.dtype) for leaf in trial.leaves)
    return isinstance(trial.outcome, Fixed) and isinstance(trial.outcome.value, str | bytes)


def _add_step(name: str, step: CallStep, operands: list[Value], contents: Sequence[np.ndarray]) -> tuple[Value, ...]:
    trace, types = current_trace(), step.types + (ArrayType((), BOOL),) * step.checked + (TOKEN,) * step.draws
    if step.gated and (gate := trace.gate()) is not None:
        trace.remember(gate, np.array(True))
        operands = [*operands, gate]
    tangent = _tangent if _rule_for(step.call.function) else None
    on_gpu = trace.options.asks_for_gpu or trace.environment.has_device_arrays
    decomposed = decomposed_routine(step) if on_gpu else None
    values = Library(name, decomposed or routine_for(step), types, tangent).results(*operands)
    for value, array in zip(values, () if decomposed else contents):
        trace.remember(value, array, keep=False)
    if step.checked:
        trace.expect(values[len(step.types)])
    if step.draws:
        trace.remember(values[-1], np.asarray(trace.actual(operands[0]) + 1))
    return values


def _deliver(name: str, taken: _Arguments, call: BoundCall, draws: bool, trial: _Trial, values: Sequence[Value]) -> Any:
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
        result = Tracer.holding(value, layout, leaf.kind, writable) if same_as is None else given[same_as]
        results.append(result)
    if any(trial.bases) or any(trial.twins):
        _link_views(name, taken, trial, results, None if draws else call)
    assert not isinstance(trial.outcome, Raised)
    built = trial.outcome.build(results)
    return current_trace().environment.sparse_stand_in(built) if tree.is_sparse(built) else built


def _link_views(name: str, taken: _Arguments, trial: _Trial, results: list[Any], call: BoundCall | None) -> None:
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

    rule(result, tangent_of, *args, **kwargs) gives the result's tangents, nested like it, or NotImplemented.
    """
    package = ".".join(purity.module_of(function).split(".")[:2])
    rules = current_trace().semantics.derivatives
    return rules.get(function) or rules.get(f"{package}.{getattr(function, '__name__', '')}")


def _tangent(node: Node, tangents: Tangents) -> Tangents:
    op: Any = node.op
    step: CallStep = op.routine.step
    call, rule = step.call, _rule_for(step.call.function)
    operands = [Tracer.holding(value, None, leaf.kind) for value, leaf in zip(node.inputs, call.leaves)]
    by_operand = {id(operand): tangent for operand, tangent in zip(operands, tangents)}

    def of_leaf(x: Any) -> Any:
        tangent = by_operand.get(id(x))
        return Tracer.holding(as_value(0, as_array(x).dtype, as_array(x).shape) if tangent is None else tangent)

    found = NotImplemented
    if rule is not None and not isinstance(step.outcome, Raised) and not call.written:
        result = step.outcome.build([Tracer.holding(value) for value in node.outputs])
        args, kwargs = call.arguments.build(operands), call.keywords.build(operands)
        tests = len(current_trace().tests.sites)
        found = rule(result, lambda x: as_array(tree.map_leaves(of_leaf, x)), *args, **kwargs)
        assert len(current_trace().tests.sites) == tests, "what a rule computes may be dropped, so it cannot be tested"
    if found is NotImplemented:
        return replace(op, tangent=None).jvp(node, tangents)
    parts = [None if x is None else as_value(x, y.dtype, y.shape) for x, y in zip(tree.leaves(found), node.outputs)]
    return parts + [None] * (len(node.outputs) - len(parts))
