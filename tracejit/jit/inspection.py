"""`explain` and `profile` of a compiled function, which trace or rehearse a call instead of making it."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from tracejit.debug.profile import Profile, Timing, profile
from tracejit.errors import TraceError, user_source
from tracejit.explain import Report, explain
from tracejit.explain.breaks import explain_parts, python_step
from tracejit.frontend.core.overlap import Overlap
from tracejit.frontend.core.paths import Failed
from tracejit.frontend.core.trace_state import TraceOptions
from tracejit.frontend.recording.finishing import Recording
from tracejit.frontend.recording.opaque.steps import NeedsRehearsal
from tracejit.frontend.recording.record import Unusable, UserCall
from tracejit.frontend.splitting.division import PythonStep
from tracejit.frontend.splitting.outlining import Unsplittable
from tracejit.jit import building
from tracejit.jit.breaks import explained, is_breakable
from tracejit.jit.fallback import name_of
from tracejit.jit.rehearsal import Description, Part, rehearse, rehearsing_steps
from tracejit.runtime import progress

if TYPE_CHECKING:
    from tracejit.jit.compiled import Compiled


def _trace(compiled: Compiled, call: UserCall, options: TraceOptions) -> Recording:
    """Trace a call that is not made, leaving the function's history as it is."""
    history = compiled.traces.history
    try:
        return building.trace(compiled, call, options, copy.deepcopy(history))
    except Unusable:
        return building.trace(compiled, call, options._replace(single_use=True), copy.deepcopy(history))


def _trace_or_rehearse(
    compiled: Compiled, call: UserCall, options: TraceOptions, describe: Callable[[Compiled, UserCall], Description]
) -> Recording | list[Part[Description]]:
    """Return the recording of a call, or its parts if it has graph breaks. It chooses as a real call would."""
    with building.compiling(compiled):
        recording = _trace(compiled, call, options)
    if (refusal := recording.refusal) is not None and is_breakable(compiled, refusal):
        try:
            if not recording.has_device_arrays:
                return rehearse(compiled, call, refusal, describe)
        except Unsplittable as obstacle:
            if not compiled.options.strict:
                return replace(recording, refusal=explained(refusal, obstacle))
        with building.compiling(compiled):
            recording = _trace(compiled, call, options._replace(calls_opaque=True))
    if recording.refusal is not None and (compiled.options.strict or type(recording.refusal) is NeedsRehearsal):
        raise recording.refusal
    return recording


@rehearsing_steps
def explain_call(compiled: Compiled, call: UserCall) -> Report:
    """Return the report on what a call would run."""
    name, found = name_of(compiled), _trace_or_rehearse(compiled, call, TraceOptions(), explain_call)
    if isinstance(found, list):
        causes = [x.what.reason if isinstance(x.what, PythonStep) else x.what for x in found]
        parts = [(x.source, cause, x.seconds, x.count) for x, cause in zip(found, causes)]
        return explain_parts(name, parts)
    with building.compiling(compiled):
        progress.report("planning")
        name = f"The piece at {user_source()}" if compiled.options.is_piece else name
        return explain(
            name, found, building.placement_of(compiled, found), compiled.function, compiled.traces.retrace_cause
        )


def _profile_of_parts(compiled: Compiled, parts: list[Part[Profile]]) -> Profile:
    timings = []
    for part in parts:
        if isinstance(part.what, PythonStep):
            step = python_step(part.source)
            timings.append(
                Timing("library", (step.operation,), step.lines, step.description, part.count, part.seconds, 0, None, 0)
            )
        else:
            timings += [timing.repeated(part.count) for timing in (*part.what.kernels, *part.what.library_steps)]
    return Profile.of(name_of(compiled), compiled.options.device or "cpu", timings)


@rehearsing_steps
def profile_call(compiled: Compiled, call: UserCall) -> Profile:
    """Return the time of each kernel that a call would run."""
    options = TraceOptions()
    while True:
        if isinstance(recording := _trace_or_rehearse(compiled, call, options, profile_call), list):
            return _profile_of_parts(compiled, recording)
        placement = building.placement_of(compiled, recording)
        try:
            return profile(name_of(compiled), recording, placement, call)
        except Failed:
            options = options._replace(single_use=True)  # such a trace raises the error where the user's code meets it
        except Overlap as overlap:
            if not overlap.is_final:
                options = options._replace(joined=options.joined | overlap.labels)
            elif compiled.options.strict or recording.has_device_arrays:
                raise TraceError(*overlap.args) from None
            else:
                return Profile(name_of(compiled), placement.device, fallback=str(overlap))
