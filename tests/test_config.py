"""The default number of threads, and what else the package makes of its environment."""

import os
import subprocess
import sys

import loky.backend.context
import pytest

from tests.support import ROOT
from tracejit import config


@pytest.mark.parametrize(
    ("variables", "own", "launchers", "quota", "threads"),
    [
        ({}, 8, 16, None, 8),
        ({}, 16, 16, 2, 2),
        ({}, 16, 16, 2.5, 3),
        ({}, 16, 16, 0.1, 1),
        ({}, 4, 16, 8, 4),
        ({"TRACEJIT_NUM_THREADS": "6"}, 16, 16, 2, 6),
        ({"MPI_LOCALNRANKS": "2"}, 8, 8, None, 4),
        ({"MPI_LOCALNRANKS": "2"}, 4, 8, None, 4),  # bound to its half
        ({"MPI_LOCALNRANKS": "2"}, 16, 16, 6, 3),  # the ranks share the quota
        ({"MPI_LOCALNRANKS": "2"}, 8, 16, 4, 2),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, 1, 8, None, 1),  # bound to a core
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "4", "SLURM_STEP_TASKS_PER_NODE": "1"}, 8, 16, None, 4),  # two to a socket
        ({"SLURM_STEP_TASKS_PER_NODE": "3(x2),1"}, 2, 2, None, 1),
    ],
)
def test_threads_respect_affinity_quota_and_other_ranks(
    monkeypatch, tmp_path, variables, own, launchers, quota, threads
):
    limit, exists = tmp_path / "cpu.max", os.path.exists
    limit.write_text(f"{int(quota * 100_000) if quota else 'max'} 100000\n")
    monkeypatch.setattr(os.path, "exists", lambda path: path == "/sys/fs/cgroup/cpu.max" or exists(path))
    monkeypatch.setattr(loky.backend.context, "open", lambda path: limit.open(), raising=False)
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(launchers if process else own)))
    monkeypatch.setattr(config, "_launcher_process", lambda: 7)
    assert config.thread_count() == threads


def test_threads_can_be_counted_after_the_main_thread_has_ended():
    code = "import atexit, tracejit; atexit.register(lambda: print(tracejit.config.thread_count()))"
    variables = {"PYTHONPATH": str(ROOT)}
    assert int(subprocess.check_output([sys.executable, "-c", code], env=variables)) >= 1


def test_ranks_start_compiling_at_different_kernels(monkeypatch):
    assert config.staggered("abcdef") == list("abcdef")
    monkeypatch.setattr(os, "environ", {"MPI_LOCALNRANKS": "3", "MPI_LOCALRANKID": "1"})
    assert config.staggered("abcdef") == list("cdefab")
