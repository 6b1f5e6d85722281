"""Runs a function beside NumPy, and reports which of its loops were rolled."""

import copy
from unittest import mock

from tests.support import assert_same, interpreting, strict
from tracejit.jit import building


def traces_of(function, *calls, is_compiled=False, state=lambda args: args):
    """Check each call's result and its arguments' state against NumPy's, and return the recording of each trace."""
    found, trace, compiled = [], building.trace, strict(function)
    with mock.patch.object(building, "trace", lambda *args: found.append(trace(*args)) or found[-1]):
        for args in calls:
            theirs = copy.deepcopy(args)
            if is_compiled:
                actual = compiled(*args)
            else:
                with interpreting():
                    actual = compiled(*args)
            assert_same(actual, function(*theirs), looseness=8)
            assert_same(state(args), state(theirs), looseness=8)
    return found


def assert_rolled(function, *calls, most_traces=2, **options):
    recordings = traces_of(function, *calls, **options)
    assert recordings[-1].rolled and not recordings[-1].unrolled, recordings[-1].unrolled
    assert len(recordings) <= most_traces


def assert_unrolled(function, *calls, **options):
    assert traces_of(function, *calls, **options)[-1].unrolled
