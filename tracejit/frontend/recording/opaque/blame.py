"""Decides what a trace should not have gone into, from the frames in which it has failed.

An installed package is traced like the user's own code, which suits one that is just NumPy. So is the Python code of
SciPy's and NumPy's classes. Where that fails, the call is traced again with the package or the class opaque.
"""

from __future__ import annotations

from collections.abc import Callable
from types import FrameType, FunctionType
from typing import Any

from tracejit.errors import frames_of, frames_within, is_foreign, is_user_file, package_of
from tracejit.frontend.core import special_methods


def _package_of(frame: FrameType) -> str:
    return package_of(dict.get(frame.f_globals, "__name__"))


def library_frames(innermost: FrameType, first: FrameType | None) -> list[FrameType]:
    """Return the frames below the user's last, from the outermost on. `first` has called the traced function.

    If that function is itself installed, its package counts as the user's.
    """
    frames = frames_within(first, innermost)
    traced = [frame for frame in frames if is_user_file(frame.f_code.co_filename)]
    own = [frame for frame in traced if not is_foreign(frame.f_code.co_filename, traced[-1].f_code.co_filename)]
    return frames[: frames.index(own[0])][::-1] if own else []


def has_passed(error: BaseException, function: Callable[..., Any]) -> bool:
    """Return whether an error comes from within a function."""
    return any(frame.f_code is function.__code__ for frame, _ in frames_of(error))


def called_package(frames: list[FrameType]) -> str | None:
    """Return the first installed package that the user's code has called, of those that are traced into."""
    return next((_package_of(frame) for frame in frames if is_user_file(frame.f_code.co_filename)), None)


def numeric_class(frames: list[FrameType]) -> type | None:
    """Return the class of SciPy's or NumPy's whose method the user's code has called, if it has."""
    if not frames or _package_of(frame := frames[0]) not in ("numpy", "scipy") or not frame.f_code.co_argcount:
        return None
    owner: Any = frame.f_locals.get(frame.f_code.co_varnames[0])
    kind = owner if issubclass(type(owner), type) else type(owner)
    return kind if package_of(kind.__module__) == _package_of(frame) else None


def is_in_scipy(frames: list[FrameType]) -> bool:
    """Return whether the user's code may have called SciPy's directly. What is compiled has no frame of its own."""
    return bool(frames) and (_package_of(frames[0]) == "scipy" or frames[0].f_globals is vars(special_methods))


def packages_of(real: Any) -> set[str]:
    """Return the packages that define a function, or the class that something is or has."""
    kind = real if issubclass(type(real), type) else type(real)
    modules = [real.__globals__.get("__name__")] if type(real) is FunctionType else []
    return {package_of(module) for module in modules or [base.__module__ for base in kind.__mro__]}
