"""What every kind of differentiation shares: the part of a trace in which a function ran, and trees of values."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn

import numpy as np

from tracejit import tree
from tracejit.errors import Source, TraceError
from tracejit.frontend.core import strides
from tracejit.frontend.core.poison import refuse_if_poison
from tracejit.frontend.core.regions import Region
from tracejit.frontend.core.trace import current_trace, refuse, run_operation
from tracejit.frontend.core.tracer import Storage, Tracer
from tracejit.frontend.core.wrapper import Immutable
from tracejit.frontend.operands import as_array, as_value, is_weak, python_type
from tracejit.ir import ops
from tracejit.ir.dtypes import is_inexact
from tracejit.ir.graph import Builder, Graph, Value, current_builder
from tracejit.ir.index import dense_strides
from tracejit.ir.ops.compound import Linearization
from tracejit.ir.sizes import value_of
from tracejit.jit.api import Function, require_callable, wrapping
from tracejit.jit.compiled import Compiled
from tracejit.jit.options import ALWAYS_TRACED, Options
from tracejit.passes.autodiff.differentiate import linearize
from tracejit.passes.autodiff.selections import has_steep_slopes
from tracejit.passes.autodiff.trip_counts import greatest_reserved
from tracejit.transforms.attribute_views import refusing_attribute_views

_running: ContextVar[tuple[Tape, ...]] = ContextVar("tapes", default=())
running_tapes = _running.get  # the outermost first


@contextmanager
def recording_on(tapes: tuple[Tape, ...]) -> Iterator[None]:
    token = _running.set(tapes)
    try:
        yield
    finally:
        _running.reset(token)


def derivative_function(name: str, body: Function, fn: Function, argnums: Any, has_aux: bool) -> Compiled:
    """Return body(fn, argnums, has_aux, *args, **kwargs), compiled, under the name of `fn`."""
    require_callable(name, fn)
    try:
        argnums = tuple(map(operator.index, argnums)) if isinstance(argnums, Sequence) else operator.index(argnums)
    except TypeError:
        raise TypeError(f"argnums must be an int or a sequence of ints, not {argnums!r}.") from None
    derivative = functools.partial(body, fn, argnums, bool(has_aux))
    functools.update_wrapper(derivative, fn, updated=())
    return wrapping(fn, derivative, ALWAYS_TRACED)


def compiled_like(fn: Function, body: Function) -> Compiled:
    """Compile `body` with the options of `fn`, for a transform that takes `fn` as an argument on each call.

    Its traces are shared by all such calls.
    """
    return _shared(body, ALWAYS_TRACED.around(fn.options) if type(fn) is Compiled else ALWAYS_TRACED)


@functools.cache
def _shared(body: Function, options: Options) -> Compiled:
    return Compiled(body, options)


def positions_of(option: str, argnums: int | tuple[int, ...], count: int) -> list[int]:
    wanted = argnums if isinstance(argnums, tuple) else (argnums,)
    if not all(-count <= position < count for position in wanted):
        raise TypeError(f"{option}={argnums} needs more positional arguments than the {count} given.")
    positions = [position % count for position in wanted]
    if len(set(positions)) < len(positions):
        raise ValueError(f"{option}={argnums} names an argument twice.")
    return positions


def main_result(result: Any, has_aux: bool) -> Any:
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError("with has_aux=True the function must return a pair: the value, and anything else.")
    return result[0] if has_aux else result


def is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | np.generic | int | float | complex)


def has_derivative(transform: str, leaf: Any) -> bool:
    """Return whether a leaf of a result has a derivative.

    An object that might hide arrays is an error: skipping it would drop their derivatives.
    """
    if leaf is None or isinstance(leaf, str):
        return False
    if not is_numeric(leaf):
        found = python_type(leaf).__name__
        raise TypeError(f"{transform} needs a result of nested arrays and numbers, but found {found}.")
    return is_inexact(as_array(leaf).dtype)


def counterparts(pattern: Any, other: Any, demand: str) -> list[Any]:
    """Return what `other` has in the place of each leaf of `pattern`. None stands for a whole branch."""
    try:
        return [pair.counterpart for pair in tree.match(pattern, other, covers=lambda leaf: leaf is None)]
    except tree.Mismatch as mismatch:
        node, counterpart, place = mismatch.args[0]
    wanted, given = list(tree.branches(node) or ()), tree.branches(counterpart)
    found = f"is of type {python_type(counterpart).__name__}" if given is None else f"has {list(given)}"
    raise ValueError(f"{demand}, with the entries {wanted}{place and ' at ' + place}, but {found}.")


def kind_of(leaf: Any, dtype: np.dtype) -> type:
    """Return the type of something of `dtype` that is an array if `leaf` is."""
    return np.ndarray if isinstance(leaf, np.ndarray) else dtype.type


class Slot(Immutable):
    """Where a gradient goes in a tree, and the form it takes there. As a dataclass it would be a branch."""

    def __init__(self, strides: tuple[int, ...], is_array: bool) -> None:
        # Only their order counts. A pullback takes its slots out of the trace, so they must hold no symbols.
        self.strides, self.is_array = tuple(map(value_of, strides)), is_array

    def holding(self, value: Value) -> Any:
        order = sorted(range(len(self.strides)), key=lambda axis: -self.strides[axis])
        return Tracer.holding(
            value, dense_strides(value.shape, order), np.ndarray if self.is_array else value.dtype.type
        )


def filled(layout: Any, items: Sequence[Any], fill: Function = Slot.holding) -> Any:
    """Return `layout`, with fill(slot, item) in each slot."""
    remaining = iter(items)
    return tree.map_leaves(lambda leaf: fill(leaf, next(remaining)) if type(leaf) is Slot else leaf, layout)


def _entries(node: Any) -> list[tuple[Any, Any]]:
    """Return the key and the item of every entry of nested containers."""
    if (branches := tree.branches(node)) is None:
        return []
    own = [*branches.items(), *getattr(node, "__dict__", {}).items()]
    return [*own, *[entry for item in branches.values() for entry in _entries(item)]]


@contextmanager
def keeping_entries(copies: Any) -> Iterator[None]:
    """Enclose a function that is given `copies` of its caller's containers, and refuse a change that would be lost."""
    before = _entries(copies)
    yield
    for old, new in itertools.zip_longest(before, _entries(copies)):
        if old is None or new is None or old[0] != new[0] or old[1] is not new[1]:
            refuse(
                f"this function sets or removes the entry {(new or old)[0]!r} of an argument that is being "
                "differentiated. Change a copy of the container, or return the new entry with has_aux=True."
            )


class RuleRegion(Region):
    """The region in which a backward rule of the user's is traced."""

    def give_up(self, cause: str, source: Source | None = None) -> NoReturn:
        """Refuse the rule.

        There is no plain Python to turn to, since the rule runs in a backward pass that does not exist yet.
        """
        advice = "A backward rule only computes, so print, store and draw in the forward rule."
        refuse(f"{cause} cannot be compiled inside `{self.name}`. {advice}", source)


def _open_regions(outer: Region | None) -> list[Region]:
    """List the open regions within `outer`, from the innermost on."""
    found, region = [], current_trace().region
    while region is not None and region is not outer:
        found.append(region)
        region = region.outer
    return found


class _TraceAllocator:
    """Gives the tapes of while loops their sizes in the current trace. It implements `TapeAllocator`."""

    def capacity(self, count: Value) -> tuple[int, Value]:
        trace, regions = current_trace(), _open_regions(None)
        if trace.lengths.may_define and not regions:
            return trace.lengths.capacity(count), count
        if trace.lengths.may_define:
            size = trace.lengths.capacity_in_region(
                lambda size, nodes: greatest_reserved(ops.Reserve(size.text), nodes)
            )
            return size, ops.Reserve(size.text)(count)
        if not all(type(region) is RuleRegion for region in regions):
            trace.require_no_region("the gradient of a while loop")
        rows = 2 << int(trace.actual(count)).bit_length()  # so that few traces serve all counts
        trace.expect(count <= rows)
        return rows, count

    def check_room(self, used: Value, count: Value) -> None:
        current_trace().check(used > count, used, AssertionError, "")


class Tape:
    """The part of the current trace in which a function runs on its own copies of some arguments.

    If it `goes_forward`, tangents will be pushed through it, and not only cotangents pulled back.
    """

    def __init__(self, transform: str, arguments: Sequence[Any], goes_forward: bool = False) -> None:
        current_trace().differentiates = True
        self.goes_forward, self.has_custom_rule, self._region = goes_forward, False, current_trace().region
        # What it computes will be differentiated, or is a link in the chain rule of another derivative.
        self.is_nested = bool(running_tapes()) or any(type(region) is RuleRegion for region in _open_regions(None))
        self.is_steep = False  # once it is closed: some slope may be infinite at a finite point
        self.inputs: list[Value] = []
        self._copies: list[tuple[Any, Tracer]] = []
        self._borrowed: dict[Storage, tuple[Value, int]] = {}  # each original's contents and uses when first copied
        self.arguments = run_operation(transform, tree.map_leaves, self._independent, list(arguments))
        self.copied: Any = self.arguments  # whose containers are not the caller's own
        self.layout = tree.map_leaves(self._describe, self.arguments)
        self._start = len(current_builder().nodes)

    def open_regions(self) -> list[Region]:
        """Return the regions that the tape's function has entered and not yet left."""
        return _open_regions(self._region)

    def run(self, fn: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        views = refusing_attribute_views(self.copied, [original for original, _ in self._copies])
        with recording_on((*running_tapes(), self)), keeping_entries(self.copied), views:
            (trace := current_trace()).tapes += 1
            try:
                return fn(*args, **kwargs)
            except Exception as error:
                if not isinstance(error, TraceError):  # its writes up to there reach the caller
                    run_operation("raise", self._write_back)
                raise
            finally:
                trace.tapes -= 1

    def _independent(self, leaf: Any) -> Any:
        refuse_if_poison(leaf)
        if leaf is None or isinstance(leaf, str | bool) or callable(leaf):
            return leaf
        if not is_numeric(leaf) or as_array(leaf).dtype.kind == "b":
            raise TypeError(
                f"cannot differentiate with respect to {getattr(leaf, 'dtype', python_type(leaf).__name__)}. Use "
                "arrays and numbers, nested in tuples, lists, dicts, named tuples or dataclasses."
            )
        array = as_array(leaf)
        value = ops.Independent()(as_value(array, array.dtype if is_inexact(array.dtype) else np.dtype(float)))
        weak = complex if array.dtype.kind == "c" else float
        kind = weak if is_weak(leaf) else kind_of(leaf, value.dtype)
        self.inputs.append(value)
        self._borrowed.setdefault(array.storage, (array.storage.value, array.storage.uses))
        self._copies.append((leaf, Tracer.holding(value, array.element_strides, kind, array.writable)))
        return self._copies[-1][1]

    @staticmethod
    def _describe(leaf: Any) -> Any:
        if type(leaf) is not Tracer:
            return None
        return Slot(strides.compact(leaf.shape, leaf.element_strides), leaf.python_type is np.ndarray)

    def close(self, outputs: Sequence[Value]) -> Linearization:
        recorded = segment_since(self._start, self.inputs, outputs)
        self.is_steep = has_steep_slopes(recorded)
        self._write_back()
        return linearize(recorded, self.goes_forward, _TraceAllocator())

    def _write_back(self) -> None:
        """Write the copies' changes to the originals.

        The copies behaved as the originals would have, unless one was written and also had another name.
        """
        shared = "this writes to an array that is being differentiated and also has another name. Pass a copy of it."
        changed = [pair for pair in self._copies if type(pair[0]) is Tracer and pair[1].storage.written_at]
        for storage, (contents, _) in self._borrowed.items():
            if storage.value is not contents:
                refuse(shared, storage.written_at)
        for original, copy in changed:
            if original.storage.uses != self._borrowed[original.storage][1]:
                refuse(shared, copy.storage.written_at)
            if original.dtype != copy.dtype:
                message = "this writes to an integer array that is being differentiated. Pass it as floats."
                refuse(message, copy.storage.written_at)
        for original, copy in changed:
            (original.write if copy.storage.is_overwritten else original.write_changes)(copy.read())


def segment_since(start: int, inputs: Sequence[Value], outputs: Sequence[Value]) -> Graph:
    """Return what `outputs` need of the current builder's nodes from `start` on."""
    return Builder(nodes=current_builder().nodes[start:]).finish(inputs, outputs)


def run_on_tape(
    transform: str, fn: Function, argnums: Any, args: tuple, kwargs: dict[str, Any], goes_forward: bool = False
) -> tuple[Tape, Any]:
    """Return the tape of the arguments at `argnums`, and the result."""
    positions = positions_of("argnums", argnums, len(args))
    tape = Tape(transform, [args[position] for position in positions], goes_forward)
    replaced = dict(zip(positions, tape.arguments))
    return tape, tape.run(fn, [replaced.get(position, argument) for position, argument in enumerate(args)], kwargs)
