"""Runs a library call while tracing, to find out what it returns and what it writes."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from tracejit import tree
from tracejit.frontend.core import strides
from tracejit.frontend.core.overlap import may_overlap, strides_of
from tracejit.frontend.core.trace import outside_trace, refuse_opaque
from tracejit.frontend.library.calls import BoundCall, Copied, Raised, laid_out
from tracejit.frontend.library.patterns import (
    FixedPart,
    Instance,
    Leaf,
    ValuePattern,
    attributes_of,
    is_plain,
    pattern_of,
)
from tracejit.ir.graph import DTYPES, ArrayType, Shape

ADVICE = "Call it outside the function, or write it with operations that compile."
MOST_RESULTS = 256


def is_compressed(x: Any) -> bool:
    """Return whether it is a sparse matrix that keeps its entries in arrays."""
    return tree.is_sparse(x) and x.format in ("csr", "csc", "bsr", "coo", "dia")


def is_operand(x: Any) -> bool:
    """Return whether a real object is an array or a number that a graph can hold."""
    kind = type(x)
    if kind is np.ndarray or issubclass(kind, np.generic):
        return x.dtype in DTYPES
    return kind in (bool, float, complex) or (kind is int and abs(x) < 2**63)


class Trial(NamedTuple):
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
    for number, element_strides, _, order in layouts:
        operands[number] = laid_out(arrays[number], element_strides, order)
        operands[number].flags.writeable = number in writable
    args, kwargs = call.build(operands)
    given = _containers(arguments := [*args, *kwargs.values()])
    try:
        result = outside_trace(np.errstate(all="ignore")(lambda: call.function(*args, **kwargs)))
    except Exception as error:
        return error, operands
    if given and (_containers(arguments) != given or not given.keys().isdisjoint(_containers([result]))):
        refuse_opaque(
            f"`{name}` cannot be compiled when it changes or returns a list or dict that it is given. {ADVICE}"
        )
    return result, operands


def try_call(
    name: str, call: BoundCall, layouts: Sequence[Copied], arrays: Sequence[np.ndarray], overwrites: bool
) -> Trial:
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
        return Trial((), Raised(type(result), str(result)), [], [], [], [], [], [], [], result)
    if any(operands[number].tobytes() != arrays[number].tobytes() for number in everything if number not in written):
        refuse_opaque(f"`{name}` cannot be compiled when it overwrites its argument. {ADVICE}")
    contents: list[Any] = []
    leaves: list[Leaf] = []

    def describe(x: Any) -> ValuePattern:
        if x is result and is_compressed(x):
            attributes: Any = pattern_of(attributes_of(x), lambda y: FixedPart.of(y) if is_plain(y) else describe(y))
            return Instance(type(x), attributes, None)
        if is_operand(x):
            leaves.append(Leaf(len(leaves), type(x), ArrayType(np.shape(x), np.asarray(x).dtype)))
            contents.append(x)
            return leaves[-1]
        if not is_plain(x) and type(x) is not ModuleType:  # some of SciPy's results note the library of their arrays
            what = f"an array of {x.dtype}" if type(x) is np.ndarray else f"a {type(x).__qualname__}"
            refuse_opaque(f"`{name}` cannot be compiled, since it returns {what}. {ADVICE}")
        return FixedPart.of(x)

    outcome = pattern_of(result, describe)
    if len(leaves) > MOST_RESULTS:
        refuse_opaque(f"`{name}` cannot be compiled, since it returns {len(leaves):,} separate values. {ADVICE}")
    found = [np.asarray(x) for x in contents]
    bases = [[number for number in everything if np.may_share_memory(x, operands[number])] for x in found]
    return Trial(
        tuple(written),
        outcome,
        leaves,
        [kept_strides(x) for x in found],
        [x.flags.writeable or bool(shared) for x, shared in zip(found, bases)],
        bases,
        [[n for n, other in enumerate(found[:place]) if may_overlap(x, other)] for place, x in enumerate(found)],
        [next((number for number in everything if operands[number] is x), None) for x in contents],
        found + [operands[number] for number in written],
    )


def kept_strides(array: np.ndarray) -> Shape:
    """Return the strides of a dense array whose axes are in the same order."""
    return strides.compact(array.shape, strides_of(array))


@lru_cache(maxsize=1024)
def try_on_specimens(name: str, call: BoundCall, layouts: tuple[Copied, ...], items: tuple[Any, ...]) -> Trial:
    """Run a call on zeros. Each of `items` is the type of an operand, or the value of one that is an integer."""
    arrays = [np.zeros(*item) if type(item) is ArrayType else np.array(item) for item in items]
    with warnings.catch_warnings(action="ignore"):
        trial = try_call(name, call, layouts, arrays, overwrites=False)
    return trial._replace(contents=[], error=None)
