"""Check the CUDA back end on a real GPU in under ten minutes: versions, tests, compute-sanitizer and the benchmark.

It uses this checkout and the packages already installed, and leaves the card's settings alone. Logs go to $OUT, or
to a temporary folder. The exit status is 1 if a stage failed, overran or was cut short. A call for each `--only`
stage gives each the whole time.
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import os
import platform
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
TOTAL_SECONDS = 570
GRACE_SECONDS = 5
# By exit status. The benchmark ends with 3 when its budget does.
STATUSES = {None: "TIMED OUT", 0: "passed", 3: "CUT SHORT"}
# Each process holds a CUDA context, which takes some hundreds of megabytes of the card.
MOST_PROCESSES = 16

PACKAGES = "numpy numba numba-cuda cuda-bindings torch triton cupy-cuda13x jax pytest pytest-xdist".split()
PYTEST_OPTIONS = ["-q", "--tb=short", "-p", "no:cacheprovider"]
CUDA_TESTS = [*PYTEST_OPTIONS, "-m", "gpu", "tests", "--ignore", "tests/emulator"]
# Tests of each kind of kernel, by their file in tests/codegen/cuda. Each file gets a process under each tool.
SANITIZED = {
    "test_kernels.py": "test_programs and float32",
    "test_products.py": "(test_operands_lie_either_way_round and CC) or test_a_prologue_is_applied",
    "test_scatters.py": "test_masks_views_and_several_indices or test_the_gradient_of_an_embedding_repeats",
    "test_scans.py": "test_a_sum_is_one_coalesced_pass",
    "test_sorts.py": "test_selection_keeps_the_order_of_ties or test_sorts_in_place_in_loops",
    "test_chains.py": "test_attention_is_one_kernel or test_the_gradient_of_attention",
}
PROBE = """
import sys, numpy, tracejit
from tracejit.runtime.cuda.driver import gpu
try:
    total = tracejit.compile(lambda x: (x * x).sum(), device="cuda", strict=True)(numpy.arange(4.0))
except tracejit.DeviceError as error:
    sys.exit(str(error))
assert total == 14, total
print(f"{gpu().name}, capability {gpu().target.capability}, driver for CUDA {gpu().call('cuDriverGetVersion')}")
"""


class Outcome(NamedTuple):
    status: str  # "passed", "skipped", "FAILED", "TIMED OUT" or "CUT SHORT"
    detail: str


def last_line(text: str) -> str:
    return (text.strip().splitlines() or ["no output"])[-1].strip("= ")


def stop(processes: list[subprocess.Popen[bytes]]) -> None:
    """An interrupt comes first, because pytest answers it by reporting the failures so far."""
    for number in signal.SIGINT, signal.SIGKILL:
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, number)
        wait(processes, GRACE_SECONDS)


def wait(processes: list[subprocess.Popen[bytes]], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))


def run(commands: dict[str, list[str]], log: Path, seconds: float) -> list[tuple[Outcome, str]]:
    """Run the commands side by side, and return their outcomes and output, all of which goes into `log` too."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    if len(commands) > 1 or "tests" in commands:
        environment |= dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
    processes = []
    with tempfile.TemporaryDirectory() as folder:
        # A lone command writes straight to the log, which then outlives this process being killed.
        files = [log] if len(commands) == 1 else [Path(folder, name) for name in commands]
        try:
            for file, command in zip(files, commands.values()):
                with file.open("wb") as out:
                    processes.append(
                        subprocess.Popen(command, cwd=ROOT, env=environment, stdout=out, stderr=out, process_group=0)
                    )
            wait(processes, seconds)
            codes = [process.poll() for process in processes]
        finally:
            stop([process for process in processes if process.poll() is None])
        texts = [file.read_text(errors="replace") for file in files]
    if len(commands) > 1:
        log.write_text("".join(f"== {name}\n{text}\n" for name, text in zip(commands, texts)))
    return [(Outcome(STATUSES.get(code, "FAILED"), last_line(text)), text) for code, text in zip(codes, texts)]


def combine(results: list[tuple[Outcome, str]]) -> Outcome:
    bad = [(outcome, text) for outcome, text in results if outcome.status != "passed"]
    if bad:
        print("\n".join(line[:200] for line in bad[0][1].splitlines()[-20:]))
    outcome, _ = (bad or results)[0]
    if len(results) == 1:
        return outcome
    tally = f"{len(results) - len(bad)} of {len(results)} processes passed"
    return Outcome(outcome.status, f"{tally}; {outcome.detail}" if bad else tally)


def check_device(logs: Path, seconds: float) -> Outcome:
    versions = [f"python {platform.python_version()}"]
    for name in PACKAGES:
        try:
            versions.append(f"{name} {importlib.metadata.version(name)}")
        except importlib.metadata.PackageNotFoundError:
            versions.append(f"{name} absent")
    print(", ".join(versions))
    (logs / "versions.log").write_text("\n".join(versions) + "\n")
    ((outcome, _),) = run({"device": [sys.executable, "-c", PROBE]}, logs / "device.log", seconds)
    if outcome.detail.startswith("ModuleNotFoundError"):
        advice = "Choose a Python that has tracejit's packages: make gpu-check PYTHON=.venv/bin/python"
        return Outcome(outcome.status, f"{outcome.detail} in {sys.executable}. {advice}")
    return outcome


def check_tests(logs: Path, seconds: float) -> Outcome:
    if not importlib.util.find_spec("pytest"):
        return Outcome("FAILED", f"pytest is not installed for {sys.executable}, so no test was run")
    count = min(MOST_PROCESSES, len(os.sched_getaffinity(0)))
    if importlib.util.find_spec("xdist"):
        commands = {"tests": [sys.executable, "-m", "pytest", *CUDA_TESTS, "-n", str(count), "--dist", "worksteal"]}
    else:
        commands = {f"tests-{n}": [sys.executable, __file__, "--shard", str(n), str(count)] for n in range(count)}
    return combine(run(commands, logs / "tests.log", seconds))


def run_shard(position: int, count: int) -> int:
    import pytest

    class Shard:
        @pytest.hookimpl(trylast=True)  # after -m has made its choice
        def pytest_collection_modifyitems(self, items: list[Any]) -> None:
            items[:] = items[position::count]

    return pytest.main(CUDA_TESTS, plugins=[Shard()])


def check_sanitizer(logs: Path, seconds: float) -> Outcome:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    if not sanitizer or not importlib.util.find_spec("pytest"):
        return Outcome("skipped", f"{'pytest' if sanitizer else 'compute-sanitizer'} is not installed")
    commands = {}
    for tool in "memcheck", "racecheck":
        prefix = [sanitizer, "--tool", tool, "--error-exitcode", "1", "--target-processes", "application-only"]
        if tool == "memcheck":
            # The runtime checks every call itself, and the bindings ask for entry points that a driver may lack.
            prefix += ["--report-api-errors", "no"]
        for name, chosen in SANITIZED.items():
            tests = [*PYTEST_OPTIONS, f"tests/codegen/cuda/{name}", "-k", chosen]
            commands[f"{tool}-{name}"] = [*prefix, sys.executable, "-m", "pytest", *tests]
    results = run(commands, logs / "sanitizer.log", seconds)
    if all("Device not supported" in text for _, text in results):
        return Outcome("skipped", "compute-sanitizer does not support this device")
    return combine(results)


def check_benchmark(logs: Path, seconds: float, chosen: Sequence[str] = ()) -> Outcome:
    # The benchmark keeps to a budget of its own, so that it has time to say what it left out.
    options = ["--device", "cuda", "--budget", f"{max(1, seconds - 10):.0f}", "--json", str(logs / "benchmark.json")]
    command = [sys.executable, "-m", "benchmarks", *options, *chosen]
    ((outcome, text),) = run({"benchmark": command}, logs / "benchmark.log", seconds)
    print("\n".join(line[:200] for line in text[max(0, text.rfind("The run took")) :].splitlines()[-70:]))
    return outcome


# Each stage and its limit in seconds. The benchmark gets whatever the others leave.
STAGES: dict[str, tuple[Callable[..., Outcome], float]] = {
    "device": (check_device, 40),
    "tests": (check_tests, 220),
    "sanitizer": (check_sanitizer, 60),
    "benchmark": (check_benchmark, TOTAL_SECONDS),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=list(STAGES), help="a stage to run; may be repeated")
    parser.add_argument("--benchmark", default="", metavar="OPTIONS", help='as in --benchmark="--only memory loops"')
    parser.add_argument("--shard", type=int, nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.shard:
        return run_shard(*options.shard)

    deadline = time.monotonic() + TOTAL_SECONDS
    logs = Path(os.environ.get("OUT") or tempfile.mkdtemp(prefix="tracejit-gpu-check-")).resolve()
    logs.mkdir(parents=True, exist_ok=True)
    rows, failed = [], False
    for name, (check, limit) in STAGES.items():
        if name != "device" and name not in (options.only or STAGES):
            continue
        print(f"== {name}", flush=True)
        start = time.monotonic()
        if name == "benchmark":
            check = partial(check, chosen=shlex.split(options.benchmark))
        outcome = check(logs, deadline - start if options.only == [name] else min(limit, deadline - start))
        rows.append(f"{name:11}{outcome.status:11}{time.monotonic() - start:4.0f} s  {outcome.detail}")
        failed |= outcome.status not in ("passed", "skipped")
        # The tests would fall back on the emulator, and pass without having met a GPU.
        if name == "device" and failed:
            rows.append("tracejit cannot use a GPU here, so nothing else was run.")
            break
    print("", *rows, f"Logs are in {logs}", sep="\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
