"""Gathers what the layers of the front end provide, and starts a trace with it."""

from tracejit.frontend.core.interfaces import Semantics
from tracejit.frontend.core.trace import Trace
from tracejit.frontend.core.trace_state import TraceOptions
from tracejit.frontend.effects.clocks import Clocks
from tracejit.frontend.effects.collectives import Collectives
from tracejit.frontend.effects.draws import Draws
from tracejit.frontend.effects.output import Output, text_of
from tracejit.frontend.effects.packed_fields import PackedFields
from tracejit.frontend.numpy_api.methods import ARRAY_METHODS, NUMBER_METHODS
from tracejit.frontend.numpy_api.tables import DERIVATIVES, FUNCTIONS
from tracejit.frontend.recording.opaque.steps import OpaqueSteps
from tracejit.frontend.rolling.noticing import is_in_loop

SEMANTICS = Semantics(FUNCTIONS, DERIVATIVES, ARRAY_METHODS, NUMBER_METHODS, text_of, is_in_loop, OpaqueSteps)
EFFECTS = (Draws, Collectives, Clocks, PackedFields, OpaqueSteps, Output)  # in the order in which their lines run


def new_trace(options: TraceOptions) -> Trace:
    """Return an empty trace."""
    return Trace(SEMANTICS, options, EFFECTS)
