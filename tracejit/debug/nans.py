"""`debug_nans`: finds the operation that made a NaN which has reached a call's results.

The compiled program runs as usual. If it gives a NaN, the graph is run again in NumPy, where every NaN holds the
number of its origin in its spare bits. Those follow it through any copy, into regions and out of them, so a NaN that
is discarded is never blamed. Arithmetic need not keep the bits, so they are checked after each operation.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tracejit import pipeline, tree
from tracejit.errors import Source, user_source
from tracejit.explain.words import Names
from tracejit.frontend.core.invalid import nans_of, watching_numbers
from tracejit.frontend.recording.finishing import Recording
from tracejit.ir import ops
from tracejit.ir.derived import DerivedSource, marking_derivatives
from tracejit.ir.dtypes import is_inexact
from tracejit.ir.graph import Graph, Node, Value
from tracejit.ir.interpret import evaluate, evaluating, interpret
from tracejit.runtime.copies import duplicate, store_changes

_WORD = re.compile(r"\w+")
_FEW = 256  # numbers, which a set tells apart sooner than NumPy does
_UNKNOWN = 2**31 - 1  # the origin of a NaN whose dtype has too few spare bits for its number


def _has_nan(array: Any) -> bool:
    return is_inexact(array.dtype) and bool(np.isnan(np.asarray(array)).any())


def _parts(array: np.ndarray) -> list[np.ndarray]:
    return [array.real, array.imag] if array.dtype.kind == "c" else [array]


@cache
def _nan_bits(dtype: np.dtype) -> tuple[np.dtype, int, int]:
    """Return an integer dtype of the same size, the bits that make a quiet NaN, and the spare ones below those."""
    word = np.dtype(f"u{dtype.itemsize}")
    quiet = int(np.abs(np.array([np.nan], dtype)).view(word)[0])
    return word, quiet, min((quiet & -quiet) - 1, _UNKNOWN)


def _origins(array: np.ndarray) -> np.ndarray:
    """Return the number that each NaN holds, and zero for the other elements."""
    found = np.zeros(array.shape, np.int64)
    for part in _parts(array):
        word, _, spare = _nan_bits(part.dtype)
        held = (part.view(word) & spare).astype(np.int64)
        found = np.where(np.isnan(part), np.where((held == 0) | (held == spare), _UNKNOWN, held), found)
    return found


def _stamped(array: np.ndarray, origins: Any) -> np.ndarray:
    """Return a copy whose NaNs hold these numbers."""
    for part in _parts(copy := np.array(array)):
        word, quiet, spare = _nan_bits(part.dtype)
        bits = (part.view(word) & (1 << 8 * word.itemsize - 1)) | quiet | np.minimum(origins, spare).astype(word)
        np.copyto(part.view(word), bits, where=np.isnan(part))
    return copy


def _numbers_in(arrays: Iterable[np.ndarray]) -> list[int]:
    found = set()
    for part in (part for array in arrays if is_inexact(array.dtype) for part in _parts(array)):
        word, _, spare = _nan_bits(part.dtype)
        held = part.view(word)[np.isnan(part)] & spare
        found |= {n if 0 < n < spare else _UNKNOWN for n in (held if held.size < _FEW else np.unique(held)).tolist()}
    return sorted(found)


def _healed(array: np.ndarray, but_for: int = 0) -> np.ndarray:
    """Return a copy with an ordinary number for each NaN, unless it is of that origin."""
    if not _has_nan(array):
        return array
    return np.where(np.isin(_origins(array), (0, but_for)), array, array.dtype.type(1))


class _NanOrigin(NamedTuple):
    source: Source | None = None  # None for an input
    is_derived: bool = False
    label: str = ""

    def message(self, example: str | None = None) -> str:
        if (source := self.source) is None:
            return (
                f"{user_source().describe()}: {self.label} already held a NaN when the function was called, "
                "and it reached a result. Look at where that value was computed."
            )
        outcome = "made a NaN that reached a result" + f", by computing {example}" * bool(example)
        if self.is_derived:
            return (
                f"{source.describe()}: the backward pass (the derivative) of `{source.operation}` {outcome}. "
                "Look for a point where this operation, or a later one, has no finite slope."
            )
        return (
            f"{source.describe()}: `{source.operation}` {outcome}. "
            "Check its operands, or select the valid elements with np.where."
        )


class _Hunt:
    """Runs a graph in NumPy, and numbers the origins of its NaNs in the order in which they first make one."""

    def __init__(self, inputs: Mapping[Value, _NanOrigin]) -> None:
        self._inputs = inputs
        self._numbers: dict[_NanOrigin, int] = {}
        self._examples: dict[int, str] = {}

    def run(self, graph: Graph, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        with evaluating(self._evaluate), np.errstate(all="ignore"):
            return interpret(graph, [*map(self._given, graph.inputs, arguments)])

    def _number(self, origin: _NanOrigin) -> int:
        return self._numbers.setdefault(origin, len(self._numbers) + 1)

    def _given(self, value: Value, array: np.ndarray) -> np.ndarray:
        if value not in self._inputs and set(_numbers_in([array])) <= set(self._numbers.values()):
            return array  # it has no NaN, or comes from an earlier stage
        origin = self._inputs.get(value, _NanOrigin(label="an input"))
        return _stamped(array, self._number(origin)) if _has_nan(array) else array

    def _evaluate(self, node: Node, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        results = evaluate(node, operands)
        if node.op.regions or not any(map(_has_nan, results)):
            return results
        if node.outputs[0] in self._inputs:  # a frozen array, or a number that shared an input with others
            return [self._given(node.outputs[0], results[0])]
        inherited = _numbers_in(operands)
        if len(inherited) == 1 and _numbers_in(results) == inherited:  # the processor has carried the bits along
            return results
        if node.op.is_library or not inherited:  # a library step may have effects, so it is not tried again
            number = inherited[0] if inherited else self._made_by(node, operands, results[0])
            return [_stamped(result, number) if _has_nan(result) else result for result in results]
        return [self._traced(node, operands, results, place, inherited) for place in range(len(results))]

    def _traced(
        self, node: Node, operands: Sequence[np.ndarray], results: list[np.ndarray], place: int, inherited: list[int]
    ) -> np.ndarray:
        """Find the origin of a NaN in a node's result.

        A NaN of the result is due to the first origin that would cause it alone. It is new if it needs none.
        """
        if not _has_nan(result := results[place]):
            return result

        def caused_by(number: int) -> np.ndarray:
            return np.isnan(evaluate(node, [_healed(operand, number) for operand in operands])[place])

        origins, is_new = np.full(result.shape, inherited[-1]), caused_by(0) & np.isnan(result)
        for number in reversed(inherited[:-1]):
            origins[caused_by(number)] = number
        if is_new.any():
            origins[is_new] = self._made_by(node, operands, np.where(is_new, np.nan, 0))
        return _stamped(result, origins)

    def _made_by(self, node: Node, operands: Sequence[np.ndarray], made: np.ndarray) -> int:
        number = self._number(_NanOrigin(node.source, type(node.source) is DerivedSource))
        if number not in self._examples and isinstance(node.op, ops.Map):
            first, name = np.argmax(np.isnan(made)), "multiply" if node.op.name == "scale" else node.op.name
            self._examples[number] = f"{name}({', '.join(str(operand.flat[first]) for operand in operands)})"
        return number

    def verdict(self, results: Iterable[np.ndarray]) -> str:
        """Report on the NaNs among the results of `run`, of which a compiled program has given some."""
        origins, found = {number: origin for origin, number in self._numbers.items()}, _numbers_in(results)
        if known := [number for number in found if number in origins]:
            number = min(known, key=lambda number: (origins[number].source is not None, number))
            return origins[number].message(self._examples.get(number))
        if found:
            return f"{user_source().describe()}: a result holds NaN, and too many lines make one to tell which it was."
        return (
            f"{user_source().describe()}: the compiled program gave a NaN where NumPy's arithmetic gives none, so "
            'a sum has overflowed or a value is within rounding of the edge of a domain. Try precision="highest".'
        )


@contextmanager
def tracing() -> Iterator[None]:
    """Return the context in which to make a recording that will be `checked`."""
    with marking_derivatives(), watching_numbers():
        yield


def _origin_in_guard_function(recording: Recording, function: Any, code: str) -> _NanOrigin:
    """Return the origin of a NaN in what this code of the guard function computes."""
    known = nans_of(recording.guard_function)
    found = next((known[name] for name in _WORD.findall(code) if name in known), recording.guard_function.label(code))
    if isinstance(found, Source):
        return _NanOrigin(found)
    if not found:
        return _NanOrigin(label="an input")
    name = Names(function)(found)  # which is the label itself for an argument that has no name
    is_argument = found.startswith("argument ")
    return _NanOrigin(label=found if is_argument and name == found else "argument " * is_argument + f"`{name}`")


def _frozen_values(recording: Recording, graph: Graph) -> Iterator[Value]:
    """Return the values of the frozen arrays.

    They are constants of the graph, but inputs to the user. Their nodes have no source, or another operation's.
    """
    spoilt = [array for reference in recording.frozen if (array := reference()) is not None and _has_nan(array)]
    for node in graph.nodes if spoilt else ():
        if isinstance(node.op, ops.Const | ops.Full):
            contents = node.op.evaluate()
            if any(contents.shape == array.shape and contents.tobytes() == array.tobytes() for array in spoilt):
                yield node.outputs[0]


def _escaping_number(recording: Recording, function: Any) -> _NanOrigin | None:
    """Return the origin of a NaN that the guard function itself computes, and then returns or stores."""
    used = {*_WORD.findall(" ".join([*recording.guard_function.body, recording.result or ""]))}
    name = next((name for name in nans_of(recording.guard_function) if name in used), None)
    return None if name is None else _origin_in_guard_function(recording, function, name)


def checked(
    recording: Recording, function: Any, program: pipeline.Runner | None, keeps_results: bool
) -> pipeline.Runner:
    """Wrap `program` so that it raises instead of giving a NaN. Without one, every call is interpreted."""
    boundary, names, tests = recording.boundary, recording.results, len(recording.tests)
    assert boundary is not None
    origins = {value: _origin_in_guard_function(recording, function, code) for value, code in recording.inputs.items()}
    origins |= dict.fromkeys(_frozen_values(recording, boundary.graph), _NanOrigin(label="a frozen array"))
    # What `vjp` keeps for its pullback is no result, and may hold NaNs that the pullback discards.
    watched = [n for n in range(len(names)) if not isinstance(boundary.graph.outputs[n].op, ops.Independent)]

    escaping = _escaping_number(recording, function)

    def check_numbers() -> None:
        if escaping is not None:
            raise FloatingPointError(escaping.message())

    if not boundary.graph.outputs:  # so the guard function never calls a program
        recording.guard_function.body.insert(0, f"{recording.guard_function.constant(check_numbers)}()")

    def outcome(run: pipeline.Runner, inputs: Sequence[Any]) -> tuple[list[Any], list[np.ndarray] | None]:
        """Return the results, and the arrays with NaNs if the call fails. After a failed guard it only starts anew."""
        results = run(*inputs)
        if tests and int(results[names.index("passed")]) != tests:
            return results, None
        arrays = [*[results[n] for n in watched], *[inputs[position] for position in boundary.written]]
        spoilt = [np.array(array) for array in arrays if _has_nan(array)]
        return results, spoilt if spoilt or escaping else None

    def run(*inputs: Any) -> list[Any]:
        before = {position: duplicate(inputs[position]) for position in boundary.written}

        def attempt(runner: pipeline.Runner, may_succeed: bool) -> tuple[list[Any], list[np.ndarray] | None]:
            """Run on copies of the written arguments, so that a call that makes a NaN changes nothing."""
            copies = [duplicate(before[n]) if n in before else array for n, array in enumerate(inputs)]
            results, spoilt = outcome(runner, copies)
            for position in before if may_succeed and spoilt is None else ():
                store_changes(inputs[position], before[position], copies[position])
            return results, spoilt

        if program is not None:
            results, spoilt = attempt(program, True)
            if spoilt is None:
                return results
        hunt = _Hunt(origins)
        results, spoilt = attempt(pipeline.interpreted(boundary, keeps_results, hunt.run), program is None)
        if program is None and spoilt is None:
            return results
        if not spoilt:
            check_numbers()
        raise FloatingPointError(hunt.verdict(spoilt or ()))

    return run


def can_run_twice(recording: Recording) -> bool:
    """Return whether a call can be repeated. It cannot if it draws numbers or talks to other ranks."""
    return "last_draw" not in recording.results and "last_collective" not in recording.results


def checked_in_numpy(call: Callable[[], Any]) -> Any:
    """Run a call that is not compiled, and raise if it gives a NaN.

    NumPy tells where it made a NaN, but not what became of it.
    """
    sources: dict[Source, None] = {}
    with np.errstate(invalid="call", call=lambda *_: sources.setdefault(user_source())):
        result = call()
    if any(_has_nan(np.asarray(x)) for x in tree.leaves(result) if isinstance(x, np.ndarray | np.inexact | float)):
        if not sources:
            raise FloatingPointError(
                f"{user_source().describe()}: a result holds NaN. The function ran in NumPy, which reported no "
                "invalid operation, so an input may have held it already."
            )
        raise FloatingPointError(
            f"{next(iter(sources)).describe()}: this line made the first NaN of a call whose result holds one. "
            "The function ran in NumPy, so what it has written stays written."
        )
    return result
