"""Arrays that overlap. They are traced as views of one input, so that each shows all writes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tracejit.frontend.capture import layouts
from tracejit.frontend.capture.records import spelled_field
from tracejit.frontend.core.overlap import lies_in, offset_in, view_like
from tracejit.frontend.core.poison import contents_of
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.records import RecordArray, field_at, fields_of
from tracejit.ir.index import dense_strides, reach

if TYPE_CHECKING:
    from tracejit.frontend.capture.environment import Environment

# A real array, the guard function's expression for it, and a view of its tracer or None.
_Candidate = tuple[np.ndarray, str, Any]


def view_of_another(
    environment: Environment, real: np.ndarray, name: str, label: str, inputs: Mapping[str, np.ndarray]
) -> Tracer | None:
    """Return an array as a view of its base, or of one of the `inputs` so far. None if it cannot be made one."""
    guard_function = environment.guard_function
    for whole, whole_name, view in _candidates(environment, real, name, label, inputs):
        if view is None:
            continue
        if _are_twins(real, whole):  # which they may stay while their lengths change
            place, strides = f"{guard_function.constant(_are_twins)}({name}, {whole_name})", view.element_strides
        else:
            layouts.require_layout(environment, real, name)
            place = f"{guard_function.constant(offset_in)}({name}, {whole_name}) == {offset_in(real, whole)}"
            if not whole.flags.forc:  # the guards on a field leave the size of its records open
                place += f" and {whole_name}.strides == {whole.strides}"
            strides = layouts.capture_layout(environment, real, name, "")[1]
        guard_function.require(
            f"{place} and {name}.flags.writeable is {real.flags.writeable}",
            "the way in which {} overlaps another array changes",
        )
        return Tracer(view.storage, view.views, view.shape, strides, np.ndarray, real.flags.writeable)
    return None


def _candidates(
    environment: Environment, real: np.ndarray, name: str, label: str, inputs: Mapping[str, np.ndarray]
) -> Iterator[_Candidate]:
    """Yield the arrays that it may lie in. Between libraries, only addresses tell."""

    def holds(whole: np.ndarray) -> bool:
        return whole.dtype == real.dtype and whole.flags.writeable and lies_in(real, whole)

    if type(base := real.base) is np.ndarray and holds(base):
        yield base, f"{name}.base", _part(real, base, environment.capture(base, f"{name}.base", f"{label}.base"))
    yield from _in_records(environment, real, name, label)
    for key, whole in [*inputs.items()]:
        if holds(whole) or (whole.flags.writeable and _are_twins(real, whole)):
            yield whole, key, _part(real, whole, environment.arrays[key])


def _part(real: np.ndarray, whole: np.ndarray, copy: Any) -> Any:
    return copy if _are_twins(real, whole) else view_like(real, whole, copy)


def _are_twins(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two arrays show the same elements in the same way."""
    is_alike = (first.dtype, first.shape, first.strides) == (second.dtype, second.shape, second.strides)
    return is_alike and not offset_in(first, second)


def _in_records(environment: Environment, real: np.ndarray, name: str, label: str) -> Iterator[_Candidate]:
    """Yield the field that it is a part of, in the record array that it comes from."""
    whole, whole_name, base = None, name, real.base
    while isinstance(base, np.ndarray):
        name += ".base"
        whole, whole_name = (base, name) if base.dtype.names else (whole, whole_name)
        base = base.base
    if whole is None or not (whole.flags.c_contiguous and whole.flags.writeable and lies_in(real, whole)):
        return
    if type(copy := environment.capture(whole, whole_name, f"{label}.base")) is not RecordArray:
        return
    for path, dtype in fields_of(whole.dtype).items():
        if dtype != real.dtype or (moved := _without_gaps(real, field := field_at(whole, path), whole)) is None:
            continue
        if type(traced := contents_of(copy).field(path)) is Tracer and not traced.views:
            dense = Tracer(traced.storage, (), traced.shape, dense_strides(traced.shape), np.ndarray, True)
            view = traced if _are_twins(real, field) else view_like(*moved, dense)
            yield field, spelled_field(environment, whole_name, path), view


def _without_gaps(part: np.ndarray, field: np.ndarray, whole: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Return a part of a field, and the field, as they would lie if the records of `whole` had no other fields.

    None if it is no part of that field. Only the addresses of the two arrays mean anything.
    """
    dense = np.empty(field.shape, field.dtype)  # untouched pages cost nothing
    width, size = dense.nbytes // max(whole.size, 1), whole.itemsize
    records, offset = divmod(offset_in(part, field), size)
    low, high = reach(part.shape, [stride if stride % size else 0 for stride in part.strides])
    is_within = offset + low >= 0 and offset + high + part.itemsize <= width
    if not (part.size and is_within and field[(0,) * whole.ndim + (...,)].flags.c_contiguous):
        return None
    strides = [stride if stride % size else stride // size * width for stride in part.strides]
    return np.ndarray(part.shape, part.dtype, dense, records * width + offset, strides), dense
