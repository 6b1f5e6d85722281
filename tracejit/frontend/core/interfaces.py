"""What the core needs from the layers above it, which it cannot import. Each trace is handed both."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, NoReturn, Protocol

from tracejit.frontend.core.registry import Registry

# The implementation of each special method of a stand-in, by the method's name.
SpecialMethods = Mapping[str, Callable[..., Any]]


class Semantics(NamedTuple):
    """How NumPy's and Python's operations are traced. `recording/semantics.py` has the one instance."""

    functions: Registry  # the traced form of each NumPy function
    derivatives: Registry  # the tangent rule of each function that runs as a library step
    array_methods: SpecialMethods
    number_methods: SpecialMethods
    text_of: Callable[..., Any]  # see `effects/output.py`
    is_in_loop: Callable[[Any, bool], bool]  # see `rolling/noticing.py`
    opaque_steps: type  # the effect that `Trace.opaque` is


class ChangeDetector(Protocol):
    """The Python state that some objects could reach at one moment."""

    lists: list[list[Any]]  # those that traced code has made

    def is_same_as(self, other: Any) -> bool: ...

    def reaches(self, x: Any) -> bool:
        """Return whether the object was there at that moment."""


class Surroundings(Protocol):
    """The private copy of Python's state that a traced function runs in. `capture/environment.py` implements it."""

    device_view: Callable[[Any], Any]  # gives a view of any GPU array, and None for anything else
    has_device_arrays: bool  # among those that have been captured so far
    arrays: dict[str, Any]  # the tracers of those that were given or captured
    history: Any  # what the function's earlier traces have found

    @property
    def may_leave(self) -> bool:
        """Whether NumPy could run the call that is being traced."""

    def snapshot(self, roots: Iterable[Any]) -> ChangeDetector:
        """Record the state that `roots` can reach, to show later whether it has changed."""

    def capture_constant(self, real: Any, label: str = "") -> Any:
        """Return the copy of something that is the same on every call, such as a module."""

    def load_attribute(self, copy: Any, name: str) -> None:
        """Capture an attribute of an object, if that has been put off."""

    def history_key(self, label: str) -> str:
        """Return a name that is the same in each trace, and that nothing else in this one has, whatever its label."""

    def changes_of(self, size: int, key: str) -> int | None:
        """Note a size in the function's history. Return a digest of its changes, or None if it is to be a constant."""

    def effect_count(self) -> int:
        """Return a number that grows when traced code writes to an input, prints, or first uses a generator."""

    def original_of(self, copy: Any) -> Any:
        """Return the real object that `copy` stands for, or `copy` itself if traced code made it."""

    def counterpart(self, copy: Any) -> tuple[Any, str]:
        """Return the real object that `copy` stands for, and the guard function's expression for it."""

    def sparse_stand_in(self, matrix: Any) -> Any:
        """Return a stand-in for a sparse matrix that a library has returned to traced code."""

    def leave_call(self, refusal: str) -> NoReturn:
        """End the trace, so that NumPy runs this one call."""
