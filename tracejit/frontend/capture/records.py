"""The user's record arrays. Each field is captured as an array of its own, when traced code first reads it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from tracejit.frontend.capture import layouts
from tracejit.frontend.core.poison import Poison
from tracejit.frontend.records import FieldPath, RecordArray, Records, field_at, outline_of

if TYPE_CHECKING:
    from tracejit.frontend.capture.environment import Environment


def capture_records(environment: Environment, real: Any, name: str, label: str) -> RecordArray:
    guard_function, fields = environment.guard_function, dict[FieldPath, Any]()
    outline = outline_of(*layouts.capture_layout(environment, real, name, label))
    guard_function.require(f"{name}.dtype.type is {guard_function.constant(real.dtype.type)}")  # which `==` passes over

    def field(path: FieldPath) -> Any:
        if path not in fields:
            fields[path] = Poison(None, "this field cannot be compiled.")  # while it is looked for in other arrays
            own_label = label + "".join(f"[{key!r}]" for key in path)
            guard_function.labels[own := guard_function.assign(spelled_field(environment, name, path))] = own_label
            fields[path] = environment.contents(field_at(real, path), own, own_label)
        return fields[path]

    return RecordArray(Records(real.dtype, type(real), outline, field))


def spelled_field(environment: Environment, name: str, path: FieldPath) -> str:
    """Return the guard function's expression for a field of the record array that it has in `name`."""
    return f"{environment.guard_function.constant(np.asarray)}({name})" + "".join(f"[{key!r}]" for key in path)
