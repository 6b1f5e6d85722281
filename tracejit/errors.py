"""Errors, and the user's source line that each one names."""

from __future__ import annotations

import dis
import linecache
import os
import sys
import sysconfig
import traceback
from functools import lru_cache
from types import CodeType, FrameType
from typing import NamedTuple

import numpy as np

_PACKAGE = os.path.dirname(__file__) + os.sep
_LIBRARIES = (_PACKAGE, os.path.dirname(np.__file__) + os.sep, "<frozen ", "<tracejit ")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_POSITIONS: dict[int, tuple[list[tuple[int, int]], CodeType]] = {}


class Source(NamedTuple):
    """A line of the user's program, and the operation that it asked for."""

    file: str = "<unknown>"
    line: int = 0
    function: str = ""
    operation: str = ""
    expression: int = 0  # tells apart the operations of one line

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"

    def describe(self) -> str:
        text = linecache.getline(self.file, self.line).strip()
        return f"{self} in {self.function}" + (f", `{text}`" if text else "")


class TraceError(Exception):
    """The function does something that cannot be compiled without changing its meaning."""

    def __init__(self, message: str, source: Source | None = None) -> None:
        super().__init__(message, source or user_source())
        self.source: Source = self.args[1]

    def __str__(self) -> str:
        return f"{self.source.describe()}: {self.args[0]}"


class FallbackWarning(UserWarning):
    """A function could not be compiled and runs in NumPy instead."""


class RetraceWarning(UserWarning):
    """A function is traced again and again, which costs far more than running it."""


class DeviceError(RuntimeError):
    """The GPU cannot be used, or a call to its driver failed."""


def missing_cuda_extra() -> DeviceError:
    return DeviceError(
        "the CUDA back end needs packages that are not installed. Install tracejit with its `cuda` extra "
        '(in a checkout: pip install ".[cuda]"), or use device="cpu".'
    )


@lru_cache(maxsize=1024)
def is_user_file(name: str) -> bool:
    if name.startswith(_STANDARD_LIBRARY) and "-packages" not in name:
        return False
    if name.endswith((".pyx", ".pxi", ".pxd")):
        return False
    return not name.startswith(_LIBRARIES) and f"-packages{os.sep}scipy{os.sep}" not in name


def _positions(code: CodeType) -> list[tuple[int, int]]:
    """Each instruction's line, and a number for its expression. Offsets would shift as the code warms up."""
    if (known := _POSITIONS.get(id(code))) is None:
        if len(_POSITIONS) > 1024:
            _POSITIONS.clear()
        numbers: dict[tuple, int] = {}
        found = [(span[0] or 0, numbers.setdefault(span, len(numbers))) for span in code.co_positions()]
        known = _POSITIONS[id(code)] = found, code  # which keeps its id from being reused
    return known[0]


def user_source(operation: str = "") -> Source:
    """The innermost line on the stack that is not library code."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_user_file((code := frame.f_code).co_filename):
            line, expression = _positions(code)[frame.f_lasti >> 1]
            return tuple.__new__(Source, (code.co_filename, line, code.co_name, operation, expression))
        frame = frame.f_back
    return Source(operation=operation)


def error_source(error: BaseException) -> Source:
    """The innermost line of the user's that `error` passed through."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if is_user_file(frame.f_code.co_filename):
            return Source(frame.f_code.co_filename, line, frame.f_code.co_name)
    return user_source()


def is_raised_by_user(error: BaseException) -> bool:
    """By a `raise` of theirs. An operator's error starts in their frame too, but is NumPy's."""
    step = error.__traceback__
    while step is not None and step.tb_next is not None:
        step = step.tb_next
    if step is None or not is_user_file((code := step.tb_frame.f_code).co_filename):
        return False
    return dis.opname[code.co_code[step.tb_lasti]] in ("RAISE_VARARGS", "RERAISE")


def locate(error: Exception) -> Exception:
    """Name the user's line in an error that a library raised. The user's own errors stay as they are."""
    if is_raised_by_user(error) or hasattr(error, "tracejit_source"):
        return error
    source = vars(error)["tracejit_source"] = error_source(error)
    if type(error) in (ValueError, TypeError, IndexError, OverflowError, MemoryError):
        error.args = (f"{source.describe()}: {error}",)
    else:
        error.add_note(f"at {source.describe()}")
    return error
