"""What the tests of the CUDA runtime share."""

import numpy as np
import pytest

from tests.support import assert_same, has_real_gpu, in_numpy, strict
from tracejit import to_device, tree

counts_calls = pytest.mark.skipif(has_real_gpu(), reason="it counts the emulator's calls")
LAUNCHES = ("cuLaunchKernel", "cuGraphLaunch")
WAITS = ("cuStreamSynchronize", "cuCtxSynchronize", "cuEventSynchronize")


def calls_during(emulator, function, *args):
    """The driver calls that `function(*args)` makes, by name."""
    emulator.calls.clear()
    function(*args)
    return emulator.calls.copy()


def total(calls, names):
    return sum(calls[name] for name in names)


def check_on_device(function, *args, compiled=None):
    """With the arguments on the device, the results and the arguments afterwards are NumPy's."""
    placed = to_device(args, "cuda")
    results = (compiled or strict(function))(*placed)
    expected = in_numpy(function, *args)
    assert_same(to_device(results, "cpu"), tree.map_leaves(np.asarray, expected), looseness=8)
    assert_same(to_device(placed, "cpu"), args, looseness=8)
    return results
