"""Comparisons with NumPy that the tests share."""

import copy
import functools
import os
import subprocess
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np

import tracejit
from tests.emulator import install
from tracejit import pipeline, tree
from tracejit.codegen.cpu.shell import Shell
from tracejit.frontend.core.hot_loops import HotLoops
from tracejit.ir.assumptions import assuming
from tracejit.ir.dtypes import is_float, is_half
from tracejit.ir.observers import observing_passes
from tracejit.ir.stages import all_symbols
from tracejit.ir.verify import verify_pass
from tracejit.passes.graph import element_loops
from tracejit.passes.routines import parallel, phases
from tracejit.runtime import disk_cache
from tracejit.runtime.cache_keys import key_of
from tracejit.runtime.cuda import memory
from tracejit.runtime.shells import fetch_shell

ROOT = Path(__file__).parents[1]


def strict(function, device=None):
    return tracejit.compile(function, strict=True, device=device)


def normal(*shape, dtype=np.float64, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


@contextmanager
def interpreting():
    """Functions first called in here run their graphs, as traced, on the NumPy interpreter."""
    with mock.patch.object(pipeline, "build", lambda boundary, *_: pipeline.interpreted(boundary)):
        yield


def unrolling():
    """Return a context, or a decorator, in which no Python loop is rolled, as if its source were missing."""
    return mock.patch.object(HotLoops, "notice", lambda *_, **__: None)


@contextmanager
def spreading():
    """Spread every loop that may be over threads and lanes, however short it is, and cut it into small pieces."""
    with (
        mock.patch.multiple(parallel, _TASK_WORK=1, _WORTHWHILE=1e9, _ORDERED_TERM=0, _BLOCK=40, _SHORT_BLOCK=24),
        mock.patch.multiple(phases, _LAUNCH_WORK=0, _MOST_THREADS=96, _MOST_PARTS=5),
    ):
        yield


def without_routines():
    """Return a context in which even the narrowest loop is a plan of its own."""
    return mock.patch.object(element_loops, "_MOST_NODES", -1)


def optimized(boundary):
    """Return a traced graph, simplified as a whole for the sizes of the traced call."""
    with assuming(all_symbols(boundary)):
        return pipeline.optimize(boundary)


def plan_of(function, *args, device=None):
    """Return the plan of a call, without compiling its kernels."""
    plans, make_plan = [], pipeline.make_plan
    with mock.patch.object(pipeline, "make_plan", lambda *args: plans.append(make_plan(*args)) or plans[-1]):
        strict(function, device).explain(*args)
    return plans[0]


def verifying():
    """Return a context in which the result of every pass is verified."""
    return observing_passes(verify_pass)


def assert_same(actual, expected, exact=False, looseness=1):
    """Structure, types, shapes, dtypes and values. `exact` includes the sign of zero."""
    assert tree.map_leaves(type, actual) == tree.map_leaves(type, expected)
    for got, want in zip(tree.leaves(actual), tree.leaves(expected), strict=True):
        if not isinstance(want, np.ndarray | np.generic | float):
            assert got == want
            continue
        got, want = np.asarray(got), np.asarray(want)
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if not is_float(want.dtype):
            np.testing.assert_array_equal(got, want)
            continue
        # Sums of 16-bit floats are kept in float32, so nothing but the last few roundings is lost.
        tolerance = (2 if is_half(want.dtype) else 16) * float(ml_dtypes.finfo(want.dtype).eps) * looseness
        if is_half(want.dtype):
            got, want = (in_numpy(x.astype, np.float32) for x in (got, want))
        if exact:
            np.testing.assert_array_equal(got, want)
            np.testing.assert_array_equal(np.signbit(got) | np.isnan(want), np.signbit(want) | np.isnan(want))
        else:
            largest = np.abs(want[np.isfinite(want)]).max(initial=0)
            np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance * largest)


def in_numpy(function, *args):
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        return function(*args)


def check(function, *args, compiled=None, reference=None, device=None, **tolerances):
    """The result, and the arguments afterwards, are NumPy's."""
    theirs = copy.deepcopy(args)
    expected = in_numpy(reference or function, *theirs)
    actual = (compiled or strict(function, device))(*args)
    assert_same(actual, expected, **tolerances)
    assert_same(args, theirs, **tolerances)
    return actual


def empty_cache(folder):
    """Make a disk cache that has no kernels, but has their shell, which spares a new process the import of numba."""
    disk_cache.write(folder, key_of(Shell()), fetch_shell(Shell()), "shell")
    return folder


def run_python(code, *arguments, **environment):
    """The output of `code` in a process of its own, which must succeed."""
    variables = os.environ | {"PYTHONPATH": str(ROOT)} | {key: str(value) for key, value in environment.items()}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return result


@functools.cache
def has_real_gpu():
    """Asked of another process, since loading the real driver here would shut the emulator out."""
    probe = "import ctypes, sys; sys.exit(ctypes.CDLL('libcuda.so.1').cuInit(0))"
    return subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode == 0


@functools.cache
def careful_emulator():
    """The emulated device, or None where there is a real GPU."""
    if has_real_gpu():
        return None
    device, allocate, arena_address = install(), memory.Allocation.__init__, memory.arena_address

    # Recycled memory would hide a kernel that reads what this call never wrote.
    def forgetting(allocation, size):
        allocate(allocation, size)
        device.forget(allocation.address, allocation.size)

    def fresh_arena(size):
        device.forget(address := arena_address(size), size)
        return address

    memory.Allocation.__init__, memory.arena_address = forgetting, fresh_arena
    return device
