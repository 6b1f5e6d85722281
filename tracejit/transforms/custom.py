"""Derivatives that the user decides: `stop_gradient` and `custom_vjp`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tracejit import foreign, tree
from tracejit.errors import Source, user_source
from tracejit.frontend.core import regions, strides
from tracejit.frontend.core.opaque import Opaque, referent_of
from tracejit.frontend.core.poison import refuse_if_poison
from tracejit.frontend.core.trace import active_trace, current_trace, refuse, run_operation
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.core.wrapper import WrappedAnnotations, Wrapper
from tracejit.frontend.effects.draws import Draws
from tracejit.frontend.numpy_api import masks
from tracejit.frontend.operands import as_array, as_value, python_type
from tracejit.frontend.scalars import choices
from tracejit.ir import ops
from tracejit.ir.dtypes import is_inexact
from tracejit.ir.graph import Graph, Value, current_builder, inline
from tracejit.ir.ops.library import OpaqueStep
from tracejit.ir.regions import dependents, graph_of, pruned, types_of
from tracejit.jit import pickling
from tracejit.jit.api import Function, require_callable
from tracejit.passes.autodiff.custom_rules import linear_call, with_backward_rule
from tracejit.transforms.opaque_rules import backward_in_python, cotangents_from, forward_in_python
from tracejit.transforms.tape import (
    RuleRegion,
    has_derivative,
    is_numeric,
    keeping_entries,
    kind_of,
    positions_of,
    recording_on,
    running_tapes,
    segment_since,
)


def stop_gradient(x: Any) -> Any:
    """Return a copy of nested arrays and numbers, which every derivative takes for a constant."""
    if active_trace.get() is None:
        arrays = tree.map_leaves(foreign.as_numpy, x)
        return tree.map_leaves(lambda leaf: leaf.copy(order="K") if isinstance(leaf, np.ndarray) else leaf, arrays)
    return run_operation("stop_gradient", tree.map_leaves, _stopped, x)


def _stopped(leaf: Any) -> Any:
    if type(leaf) is choices.Choice:
        return choices.call(_stopped, leaf)
    if type(leaf) is Opaque:
        mark = referent_of(leaf).mark
        return leaf if mark is None else Opaque(referent_of(leaf)._replace(mark=ops.apply("stop_gradient", mark)))
    refuse_if_poison(leaf)
    if masks.is_selected(leaf):
        return masks.selected(_stopped(leaf.selection.full), leaf.selection.mask, leaf.selection.axis)
    if type(leaf) is Tracer:
        return _like(leaf, ops.apply("stop_gradient", leaf.read()) if is_inexact(leaf.dtype) else leaf.read())
    if not (leaf is None or isinstance(leaf, str) or is_numeric(leaf)):
        # It might hide arrays, whose derivatives would not be stopped.
        raise TypeError(f"stop_gradient takes nested arrays and numbers, but found {python_type(leaf).__name__}.")
    return leaf.copy(order="K") if type(leaf) is np.ndarray else leaf


def _like(original: Tracer, value: Value) -> Any:
    return Tracer.holding(value, strides.compact(original.shape, original.element_strides), original.python_type)


def custom_vjp(fn: Function, nondiff_argnums: Sequence[int] = ()) -> CustomVjp:
    """Return `fn`, with the derivative that its `defvjp` is then given.

    The arguments at `nondiff_argnums` have none.
    """
    require_callable("custom_vjp", fn)
    try:
        return CustomVjp(fn, tuple(sorted(map(operator.index, nondiff_argnums))))
    except TypeError:
        raise TypeError(f"nondiff_argnums must be a sequence of ints, not {nondiff_argnums!r}.") from None


class CustomVjp(Wrapper):
    """A function with a derivative rule of the user's.

    Unless it is being differentiated, it is just the function.
    """

    __annotations__ = WrappedAnnotations()

    def __init__(self, fn: Function, nondiff_argnums: tuple[int, ...]) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._definition = fn, nondiff_argnums
        super().__init__(functools.partial(_call, *self._definition, None, None))

    def defvjp(self, fwd: Function, bwd: Function) -> None:
        """Give the function its forward and backward rules.

        fwd(*args) returns (result, residuals), and bwd(*nondiff_args, residuals, cotangent of the result) returns
        a tuple with a cotangent for each other argument. None stands for zeros.
        """
        require_callable("defvjp", fwd)
        require_callable("defvjp", bwd)
        self.function = functools.partial(_call, *self._definition, fwd, bwd)

    def __reduce__(self) -> str | tuple:
        reduced = pickling.reduced(self, *self._definition)
        return reduced if isinstance(reduced, str) else (*reduced[:2], reduced[2] | {"function": self.function})

    def __repr__(self) -> str:
        return f"<custom_vjp {getattr(self, '__qualname__', self._definition[0])}>"


def _call(fn: Function, nondiff_argnums: tuple[int, ...], fwd: Any, bwd: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not (tapes := running_tapes()):
        return fn(*args, **kwargs)
    name, args = getattr(fn, "__name__", "the function"), _by_position(fn, args, kwargs)
    held = sorted(positions_of("nondiff_argnums", nondiff_argnums, len(args)))
    varied = tuple(argument for position, argument in enumerate(args) if position not in held)
    for leaf in [leaf for leaf in tree.leaves(varied) if type(leaf) is not Opaque]:
        refuse_if_poison(leaf)
        if not (leaf is None or isinstance(leaf, str) or is_numeric(leaf)):
            found = python_type(leaf).__name__
            raise TypeError(f"`{name}` is given a {found}, which has no cotangent. List it in nondiff_argnums.")
    if not any(map(_may_vary, tree.leaves(varied))):
        return fn(*args)
    if fwd is None:
        raise TypeError(f"`{name}` is being differentiated, but has no rule. Give it one with {name}.defvjp(fwd, bwd).")
    for tape in tapes:
        tape.has_custom_rule = True
    enclosing = {region.name for region in tapes[0].open_regions() if type(region) is not RuleRegion}
    goes_forward = any(tape.goes_forward for tape in tapes)
    call = _CustomCall(name, args, held, varied, len(tapes) > 1, goes_forward, enclosing, user_source())
    # The rules usually call the function, which needs its rule again only for the derivatives further out.
    with recording_on(tapes[:-1]):
        return _with_rule(call, fwd, bwd)


def _by_position(fn: Any, args: tuple, kwargs: dict[str, Any]) -> tuple:
    """Return the arguments by position, with the defaults too, so that the rules always meet the same arguments."""
    while issubclass(type(fn), Wrapper):
        fn = fn.function
    if type(fn) is types.FunctionType:
        bound = inspect.signature(fn).bind(*args, **kwargs)
        bound.apply_defaults()
        args, kwargs = bound.args, {key: item for key, item in bound.kwargs.items() if key in kwargs}
    if kwargs:
        raise TypeError(f"the rules of custom_vjp take arguments by position, and {list(kwargs)} have none.")
    return args


def _may_vary(leaf: Any) -> bool:
    return type(leaf) is Tracer and is_inexact(leaf.dtype) and not leaf.known


class _CustomCall(NamedTuple):
    name: str
    args: tuple
    held: list[int]  # the positions of those that the rule does not cover
    varied: tuple  # the others
    is_nested: bool  # the backward pass will itself be differentiated
    goes_forward: bool
    enclosing: set[str]  # the names of the loops, branches and maps around it that are being differentiated
    line: Source

    def key(self, rule: str) -> Hashable:
        """Return what each trace of the call knows its "forward" or "backward" rule by."""
        return rule, self.name, self.line.file, self.line.line

    def runs_in_python(self, rule: str) -> bool:
        return current_trace().opaque.is_unopened(self.key(rule))

    def tracing(self, rule: str) -> contextlib.AbstractContextManager[None]:
        """Enclose the tracing of a rule. One that need not be differentiated or transposed may run in Python whole."""
        is_needed = self.is_nested or self.goes_forward
        return contextlib.nullcontext() if is_needed else current_trace().opaque.in_rule(self.key(rule))


def _with_rule(call: _CustomCall, fwd: Function, bwd: Function) -> Any:
    """Trace a call with its rules attached.

    `fwd` runs on constants, so it needs no derivative unless it closes over something that has one.
    """
    leaves = tree.leaves(call.varied)
    moving = [n for n, leaf in enumerate(leaves) if _may_vary(leaf)]
    arguments = run_operation(call.name, lambda: [leaves[n].read() for n in moving])
    for n in moving:
        leaves[n] = run_operation(call.name, _stopped, leaves[n])
    constants, start = [leaves[n].read() for n in moving], len(current_builder().nodes)
    remaining = iter(copies := tree.with_leaves(call.varied, leaves))
    given = [item if position in call.held else next(remaining) for position, item in enumerate(call.args)]
    if is_in_python := call.runs_in_python("forward"):
        pair = forward_in_python(call.name, fwd, given)
    else:
        with keeping_entries(copies), call.tracing("forward"):
            pair = fwd(*given)
    if not (isinstance(pair, tuple | list) and len(pair) == 2):
        raise TypeError(f"the forward rule of `{call.name}` must return a pair: the result, and the residuals.")
    for n in moving:
        if (source := leaves[n].storage.written_at) is not None:
            refuse(f"the forward rule of `{call.name}` writes to an argument. Write to a copy of it.", source)
    result, residuals = pair

    def attach() -> Any:
        items = tree.leaves(result)
        covered = [n for n, item in enumerate(items) if has_derivative("custom_vjp", item)]
        if not covered:
            return result
        outputs = [as_array(items[n]).read() for n in covered]
        if is_in_python or call.runs_in_python("backward"):
            parts = bwd, tuple(call.args[position] for position in call.held), residuals, result, copies, tuple(moving)
            rule, coefficients = backward_in_python(call.name, outputs, arguments, *parts)
        else:
            rule, coefficients = _backward_rule(call, bwd, result, residuals, moving)
        if call.is_nested:
            coefficients = _in_terms_of(arguments, constants, segment_since(start, constants, coefficients))
        linear = linear_call(call.name, rule, len(coefficients), call.goes_forward or bool(call.enclosing))
        if call.is_nested and call.enclosing - {"vmap"} and not (linear.is_additive or call.goes_forward):
            # The derivative of a loop or branch computes its body again, which would share out the cotangent.
            current_trace().require_no_region("a second derivative of a backward rule that is not linear")
        marked = with_backward_rule(linear, outputs, arguments, coefficients, "vmap" in call.enclosing)
        for n, value in zip(covered, marked):
            original = items[n] if type(items[n]) is Tracer else None
            items[n] = _like(original, value) if original is not None else _shaped_like(items[n], value)
        return tree.with_leaves(result, items)

    return run_operation(call.name, attach)


def _shaped_like(leaf: Any, value: Value) -> Any:
    return Tracer.holding(value, None, kind_of(leaf, value.dtype))


def _in_terms_of(arguments: list[Value], constants: list[Value], segment: Graph) -> list[Value]:
    """Return the outputs of the recorded part, with their derivatives.

    What is computed twice is merged once those are taken.
    """
    varying = dependents(segment, constants)
    nodes = tuple(node for node in segment.nodes if node.outputs[0] in varying)
    repeated = [node for node in nodes if type(node.op) is not OpaqueStep]  # whose copy is handed the same outcome
    if any(node.op.has_effects or current_trace().effect(Draws).token in node.outputs for node in repeated):
        refuse("a forward rule that draws or communicates can be differentiated only once. Do that outside it.")
    return inline(Graph(segment.inputs, nodes, segment.outputs), arguments)


def _backward_rule(
    call: _CustomCall, bwd: Function, result: Any, residuals: Any, moving: list[int]
) -> tuple[Graph, list]:
    """Return the graph and the coefficients that `with_backward_rule` takes."""

    def run(stand_in: Callable[[Value], Value]) -> Any:
        """Call `bwd` on stand_in(ones) for each floating-point result."""

        def cotangent_of(leaf: Any) -> Any:
            if not is_numeric(leaf):
                return None
            array = as_array(leaf)
            if not is_inexact(array.dtype):
                return _shaped_like(leaf, as_value(0, array.dtype, array.shape))
            return _shaped_like(leaf, stand_in(as_value(1, array.dtype, array.shape)))

        return bwd(*[call.args[position] for position in call.held], residuals, tree.map_leaves(cotangent_of, result))

    advice = "A backward rule may branch on its residuals, but must select on the cotangent with np.where."
    with RuleRegion(getattr(bwd, "__name__", "bwd"), advice) as region:
        region.rule, leaves = call.key("backward"), tree.leaves(call.varied)
        with call.tracing("backward"):
            parts = cotangents_from(call.name, run(region.parameter), call.varied, moving)
        outputs = [_cotangent_for(leaves[n], x) for n, x in zip(moving, parts)]
    if region.written:
        refuse(f"the backward rule of `{call.name}` writes to a residual or an outer array. Write to a copy of it.")
    graph, captured = region.close(outputs)
    is_tested, count = graph.outputs[0] is not graph.inputs[0], len(captured)
    if is_tested:
        _raise_early(call.name, graph, captured, lambda: run(lambda ones: ones))

    def reordered(gate: Value, *values: Value) -> list[Value]:
        holds, *cotangents = inline(graph, [gate, *values[count:], *values[:count]])
        return [holds if is_tested else ops.full(True, regions.FLAG), *cotangents]

    coefficients = [regions.gate() if is_tested else ops.full(True, regions.FLAG), *captured]
    types = types_of([*coefficients, *graph.inputs[1 : len(graph.inputs) - count]])
    return graph_of(reordered, types, region.source), coefficients


def _raise_early(name: str, rule: Graph, captured: list[Value], run: Callable[[], Any]) -> None:
    """Make those of the rule's tests that need no cotangent, such as that of an index among the residuals.

    A backward pass cannot raise, so this is the last chance. After a failure, `run` gives the rule's own error.
    """
    seeds = rule.inputs[1 : len(rule.inputs) - len(captured)]
    waiting, pending, tests = dependents(rule, seeds), [rule.outputs[0]], []
    while pending:
        if (test := pending.pop()) not in waiting:
            tests.append(test)
        elif test.op is ops.Map("bitwise_and"):
            pending += test.operands
    trace, always = current_trace(), ops.full(True, regions.FLAG)
    start = len(current_builder().nodes)
    passed = inline(pruned(rule, tests), [always, *seeds, *captured])
    if trace.region is None:
        trace.lengths.settle(start)
    wrong = ops.apply("invert", functools.reduce(operator.and_, passed, always))
    if trace.options.single_use and trace.region is None and trace.actual(wrong):
        run()
    trace.check(wrong, wrong, ValueError, f"the backward rule of `{name}` fails on its residuals.")


def _cotangent_for(argument: Tracer, given: Any) -> Value:
    if given is None:
        return as_value(0, argument.dtype, argument.shape)
    return ops.cast(as_array(given).read(), argument.dtype)
