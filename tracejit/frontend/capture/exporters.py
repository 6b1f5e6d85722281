"""Other libraries' arrays. Traced code takes each for a NumPy array, and so does the script, through a view."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tracejit import foreign
from tracejit.frontend.capture.holders import Change, Holder
from tracejit.frontend.capture.tripwire import Tripwire
from tracejit.frontend.tracer import Tracer

if TYPE_CHECKING:
    from tracejit.frontend.capture.world import World


@dataclass(eq=False)
class _TensorHolder(Holder):
    note_write: str  # the script's name for that function

    def changes(self) -> list[Change]:
        return [] if self.copy.storage.written_at is None else [Change(f"{self.note_write}({self.name})")]


def report_writes(world: World, real: Any, name: str, copy: Any) -> None:
    if foreign.is_tensor(real) and type(copy) is Tracer:
        world.holders.append(_TensorHolder(name, copy, world.script.constant(foreign.note_write)))


def lift_exporter(world: World, real: Any, name: str, label: str) -> Any:
    """For one that is not on a GPU."""
    script = world.script
    world.require_type(name, real)
    try:
        view = foreign.host_view(real)
    except BufferError as error:
        script.require(f"{script.constant(_obstacle)}({name}) == {str(error)!r}")
        return world.remember(real, name, Tripwire(real, f"{error} Convert it to a dense array of numbers."))
    assert view is not None
    script.labels[view_name := script.assign(f"{script.constant(foreign.host_view)}({name})")] = label
    if foreign.is_tensor(real):
        # The view of a lazy tensor is a copy, which would not show a write to its memory by another name.
        script.require(f"({name}.is_conj() or {name}.is_neg()) is {foreign.is_lazy(real)}", "the layout of {} changes")
        if foreign.is_lazy(real):
            world.copied.append(script.assign(f"{script.constant(foreign.memory_of)}({name})"))
        elif label in world.trace.joined:
            _lift_base(world, real, name, label)
    copy = world.contents(view, view_name, label)
    world.views[id(copy)] = view_name
    report_writes(world, real, name, copy)
    return world.remember(real, name, copy, mutable=True)


def _lift_base(world: World, tensor: Any, name: str, label: str) -> None:
    """Tensors that overlap can be traced as views of the one that they are parts of."""
    base = tensor._base
    if base is not None and base.dtype == tensor.dtype and not (base.requires_grad or foreign.is_lazy(base)):
        world.lift(base, f"{name}._base", f"{label}.base")


def _obstacle(exporter: Any) -> str | None:
    try:
        foreign.host_view(exporter)
    except BufferError as error:
        return str(error)
    return None
