"""Library steps that do all the examples of a `vmap` in one call. Any other step is called for each in turn."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tracejit import tree
from tracejit.frontend.library import purity
from tracejit.frontend.library.calls import BoundCall, CallStep, Raised
from tracejit.frontend.library.extents import ANY
from tracejit.frontend.library.filters import filtered
from tracejit.frontend.library.linalg import eigenpairs, singular_triples
from tracejit.frontend.library.patterns import Leaf
from tracejit.ir.graph import ArrayType
from tracejit.ir.sizes import Size

_ON_MATRICES = (
    *[getattr(np.linalg, name) for name in "inv det slogdet cholesky eigh eigvalsh svd svdvals qr pinv".split()],
    *(eigenpairs, singular_triples),
)
_ALONG_AXES = frozenset(
    "sort argsort partition argpartition median nanmedian dct idct dst idst".split()
    + [f"{way}{kind}fft{axes}" for way in ("", "i") for kind in ("", "r") for axes in ("", "2", "n")]
)
# The position of an argument whose elements are each looked up in the others.
_QUERIES = {np.searchsorted: 1, np.interp: 0}


def vectorize_step(step: CallStep, is_batched: tuple[bool, ...], size: int) -> Callable[..., Any] | None:
    """Return a function that runs `step` for `size` examples in one call, or None if its function has no such form."""
    if step.draws or step.call.copied or isinstance(step.outcome, Raised):
        return None
    stacked = _stacked(step.call, is_batched[: len(step.call.leaves)])
    return None if stacked is None else partial(_run, step, stacked, is_batched, ANY if type(size) is Size else size)


def _run(
    step: CallStep, stacked: Callable[..., Any], is_batched: Sequence[bool], size: int, *operands: np.ndarray
) -> Any:
    """Run a step for all examples at once.

    None unless every example had the step's outcome, since only calls of their own can tell which did not.
    """
    if step.gated and not operands[-1].all():
        return None
    size = len(operands[is_batched.index(True)]) if size == ANY else size
    items = [
        x if flag or leaf.kind is np.ndarray else leaf.kind(x[()])
        for leaf, x, flag in zip(step.call.leaves, operands, is_batched)
    ]
    try:
        results = tree.leaves(
            filtered(stacked, step.filters)(*step.call.arguments.build(items), **step.call.keywords.build(items))
        )
    except Exception:
        return None
    types: Sequence[ArrayType] = step.types
    if step.formulas:
        if not size:
            return None
        types = step.types_for([x[0] if flag else x for x, flag in zip(items, is_batched)])
    if [(x.shape, x.dtype) for x in results] != [((size, *type.shape), type.dtype) for type in types]:
        return None
    return results + [np.ones(size, bool)] * step.checked


def _stacked(call: BoundCall, is_batched: Sequence[bool]) -> Callable[..., Any] | None:
    """Return a function with the arguments of `call`, of which some have a first axis of examples."""
    function, arguments = call.function, call.arguments.parts
    flags = [type(part) is Leaf and is_batched[part.number] for part in arguments]
    # A batched operand must be a whole positional argument, and appear nowhere else.
    others = [part.build(call.leaves) for part, flag in zip(arguments, flags) if not flag]
    if not any(flags) or any(_mentions(part, is_batched) for part in [*others, call.keywords.build(call.leaves)]):
        return None
    ranks = [len(part.type.shape) if type(part) is Leaf else None for part in arguments]
    if isinstance(function, np.ufunc):
        return None if function.signature or call.keywords.parts else partial(_elementwise, function, flags)
    if function is np.linalg.solve and len(ranks) == 2 and ranks[0] == 2 and ranks[1] in (1, 2):
        return partial(_solve_vectors if ranks[1] == 1 else solve_examples, function, flags)
    if flags.count(True) > 1:
        return None
    if _QUERIES.get(function) == flags.index(True):
        return function
    if not flags[0]:
        return None
    if function in _ON_MATRICES:
        return function if len(call.leaves) == 1 else None
    if getattr(function, "__name__", "") in _ALONG_AXES and purity.harmless_arguments(function):
        return partial(_along_axes, function, inspect.signature(function))
    return None


def _mentions(item: Any, is_batched: Sequence[bool]) -> bool:
    if type(item) is Leaf:
        return is_batched[item.number]
    if isinstance(item, tuple | list | dict):
        return any(_mentions(part, is_batched) for part in (item.values() if isinstance(item, dict) else item))
    return tree.is_sparse(item)


def _elementwise(function: np.ufunc, flags: Sequence[bool], *args: Any) -> Any:
    rank = max(np.ndim(x) - flag for x, flag in zip(args, flags))
    return function(*[x[(slice(None), *[None] * (rank + 1 - x.ndim))] if flag else x for x, flag in zip(args, flags)])


def solve_examples(solve: Callable[..., Any], flags: Sequence[bool], a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Solve the systems of all examples.

    A matrix that the examples share is factored once, with all their columns beside each other.
    """
    if flags[0]:
        return solve(a, b if flags[1] else np.broadcast_to(b, (len(a), *b.shape)))
    columns = np.moveaxis(b, 0, -2)
    solved = solve(a, columns.reshape(*columns.shape[:-2], len(b) * b.shape[-1]))
    return np.moveaxis(solved.reshape(columns.shape), -2, 0)


def _solve_vectors(solve: Callable[..., Any], flags: Sequence[bool], a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return solve_examples(solve, flags, a, b[..., None])[..., 0]


def _along_axes(
    function: Callable[..., Any], signature: inspect.Signature, x: np.ndarray, *args: Any, **kwargs: Any
) -> Any:
    bound = signature.bind(x, *args, **kwargs)
    name = "axis" if "axis" in signature.parameters else "axes"
    axes = bound.arguments.get(name, signature.parameters[name].default)
    if axes is None:  # which a sort refuses as a tuple, and so is left to the loop
        axes = range(x.ndim - 1) if bound.arguments.get("s") is None else range(-len(bound.arguments["s"]), 0)
    moved = [axis + 1 for axis in np.lib.array_utils.normalize_axis_tuple(axes, x.ndim - 1, allow_duplicate=True)]
    bound.arguments[name] = tuple(moved) if np.iterable(axes) else moved[0]
    return function(*bound.args, **bound.kwargs)
