"""`explain` and `profile` of a compiled function, which trace a call without making it."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING

from tracejit.debug.profile import Profile, profile
from tracejit.errors import TraceError
from tracejit.explain import Report, explain
from tracejit.frontend.core.overlap import Overlap
from tracejit.frontend.core.paths import Failed
from tracejit.frontend.core.trace_state import TraceOptions
from tracejit.frontend.recording.finishing import Recording
from tracejit.frontend.recording.record import Unusable, UserCall
from tracejit.jit import building
from tracejit.jit.fallback import name_of
from tracejit.runtime import progress

if TYPE_CHECKING:
    from tracejit.jit.compiled import Compiled


def _trace(compiled: Compiled, call: UserCall, options: TraceOptions) -> Recording:
    """Trace a call that is not made, leaving the function's history as it is."""
    history = compiled.traces.history
    try:
        recording = building.trace(compiled, call, options, copy.deepcopy(history))
    except Unusable:
        recording = building.trace(compiled, call, options._replace(single_use=True), copy.deepcopy(history))
    if recording.refusal is not None and compiled.options.strict:
        raise recording.refusal
    return recording


def explain_call(compiled: Compiled, call: UserCall) -> Report:
    """Return the report on what a call would run."""
    with building.compiling(compiled):
        recording = _trace(compiled, call, TraceOptions())
        progress.report("planning")
        placement = building.placement_of(compiled, recording)
        return explain(name_of(compiled), recording, placement, compiled.function, compiled.traces.retrace_cause)


def profile_call(compiled: Compiled, call: UserCall) -> Profile:
    """Return the time of each kernel that a call would run."""
    options = TraceOptions()
    while True:
        with building.compiling(compiled):
            recording = _trace(compiled, call, options)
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
