"""Real MPI ranks on this machine."""

import os
import re
import select
import subprocess
import sys

import pytest

from tests.distributed.launching import launch
from tests.distributed.on_each_rank import CHECKS
from tests.support import ROOT

ON_EACH_RANK = "-m", "tests.distributed.on_each_rank"


@pytest.fixture(scope="module")
def two_ranks():
    return launch(*ON_EACH_RANK, *CHECKS)


@pytest.mark.parametrize("name", [pytest.param(n, marks=pytest.mark.gpu) if "device" in n else n for n in CHECKS])
def test_on_two_ranks(two_ranks, name):
    assert all(f"{name} passed on {rank}\n" in two_ranks.stdout for rank in (0, 1)), two_ranks.stderr


def test_a_job_that_succeeds_ends_quietly(two_ranks):
    assert (two_ranks.returncode, two_ranks.stderr) == (0, "")


def test_on_three_ranks():
    names = (
        "trees_of_every_dtype",
        "derivatives",
        "ranks_that_disagree_all_get_an_error",
        "one_rank_alone_falls_back_or_splits",
    )
    result = launch(*ON_EACH_RANK, *names, ranks=3)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("passed") == 3 * len(names)


FAILING = """
import os, signal, sys, time
import numpy as np
import tracejit
{first}
if os.environ["PMI_RANK"] == "1":
    {failure}
{others}
print("survived")
"""
LATER = "tracejit.distributed.all_reduce(1)"
IMPORTED = "from tracejit import distributed"
BAD_INDEX = "step = tracejit.compile(lambda x, i: tracejit.distributed.all_reduce(x[i]), strict=True)"
OWN_MPI = "from mpi4py import MPI"
FAILURES = {
    "exception": (LATER, "raise KeyError('on purpose')", LATER, 1, "KeyError: 'on purpose'"),
    "exception before MPI": ("", "raise KeyError('on purpose')", LATER, 1, "KeyError: 'on purpose'"),
    "bad index in a step": (
        BAD_INDEX,
        "step(np.ones(3), np.array([7]))",
        "step(np.ones(3), np.array([0]))",
        1,
        "IndexError.*index 7",
    ),
    "status, while the others work": (LATER, "sys.exit(3)", "time.sleep(1000)", 3, ""),
    "message before MPI": ("", "sys.exit('no data')", LATER, 1, "no data"),
    "status, while the others use MPI": (OWN_MPI, "sys.exit(3)", "MPI.COMM_WORLD.Barrier()", 3, ""),
    "clean exit": (LATER, "sys.exit()", LATER, 1, "rank 0 waits in all_reduce.* for rank 1, which has exited"),
    "exit before MPI": (IMPORTED, "raise SystemExit", LATER, 1, "rank 1, which has exited"),
    "exit before the import": ("", "raise SystemExit('no data')", LATER, 1, "(?s)no data.*rank 1, which has exited"),
    "exit before an alias is used": ("", "sys.exit()", "import tracejit as t; t.distributed.broadcast(1)", 1, "exited"),
    "the builtin exit": (LATER, "exit(4)", "time.sleep(1000)", 4, ""),
    "early finalisation": (f"{OWN_MPI}; {LATER}", "MPI.Finalize(); sys.exit()", LATER, 1, "rank 1, which has exited"),
    "interrupted wait": (
        f"{LATER}; signal.signal(signal.SIGALRM, signal.default_int_handler)",
        f"signal.setitimer(signal.ITIMER_REAL, 0.1); {LATER}",
        "time.sleep(1000)",
        130,
        "KeyboardInterrupt",
    ),
    "no mpi4py": ("sys.modules['mpi4py'] = None", "pass", LATER, 1, "one of 2 .* mpi4py cannot be used.*`mpi` extra"),
}


@pytest.mark.parametrize("name", FAILURES)
def test_a_failing_rank_ends_the_job_with_its_error(name):
    first, failure, others, status, message = FAILURES[name]
    result = launch("-c", FAILING.format(first=first, failure=failure, others=others))
    assert result.returncode == status, result.stderr
    assert re.search(message, result.stderr)
    assert "survived" not in result.stdout


def test_ranks_that_never_use_mpi_do_not_start_it():
    code = "import atexit, sys; atexit.register(lambda: print('mpi4py' in sys.modules, end='')); import tracejit"
    code += "; lambda torch: torch.distributed"
    result = launch("-c", code)
    assert (result.returncode, result.stdout) == (0, "FalseFalse")


def test_ranks_share_the_cores():
    code = "from tracejit import config; print(f'{config.thread_count()} ', end='')"
    result = launch("-c", code, TRACEJIT_NUM_THREADS="")
    assert result.stdout.split() == [str(max(len(os.sched_getaffinity(0)) // 2, 1))] * 2


def test_the_demo_trains_on_two_ranks_and_prints_once():
    result = launch("examples/train_mnist.py", "--epochs", "1", "--device", "cpu")
    assert result.returncode == 0, result.stderr
    (accuracy,) = re.findall(r"Held-out accuracy: ([\d.]+)%", result.stdout)
    assert float(accuracy) >= 92
    assert result.stdout.count("Device: cpu, on each of 2 ranks") == result.stdout.count("1 library step") == 1
    assert result.stderr.count(" 0/100 ") == 1


def test_a_failing_rank_stays_until_its_error_has_been_read():
    code = "import os, atexit; atexit.register(os.write, 1, b'aborting'); import tracejit; os.write(1, b'.'); 1 / 0"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-c", code], env=os.environ | {"PMI_SIZE": "2"}, cwd=ROOT, **pipes) as rank:
        assert rank.stdout.read(1) == b"."
        assert not select.select([rank.stdout], [], [], 0.5)[0]
        output, error = rank.communicate()
    assert output == b"aborting" and b"ZeroDivisionError" in error
