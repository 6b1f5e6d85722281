"""Library steps that are linear in their last operand, such as the solution of a linear system for a right side.

The tangent of a solution is another solution of the same system, and its cotangent is one of the transposed system. So
one step serves for every order, however the matrix is stored. Where a system has no solution the step gives NaN.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.library.device_forms import solutions
from tracejit.frontend.library.linalg import each_matrix, solution
from tracejit.frontend.library.small_matrices import are_small, solution_or_nan
from tracejit.frontend.library.vectorizing import solve_examples
from tracejit.frontend.numpy_api.linalg.parts import triangle
from tracejit.frontend.numpy_api.matrices import eye
from tracejit.frontend.operands import as_array, as_value
from tracejit.ir import ops
from tracejit.ir.graph import ArrayType, Node, Value
from tracejit.ir.ops.library import DeviceForm, Library, Routine, Tangents


class LinearStep(Routine):
    """The routine of a step that maps a stack of matrices linearly to another with the same dtype.

    Its other operands, the *coefficients*, say which map that is. All are tracers in the methods below.
    """

    name: ClassVar[str] = "solve"

    def __call__(self, *operands: Any) -> Any:
        """Add the step to the trace, and return its result."""
        values = [operand.read() for operand in operands]
        *stack, rows, columns = values[-1].shape
        types = (values[-1].type.with_shape((*stack, self.result_rows(rows), columns)),)
        return Tracer.holding(Library(self.name, self, types, _tangent, _cotangent, len(stack))(*values))

    def result_rows(self, rows: int) -> int:
        """Return how many rows the result has, given those of the last operand."""
        return rows

    def transposed(self, coefficients: Sequence[Any], cotangent: Any) -> Any:
        """Return the transposed map's result."""
        raise NotImplementedError

    def tangent(self, operands: Sequence[Any], tangents: Sequence[Any], result: Any) -> Any:
        """Return the tangent of the result. An operand's tangent is None where it is zero, and so may this be."""
        raise NotImplementedError


def _tangent(node: Node, tangents: Tangents) -> Tangents:
    step: LinearStep = node.op.routine  # type: ignore[attr-defined]
    given, (result,) = [tangent and Tracer.holding(tangent) for tangent in tangents], node.outputs
    found = step.tangent([*map(Tracer.holding, node.inputs)], given, Tracer.holding(result))
    return [None if found is None else as_value(found, result.dtype, result.shape)]


def _cotangent(node: Node, cotangent: Value, position: int) -> Value:
    step: LinearStep = node.op.routine  # type: ignore[attr-defined]
    assert position == len(node.inputs) - 1
    return step.transposed([*map(Tracer.holding, node.inputs[:-1])], Tracer.holding(cotangent)).read()


class System(LinearStep):
    """The routine that solves a x = b for the columns of b, where the coefficients stand for the matrix a."""

    def change(self, coefficients: Sequence[Any], tangents: Sequence[Any], x: Any) -> Any:
        """Return da @ x, or None if a has no tangent."""
        raise NotImplementedError

    def tangent(self, operands: Sequence[Any], tangents: Sequence[Any], result: Any) -> Any:
        change, db = self.change(operands[:-1], tangents[:-1], result), tangents[-1]
        if change is None and db is None:
            return None
        side = db if change is None else -change if db is None else db - change
        return self(*operands[:-1], Tracer.holding(as_value(side, result.dtype, result.shape)))

    def vectorized(self, is_batched: tuple[bool, ...], size: int) -> Callable[..., Any] | None:
        return None if any(is_batched[:-1]) else self._side_by_side

    def _side_by_side(self, *operands: np.ndarray) -> np.ndarray:
        return solve_examples(lambda _, b: self.run(*operands[:-1], b), (False, True), operands[0], operands[-1])


class MatrixSystem(System):
    """A system whose one coefficient is a stack of matrices, in some form of storage."""

    def product(self, da: Any, x: Any) -> Any:
        """Return the product of a tangent of the coefficient with x."""
        raise NotImplementedError

    def change(self, coefficients: Sequence[Any], tangents: Sequence[Any], x: Any) -> Any:
        return None if tangents[0] is None else self.product(tangents[0], x)

    def solved(self, a: Any, b: Any) -> Any:
        """Return the solutions, for stacks that broadcast and any dtypes."""
        dtype, stack = np.result_type(a.dtype, b.dtype, np.float32), ops.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        return self(*[Tracer.holding(as_value(x, dtype, stack + x.shape[-2:])) for x in (a, b)])

    def change_of_solution(self, a: Any, da: Any, x: Any, db: Any) -> Any:
        """Return the tangent of the solution x of a x = b. As in NumPy, b is a vector only if it has one axis."""
        if db.ndim == 1:
            return self.change_of_solution(a, da, x[..., None], db[:, None])[..., 0]
        return self.solved(a, db - self.product(da, x))


@dataclass(frozen=True)
class General(MatrixSystem):
    """A system with any dense matrix."""

    def run(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return solution(a, b)

    def on_device(self, first: ArrayType) -> DeviceForm:
        return solutions

    def vectorized(self, is_batched: tuple[bool, ...], size: int) -> Callable[..., Any]:
        return partial(solve_examples, solution, is_batched)

    def in_loop(self, *operands: Value) -> list[Value] | None:
        return [solution_or_nan(*operands)] if are_small(operands) else None

    def transposed(self, coefficients: Sequence[Any], cotangent: Any) -> Any:
        return self(coefficients[0].mT, cotangent)

    def product(self, da: Any, x: Any) -> Any:
        return da @ x


@dataclass(frozen=True)
class Triangular(MatrixSystem):
    """A system with one triangle of a matrix, whose diagonal is taken for ones if it is `unit`. It needs SciPy."""

    lower: bool
    unit: bool = False

    def run(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return each_matrix("solve_triangular", a, b, lower=self.lower, unit_diagonal=self.unit)

    def transposed(self, coefficients: Sequence[Any], cotangent: Any) -> Any:
        return Triangular(not self.lower, self.unit)(coefficients[0].mT, cotangent)

    def product(self, da: Any, x: Any) -> Any:
        return triangle(da, self.lower, self.unit) @ x

    def applied(self, a: Any, x: Any) -> Any:
        """Return the product of the system's matrix with x."""
        return self.product(a, x) + x if self.unit else self.product(a, x)


solved = General().solved


def inverse_of(a: Any) -> Any:
    return solved(a, as_array(eye(a.shape[-1], dtype=a.dtype)))
