"""This process's resident memory, as Linux reports it."""

import contextlib
import ctypes
import gc
import re
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.programs import normal

STATUS = Path("/proc/self/status")
READINGS = 5


def _status_bytes(field: str) -> int:
    found = re.search(rf"^{field}:\s*(\d+) kB", STATUS.read_text(), re.MULTILINE)
    if not found:
        raise OSError(f"{STATUS} has no {field}")
    return int(found[1]) << 10


def resident_bytes() -> int:
    return _status_bytes("VmRSS")


def peak_bytes() -> int:
    return _status_bytes("VmHWM")


def release() -> None:
    """Give freed memory back to the system."""
    gc.collect()
    with contextlib.suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)


def reset_peak() -> int:
    """Give freed memory back, so that it cannot hide later needs, and return what is still resident."""
    release()
    Path("/proc/self/clear_refs").write_text("5")
    return resident_bytes()


def growth(calls: int, shapes: int) -> dict[str, Any]:
    """Read the resident size at even intervals while a function is called on one shape, then on ever new ones."""
    import tracejit

    @tracejit.compile(strict=True)
    def function(x: np.ndarray) -> np.ndarray:
        return np.tanh(x) / (x * x).sum()

    def readings(sizes: list[int]) -> list[int]:
        found = [resident_bytes()]
        for part in np.array_split(sizes, READINGS):
            for size in part:
                function(values[:size])
            found.append(resident_bytes())
        return found

    # Results of this size come from the runtime's own recycling, not from malloc's.
    size = 100_000
    values = normal(0, size + shapes + 1)
    function(values[:size])
    return {
        "calls": {"count": calls, "resident_bytes": readings([size] * calls)},
        "shapes": {"count": shapes, "resident_bytes": readings([size + 1 + extra for extra in range(shapes)])},
    }
