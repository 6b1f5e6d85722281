"""The code that makes a traced library call at run time.

It is generated as one flat function for each step, since a loop may hold thousands of small ones.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from tracejit.errors import Source
from tracejit.frontend.core.guard_function import GuardFunction
from tracejit.frontend.library.calls import CallStep, Raised, laid_out
from tracejit.frontend.library.decompositions import decompose_step
from tracejit.frontend.library.device_forms import device_form
from tracejit.frontend.library.extents import ANY, FROM_DATA
from tracejit.frontend.library.filters import filtered
from tracejit.frontend.library.patterns import Leaf
from tracejit.frontend.library.small_matrices import small_step
from tracejit.frontend.library.vectorizing import vectorize_step
from tracejit.ir.graph import ArrayType, Builder, Graph, Value, building
from tracejit.ir.interpret import evaluate, evaluating, interpret
from tracejit.ir.ops.library import DeviceForm, Routine

# Random generators take an `out` too, but are no quicker for it, since they store one number at a time.
_TRANSFORMS_WITH_OUT = ("fft", "ifft", "rfft", "irfft")


class CallRoutine(Routine):
    """The routine that makes the call which `step` describes. Get one from `routine_for`."""

    def __init__(self, step: CallStep) -> None:
        self.step, self.takes_out, self.is_gated = step, _takes_out(step), step.gated
        self.run = _generate(step, self.takes_out)

    def __reduce__(self) -> tuple[Any, ...]:
        return routine_for, (self.step,)

    @cached_property
    def _device_form(self) -> DeviceForm | None:
        return device_form(self.step)

    def on_device(self, first: ArrayType) -> DeviceForm | None:
        return self._device_form

    def vectorized(self, is_batched: tuple[bool, ...], size: int) -> Callable[..., Any] | None:
        return vectorize_step(self.step, is_batched, size)

    def in_loop(self, *operands: Value) -> list[Value] | None:
        return small_step(self.step, operands)


@lru_cache(maxsize=4096)
def routine_for(step: CallStep) -> CallRoutine:
    """Return the one routine for all steps that equal `step`, so that they merge and are cheap to compare."""
    return CallRoutine(step)


class DecomposedRoutine(Routine):
    """The routine of a step that a GPU runs as ops. Get one from `decomposed_routine`.

    Those may settle otherwise what NumPy leaves unspecified, such as the order of ties. So the host runs them too, when
    it traces or interprets the step, and a guard sees what the kernels will.
    """

    def __init__(self, step: CallStep) -> None:
        self.step, self.is_gated = step, step.gated

    def run(self, *operands: np.ndarray) -> list[np.ndarray]:
        if (graph := graph_for(self.step, tuple(ArrayType(x.shape, x.dtype) for x in operands))) is None:
            return routine_for(self.step).run(*operands)
        with evaluating(evaluate):  # the search for a NaN must blame the step, which has the user's line
            return interpret(graph, operands)

    def __reduce__(self) -> tuple[Any, ...]:
        return decomposed_routine, (self.step,)

    def decomposed(self, *operands: Value) -> list[Value] | None:
        return decompose_step(self.step, operands)


@lru_cache(maxsize=4096)
def decomposed_routine(step: CallStep) -> DecomposedRoutine:
    """Return the one such routine for all steps that equal `step`."""
    return DecomposedRoutine(step)


@lru_cache(maxsize=256)
def graph_for(step: CallStep, types: tuple[ArrayType, ...]) -> Graph | None:
    """Return a step as ops on operands of these constant types, or None if it has no such form."""
    operands = [*map(Value, types)]
    with building(Builder(Source())) as builder:
        results = decompose_step(step, operands)
        return None if results is None else builder.finish(operands, results)


def _takes_out(step: CallStep) -> bool:
    """Return whether the call always gives one array, and its function can be told where to put it."""
    call, outcome = step.call, step.outcome
    if step.checked or call.copied or not (isinstance(outcome, Leaf) and outcome.kind is np.ndarray):
        return False
    function, count, name = call.function, len(call.arguments.parts), getattr(call.function, "__name__", "")
    if isinstance(function, np.ufunc):
        return count == function.nin and not call.keywords.parts
    is_transform = name in _TRANSFORMS_WITH_OUT and function is getattr(np.fft, name)
    return is_transform and count <= 3 and "out" not in (call.keywords.keys or ())


def _shape_tests(step: CallStep, names: list[str]) -> list[str]:
    """Return the test of the shape of each of a step's first results, which have these names."""
    formulas, tests = iter(step.formulas), []
    for name, (shape, _) in zip(names, step.types):
        wanted = [next(formulas) if extent == ANY else extent for extent in shape]
        parts = [f"{name}.shape[{axis}], " if x == FROM_DATA else f"{x}, " for axis, x in enumerate(wanted)]
        has_rank = f"{name}.ndim == {len(shape)} and " if FROM_DATA in wanted else ""
        tests.append(f"{has_rank}{name}.shape == ({''.join(parts)})")
    return tests


def _generate(step: CallStep, takes_out: bool) -> Callable[..., list[Any]]:
    """Compile a function of the step's operands that makes the call, and returns the results that `CallStep` lists."""
    scope, call, outcome = GuardFunction(), step.call, step.outcome
    constant = scope.constant
    operands = [leaf.spell(constant) for leaf in call.leaves]
    token = [f"int({operands[0]}) + 1"] if step.draws else []

    def failure(error: str) -> str:
        return f"return {constant(step.without_results)}({', '.join([error, *step.formulas])}) + [{', '.join(token)}]"

    parameters, lines = list(operands), []
    for name, leaf in zip(operands, call.leaves):
        if leaf.kind is not np.ndarray:
            lines.append(f"{name} = {name}[()]" if issubclass(leaf.kind, np.generic) else f"{name} = {name}.item()")
    if step.gated:
        parameters.append("gate")
        lines.append(f"if not gate: {failure('None')}")
    for number, strides, _, order in call.copied:
        lines.append(f"{operands[number]} = {constant(laid_out)}({operands[number]}, {strides}, {order})")

    arguments = [part.spell(constant) for part in call.arguments.parts]
    if call.keywords.parts:
        arguments.append(f"**{call.keywords.spell(constant)}")
    if takes_out:
        parameters.append("out=None")
        arguments.append("out=out")
    lines += [
        "try:",
        f"    result = {constant(filtered(call.function, step.filters))}({', '.join(arguments)})",
        "except Exception as error:",
        f"    {failure('error')}",
    ]

    as_expected = ["True"] if step.checked else []
    rest = ", ".join([*[operands[n] for n in call.written], *as_expected, *token])
    if isinstance(outcome, Leaf) and outcome.kind is not int:
        tests = [f"type(result) is {constant(outcome.kind)}"]
        if outcome.kind is np.ndarray:
            tests += [f"result.dtype == {constant(outcome.type.dtype)}", _shape_tests(step, ["result"])[0]]
        lines.append(f"if {' and '.join(tests)}: return [result, {rest}]")
    elif not isinstance(outcome, Raised):
        types = step.types[: len(step.types) - len(call.written)]
        shapes = _shape_tests(step, [f"found[{number}]" for number in range(len(types))])
        tests = [f"{constant(outcome.collect)}(result, found := [])"]
        tests += [test for test, type in zip(shapes, types) if ANY in type.shape]
        lines.append(f"if {' and '.join(tests)}: return [*found, {rest}]")
    lines.append(failure("None"))
    source = "\n    ".join([f"def step({', '.join(parameters)}):", *lines])
    exec(compile(source, "<tracejit step>", "exec"), scope.namespace)
    return scope.namespace.pop("step")
