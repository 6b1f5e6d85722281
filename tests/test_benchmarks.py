"""The GPU benchmark and `make gpu-check`, at sizes that the emulator can run. No figure is looked at."""

import json
import os
import subprocess
import sys
import time

import numpy as np
import pytest

from benchmarks.engines import OURS
from benchmarks.gpu import report
from benchmarks.gpu.timing import checked_outcome
from benchmarks.gpu.worker import GpuWorker, OutOfTime, Server
from benchmarks.gpu.workloads import TINY, WORKLOADS
from benchmarks.timing import Comparison, Measurement
from benchmarks.worker import EngineError
from tests.support import ROOT, interpreting
from tools import gpu_check

# The demo's network is slow to compile, and test_examples.py runs it.
QUICK = [workload for workload in TINY if "demo" not in workload.name]


@pytest.mark.parametrize("workload", QUICK, ids=lambda workload: workload.name)
def test_the_cuda_engine_agrees_with_the_reference(cuda, workload):
    with interpreting():
        expected = workload.program.expected()
    server = Server(OURS, cuda, rotated_bytes=0)
    checked_outcome(server.prepare(workload.program), expected, workload.program)
    assert server.time_calls(0) > 0
    checked_outcome(server.outcome(), expected, workload.program)


def test_the_cuda_device_is_named_and_its_copy_is_timed(cuda):
    server = Server(OURS, cuda)
    assert server.describe()["device"]
    assert server.copy_bandwidth(1024) > 0


@pytest.mark.parametrize("spoil", [lambda x: x * np.nan, lambda x: x + 0.001, lambda x: x[1:]])
def test_a_wrong_state_is_refused(spoil):
    (program,) = [workload.program for workload in TINY if "adam" in workload.name]
    expected = program.expected()
    outcome = {name: value.astype(np.float32) for name, value in expected.items()}
    checked_outcome(outcome, expected, program)
    with pytest.raises(EngineError, match="mean"):
        checked_outcome(outcome | {"mean": spoil(outcome["mean"])}, expected, program)


def test_targets_are_judged_against_the_faster_compiled_mode():
    seconds = {OURS: 2.0, "torch.compile": 3.0, "reduce-overhead": 1.0, "jax.jit": 0.5}
    comparison = Comparison(WORKLOADS[0], {engine: Measurement([each], 0.0) for engine, each in seconds.items()})
    bandwidth = WORKLOADS[0].program.bytes_moved() / 1.8
    assert report.row(comparison, bandwidth).endswith("1.0x missed, 85% met")
    comparison.measurements["reduce-overhead"].failure = "broken"
    assert report.verdicts(comparison, None) == {"1.0x": "met", "85%": "unknown"}


def test_a_worker_that_overruns_is_ended(monkeypatch):
    monkeypatch.setattr(GpuWorker, "command", lambda _: [sys.executable, "-c", "import time; time.sleep(600)"])
    with pytest.raises(OutOfTime):
        GpuWorker(OURS, "cpu", time.monotonic() + 0.5).request("describe")


def test_a_dry_run_skips_missing_peers(tmp_path):
    for peer in "torch", "jax":
        (tmp_path / f"{peer}.py").write_text("raise ModuleNotFoundError('hidden')")
    options = ["--device", "cuda", "--dry-run", "--only", "adam", "--rounds", "1", "--json", tmp_path / "out.json"]
    command, variables = [sys.executable, "-m", "benchmarks", *options], os.environ | {"PYTHONPATH": str(tmp_path)}
    result = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "1 timed, 0 failed" in result.stdout
    assert len(json.loads((tmp_path / "out.json").read_text())["skipped"]) == 4


def test_the_check_stops_at_once_without_a_gpu(tmp_path):
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OUT": str(tmp_path)}
    result = subprocess.run([sys.executable, gpu_check.__file__], env=variables, capture_output=True, text=True)
    assert result.returncode == 1
    assert "cannot use a GPU" in result.stdout
    assert sorted(path.name for path in tmp_path.iterdir()) == ["device.log", "versions.log"]


def test_the_check_tells_success_failure_and_overrun_apart(tmp_path):
    scripts = {"good": "echo fine", "bad": "echo why; exit 3", "slow": "echo waiting; exec sleep 600"}
    results = gpu_check.run({name: ["sh", "-c", script] for name, script in scripts.items()}, tmp_path, 2)
    assert [outcome for outcome, _ in results] == [("passed", "fine"), ("FAILED", "why"), ("TIMED OUT", "waiting")]
    assert gpu_check.combine(results) == ("FAILED", "1 of 3 processes passed; why")
