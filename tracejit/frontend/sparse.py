"""SciPy's sparse matrices, as traced code sees them. SciPy itself is never imported."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tracejit.frontend.libraries import Tripwire
from tracejit.frontend.trace import current_trace

_MESSAGE = (
    "in compiled code a sparse matrix can only be passed to nn.sparse_conv, or asked for its `data`, `shape` or "
    "`dtype`. To differentiate its values, pass them as `values=`. Do anything else outside the function."
)


@dataclass(frozen=True)
class Origin:
    """The user's matrix, which the script reaches by `name`. A part is lifted, and so guarded, when it is read."""

    real: Any
    name: str
    lift: Callable[[Any, str], Any]  # of an object and the script's expression for it

    def array(self, key: str) -> Any:
        return self.lift(getattr(self.real, key), f"{self.name}.{key}")

    def fixed(self, key: str) -> Any:
        value, script = getattr(self.real, key), current_trace().script
        script.require(f"{self.name}.{key} == {script.constant(value)}")
        return value


class CapturedMatrix(Tripwire):
    """Its `data` is an array like any other, so a training step can update the values in place."""

    def __init__(self, origin: Origin) -> None:
        super().__init__(origin.real, _MESSAGE)
        object.__setattr__(self, "origin", origin)

    def __getattribute__(self, name: str, *_: Any, **__: Any) -> Any:
        origin = origin_of(self)
        if name == "data" and origin.real.format in ("csr", "bsr"):
            return origin.array(name)
        return origin.fixed(name) if name in ("shape", "dtype") else super().__getattribute__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        # `matrix.data -= step` ends by storing the array where it already is.
        if name != "data" or value is not self.data:
            super().__setattr__(name, value)


def origin_of(matrix: CapturedMatrix) -> Origin:
    return object.__getattribute__(matrix, "origin")
