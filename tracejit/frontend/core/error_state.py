"""NumPy's handling of floating-point errors. Kernels trap none, so code that asks for a trap is left to NumPy."""

from __future__ import annotations

import contextvars
from typing import Any

import numpy as np

_SILENT = frozenset(("ignore", "warn"))
REFUSAL = (
    "compiled code cannot trap floating-point errors, as np.errstate or np.seterr asks here. Test the result with "
    'np.isfinite instead, under np.errstate(all="ignore").'
)


def _variable() -> contextvars.ContextVar:
    np.seterr(all="ignore")
    (variable,) = contextvars.copy_context()
    return variable


# An object that stays the same for as long as the settings do. Reading it takes a fortieth of the time of `np.geterr`.
current = contextvars.Context().run(_variable).get


def traps() -> bool:
    return not _SILENT.issuperset(np.geterr().values())


def noting_traps(sprung: list[str]) -> np.errstate:
    """Use the error settings in force, except that each trap adds its error to `sprung` and then raises."""

    def spring(error: str, flag: int) -> None:
        sprung.append(error)
        raise FloatingPointError(error)

    modes: Any = {key: "ignore" if mode in _SILENT else "call" for key, mode in np.geterr().items()}
    return np.errstate(call=spring, **modes)
