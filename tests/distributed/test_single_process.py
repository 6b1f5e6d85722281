"""Without other ranks, and what a process makes of a launcher's variables."""

import os
import subprocess
import sys

import numpy as np
import pytest

import tracejit
from tests.distributed.on_each_rank import assorted, everything
from tests.support import ROOT, assert_same, interpreting, normal, run_python, strict
from tracejit import config, distributed, launcher, tree


def test_collectives_are_identities_that_copy():
    given = assorted(0)
    with interpreting():
        for results in (everything(given), strict(everything)(given)):
            assert_same(results, ([given] * 3, given), exact=True)
            assert not any(np.shares_memory(results[1][0][key], x) for key, x in given[0].items())


def test_they_cost_a_program_nothing(device):
    def step(w, x, average):
        w -= 0.5 * average(tracejit.grad(lambda w: average(np.square(w * x).sum()))(w)) / distributed.size()

    w, x, compiled = normal(5), normal(5, seed=1), strict(step, device)
    expected = w - w * x * x
    compiled(w, x, distributed.all_reduce)
    assert_same(w, expected)
    report, plain = compiled.explain(w, x, distributed.all_reduce), compiled.explain(w, x, lambda x: x)
    assert not report.library_steps
    assert len(report.kernels) == len(plain.kernels)


def test_frozen_trees_and_swapped_bytes():
    result = distributed.broadcast([tracejit.freeze({"w": np.ones(2)}), np.arange(2, dtype=">f4")])
    assert_same(tree.leaves(result), [np.ones(2), np.arange(2, dtype=np.float32)])


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda: distributed.all_reduce(1.0, "min"), ValueError, "'sum', 'mean' or 'max', not 'min'"),
        (lambda: distributed.broadcast(1.0, root=1), ValueError, "from 0 to 0, but is 1"),
        (lambda: distributed.broadcast(1.0, root=0.0), TypeError, "integer"),
        (lambda: distributed.all_reduce({"a": [{1}]}), TypeError, r"single_process.py.*tree\['a'\]\[0\] is a set"),
    ],
)
def test_bad_arguments(function, error, message):
    for way in (function, strict(function)):
        with pytest.raises(error, match=message):
            way()


@pytest.mark.parametrize("leaf", [np.ma.array([1.0]), np.array(["a"]), np.array([None]), 2**70])
def test_leaves_that_cannot_be_sent(leaf):
    with pytest.raises((TypeError, OverflowError)):
        distributed.all_reduce(leaf)


def test_mpi_is_neither_needed_nor_started():
    code = """
import sys, tracejit
assert "tracejit.distributed" not in sys.modules and sys.excepthook is sys.__excepthook__
d = tracejit.distributed
print(d.rank(), d.size(), d.all_reduce(2.5, "mean"), d.broadcast([1]), "mpi4py" in sys.modules)"""
    assert run_python(code, PMI_SIZE=1).stdout == "0 1 2.5 [1] False\n"


def test_the_launcher_of_another_library_is_an_error():
    """That mpi4py's library does not know its variables is imitated, by one that finds a single rank."""
    code = """
import sys
from unittest import mock
mpi = sys.modules["mpi4py.MPI"] = mock.Mock(Is_finalized=lambda: False, get_vendor=lambda: ("Other", 1))
mpi.COMM_WORLD.Get_size.return_value = 1
import tracejit
tracejit.distributed.rank()"""
    variables = os.environ | {"PYTHONPATH": str(ROOT), "OMPI_COMM_WORLD_SIZE": "4"}
    result = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True, text=True, timeout=240)
    assert result.returncode == 1
    assert "one of 4 that a launcher started, but mpi4py finds it alone" in result.stderr


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("sys.exit(3)", 3),
        ("with open(sys.executable): sys.exit('message')", 1),
        ("try: sys.exit(3)\nfinally: pass", 3),
        ("try: sys.exit(3)\nexcept ValueError: pass", 3),
        ("try: sys.exit(3)\nexcept SystemExit: pass", 0),
        ("try: sys.exit(3)\nexcept SystemExit: raise SystemExit(0)", 0),
    ],
)
def test_a_rank_knows_its_exit_status(ending, status):
    code = f"""
import atexit, runpy, sys, types
sys.modules["tracejit"] = types.SimpleNamespace(config=types.SimpleNamespace(**runpy.run_path({config.__file__!r})))
launcher = runpy.run_path({launcher.__file__!r})
launcher["become_rank"]()
atexit.register(lambda: print(launcher["failure"]()))
{ending}"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=240)
    assert (result.returncode, result.stdout) == (status, f"{status}\n")
