"""`scan`, `while_loop` and `cond`. Each has two forms of one meaning: a region of the graph, and plain Python.

The plain form serves outside a trace, when compiling is off or has failed, and inside one whose region has given up.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tracejit.api import Function, require_callable
from tracejit.compiled import Compiled
from tracejit.frontend import regions
from tracejit.frontend.capture.counters import Counters
from tracejit.frontend.operands import as_array, as_value, python_type
from tracejit.frontend.regions import Body, Region
from tracejit.frontend.trace import active_trace, current_trace, run_operation
from tracejit.frontend.tracer import Storage, Tracer
from tracejit.ir import ops
from tracejit.ir.graph import BOOL, Graph, Value, current_builder, inline
from tracejit.ir.interpret import interpret
from tracejit.ir.numbering import Numbering
from tracejit.ir.ops.looping import Cond, Scan
from tracejit.ir.regions import graph_of, types_of
from tracejit.passes.control import batching, derivatives  # noqa: F401 (they register their rules)
from tracejit.transforms.forms import Form, Nest, form_of
from tracejit.transforms.tape import is_numeric


def scan(f: Function, init: Any, xs: Any = None, length: int | None = None, reverse: bool = False) -> tuple[Any, Any]:
    """`carry, y = f(carry, x)` for each row `x` of `xs`, from `init`. Returns the last carry and the stacked `y`.

    All of them may be nested, and `xs` may be None if there is a `length`. `f` is compiled once, however many rows
    there are, so the carry has to keep its shapes and dtypes.
    """
    require_callable("scan", f)
    return _SCAN(f, init, xs, length, bool(reverse))


def while_loop(cond_fun: Function, body_fun: Function, init_val: Any) -> Any:
    """`value = body_fun(value)` for as long as `cond_fun(value)`, from `init_val`. Returns the last value.

    The loop is compiled once, however often it turns. It has a `jvp`, but no `grad`.
    """
    require_callable("while_loop", cond_fun)
    require_callable("while_loop", body_fun)
    return _WHILE_LOOP(cond_fun, body_fun, init_val)


def cond(pred: Any, true_fun: Function, false_fun: Function, *operands: Any) -> Any:
    """`true_fun(*operands) if pred else false_fun(*operands)`, in one program for both. The results must match."""
    require_callable("cond", true_fun)
    require_callable("cond", false_fun)
    return _COND(pred, true_fun, false_fun, *operands)


def _as_region(name: str, build: Callable[[], Any]) -> Any:
    """NotImplemented if the plain form has to serve."""
    if active_trace.get() is None:
        return NotImplemented
    return run_operation(name, lambda: build() if regions.may_open() else NotImplemented)


def _copies(leaves: Sequence[Any]) -> list[Any]:
    return [leaf.copy() if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]


def _truth(test: Any, role: str) -> Any:
    if not is_numeric(test) or form_of(test).type.shape:
        found = form_of(test) if is_numeric(test) else f"a {python_type(test).__name__}"
        raise TypeError(f"{role} must be a single boolean, not {found}. Reduce an array with any or all.")
    return test


class _Turn(NamedTuple):
    """A loop's body, from (holds, *state, *rows, *captured) to (holds, *state, *extras).

    The state is the carry, and then the arrays from outside that the body writes.
    """

    region: Region
    body: Body
    forms: list[Form]
    written: list[Storage]
    first: list[Value]

    def raise_error(self, carry: Nest, turns: Iterable[Sequence[np.ndarray]], again: Function, is_while: bool) -> None:
        """For a call whose data may have an error: find the first turn that fails, and run that one as plain Python.

        A long loop could not be traced that way as a whole. That is left for a turn that fails and raises nothing.
        """
        trace = current_trace()
        if not (trace.single_use and trace.region is None and self.region.has_tests):
            return
        if self.written and trace.differentiates:  # they would be constants for code that catches the error
            return
        state, captured = ([*map(trace.actual, values)] for values in (self.first, self.body.captured))
        for rows in turns:
            holds, *new = interpret(self.body.graph, [np.array(True), *state, *rows, *captured])
            if not holds:
                trace.depth, source = 0, current_builder().source
                again(self._bound(carry, [*map(ops.constant, state)]), [*map(ops.constant, rows)])
                current_builder().source = source
                self.region.give_up("an error in the data")
            if is_while and not new[-1]:
                return
            state = new[: len(state)]

    def finish(self, carry: Nest, holds: Value, state: Sequence[Value]) -> Any:
        self.region.require(holds)
        return self._bound(carry, state)

    def _bound(self, carry: Nest, state: Sequence[Value]) -> Any:
        for storage, contents in zip(self.written, state[len(self.forms) :]):
            regions.rebind(storage, contents)
        return carry.holding(map(Form.holding, self.forms, state))


# turn(carry, rows) gives the new carry, and a function from that, in its settled forms, to the body's further outputs.
Step = Callable[[Any, list[Value]], tuple[Nest, Callable[[Any], list[Value]]]]


# The first turn computes with a Python number that later ones get in another dtype, so it has to stand before the loop.
_FIRST_TURN_DIFFERS = object()


def _trace_turn(name: str, carry: Nest, samples: Sequence[Value], step: Step, functions: tuple) -> tuple[_Turn, bool]:
    """It is traced again whenever a Python number turns out to need another type, or an array to be written.

    And then once more, since a body that keeps state in Python would go on to compute something else.
    The flag says whether the first turn, with its Python numbers, differs from the rest. `functions` are the user's.
    """
    initial = forms = [*map(form_of, carry.leaves)]
    written, numbering, earlier, first_differs = list[Storage](), Numbering(), None, False
    while True:
        first = [*map(Form.read, forms, carry.leaves), *[storage.value for storage in written]]
        with Region(name) as region:
            state = [*map(region.parameter, first)]
            for storage, contents in zip(written, state[len(forms) :]):
                regions.rebind(storage, contents)
            new, extras = step(carry.holding(map(Form.holding, forms, state)), [*map(region.parameter, samples)])
            leaves, common = carry.matched(new, forms)
            outputs = [*map(Form.read, common, leaves)]
            further = extras(carry.holding(map(Form.holding, common, outputs))) if common == forms else []
        outputs += [*region.written.values(), *further]
        fingerprint = region.fingerprint(outputs, numbering), Counters(*functions)
        for parameter, form in zip(state, common):
            if parameter.dtype != form.type.dtype:
                first_differs |= forms != initial or not region.is_only_cast(parameter, form.type.dtype, outputs)
        if common != forms or [*region.written] != written:
            if earlier is None:
                forms, written = common, [*region.written]
                continue
        elif earlier is None:
            earlier = fingerprint
            continue
        elif fingerprint == earlier:
            return _Turn(region, region.close(outputs), forms, written, first), first_differs
        region.give_up("a body that changes from turn to turn")


def _scan(f: Function, init: Any, xs: Any, length: Any, reverse: bool) -> tuple[Any, Any]:
    carry, sequences = Nest(init, "`init`"), Nest(xs, "`xs`")
    count = _length(sequences.leaves, length)

    def step(state: Any, rows: Sequence[Any]) -> tuple[Nest, Nest]:
        result = f(state, sequences.holding(rows))
        if not isinstance(result, tuple | list) or len(result) != 2:
            found = f"{len(result)} items" if isinstance(result, tuple | list) else f"a {python_type(result).__name__}"
            raise TypeError(f"scan needs a function that returns a pair, (carry, y), not {found}. y may be None.")
        return Nest(result[0], "the carry that scan's function returns"), Nest(result[1], "the y of each turn")

    def remaining(carry: Nest, arrays: Sequence[Any], left: int) -> tuple[Any, Any]:
        # A turn settles at least one leaf, unless Python numbers only change places with arrays.
        may_peel = left > 0 and count - left < len(carry.leaves)
        result = _as_region("scan", lambda: _scan_region(f, step, carry, arrays, left, reverse, may_peel))
        if result is NotImplemented or (result is _FIRST_TURN_DIFFERS and left == 1):
            return _scan_plainly(step, carry, arrays, left, reverse)
        if result is not _FIRST_TURN_DIFFERS:
            return result
        head, tail, order = (slice(-1, None), slice(-1), -1) if reverse else (slice(1), slice(1, None), 1)
        state, first = _scan_plainly(step, carry, [x[head] for x in arrays], 1, reverse)
        state, later = remaining(Nest(state, carry.role), [x[tail] for x in arrays], left - 1)
        stacks = Nest(later, "the y of each turn")
        pairs = zip(Nest(first, stacks.role).leaves, stacks.leaves, strict=True)
        return state, stacks.holding(np.concatenate([y.astype(ys.dtype), ys][::order]) for y, ys in pairs)

    return remaining(carry, sequences.leaves, count)


def _length(sequences: Sequence[Any], length: Any) -> int:
    if not all(isinstance(x, np.ndarray) and x.ndim for x in sequences):
        raise ValueError(
            "scan goes along the first axis of each array in `xs`, but one has none. Pass np.array of a list."
        )
    lengths = [x.shape[0] for x in sequences] + ([] if length is None else [operator.index(length)])
    if len(set(lengths)) != 1 or lengths[0] < 0:
        raise ValueError(f"scan needs one length, from the first axes of `xs` or from `length`, but has {lengths}.")
    return lengths[0]


def _scan_region(
    f: Function, step: Function, carry: Nest, arrays: Sequence[Any], count: int, reverse: bool, may_peel: bool
) -> Any:
    sequences, ys = [as_array(x).read() for x in arrays], []

    def sample(x: Value) -> Value:
        if not count:
            return ops.full(0, x.type.with_shape(x.shape[1:]))
        return ops.reshape(ops.Slice(ops.Section.along(x.shape, 0, reverse * (count - 1), 1))(x), x.shape[1:])

    def traced(state: Any, rows: list[Value]) -> tuple[Nest, Callable[[Any], list[Value]]]:
        new, y = step(state, [Tracer.holding(x, None, np.ndarray if x.shape else x.dtype.type) for x in rows])
        ys.append(y)
        return new, lambda _: [as_array(leaf).read() for leaf in y.leaves]

    turn, first_differs = _trace_turn("scan", carry, [*map(sample, sequences)], traced, (f,))
    if first_differs and may_peel:
        return _FIRST_TURN_DIFFERS
    if any(type(x) is Tracer and x.storage in turn.written for x in arrays):
        turn.region.give_up("a write to `xs`, which later turns would see")
    turn.raise_error(carry, _rows(sequences, count, reverse), traced, is_while=False)
    (graph, captured), carried = turn.body, 1 + len(turn.first)
    state, rows, shared = (
        graph.inputs[a:b] for a, b in [(0, carried), (carried, carried + len(arrays)), (carried + len(arrays), None)]
    )
    op = Scan(Graph(state + shared + rows, graph.nodes, graph.outputs), count, carried, len(shared), reverse)
    holds, *results = op.results(regions.gate(), *turn.first, *captured, *sequences)
    return turn.finish(carry, holds, results[: carried - 1]), ys[-1].holding(
        map(Tracer.holding, results[carried - 1 :])
    )


def _rows(sequences: Sequence[Value], count: int, reverse: bool) -> Iterator[list[np.ndarray]]:
    arrays = [*map(current_trace().actual, sequences)]
    for turn in range(count)[:: -1 if reverse else 1]:
        yield [array[turn, ...] for array in arrays]


def _scan_plainly(step: Function, carry: Nest, arrays: Sequence[Any], count: int, reverse: bool) -> tuple[Any, Any]:
    leaves, forms, columns, first = _copies(carry.leaves), [*map(form_of, carry.leaves)], [], None
    for turn in range(count)[:: -1 if reverse else 1] or [None]:
        # Without rows, a turn on zeros shows what the stacks are made of.
        rows = [np.zeros_like(x, shape=x.shape[1:])[()] if turn is None else x[turn] for x in arrays]
        new, y = step(carry.holding(leaves), _copies(rows))
        leaves, forms = carry.matched(new, forms)
        leaves, first = _copies(leaves if count else carry.leaves), first or y
        columns.append(_copies(y.leaves))
    assert first is not None
    stacks = [_stacked(column, reverse)[:count] for column in zip(*columns, strict=True)]
    return carry.holding(leaves), first.holding(stacks)


def _stacked(column: Sequence[Any], reverse: bool) -> Any:
    """In the last turn's dtype, since the first may have had a Python number that has adapted since."""
    rows, dtype = [*column[:: -1 if reverse else 1]], form_of(column[-1]).type.dtype
    return np.array(rows, dtype) if active_trace.get() is None else run_operation("scan", as_array, rows, dtype)


def _while_loop(cond_fun: Function, body_fun: Function, init_val: Any) -> Any:
    carry = Nest(init_val, "`init_val`")

    def test(state: Any) -> Any:
        return _truth(cond_fun(state), "what `cond_fun` returns")

    def step(state: Any) -> Nest:
        return Nest(body_fun(state), "what `body_fun` returns")

    def first_turn() -> tuple[Any, Any]:
        leaves = carry.matched(step(carry.holding(_copies(carry.leaves))), [*map(form_of, carry.leaves)])[0]
        return carry.holding(leaves), test(carry.holding(leaves)) != 0

    def as_region() -> Any:
        return _while_region((cond_fun, body_fun), test, step, carry, goes_on, peeled < len(carry.leaves))

    leaves, peeled = _copies(carry.leaves), 0
    goes_on = test(carry.holding(leaves))
    while (result := _as_region("while_loop", as_region)) is _FIRST_TURN_DIFFERS:
        state, goes_on = _cond(goes_on, first_turn, lambda: (carry.items, False))  # noqa: B023
        carry, peeled = Nest(state, carry.role), peeled + 1
        leaves = _copies(carry.leaves)
    if result is not NotImplemented:
        return result
    forms = [*map(form_of, carry.leaves)]
    while goes_on:
        leaves, forms = carry.matched(step(carry.holding(leaves)), forms)
        goes_on = test(carry.holding(leaves := _copies(leaves)))
    return carry.holding(leaves)


def _while_region(functions: tuple, test: Function, step: Function, carry: Nest, starts: Any, may_peel: bool) -> Any:
    """The loop also ends when a test fails, since on nonsense it might not end at all."""
    turn, first_differs = _trace_turn(
        "while_loop", carry, [], lambda state, _: (step(state), lambda new: [as_value(test(new), BOOL)]), functions
    )
    if first_differs and may_peel:
        return _FIRST_TURN_DIFFERS

    def turns() -> Iterator[list[np.ndarray]]:
        if current_trace().actual(as_value(starts, BOOL)):
            yield from itertools.repeat([])

    turn.raise_error(carry, turns(), lambda state, _: test(step(state).items), is_while=True)

    def body(goes_on: Value, _: Value, *rest: Value) -> list[Value]:
        holds, *state, again = inline(turn.body.graph, [goes_on, *rest])
        return [holds & again, holds, *state]

    gate = regions.gate()
    operands = [gate & as_value(starts, BOOL), gate, *turn.first, *turn.body.captured]
    graph = graph_of(body, types_of(operands), current_builder().source)
    _, holds, *state = Scan(graph, None, 2 + len(turn.first), len(turn.body.captured)).results(*operands)
    return turn.finish(carry, holds, state)


def _cond(pred: Any, true_fun: Function, false_fun: Function, *operands: Any) -> Any:
    def run(choice: bool) -> Nest:
        return Nest((true_fun if choice else false_fun)(*operands), f"what `{str(choice).lower()}_fun` returns")

    if type(_truth(pred, "`pred`")) is Tracer and not pred.known:
        result = _as_region("cond", lambda: _cond_region(as_value(pred, BOOL), run))
        if result is not NotImplemented:
            return result
    chosen = run(bool(pred))
    return chosen.holding(_copies(chosen.leaves))


def _cond_region(choice: Value, run: Callable[[bool], Nest]) -> Any:
    with Region("cond") as taken:
        result = run(True)
        forms = [*map(form_of, result.leaves)]
        chosen = [*map(Form.read, forms, result.leaves)]
    with Region("cond") as other:
        leaves, forms = result.matched(run(False), forms)
        otherwise = [*map(Form.read, forms, leaves)]
    written = [*(taken.written | other.written)]
    bodies = [
        region.close([*outputs, *[region.written.get(storage, storage.value) for storage in written]])
        for region, outputs in ((other, otherwise), (taken, chosen))
    ]
    # Under vmap both sides run, and each has to know for which examples it counts.
    gate = regions.gate()
    gates = [gate & ops.apply("equal", choice, side) for side in (False, True)]
    operands = list(dict.fromkeys([*gates, *bodies[0].captured, *bodies[1].captured]))

    def branch(side: bool) -> Graph:
        def build(*inputs: Value) -> list[Value]:
            own = dict(zip(operands, inputs))
            holds, *outputs = inline(bodies[side].graph, [own[x] for x in (gates[side], *bodies[side].captured)])
            return [holds, *[ops.cast(x, form.type.dtype) for x, form in zip(outputs, forms)], *outputs[len(forms) :]]

        return graph_of(build, types_of(operands), current_builder().source)

    holds, *results = Cond((branch(False), branch(True))).results(choice, *operands)
    (taken if taken.has_tests else other).require(holds)
    for storage, contents in zip(written, results[len(forms) :]):
        regions.rebind(storage, contents)
    return result.holding(map(Form.holding, forms, results))


def _compiled(function: Function, name: str) -> Compiled:
    """Its traces are shared by all calls from outside a compiled function."""
    compiled: Compiled = Compiled(function, strict=False)
    compiled.__qualname__ = name
    return compiled


_SCAN, _WHILE_LOOP, _COND = _compiled(_scan, "scan"), _compiled(_while_loop, "while_loop"), _compiled(_cond, "cond")
