"""Steps that a compiled program leaves to NumPy or SciPy, between its kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tracejit import migrations
from tracejit.errors import Source, TraceError
from tracejit.ir.dtypes import is_inexact, part_dtype
from tracejit.ir.graph import ArrayType, Node, Op, Value, current_builder
from tracejit.ir.ops.complex import as_pairs, from_pairs

Tangents = Sequence[Value | None]
DeviceForm = Callable[..., list[Any]]


class Routine:
    """The Python code that a library step runs, and what the passes and runtimes may assume about it.

    `run(*operands)` returns the step's results: an array, or a list or tuple of arrays. The operands are read-only
    arrays with any strides, and must not be kept. It should not raise, since the program may have written to its
    arguments by then: a failure is better returned as a result.
    """

    run: Callable[..., Any]  # a method, or a generated function
    takes_out = False  # `run` can store its first result in a C-contiguous array that is passed as `out=`
    is_gated = False  # the last operand is a boolean that says whether the others are valid, and the work is to be done
    replayed_seconds = 0.0  # what its work took while it was traced, if a profile's runs are only handed the results

    def on_device(self, first: ArrayType) -> DeviceForm | None:
        """Return a function that does what `run` does on a GPU's arrays, or None if only the host gives its results.

        `form(cupy, *operands)` takes the CuPy module and its arrays, which may all have more leading axes that
        broadcast. It returns a list of arrays or True, which are converted as they are stored. It raises LinAlgError
        to leave these operands to `run`. `first` is the type of the step's first result.
        """
        return None

    def vectorized(self, is_batched: tuple[bool, ...], size: int) -> Callable[..., Any] | None:
        """Return a function that runs `size` examples in one call, or None if the library has no way to.

        The function takes the batched operands with a first axis of examples, and the others as they are. It may itself
        return None, and the examples are then run one by one.
        """
        return None

    def decomposed(self, *operands: Value) -> Sequence[Value] | None:
        """Return the results as ops that a GPU compiles, added to the current builder, or None if there are none."""
        return None

    def in_loop(self, *operands: Value) -> Sequence[Value] | None:
        """Return the results as ops, for any device, if the work is so small that a loop should not leave for it."""
        return None


def routine_of(op: Op) -> Routine | None:
    """Return the routine of an op that runs one, as every `Library` does."""
    return getattr(op, "routine", None)


def no_derivative(name: str, lacking: str = "") -> str:
    """Return the message for a step that has no derivative, or none for the option or dtype that `lacking` names."""
    cause = f"`{name}` has no derivative {lacking}".rstrip()
    way_out = "Do without that" if lacking else "Write it with operations that have one"
    return f"{cause}. {way_out}, give it one with `tracejit.custom_vjp`, or hold it constant with `stop_gradient`."


def form_on_device(op: Op) -> DeviceForm | None:
    return op.routine.on_device(op.types[0]) if isinstance(op, Library) and op.types else None


@dataclass(frozen=True)
class Library(Op):
    """A library step: a call of `routine`, whose results have exactly these `types`.

    Steps merge if their routines are equal. `tangent` and `transposed` are the rules `jvp` and `adjoint`, where there
    are any. A linear step treats each position of its first `stacked` axes independently.
    """

    name: str
    routine: Routine = field(repr=False)
    types: tuple[ArrayType, ...] = field(repr=False)
    tangent: Callable[[Node, Tangents], Tangents] | None = field(default=None, repr=False)
    transposed: Callable[[Node, Value, int], Value] | None = field(default=None, repr=False)
    stacked: int = field(default=0, repr=False)

    is_library = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migrations.library_step(state))

    def results(self, *operands: Value) -> tuple[Value, ...]:
        return current_builder().add(self, operands)

    def infer(self, *operands: ArrayType) -> tuple[ArrayType, ...]:
        return self.types

    def evaluate(self, *operands: np.ndarray) -> list[Any]:
        results = self.routine.run(*operands)
        return results if type(results) is list else [*results] if isinstance(results, tuple) else [results]

    def jvp(self, node: Node, tangents: Tangents) -> Tangents:
        if self.tangent is not None:
            return self.tangent(node, tangents)
        return self.unknown_tangents(node, tangents)

    def unknown_tangents(self, node: Node, tangents: Tangents, lacking: str = "") -> Tangents:
        """Return tangents that raise if they are needed. `lacking` names the option or dtype that is the cause."""
        given, message = [tangent for tangent in tangents if tangent is not None], no_derivative(self.name, lacking)
        return [
            UnknownTangent(self.name, type, node.source, message)(*given) if is_inexact(type.dtype) else None
            for type in self.types
        ]

    def adjoint(self, node: Node, cotangent: Value, position: int) -> Value:
        if self.transposed is None:
            return super().adjoint(node, cotangent, position)
        return self.transposed(node, cotangent, position)


@dataclass(frozen=True)
class OpaqueStep(Library):
    """A step that may have effects. Its first operand and its last result are the token that keeps such in order."""

    foldable, has_effects = False, True


@dataclass(frozen=True)
class OnPairs(Routine):
    """A routine that evaluates `op`, taking and returning its complex arrays as pairs of real numbers."""

    op: Op
    paired: tuple[bool, ...]  # of the operands, then the results

    def run(self, *operands: np.ndarray) -> list[np.ndarray]:
        results = self.op.evaluate(*[from_pairs(x) if paired else x for x, paired in zip(operands, self.paired)])
        arrays = map(np.asarray, results if isinstance(results, list) else [results])
        return [as_pairs(array) if paired else array for array, paired in zip(arrays, self.paired[len(operands) :])]

    def on_device(self, first: ArrayType) -> DeviceForm | None:
        if (form := form_on_device(self.op)) is None:
            return None

        def on_pairs(cupy: Any, *operands: Any) -> list[Any]:
            dense = cupy.ascontiguousarray
            results = form(cupy, *[from_pairs(dense(x)) if paired else x for x, paired in zip(operands, self.paired)])
            flags = self.paired[len(operands) :]
            return [dense(z[..., None]).view(part_dtype(z.dtype)) if paired else z for z, paired in zip(results, flags)]

        return on_pairs


@dataclass(frozen=True)
class UnknownTangent(Op):
    """The tangent of a step that has no derivative.

    It raises only once it is needed, so a step that feeds only comparisons can be part of a differentiated function.
    """

    name: str
    type: ArrayType
    source: Source = field(repr=False)
    explanation: str = field(default="", repr=False)

    is_library = True

    def error(self) -> TraceError:
        return TraceError(self.explanation or no_derivative(self.name), self.source)

    def infer(self, *tangents: ArrayType) -> ArrayType:
        return self.type

    def evaluate(self, *tangents: np.ndarray) -> np.ndarray:
        raise self.error()

    def jvp(self, node: Node, tangents: Tangents) -> Tangents:
        raise self.error()

    def adjoint(self, node: Node, cotangent: Value, position: int) -> Value:
        raise self.error()

    def batch(self, *tangents: Value) -> Value:
        return replace(self, type=self.type.with_shape((tangents[0].shape[0], *self.type.shape)))(*tangents)
