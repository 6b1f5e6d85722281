"""The GPU benchmark and `make gpu-check`, at tiny sizes and without the peers. No time is looked at."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

from benchmarks import tables
from benchmarks.engines import OURS
from benchmarks.gpu import report
from benchmarks.gpu import results as gpu
from benchmarks.gpu.worker import GpuWorker, Server
from benchmarks.gpu.workloads import TINY
from benchmarks.results import Results
from benchmarks.timing import largest_error
from benchmarks.worker import EngineError
from tests.support import ROOT, interpreting
from tools import gpu_check

# One of each kind. The networks are slow to compile, and the examples' tests run them.
KINDS = {
    (type(each.program), getattr(each.program, "gradient", None)): each
    for each in TINY
    if not each.name.startswith(("demo", "resnet"))
}


@pytest.mark.parametrize("workload", KINDS.values(), ids=lambda workload: workload.name)
def test_tracejit_agrees_with_the_reference(cuda, workload):
    with interpreting():
        expected = workload.program.expected()
    server = Server(OURS, cuda, rotated_bytes=0)
    server.load(OURS, workload.program)
    server.warm_up()
    largest_error(server.outcome(), expected, workload.program)


def test_the_device_is_named_and_timed_and_profiled(cuda):
    server = Server(OURS, cuda, rotated_bytes=0)
    assert server.describe()[0]
    assert server.copy_bandwidth(1024) > 0
    server.load(OURS, next(each.program for each in TINY if "gelu" in each.name))
    server.warm_up()
    assert server.becomes_quiet() in (True, False)
    assert min(server.time_calls(0, 1)) > 0
    assert "1 kernel" in server.profile()
    server.release()


@pytest.mark.parametrize("spoil", [lambda x: x * np.nan, lambda x: x + 0.001, lambda x: x[1:]])
def test_a_wrong_state_is_refused(spoil):
    (program,) = [workload.program for workload in TINY if "adam" in workload.name]
    expected = program.expected()
    outcome = {name: value.astype(np.float32) for name, value in expected.items()}
    largest_error(outcome, expected, program)
    with pytest.raises(EngineError, match="mean"):
        largest_error(outcome | {"mean": spoil(outcome["mean"])}, expected, program)


def measured(started, seconds, device="H100"):
    """A run of one workload that moves 1.8 bytes, where a copy moves one a second. A string stands for a failure."""
    run = {"started": started, "device": device, "copy_bandwidth": 1, "versions": {}, "skipped": {}}
    run |= dict.fromkeys(["processor", "python", "command"], "some")
    engines = {
        engine: {"run": started}
        | ({"failure": each} if type(each) is str else {"failure": None, "round_seconds": [each]})
        for engine, each in seconds.items()
    }
    row = {"name": "map", "suite": "memory", "bytes_moved": 1.8, "operation_count": None, "engines": engines}
    return Results([run], [row])


@pytest.mark.parametrize(
    ("eager", "verdict", "status"),
    [(1, "missed", 0), (4, "met", 0), ("broken", "unknown", 0), (gpu.UNFINISHED, "unknown", 3)],
)
def test_targets_are_judged_against_the_fastest_mode_of_pytorch(eager, verdict, status):
    results = measured("today", {OURS: 2, "torch": eager, "torch.compile": 3, "jax.jit": 0.5})
    assert f"0.9x {verdict}, 85% met" in report.whole(results)
    assert f"1.2x {verdict}" in report.closing(results)
    assert gpu.exit_status(results) == status


def test_merging_keeps_each_engines_latest_finished_figures(tmp_path):
    old, new, other = files = [tmp_path / name for name in ("old", "new", "other")]
    measured("old", {OURS: 8, "torch": 3}).save(old)
    measured("new", {OURS: 2, "torch": gpu.UNFINISHED}).save(new)
    measured("other", {OURS: 1}, device="H200").save(other)
    merged = gpu.merge([old, new])
    assert "| map | 2,000,000 | 3,000,000 | 1.50 | 90% of a copy |" in tables.gpu_timings(merged)
    assert "H100" in tables.gpu_machine(merged)
    with pytest.raises(ValueError, match="H100; H200"):
        gpu.merge(files)


def test_a_worker_that_overruns_is_ended(monkeypatch):
    monkeypatch.setattr(GpuWorker, "command", lambda _: ["sleep", "600"])
    worker = GpuWorker(OURS, "cpu", 1)
    with pytest.raises(EngineError, match="did not end within"):
        worker.request_within(0.1, "describe")
    assert not worker.is_running


def dry_run(folder, torch_source, *options):
    """Run the benchmark on one workload with a stand-in for PyTorch, and return the process and the saved row."""
    (folder / "torch.py").write_text(torch_source)
    command = [sys.executable, "-m", "benchmarks", "--device", "cuda", "--dry-run", "--only", "adam", "--rounds", "1"]
    command += ["--json", folder / "out.json", *options]
    variables = os.environ | {"PYTHONPATH": str(folder)}
    process = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    return process, Results.read(folder / "out.json").workloads[0]


def test_a_dry_run_skips_missing_peers(tmp_path):
    process, row = dry_run(tmp_path, "raise ModuleNotFoundError('hidden')", "--profile")
    assert process.returncode == 0, process.stderr
    assert "1 timed, 0 failed" in process.stdout and "skipping PyTorch" in process.stdout
    assert [each["failure"] for each in row["engines"].values()] == [None, *[gpu.MISSING] * 3]
    assert row["engines"][OURS]["first_seconds"] > 0 and "kernel" in row["engines"][OURS]["profile"]


def test_a_run_that_its_budget_cuts_short_says_so(tmp_path):
    process, row = dry_run(tmp_path, "import time; time.sleep(600)", "--budget", "0.2", "--engines", "torch")
    assert gpu_check.STATUSES[process.returncode] == "CUT SHORT", process.stderr
    assert "CUT SHORT. Run the rest with --only adam" in process.stdout
    assert row["engines"]["torch"]["failure"] == gpu.UNFINISHED


@pytest.mark.parametrize("file", gpu_check.SANITIZED)
def test_the_tests_that_are_sanitized_exist(file):
    source = (ROOT / "tests/codegen/cuda" / file).read_text()
    assert not [name for name in re.findall(r"test_\w+", gpu_check.SANITIZED[file]) if f"def {name}" not in source]


def test_the_check_stops_at_once_without_a_gpu(tmp_path):
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OUT": str(tmp_path)}
    result = subprocess.run([sys.executable, gpu_check.__file__], env=variables, capture_output=True, text=True)
    assert result.returncode == 1
    assert "cannot use a GPU" in result.stdout
    assert sorted(path.name for path in tmp_path.iterdir()) == ["device.log", "versions.log"]


def test_the_check_tells_success_failure_and_overrun_apart_in_one_log(tmp_path):
    scripts = {"good": "echo fine", "bad": "echo why; exit 1", "slow": "echo waiting; exec sleep 600"}
    results = gpu_check.run({name: ["sh", "-c", script] for name, script in scripts.items()}, tmp_path / "log", 2)
    assert [outcome for outcome, _ in results] == [("passed", "fine"), ("FAILED", "why"), ("TIMED OUT", "waiting")]
    assert gpu_check.combine(results) == ("FAILED", "1 of 3 processes passed; why")
    (log,) = tmp_path.iterdir()
    assert log.read_text().split() == "== good fine == bad why == slow waiting".split()
