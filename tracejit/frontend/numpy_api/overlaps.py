"""Assignment between two vectors in one array.

NumPy reads the right side whole before it writes, except between vectors that run the same way with different strides.
Those it copies element by element, so `x[::2] = x[:5]` reads elements that it has already overwritten.
"""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from tracejit.frontend.core import strides as layouts
from tracejit.frontend.core.trace import refuse
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.core.views import BasicView
from tracejit.ir import ops


def start_of(a: Tracer) -> int | None:
    """Return how many elements from the start of its storage an array begins. None if that is not known."""
    start, shape, strides = 0, a.storage.value.shape, a.storage.strides
    for view in a.views:
        if isinstance(view, ops.Reshape):
            shape, strides = view.shape, layouts.reshaped(shape, strides, view.shape) or ()
        elif isinstance(view, BasicView) and not view.computed:
            start += sum(map(operator.mul, view.section.starts, strides))
            shape, strides = view.shape, tuple(strides[n] * view.section.steps[n] if n >= 0 else 0 for n in view.axes)
        else:
            return None
    return start


def _mirror_each_other(first: Tracer, second: Tracer) -> bool:
    """Return whether they are a row and a column of one computed number, which meet only where they agree."""
    parts = [a.part for a in (first, second) if len(a.views) == 1 and len(a.storage.value.shape) == 2]
    if len(parts) != 2 or not parts[0].computed:
        return False
    section, computed = parts[1].section, tuple((1 - axis, offset) for axis, offset in parts[1].computed)
    mirrored = parts[0]._replace(section=ops.Section(*[field[::-1] for field in section]), computed=computed)
    return parts[0].is_same_as(mirrored)


def as_assigned(target: Tracer, new: Any) -> Any:
    """Return the values that `target[...] = new` stores."""
    if type(new) is not Tracer or new.selection or target.selection or new.storage is not target.storage:
        return new
    if target.ndim != 1 or new.shape[-1:] != target.shape or new.size != target.size or target.size < 2:
        return new
    count, steps = target.size, (target.element_strides[0], new.element_strides[-1])
    if steps[0] == steps[1] or steps[0] * steps[1] <= 0 or _mirror_each_other(target, new):
        return new
    first, second = start_of(target), start_of(new)
    if first is None or second is None:
        refuse("assigning between lines of one array that may cross cannot be compiled. Copy the right side.")
    ends = [start + step * iteration for start, step in zip((first, second), steps) for iteration in (0, count - 1)]
    memory = np.empty(max(ends) - min(ends) + 1, np.intp)  # only the pages that the two lines touch are used
    written, read = (memory[start - min(ends) :: step][:count] for start, step in zip((first, second), steps))
    read[...] = positions = np.arange(count)
    written[...] = read
    return new if np.array_equal(written, positions) else new[..., written.copy()]
