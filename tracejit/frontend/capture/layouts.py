"""The shape and strides that an input is traced with, and their guards. What has changed before is symbolic."""

from __future__ import annotations

from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

from tracejit.frontend.core.guard_function import FIXED_PART_CHANGES, LAYOUT_CHANGES
from tracejit.frontend.core.overlap import strides_of
from tracejit.frontend.core.trace import refuse
from tracejit.frontend.records import refuse_strides, spaced
from tracejit.ir.graph import Shape
from tracejit.ir.index import dense_strides
from tracejit.ir.sizes import Size, value_of

if TYPE_CHECKING:
    from tracejit.frontend.capture.environment import Environment


def require_layout(environment: Environment, real: Any, name: str) -> None:
    """Guard that an array has the very shape, dtype and strides that it has now."""
    _require(environment, real, name, real.shape, [f"{name}.strides == {real.strides}"] * bool(real.shape))


def _require(environment: Environment, real: Any, name: str, shape: Shape, others: list[str]) -> None:
    dtype = environment.guard_function.constant(real.dtype)
    # A vector's strides show that it is one, and its length is quicker to get than its shape.
    is_vector = len(shape) == 1 and others[0].startswith(f"{name}.strides ==")
    extents = f"len({name}) == {shape[0]}" if is_vector else f"{name}.shape == {shape}"
    conditions = [extents, f"({name}.dtype is {dtype} or {name}.dtype == {dtype})", *others]
    reason = FIXED_PART_CHANGES if Size in map(type, shape) else LAYOUT_CHANGES
    environment.guard_function.require(" and ".join(conditions), reason)


def is_packed(real: Any) -> bool:
    """Return whether an array's strides are no whole numbers of elements."""
    return any(stride % real.itemsize for stride in real.strides)


@lru_cache(maxsize=256)
def spacing_of(shape: Shape, strides: Shape, itemsize: int) -> tuple[tuple[int, bool, bool], ...] | None:
    """Return the long axes from the innermost on, each with whether it runs backwards and whether it leaves a gap.

    None if elements overlap.
    """
    found, reach, covered = [], itemsize, itemsize
    for step, axis in sorted((abs(stride), axis) for axis, stride in enumerate(strides) if shape[axis] > 1):
        if step < covered and 0 not in shape:
            return None
        found.append((axis, strides[axis] < 0, step != reach))
        reach, covered = step * shape[axis], covered + step * (shape[axis] - 1)
    return tuple(found)


def _packed_strides(environment: Environment, real: Any, name: str, shape: Shape) -> Shape:
    """Return strides in elements that have gaps where a packed array's have, and guard those gaps."""
    spacing, function = spacing_of(real.shape, real.strides, real.itemsize), environment.guard_function.constant
    same = f"{function(spacing_of)}({name}.shape, {name}.strides, {real.itemsize}) == {spacing}"
    _require(environment, real, name, shape, [same])
    refuse_strides()
    strides, reach = list(dense_strides(shape)), 1
    for axis, is_reversed, has_gap in spacing or ():
        step = spaced(reach) if has_gap else reach
        strides[axis], reach = -step if is_reversed else step, step * shape[axis]
    return tuple(strides)


def _size_of(environment: Environment, label: str, key: str, value: int, expression: str, what: str) -> int:
    changes = environment.changes_of(value, f"{what} of {key}") if label else None
    if changes is None and what == "axis 0" and not environment.trace.options.fixes_sizes:
        changes = environment.history.presumed.get(label)
    if changes is None or value < 2:
        return value
    return environment.trace.sizes.extent(value, expression, f"{what} of {label}", changes)


def capture_extents(environment: Environment, shape: Shape, expression: str, label: str) -> Shape:
    """Return the shape of something that has no strides, and guard it. The guard function has it in `expression`."""
    size_of = partial(_size_of, environment, label, environment.history_key(f"{label} of rank {len(shape)}"))
    extents = tuple(size_of(n, f"{expression}[{axis}]", f"axis {axis}") for axis, n in enumerate(shape))
    environment.guard_function.require(f"{expression} == {extents}", "the shape of {} changes")
    return extents


def capture_layout(environment: Environment, real: Any, name: str, label: str) -> tuple[Shape, Shape]:
    """Return an array's shape and its strides in elements, and guard them and its dtype."""
    size_of = partial(_size_of, environment, label, environment.history_key(f"{label} of rank {len(real.shape)}"))

    def own_stride(axis: int) -> int:
        sign = -1 if actual[axis] < 0 else 1
        expression = f"{name}.strides[{axis}] // {sign * real.itemsize}"
        return sign * size_of(abs(actual[axis]), expression, f"the stride along axis {axis}")

    shape = tuple(size_of(extent, f"{name}.shape[{axis}]", f"axis {axis}") for axis, extent in enumerate(real.shape))
    if is_packed(real):
        return shape, _packed_strides(environment, real, name, shape)
    actual, strides = strides_of(real), list(dense_strides(shape))
    # No element is found by the stride of a unit axis, or by any of an empty array, and NumPy leaves them arbitrary.
    moving = [] if 0 in real.shape else [axis for axis, extent in enumerate(real.shape) if extent > 1]
    if any(actual[axis] != value_of(strides[axis]) for axis in moving):
        reach = 1
        for axis in sorted(moving, key=lambda axis: abs(actual[axis])):
            follows = abs(actual[axis]) == value_of(reach)
            strides[axis] = (reach if actual[axis] > 0 else -reach) if follows else own_stride(axis)
            reach = abs(strides[axis]) * shape[axis] if actual[axis] else reach
        for axis in reversed(range(len(shape) - 1)):
            strides[axis] = strides[axis] if axis in moving else abs(strides[axis + 1]) * shape[axis + 1]
    if Size not in map(type, (*shape, *strides)):
        require_layout(environment, real, name)
        return real.shape, actual
    in_bytes = tuple(stride * real.itemsize for stride in strides)
    exact = f"{name}.strides == {in_bytes}"
    if len(moving) == len(shape):
        _require(environment, real, name, shape, [exact])
    else:
        _require(environment, real, name, shape, [f"{name}.strides[{axis}] == {in_bytes[axis]}" for axis in moving])
        when_read = partial(environment.trace.mentions.when, ["strides"])
        if tuple(map(value_of, strides)) == actual:
            when_read(partial(environment.guard_function.require, exact, LAYOUT_CHANGES))
        else:
            when_read(partial(refuse, "the `strides` of an array whose shape changes cannot be compiled."))
    return shape, tuple(strides)
