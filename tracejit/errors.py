"""Errors, the user's source line that each one names, and the escaping of the user's text in them."""

from __future__ import annotations

import dis
import itertools
import linecache
import os
import sys
import sysconfig
import traceback
import unicodedata
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from functools import lru_cache
from types import CodeType, FrameType
from typing import NamedTuple

import numpy as np

PACKAGE_FOLDER = os.path.dirname(__file__) + os.sep
MODEL_FILE = "<model>"
_LIBRARY_PACKAGES = ("ml_dtypes", "numpy", "scipy", "tracejit")
_FOLLOWED = "array_api_compat"  # SciPy's copy of it is traced as the package itself would be
_LIBRARY_FILES = (PACKAGE_FOLDER, os.path.dirname(np.__file__) + os.sep, "<frozen ", "<tracejit ")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_POSITIONS: dict[int, tuple[list[tuple[int, int]], CodeType]] = {}


def printable(text: str) -> str:
    """Return the text with an escape for each character that a terminal would obey, or that UTF-8 could not hold.

    Those are the controls, line breaks among them, and the invisible marks that reorder text. Every kind of space
    stays, and so do the joiners that some scripts are spelled with.
    """
    if text.isprintable():
        return text
    return "".join(
        c if c.isprintable() or c in "\u200c\u200d" or unicodedata.category(c) == "Zs" else ascii(c)[1:-1] for c in text
    )


class Source(NamedTuple):
    """A line of the user's program, and the operation that it asked for.

    In `MODEL_FILE` it is a node of an imported model: `line` is its number, and `function` its name.
    """

    file: str = "<unknown>"
    line: int = 0
    function: str = ""
    operation: str = ""
    expression: int = 0  # tells apart the operations of one line

    def __str__(self) -> str:
        return printable(place_name(self.file, self.line, self.function))

    def describe(self) -> str:
        if self.file == MODEL_FILE:
            return printable(f"node `{self}` ({self.operation})")
        text = linecache.getline(self.file, self.line).strip()
        return printable(f"{self} in {self.function}" + (f", `{text}`" if text else ""))


def place_name(file: str, line: int, function: str) -> str:
    return function if file == MODEL_FILE else f"{os.path.basename(file)}:{line}"


# While an importer traces a node, that stands in the place of the user's line.
model_node: ContextVar[Source | None] = ContextVar("model_node", default=None)


class SourceSpan(NamedTuple):
    """The expression that one of the user's frames is evaluating. Its ends are pairs of a line and a column."""

    file: str
    start: tuple[int, int]
    end: tuple[int, int]


class TraceError(Exception):
    """Raised when the function does something that cannot be compiled without changing its meaning."""

    is_opaque = False  # it only uses something that a trace cannot see into, and that Python can run between kernels
    spans: tuple[SourceSpan, ...] = ()  # from the traced function inwards

    def __init__(self, message: str, source: Source | None = None) -> None:
        super().__init__(printable(message), source or user_source())
        self.source: Source = self.args[1]

    def __str__(self) -> str:
        return f"{self.source.describe()}: {self.args[0]}"

    def arising_in(self, frames: Iterable[tuple[FrameType, int]]) -> TraceError:
        """Note the frames, each with its instruction's offset. A refusal within a library's code is opaque."""
        is_in_library = False
        for frame, offset in frames:
            if is_user_file((code := frame.f_code).co_filename):
                line, end_line, column, end_column = (n or 0 for n in [*code.co_positions()][offset >> 1])
                self.spans += (SourceSpan(code.co_filename, (line, column), (end_line, end_column)),)
                self.is_opaque |= is_foreign(code.co_filename, self.spans[0].file)
                is_in_library = False
            elif not code.co_filename.startswith((PACKAGE_FOLDER, "<tracejit ")):
                is_in_library = bool(self.spans)
        self.is_opaque |= is_in_library
        return self


class _Printable(Exception):
    """An error or warning that is safe to print.

    Its message is escaped, since it may quote the user's names.
    """

    def __init__(self, *args: object) -> None:
        super().__init__(*[printable(x) if isinstance(x, str) else x for x in args])


class FallbackWarning(_Printable, UserWarning):
    """The warning that a function could not be compiled and runs in NumPy instead."""


class RetraceWarning(_Printable, UserWarning):
    """The warning that a function is traced again and again, which costs far more than running it."""


class DeviceError(_Printable, RuntimeError):
    """Raised when the GPU cannot be used, or a call to its driver failed."""


def missing_cuda_extra() -> DeviceError:
    return DeviceError(
        "the CUDA back end needs packages that are not installed. Install tracejit with its `cuda` extra "
        '(in a checkout: pip install ".[cuda]"), or use device="cpu".'
    )


@lru_cache(maxsize=1024)
def is_user_file(name: str) -> bool:
    """Return whether a file holds the user's code. That is any but the standard library's and `_LIBRARY_PACKAGES`."""
    if name.startswith(_STANDARD_LIBRARY) and "-packages" not in name:
        return False
    if name.endswith((".pyx", ".pxi", ".pxd")) or name.startswith(_LIBRARY_FILES):
        return False
    if f"{os.sep}{_FOLLOWED}{os.sep}" in name:
        return True
    return not any(f"-packages{os.sep}{package}{os.sep}" in name for package in _LIBRARY_PACKAGES)


def package_of(module_name: object) -> str:
    """Return the first part of a module's name. A `__module__` that is no string belongs to no package."""
    return module_name.partition(".")[0] if type(module_name) is str else ""


def is_library(module_name: object) -> bool:
    """Return whether a module is not the user's, by the same rule. Its code is then trusted to stay as it is."""
    package = package_of(module_name)
    if package in sys.stdlib_module_names:  # unless a file of the user's has taken the name
        return not is_user_file(getattr(sys.modules.get(package), "__file__", None) or "<frozen built-in>")
    return package in _LIBRARY_PACKAGES and _FOLLOWED not in str(module_name)


def is_foreign(file: str, home: str) -> bool:
    """Return whether a file belongs to an installed package, and another one than the file `home`."""
    return installed_package(file) not in (None, installed_package(home))


def installed_package(file: str) -> str | None:
    """Return the name of the installed package that a file belongs to, if any."""
    _, is_installed, rest = file.rpartition(f"-packages{os.sep}")
    return rest.partition(os.sep)[0] if is_installed else None


def _positions(code: CodeType) -> list[tuple[int, int]]:
    """Return each instruction's line, and a number for its expression. Offsets would shift as the code warms up."""
    if (known := _POSITIONS.get(id(code))) is None:
        if len(_POSITIONS) > 1024:
            _POSITIONS.clear()
        numbers: dict[tuple, int] = {}
        found = [(span[0] or 0, numbers.setdefault(span, len(numbers))) for span in code.co_positions()]
        known = _POSITIONS[id(code)] = found, code  # which keeps its id from being reused
    return known[0]


def user_source(operation: str = "") -> Source:
    """Return the innermost line on the stack that is not library code."""
    if (node := model_node.get()) is not None:
        return node
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_user_file((code := frame.f_code).co_filename):
            line, expression = _positions(code)[frame.f_lasti >> 1]
            return tuple.__new__(Source, (code.co_filename, line, code.co_name, operation, expression))
        frame = frame.f_back
    return Source(operation=operation)


def frames_of(error: BaseException) -> Iterator[tuple[FrameType, int]]:
    """Yield the frames that `error` passed through, the outermost first, each with its instruction's offset."""
    step = error.__traceback__
    while step is not None:
        yield step.tb_frame, step.tb_lasti
        step = step.tb_next


def frames_within(outer: FrameType | None, innermost: FrameType) -> list[FrameType]:
    """Return the frames from `innermost` outwards, up to the one that `outer` has called."""
    stack = (frame for frame, _ in traceback.walk_stack(innermost))
    return [*itertools.takewhile(lambda frame: frame is not outer, stack)]


def error_source(error: BaseException) -> Source:
    """Return the innermost line of the user's that `error` passed through."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if is_user_file(frame.f_code.co_filename):
            return Source(frame.f_code.co_filename, line, frame.f_code.co_name)
    return user_source()


def _raising_file(error: BaseException) -> str | None:
    """Return the file of the `raise` statement that `error` comes from. None if it comes from an operator or from C."""
    for frame, offset in [*frames_of(error)][-1:]:
        if dis.opname[frame.f_code.co_code[offset]] in ("RAISE_VARARGS", "RERAISE"):
            return frame.f_code.co_filename
    return None


def is_raised_by_user(error: BaseException) -> bool:
    """Return whether an error comes from a `raise` of the user's.

    An operator's error starts in their frame too, but is NumPy's.
    """
    return (file := _raising_file(error)) is not None and is_user_file(file)


def passed_on(error: BaseException) -> BaseException:
    """Return a library's error for this package to raise again, with its own message and without its frames."""
    vars(error)["tracejit_passed_on"] = True
    return error.with_traceback(None)


def escape_message(error: BaseException) -> None:
    """Make the message of one of this package's own errors printable, whatever its type. Others stay as they are."""
    is_ours = (_raising_file(error) or "").startswith(PACKAGE_FOLDER) and not hasattr(error, "tracejit_passed_on")
    if is_ours and not isinstance(error, KeyError) and len(error.args) == 1 and type(error.args[0]) is str:
        error.args = (printable(error.args[0]),)


def locate(error: Exception) -> Exception:
    """Name the user's line in an error that a library raised. The user's own errors stay as they are."""
    if is_raised_by_user(error) or hasattr(error, "tracejit_source"):
        return error
    escape_message(error)
    source = vars(error)["tracejit_source"] = error_source(error)
    if type(error) in (ValueError, TypeError, IndexError, OverflowError, MemoryError):
        lines = map(printable, str(error).split("\n"))  # a library may lay its message out in several
        error.args = (f"{source.describe()}: " + "\n".join(lines),)
    else:
        if type(error) is AttributeError and len(error.args) == 1:  # which quotes the name as it is
            error.args = (printable(str(error)),)
        error.add_note(f"at {source.describe()}")
    return error
