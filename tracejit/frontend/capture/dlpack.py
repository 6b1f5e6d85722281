"""Other libraries' arrays. Traced code takes each for a NumPy array, and so does the guard function, through a view."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tracejit import foreign
from tracejit.frontend.capture.holders import Change, Holder
from tracejit.frontend.core.poison import Poison
from tracejit.frontend.core.tracer import Tracer

if TYPE_CHECKING:
    from tracejit.frontend.capture.environment import Environment


@dataclass(eq=False)
class _TensorHolder(Holder):
    note_write: str  # the guard function's name for that function

    def changes(self) -> list[Change]:
        return [] if self.copy.storage.written_at is None else [Change(f"{self.note_write}({self.name})")]


def report_writes(environment: Environment, real: Any, name: str, copy: Any) -> None:
    if foreign.is_tensor(real) and type(copy) is Tracer:
        environment.holders.append(_TensorHolder(name, copy, environment.guard_function.constant(foreign.note_write)))


def capture_dlpack_array(environment: Environment, real: Any, name: str, label: str) -> Any:
    """Capture another library's array that is not on a GPU."""
    guard_function = environment.guard_function
    environment.require_type(name, real)
    try:
        view = foreign.host_view(real)
    except BufferError as error:
        guard_function.require(f"{guard_function.constant(_obstacle)}({name}) == {str(error)!r}")
        return environment.remember(
            real, name, Poison(real, f"{error} Convert it to a dense array of numbers.", is_opaque=False)
        )
    assert view is not None
    guard_function.labels[
        view_name := guard_function.assign(f"{guard_function.constant(foreign.host_view)}({name})")
    ] = label
    if foreign.is_tensor(real):
        # The view of a lazy tensor is a copy, which would not show a write to its memory by another name.
        guard_function.require(
            f"({name}.is_conj() or {name}.is_neg()) is {foreign.is_lazy(real)}", "the layout of {} changes"
        )
        if foreign.is_lazy(real):
            environment.copied.append(guard_function.assign(f"{guard_function.constant(foreign.memory_of)}({name})"))
        elif label in environment.trace.options.joined:
            _capture_base(environment, real, name, label)
    copy = environment.contents(view, view_name, label)
    environment.views[id(copy)] = view_name
    report_writes(environment, real, name, copy)
    return environment.remember(real, name, copy, mutable=True)


def _capture_base(environment: Environment, tensor: Any, name: str, label: str) -> None:
    """Capture the tensor that a tensor is a part of.

    Tensors that overlap can be traced as views of the one that they are parts of.
    """
    base = tensor._base
    if base is not None and base.dtype == tensor.dtype and not (base.requires_grad or foreign.is_lazy(base)):
        environment.capture(base, f"{name}._base", f"{label}.base")


def _obstacle(dlpack_array: Any) -> str | None:
    try:
        foreign.host_view(dlpack_array)
    except BufferError as error:
        return str(error)
    return None
