"""Works out what a call stores in the arrays that it was given or captured."""

from __future__ import annotations

from tracejit.frontend.capture.world import World
from tracejit.frontend.replay.overlap import Separation
from tracejit.frontend.trace import refuse
from tracejit.ir import ops
from tracejit.ir.graph import Value
from tracejit.ir.index import overlaps_itself


def written_arrays(world: World) -> dict[str, Value]:
    """Returns the final contents of each array that the call writes, by the script's name for the array."""
    trace, written = world.trace, {}
    for name, tracer in world.arrays.items():
        storage, original = tracer.storage, trace.inputs[name][0]
        if storage.written_at is not None:
            if overlaps_itself(tracer.shape, storage.strides):
                refuse("this writes to an array whose elements overlap. Pass a copy of it.", storage.written_at)
            world.script.require(f"{name}.flags.writeable")
            trace.builder.source = storage.written_at
            written[name] = storage.value
            if trace.holds:
                written[name] = ops.where(ops.broadcast(trace.holds, tracer.shape), storage.value, original)
    return written


def require_separation(world: World) -> None:
    """Adds the line that refuses a call in which a written array shares memory with another."""
    script = world.script
    places = [tracer.storage.written_at for tracer in world.arrays.values()]
    sources = {position: source for position, source in enumerate(places) if source is not None}
    if sources and len(world.arrays) > 1:
        arrays = [*world.arrays, *world.copied]  # they are distinct objects, so they are apart if each owns its memory
        has_views = " or ".join(f"{name}.base is not None" for name in arrays)
        separation = Separation(sources, [script.labels.get(name, name) for name in arrays], world.trace.joined)
        script.add(f"if {has_views}: {script.constant(separation)}({', '.join(arrays)})")
