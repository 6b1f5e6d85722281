"""`scan`, `while_loop` and `cond`. Each has two forms of one meaning: a region of the graph, and plain Python.

The plain form serves outside a trace, when compiling is off or has failed, and inside one whose region has given up.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tracejit.errors import Source
from tracejit.frontend.core import regions
from tracejit.frontend.core.extents import are_all_equal, as_extent
from tracejit.frontend.core.regions import Body, Region
from tracejit.frontend.core.trace import active_trace, current_trace, run_operation
from tracejit.frontend.core.tracer import Storage, Tracer
from tracejit.frontend.operands import as_array, as_value, python_type
from tracejit.frontend.scalars.choices import Choice, as_dtype, either, require_steady, sides_of
from tracejit.frontend.scalars.forms import Form, form_of
from tracejit.ir import ops
from tracejit.ir.graph import BOOL, ArrayType, Graph, Value, building, current_builder, inline
from tracejit.ir.interpret import interpret
from tracejit.ir.numbering import Numbering
from tracejit.ir.ops import Scan
from tracejit.jit.api import Function, require_callable
from tracejit.jit.compiled import Compiled
from tracejit.jit.options import Options
from tracejit.transforms.forms import Nest, Rows, converted, copied, reject, split, stacked
from tracejit.transforms.tape import is_numeric


def scan(f: Function, init: Any, xs: Any = None, length: int | None = None, reverse: bool = False) -> tuple[Any, Any]:
    """Run `carry, y = f(carry, x)` for each row `x` of `xs`, from `init`. Returns the last carry and the stacked `y`.

    All of them may be nested, and `xs` may be None if there is a `length`. `f` is compiled once, however many rows
    there are, so the carry has to keep its shapes and dtypes.
    """
    require_callable("scan", f)
    return _SCAN(f, init, xs, length, bool(reverse))


def while_loop(cond_fun: Function, body_fun: Function, init_val: Any) -> Any:
    """Run `value = body_fun(value)` for as long as `cond_fun(value)`, from `init_val`. Returns the last value.

    The loop is compiled once, whatever its trip count, and so is its gradient.
    """
    require_callable("while_loop", cond_fun)
    require_callable("while_loop", body_fun)
    return _WHILE_LOOP(cond_fun, body_fun, init_val)


def cond(pred: Any, true_fun: Function, false_fun: Function, *operands: Any) -> Any:
    """Return `true_fun(*operands) if pred else false_fun(*operands)`, in one program for both.

    The results must match.
    """
    require_callable("cond", true_fun)
    require_callable("cond", false_fun)
    return _COND(pred, true_fun, false_fun, *operands)


def _as_region(name: str, build: Callable[[], Any]) -> Any:
    """Trace a construct as a region, or return NotImplemented if the plain form has to serve."""
    if active_trace.get() is None:
        return NotImplemented
    return run_operation(name, lambda: build() if regions.may_open() else NotImplemented)


def _truth(test: Any, role: str) -> Any:
    if type(test) is Choice:
        return run_operation("branch", lambda: Tracer.holding(as_dtype(test, BOOL), (), np.bool_))
    if not is_numeric(test) or form_of(test).variants[0].type.shape:
        found = form_of(test) if is_numeric(test) else f"a {python_type(test).__name__}"
        raise TypeError(f"{role} must be a single boolean, not {found}. Reduce an array with any or all.")
    return test


def _is_unknown(test: Any) -> bool:
    return type(test) is Tracer and not test.known


def _line(construct: Source, part: str) -> Source:
    """Return a source that names one part of a construct, so that a choice of types there can be guarded by itself."""
    return construct._replace(operation=f"the {part} of `{construct.operation}`")


def _read(nest: Nest, region: Region) -> list[Value]:
    if not all(form.is_traceable for form in nest.forms):
        region.give_up("a number of a class of its own")
    return nest.read()


class _Iteration(NamedTuple):
    """A loop's body, from (holds, *state, *rows, *captured) to (holds, *state, *extras).

    The state is the carry, in these `forms`, and then the arrays from outside that the body writes.
    """

    region: Region
    body: Body
    forms: list[Form]
    written: list[Storage]
    first: list[Value]

    def raise_error(
        self, carry: Nest, iterations: Iterable[Sequence[np.ndarray]], again: Function, is_while: bool
    ) -> None:
        """Raise the error in a call's data, by finding the first iteration that fails and running it as plain Python.

        Only if that iteration raises nothing is the whole loop traced as plain Python, which is slow if it is long.
        """
        trace = current_trace()
        if not (trace.options.single_use and trace.region is None and self.region.has_tests):
            return
        if self.written and trace.differentiates:  # they would be constants for code that catches the error
            return
        state, captured = ([*map(trace.actual, values)] for values in (self.first, self.body.captured))
        for rows in iterations:
            holds, *new = interpret(self.body.graph, [np.array(True), *state, *rows, *captured])
            if not holds:
                trace.depth, source = 0, current_builder().source
                again(self.bound(carry, self.forms, [*map(ops.constant, state)]), [*map(ops.constant, rows)])
                current_builder().source = source
                self.region.give_up("an error in the data")
            if is_while and not new[-1]:
                return
            state = new[: len(state)]

    def bound(self, carry: Nest, forms: Sequence[Form], state: Sequence[Value]) -> Any:
        """Return the carry in `state`. The arrays that the body writes get their contents from it too."""
        for storage, contents in zip(self.written, state[len(state) - len(self.written) :]):
            regions.rebind(storage, contents)
        return carry.traced(forms, state, _line(self.region.source, "result"))


# step(carry, rows) gives the new carry, and the body's further outputs.
BodyFunction = Callable[[Any, list[Value]], tuple[Nest, list[Value]]]

# The first iteration has to be peeled, since it computes with a Python number that later ones get in another type.
_FIRST_ITERATION_DIFFERS: Any = object()


def _trace_iteration(
    name: str, carry: Nest, samples: Sequence[Value], step: BodyFunction, functions: tuple, may_peel: bool
) -> _Iteration:
    """Trace a loop's body on the types that its carry settles on, or return `_FIRST_ITERATION_DIFFERS`.

    It is traced again whenever the carry turns out to change its types, or an array to be written. `functions` are the
    user's.
    """
    forms, start = carry.forms, carry.read()
    written, opening = list[Storage](), None
    while True:
        first = [*converted(carry.forms, start, forms), *[storage.value for storage in written]]
        with Region(name, body=(*functions, carry.items)) as region:
            state = [*map(region.parameter, first)]
            for storage, contents in zip(written, state[len(state) - len(written) :]):
                regions.rebind(storage, contents)
            given = carry.traced(forms, state, _line(region.source, "carry"))
            before = Nest(given, carry.role)
            new, extras = step(given, [*map(region.parameter, samples)])
            before.require_match(new)
            outputs = _read(new, region)
        joint = [*map(operator.or_, forms, new.forms)]
        if not carry.has_containers_of(new):
            return _FIRST_ITERATION_DIFFERS if may_peel else region.give_up("a carry whose containers keep changing")
        if joint == forms and [*region.written] == written:
            outputs = [*converted(new.forms, outputs, forms), *region.written.values(), *extras]
            body = region.close(outputs)
            if opening is not None and not _is_like_the_rest(opening, carry.forms, body, forms):
                return _FIRST_ITERATION_DIFFERS
            return _Iteration(region, body, forms, written, first)
        if [*region.written] != written:
            written = [*region.written]
        elif opening is not None:
            return _FIRST_ITERATION_DIFFERS
        elif may_peel and joint != new.forms and forms == carry.forms:
            forms, opening = new.forms, region.close([*outputs, *region.written.values(), *extras])
        elif all(form.is_traceable for form in joint):
            forms = joint
        else:
            return _FIRST_ITERATION_DIFFERS if may_peel else region.give_up("a carry of more than two types")


def _is_like_the_rest(opening: Body, initial: Sequence[Form], body: Body, forms: Sequence[Form]) -> bool:
    """Return whether the first iteration computes just what `body` does on a carry converted to `forms`."""
    inputs = opening.graph.inputs[: len(opening.graph.inputs) - len(opening.captured)]
    holds, *given = (Value(value.type) for value in inputs)
    with building() as builder:
        wanted = inline(opening.graph, [holds, *given, *opening.captured])
        found = inline(body.graph, [holds, *converted(initial, given, forms), *body.captured])
    numbering = Numbering()
    return numbering.of((), builder.nodes, wanted) == numbering.of((), (), found)


def _scan(f: Function, init: Any, xs: Any, length: Any, reverse: bool) -> tuple[Any, Any]:
    carry, sequences = Nest(init, "`init`"), Nest(xs, "`xs`")
    count = _length(sequences.leaves, length)

    def step(state: Any, rows: Iterable[Any]) -> tuple[Nest, Nest]:
        result = f(state, sequences.holding(rows))
        if not isinstance(result, tuple | list) or len(result) != 2:
            found = f"{len(result)} items" if isinstance(result, tuple | list) else f"a {python_type(result).__name__}"
            raise TypeError(f"scan needs a function that returns a pair, (carry, y), not {found}. y may be None.")
        return Nest(result[0], "the carry that scan's function returns"), Nest(result[1], "the y of each iteration")

    if not count:
        return carry.copy(), _no_rows(f, step, carry, sequences.leaves)

    def as_region(done: int) -> Any:
        left = slice(count - done) if reverse else slice(done, None)
        arrays = [x[left] if done else x for x in sequences.leaves]
        # An iteration settles at least one leaf, unless Python numbers only change places with arrays.
        return _scan_region(
            f, step, carry, arrays, as_extent(count - done), reverse, may_peel=done <= len(carry.leaves)
        )

    ys: list[tuple[Nest, list[Any]]] = []
    result = _FIRST_ITERATION_DIFFERS
    for done in itertools.takewhile(lambda done: done < count, itertools.count()):  # a `range` would pin the count
        if result is _FIRST_ITERATION_DIFFERS:
            result = _as_region("scan", partial(as_region, done))
        if result is not _FIRST_ITERATION_DIFFERS and result is not NotImplemented:
            return result[0], _joined([*ys, result[1]], reverse)
        new, y = step(carry.copy(), [copied(x[count - 1 - done if reverse else done]) for x in sequences.leaves])
        carry.require_match(new)
        carry = Nest(new.items, carry.role)
        ys.append((y, [*map(copied, y.leaves)]))
    return carry.copy(), _joined(ys, reverse)


def _joined(ys: Sequence[tuple[Nest, list[Any]]], reverse: bool) -> Any:
    """Return the stacked `y`, given that of each iteration or run of iterations, with what stands for its leaves."""
    last = ys[-1][0]
    columns = zip(*[last.arranged(y, leaves) for y, leaves in ys[:: -1 if reverse else 1]])
    return last.holding([stacked("scan", column) for column in columns])


def _no_rows(f: Function, step: Function, carry: Nest, arrays: Sequence[Any]) -> Any:
    """Return the stacked `y` of a scan with no rows.

    An iteration on zeros shows what it is made of, and must leave no mark.
    """

    def tried(rows: Iterable[Any], start: Any) -> Nest:
        new, y = step(start, rows)
        carry.require_match(new)
        return y

    def as_region() -> Any:
        with Region("scan", body=(f,)) as region:
            types = [ArrayType(x.shape[1:], x.dtype) for x in arrays]
            start = carry.traced(carry.forms, map(region.parameter, _read(carry, region)), region.source)
            y = tried([_row(region.parameter(ops.full(0, type))) for type in types], start)
        return y.holding(Tracer.holding(ops.full(0, form.empty_stack())) for form in y.forms)

    if active_trace.get() is None:
        y = tried([np.zeros(x.shape[1:], x.dtype)[()] for x in arrays], carry.copy())
        return y.holding(np.zeros(*form.empty_stack()) for form in y.forms)
    if (result := _as_region("scan", as_region)) is NotImplemented:
        reject("scan has no rows, and cannot find the shape of `y` from a function with effects.", ValueError)
    return result


def _row(value: Value) -> Any:
    return Tracer.holding(value, None, np.ndarray if value.shape else value.dtype.type)


def _length(sequences: Sequence[Any], length: Any) -> int:
    if not all(isinstance(x, np.ndarray) and x.ndim for x in sequences):
        raise ValueError(
            "scan goes along the first axis of each array in `xs`, but one has none. Pass np.array of a list."
        )
    lengths = [x.shape[0] for x in sequences] + ([] if length is None else [as_extent(length)])
    if not (lengths and are_all_equal(lengths)) or lengths[0] < 0:
        raise ValueError(f"scan needs one length, from the first axes of `xs` or from `length`, but has {lengths}.")
    return lengths[0]


def _scan_region(
    f: Function, step: Function, carry: Nest, arrays: Sequence[Any], count: int, reverse: bool, may_peel: bool
) -> Any:
    """Return the last carry, and a `y` with the `Rows` of each of its leaves."""
    if (start := _entering(carry)) is None:
        return NotImplemented
    sequences, ys = [as_array(x).read() for x in arrays], []

    def sample(x: Value) -> Value:
        return ops.reshape(ops.Slice(ops.Section.along(x.shape, 0, reverse * (count - 1), 1))(x), x.shape[1:])

    def traced(state: Any, rows: list[Value]) -> tuple[Nest, list[Value]]:
        new, y = step(state, [*map(_row, rows)])
        ys.append(y)
        return new, y.read()

    iteration = _trace_iteration("scan", start, [*map(sample, sequences)], traced, (f,), may_peel)
    if iteration is _FIRST_ITERATION_DIFFERS:
        return iteration
    if any(type(x) is Tracer and x.storage in iteration.written for x in arrays):
        iteration.region.give_up("a write to `xs`, which later iterations would see")
    iteration.raise_error(carry, _rows(sequences, count, reverse), traced, is_while=False)
    (graph, captured), carried, y = iteration.body, 1 + len(iteration.first), ys[-1]
    state, rows, shared = (
        graph.inputs[a:b] for a, b in [(0, carried), (carried, carried + len(arrays)), (carried + len(arrays), None)]
    )
    op = Scan(
        Graph(state + shared + rows, graph.nodes, graph.outputs), count, carried, len(shared), reverse, halts=True
    )
    holds, *results = op.results(regions.gate(), *iteration.first, *captured, *sequences)
    iteration.region.require(holds)
    stacks = [*map(Rows, y.forms, split(y.forms, results[carried - 1 :]))]
    return iteration.bound(carry, iteration.forms, results[: carried - 1]), (y, stacks)


def _entering(carry: Nest) -> Nest | None:
    """Return the carry that a region starts from, or None if it can have none.

    A choice between types in it is guarded, if the body has turned out to need the type.
    """
    if not all(form.is_traceable for form in carry.forms):
        return None
    if current_trace().may_roll(line := _line(current_builder().source, "carry")):
        return carry
    leaves = [either(*sides_of(leaf)[:3], line) if type(leaf) is Choice else leaf for leaf in carry.leaves]
    return Nest(carry.holding(leaves), carry.role)


def _rows(sequences: Sequence[Value], count: int, reverse: bool) -> Iterator[list[np.ndarray]]:
    arrays = [*map(current_trace().actual, sequences)]
    for iteration in range(count)[:: -1 if reverse else 1]:
        yield [array[iteration, ...] for array in arrays]


def _while_loop(cond_fun: Function, body_fun: Function, init_val: Any) -> Any:
    def tested(carry: Nest) -> tuple[Nest, Any]:
        """Return a copy of the carry, which `cond_fun` may have written to, and whether the loop goes on."""
        goes_on = _truth(cond_fun(state := carry.copy()), "what `cond_fun` returns")
        return Nest(state, "`init_val`"), goes_on

    def iteration(state: Any) -> tuple[Nest, Any]:
        before = Nest(state, "`init_val`")
        before.require_match(new := Nest(body_fun(state), "what `body_fun` returns"))
        return tested(new)

    def loop(carry: Nest, goes_on: Any, peels: int) -> Any:
        if _is_unknown(goes_on) or goes_on:
            result = _as_region(
                "while_loop", lambda: _while_region((cond_fun, body_fun), iteration, carry, goes_on, peels)
            )
            if result is _FIRST_ITERATION_DIFFERS:
                trace = current_trace()  # in one for single use, an error is looked for outside any region
                starts = bool(goes_on) if trace.options.single_use and trace.region is None else goes_on
                return _cond(starts, lambda: loop(*iteration(carry.copy()), peels - 1), lambda: carry.items)
            if result is not NotImplemented:
                return result
        while goes_on:
            carry, goes_on = iteration(carry.items)
        return carry.items

    start = Nest(init_val, "`init_val`")
    return loop(*tested(start), len(start.leaves) + 1)


def _while_region(functions: tuple, step: Function, carry: Nest, starts: Any, peels: int) -> Any:
    """Trace a `while_loop` as a region.

    The loop also ends when a test fails, since on nonsense it might not end at all.
    """
    if (start := _entering(carry)) is None:
        return NotImplemented
    is_entered = as_value(starts if _is_unknown(starts) else True, BOOL)

    def traced(state: Any, _: list[Value]) -> tuple[Nest, list[Value]]:
        new, goes_on = step(state)
        return new, [as_value(goes_on, BOOL)]

    iteration = _trace_iteration("while_loop", start, [], traced, functions, peels > 0)
    if iteration is _FIRST_ITERATION_DIFFERS:
        return iteration
    # If it has no iteration, the result has the types that it started with.
    forms = iteration.forms if is_entered.known else [*map(operator.or_, start.forms, iteration.forms)]
    if not all(form.is_traceable for form in forms):
        return _FIRST_ITERATION_DIFFERS

    def iterations() -> Iterator[list[np.ndarray]]:
        if current_trace().actual(is_entered):
            yield from itertools.repeat([])

    iteration.raise_error(carry, iterations(), traced, is_while=True)

    holds, *state = regions.while_scan(iteration.body, is_entered, iteration.first)
    iteration.region.require(holds)
    remaining, results = iter(state), []
    for initial, leaf, last, form in zip(start.forms, start.leaves, iteration.forms, forms):
        values = last.converted(last.take(remaining), form)
        if initial != last and not is_entered.known:
            values = [*map(partial(ops.where, is_entered), values, initial.converted(initial.read(leaf), form))]
        results += values
    return iteration.bound(carry, forms, [*results, *remaining])


def _cond(pred: Any, true_fun: Function, false_fun: Function, *operands: Any) -> Any:
    def run(choice: bool) -> Nest:
        return Nest((true_fun if choice else false_fun)(*operands), f"what `{str(choice).lower()}_fun` returns")

    if _is_unknown(test := _truth(pred, "`pred`")):
        result = _as_region("cond", lambda: _cond_region(as_value(test, BOOL), run, (true_fun, false_fun, *operands)))
        if result is not NotImplemented:
            return result
    return run(bool(test)).copy()


def _cond_region(choice: Value, run: Callable[[bool], Nest], body: tuple) -> Any:
    with Region("cond", body=body) as taken:
        chosen = _read(result := run(True), taken)
    with Region("cond", body=body) as other:
        result.require_match(alternative := run(False))
        otherwise = _read(alternative, other)
    forms = [*map(operator.or_, result.forms, alternative.forms)]
    if not result.has_containers_of(alternative) or not all(form.is_traceable for form in forms):
        advice = "Give them the same types and containers, with the keys of a dict in the same order."
        require_steady(choice, "which of two results of different types this has", advice)
        other.give_up("results of different types")
    chosen, otherwise = (
        _converted_in(region, nest.forms, values, forms)
        for region, nest, values in ((taken, result, chosen), (other, alternative, otherwise))
    )
    results = regions.join_branches(choice, taken, other, chosen, otherwise)
    return result.traced(forms, results, _line(taken.source, "result"))


def _converted_in(region: Region, forms: Sequence[Form], values: list[Value], others: Sequence[Form]) -> list[Value]:
    with region.resumed():
        return converted(forms, values, others)


def _compiled(function: Function, name: str) -> Compiled:
    """Return the compiled form of a construct.

    Its traces are shared by all calls from outside a compiled function.
    """
    compiled: Compiled = Compiled(function, Options())
    compiled.__qualname__ = name
    return compiled


_SCAN, _WHILE_LOOP, _COND = _compiled(_scan, "scan"), _compiled(_while_loop, "while_loop"), _compiled(_cond, "cond")
