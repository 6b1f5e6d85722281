"""The numbers that a call leaves behind, and whether two calls agree on them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from tracejit import foreign
from tracejit.frontend.capture.reach import holdings, is_users
from tracejit.ir.dtypes import is_half, is_inexact
from tracejit.runtime.devices import device_view

ArraysByPath = dict[tuple, np.ndarray]  # by what each array is, in words, and then the keys that lead to it

_CAPTURED = "a captured array"
_HIDDEN = ("__dict__", "_items")  # steps that the user would not write in a path
_LOOSE = 2.0**-5  # for arithmetic that keeps about ten bits


def _as_array(x: Any) -> np.ndarray | None:
    if isinstance(x, np.ndarray | np.generic | int | float | complex):
        return np.asarray(x)
    with contextlib.suppress(BufferError, foreign.NeedsAutograd):
        if (view := device_view(x)) is not None:
            return np.asarray(view)
        if foreign.is_dlpack_type(type(x)):
            return foreign.host_view(x)
    return None


def _arrays_in(root: Any, name: str) -> Iterator[tuple[tuple, Any, np.ndarray]]:
    """Return the path to each array or number in containers and attributes, the thing itself, and its contents."""
    pending: list[tuple[tuple, Any]] = [((name,), root)]
    seen = set()
    while pending:
        path, item = pending.pop()
        if (array := _as_array(item)) is not None:
            yield path, item, array
        elif isinstance(item, tuple) or id(item) not in seen:  # equal tuples may be one object by chance
            seen.add(id(item))
            is_data = not callable(item) or _is_instance(item)
            entries = [entry for holding in holdings(item) for entry in holding.entries()] if is_data else []
            pending += reversed([(path if key in _HIDDEN else (*path, key), held) for key, held in entries])


def _is_instance(item: Any) -> bool:
    return not isinstance(item, type) and is_users(type(item).__module__)


def outcome_of(result: Any, arguments: Any, written: Iterable[Any], existed: Callable[[Any], bool]) -> ArraysByPath:
    """Return all that a call has produced.

    What `existed` before the call and is not among the things `written` stays as it is, so it needs no copy.
    """
    outcome = {path: array.copy() for path, _, array in _arrays_in(result, "a result")}
    changed = {id(item): item for item in written}
    captured = dict(changed)
    for path, item, array in _arrays_in(arguments, "an argument"):
        outcome[path] = array if existed(item) and id(item) not in changed else array.copy()
        captured.pop(id(item), None)
    for key, item in captured.items():
        if (contents := _as_array(item)) is not None:
            outcome[_CAPTURED, key] = contents.copy()
    return outcome


def difference(actual: ArraysByPath, expected: ArraysByPath, is_approximate: bool = False) -> str | None:
    """Describe the first difference that rounding does not explain.

    Half of the digits of each array's largest element must agree.
    """
    for what, *_ in actual.keys() ^ expected.keys():
        if what != _CAPTURED:  # which rounding may have left as it was
            return f"{what} has another structure"
    for key in (key for key in expected if key in actual):
        what, got, wanted = key[0], actual[key], expected[key]
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            return f"{what} is {got.dtype} of shape {got.shape}, and NumPy's is {wanted.dtype} of shape {wanted.shape}"
        if got is wanted or got.dtype.hasobject or got.tobytes() == wanted.tobytes():
            continue
        if not is_inexact(got.dtype):
            return f"{what} differs in {np.count_nonzero(got != wanted):,} of {got.size:,} elements"
        tolerance = _LOOSE if is_approximate or is_half(got.dtype) else float(np.finfo(got.dtype).eps) ** 0.5
        got, wanted = (array.astype(complex if got.dtype.kind == "c" else float) for array in (got, wanted))
        with np.errstate(all="ignore"):
            largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            if (wrong := ~np.isclose(got, wanted, 0, tolerance * largest, equal_nan=True)).any():
                return f"{what} holds {got[wrong][0].item()!r} where NumPy's holds {wanted[wrong][0].item()!r}"
    return None
