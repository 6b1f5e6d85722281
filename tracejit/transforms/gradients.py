"""Reverse mode: `grad`, `value_and_grad` and `vjp`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from tracejit import tree
from tracejit.frontend.core.extents import as_size
from tracejit.frontend.core.numbers import number_of
from tracejit.frontend.core.trace import current_trace, run_operation
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.core.wrapper import Immutable
from tracejit.frontend.operands import as_array, as_value, python_type, shape_of
from tracejit.frontend.scalars.choices import as_numpy
from tracejit.ir import ops
from tracejit.ir.assumptions import has_symbols
from tracejit.ir.dtypes import is_float
from tracejit.ir.graph import Graph, Value, inline
from tracejit.ir.sizes import Size, named, substituted, symbols_of
from tracejit.ir.specialize import sizes_in, specialized
from tracejit.jit.api import Function, require_callable
from tracejit.jit.compiled import Compiled, Parameters
from tracejit.passes.autodiff.differentiate import pullback_graph, transpose
from tracejit.transforms.opaque_rules import run_backward
from tracejit.transforms.tape import (
    Tape,
    compiled_like,
    counterparts,
    derivative_function,
    filled,
    has_derivative,
    is_numeric,
    main_result,
    run_on_tape,
)


def value_and_grad(
    fn: Callable[Parameters, Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Compiled[Parameters, Any]:
    """Return a function like that of `grad`, but which returns (value, gradient), or ((value, aux), gradient)."""
    return derivative_function("grad", _value_and_gradient, fn, argnums, has_aux)


def grad(
    fn: Callable[Parameters, Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Compiled[Parameters, Any]:
    """Return the gradient of a scalar function in the arguments at `argnums`, which may be nested.

    With `has_aux`, `fn` returns (value, aux) and the new function returns (gradient, aux).
    For a complex argument x + iy it is df/dx - i df/dy, as in JAX, so its conjugate is the way uphill.
    """
    return derivative_function("grad", _gradient, fn, argnums, has_aux)


def _gradient(fn: Function, argnums: Any, has_aux: bool, /, *args: Any, **kwargs: Any) -> Any:
    result, gradient = _value_and_gradient(fn, argnums, has_aux, *args, **kwargs)
    return (gradient, result[1]) if has_aux else gradient


def _value_and_gradient(fn: Function, argnums: Any, has_aux: bool, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    tape, result = run_on_tape("grad", fn, argnums, args, kwargs)
    value = main_result(result, has_aux)

    def backward() -> list[Any]:
        scalar = as_array(number) if is_numeric(number := as_numpy(value)) else None
        if scalar is None or scalar.shape or (not is_float(scalar.dtype) and not scalar.known):
            found = python_type(value).__name__ if scalar is None else f"{scalar.dtype} of shape {scalar.shape}"
            raise TypeError(
                f"grad needs a function that returns a floating-point scalar, but it returned {found}. "
                "Reduce the result with sum, or use vjp."
            )
        output = scalar.read()
        return filled(tape.layout, transpose(tape.close([output]), [ops.full(1, output.type)]))

    gradients = run_backward("grad", backward)
    return result, tuple(gradients) if isinstance(argnums, tuple) else gradients[0]


@dataclasses.dataclass(frozen=True, eq=False)
class _Backward(Immutable):
    graph: Graph  # from (*residuals, *cotangents)
    symbols: tuple[str, ...] = ()  # of the trace that made it. Their values are saved after the residuals

    def graph_for(self, numbers: list[Any], arrays: list[Any]) -> Graph:
        """Return the graph in the sizes of the present trace, given its symbols' values and its arguments."""
        given, sizes = dict(zip(self.symbols, numbers, strict=True)), dict[str, int]()
        for slot, array in zip(self.graph.inputs, arrays):
            for old, new in zip(slot.shape, shape_of(array)):
                if type(old) is Size and old.text in given and given[old.text] == number_of(new):
                    sizes.setdefault(old.text, new)
        sizes |= {name: as_size(number) for name, number in given.items() if name not in sizes}
        return specialized(self.graph, lambda size: substituted(size, sizes)) if sizes else self.graph


def _pull_back(backward: _Backward, layout: Any, wanted: Any, saved: list[Any], cotangent: Any) -> tuple:
    def run() -> tuple:
        parts = counterparts(wanted, cotangent, "the cotangent must match the result")
        given = [part for part, is_wanted in zip(parts, tree.leaves(wanted)) if is_wanted]
        residuals = saved[: len(saved) - len(backward.symbols)]
        graph = backward.graph_for(saved[len(residuals) :], [*residuals, *given])
        needed = [seed.shape for seed in graph.inputs[len(residuals) :]]
        if (shapes := [None if seed is None else as_array(seed).shape for seed in given]) != needed:
            raise ValueError(f"the cotangent must match the result, with shapes {needed}, but has {shapes}.")
        values = [as_value(x, slot.dtype) for x, slot in zip([*residuals, *given], graph.inputs)]
        return tuple(filled(layout, inline(graph, values)))

    return run_backward("vjp", run)


def _vjp(fn: Function, *args: Any) -> tuple[Any, tuple, tuple]:
    """Return the result, what `_pull_back` needs, and the backward rules that it will call in Python."""
    rules = current_trace().opaque.rules
    earlier = len(rules)
    tape = Tape("grad", args)
    result = tape.run(fn, tape.arguments, {})

    def backward() -> tuple:
        value = tree.map_leaves(as_numpy, result)
        wanted = tree.map_leaves(functools.partial(has_derivative, "vjp"), value)
        outputs = [as_array(leaf).read() for leaf, flag in zip(tree.leaves(value), tree.leaves(wanted)) if flag]
        graph, residuals = pullback_graph(tape.close(outputs), [Value(output.type) for output in outputs])
        # As copies, they are not taken for results when NaNs are looked for.
        saved = [Tracer.holding(ops.Independent()(residual)) for residual in residuals]
        symbols = tuple(sorted(symbol.text for symbol in symbols_of(sizes_in(graph) if has_symbols() else ())))
        return _Backward(graph, symbols), tape.layout, wanted, saved + [number_of(named(name)) for name in symbols]

    return result, run_operation("vjp", backward), tuple(rules[earlier:])


def vjp(fn: Function, *args: Any) -> tuple[Any, Function]:
    """Return (fn(*args), pullback). The pullback maps a cotangent of the result to one for each argument.

    The cotangent is nested like the result. What it holds for integer and boolean results is ignored.
    """
    require_callable("vjp", fn)
    result, saved, rules = compiled_like(fn, _vjp)(fn, *args)
    pullback = functools.partial(compiled_like(fn, _pull_back), *saved)
    if rules:  # its graph knows them only by number
        vars(pullback)["rules"] = rules
    return result, pullback
