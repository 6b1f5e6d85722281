"""The benchmarks on the CPU, at tiny sizes and without the compiled peers. No time is looked at."""

import os
import platform
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

import tracejit
from benchmarks import ceilings, length, memory, results, tables, whole_programs, worker, workloads
from benchmarks import report as cpu_report
from benchmarks.__main__ import main
from benchmarks.checkpointing import ResidualGradient
from benchmarks.engines import KEEP_FREED_MEMORY, OURS
from benchmarks.fusion import Adam, Rrelu, Stencil, Tiny
from benchmarks.networks import Network
from benchmarks.programs import named, to_float64
from benchmarks.timing import Comparison, compare, largest_error
from benchmarks.training import Mlp
from benchmarks.transformers import Transformer
from benchmarks.transforms import Transformed
from benchmarks.whole_programs import WholeProgram
from benchmarks.worker import EngineError
from tests.support import ROOT, interpreting

# The reference of a network or of a transform needs PyTorch, and test_science.py runs the whole programs.
APART = Network | Transformed | Transformer | ResidualGradient | WholeProgram
PLAIN = [each for each in workloads.SMALL if not isinstance(each.program, APART)]
linux_only = pytest.mark.skipif(not memory.STATUS.exists(), reason="resident memory is read from /proc")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """A server points this variable at its folder, and the fixture puts it back."""
    monkeypatch.setenv("TRACEJIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(worker, "settle", lambda: None)
    return tmp_path


def without_peers(folder, *options):
    for peer in "torch", "jax", "onnxruntime", "openvino":
        (folder / f"{peer}.py").write_text("raise ModuleNotFoundError('hidden')")
    command = [sys.executable, "-m", "benchmarks", "--rounds", "1", "--json", folder / "out.json", *options]
    variables = os.environ | {"PYTHONPATH": str(folder)}
    return subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)


@pytest.mark.parametrize("workload", PLAIN, ids=lambda workload: workload.name)
def test_tracejit_and_numpy_agree_with_the_reference_before_and_after_timing(workload, cache):
    program, reference = workload.program, workload.program.reference().outcome
    for engine in {OURS, "numpy"} & {OURS, *program.peers}:
        server = worker.Server(engine, 1)
        largest_error(server.prepare(program, cache)[1], reference, program)
        assert server.time_calls(1e-3) > 0
        largest_error(server.finish(), reference, program)


@pytest.mark.parametrize("program", [Adam(9, 9), Mlp(5)], ids=repr)
def test_a_turn_of_one_call_is_checked_without_another(program, cache):
    server, reference = worker.Server("numpy", 1), program.reference().outcome
    server.prepare(program, cache)
    server.time_calls(0)
    server.prepared = server.prepared._replace(call=None)
    largest_error(server.finish(), reference, program)


def test_the_transforms_agree_with_themselves_in_float64():
    """Their own reference needs PyTorch."""
    for program in [each.program for each in workloads.SMALL if each.suite == "transforms"]:
        with interpreting():
            function = tracejit.compile(program.in_tracejit(), strict=True)
            narrow, wide = (function(None, *map(cast, program.inputs())) for cast in (np.asarray, to_float64))
        assert 0 < largest_error(named(narrow), named(wide), program) < 1e-5


def test_a_network_is_stored_once_and_runs_from_its_file(cache):
    (unstored,) = [workload.program for workload in workloads.SMALL if "autoencoder" in workload.name]
    program = unstored.stored(cache)
    written = program.file.stat().st_mtime_ns
    assert unstored.stored(cache).file.stat().st_mtime_ns == written
    state, inputs = program.state(), program.inputs()
    with interpreting():
        losses = [program.in_tracejit()(state, *inputs) for _ in range(2)]
    assert losses[1] < losses[0]
    assert all(not np.array_equal(state[name], value) for name, value in program.state().items())


@pytest.mark.parametrize(
    ("program", "name", "spoil"),
    [
        (Tiny(8), "result", lambda x: x * np.float32("nan")),
        (Tiny(8), "result", lambda x: x[1:]),
        (Stencil(9, 9), "result", lambda x: x.astype(np.float32).astype(np.float64)),
        (Adam(9, 9), "parameters", lambda _: Adam(9, 9).state()["parameters"]),
        (Rrelu(67, 101), "result", lambda y: np.where(y < 0, 0.23 * Rrelu(67, 101).inputs()[0], y)),
        (Mlp(5), "velocity.weights1", lambda x: 1.1 * x),
        (Mlp(5), "weights2", lambda _: Mlp(5).state()["weights2"]),
    ],
    ids=["nan", "shape", "precision", "no update", "one slope", "gradient", "no descent"],
)
def test_a_wrong_outcome_is_refused(program, name, spoil):
    state, reference = program.state(), program.reference().outcome
    outcome = {"result": program.apply(np, state, *program.inputs())} | state
    largest_error(program.observed(outcome), reference, program)
    with pytest.raises(EngineError, match="wrong result"):
        largest_error(program.observed(outcome | {name: spoil(outcome[name])}), reference, program)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("heat", lambda arguments: arguments[0].__imul__(1 + 1e-8)),
        ("ising", lambda arguments: arguments[0][0, :1].__imul__(-1)),
        ("ising", lambda arguments: arguments[1].random()),
        ("network-epoch", lambda arguments: arguments[0].layers[0].velocity.fill(0)),
        ("network-epoch", lambda arguments: delattr(arguments[0].layers[1], "active")),
    ],
    ids=["argument", "one integer", "generator", "attribute", "no attribute"],
)
def test_whatever_a_whole_program_leaves_behind_is_checked(name, spoil):
    program = WholeProgram(name, small=True)
    arguments, reference = program.inputs(), program.reference().outcome
    result = program.application.function(*arguments)
    assert largest_error(whole_programs.outcome(result, arguments), reference, program) == 0
    spoil(arguments)
    with pytest.raises(EngineError, match="wrong result"):
        largest_error(whole_programs.outcome(result, arguments), reference, program)


def test_whole_programs_are_compared_with_each_peer(tmp_path):
    run = without_peers(tmp_path, "--small", "--only", "gray-scott", "--seconds", "1e-3", "--extras")
    assert run.returncode == 0, run.stdout + run.stderr
    saved = results.Results.read(tmp_path / "out.json")
    (row,) = saved.workloads
    seconds = {engine: each["seconds"] for engine, each in row["engines"].items()}
    assert row["ratios"] == {peer: seconds[peer] / seconds[OURS] for peer in ("numpy", "numba.njit")}
    assert f"against numba.njit: geometric mean {row['ratios']['numba.njit']:.2f}x" in run.stdout
    assert run.stdout == cpu_report.whole(saved) + "\n"


def test_the_first_call_of_a_long_program_is_timed_and_its_kernels_are_counted():
    assert all(figure > 0 for figure in length.first_call("heat", 300))


class Scripted:
    """A worker whose calls take `seconds`, and whose last result is off by `drift`."""

    def __init__(self, engine, seconds, drift=0):
        self.engine, self.threads, result = engine, 1, np.ones(1, np.float32)
        first, last = {"result": result}, {"result": result + drift}
        self.replies = {"load": None, "first_call": (1, first), "time_calls": seconds, "finish": last}

    def request(self, method, *_):
        return self.replies[method]


@pytest.mark.parametrize(("unit", "slowest_turns"), [(2**-6, 2), (1, 1)], ids=["short calls", "long calls"])
def test_the_ratio_is_to_the_fastest_peer_that_stayed_right(unit, slowest_turns, tmp_path):
    team = [Scripted(OURS, 8 * unit), Scripted("numpy", 9 * unit), Scripted("torch", 2 * unit)]
    team.append(Scripted("jax.jit", unit, drift=0.1))
    measurements = compare(Tiny(1), {"result": np.ones(1)}, {each.engine: each for each in team}, tmp_path, 4, 0)
    comparison = Comparison(PLAIN[0], measurements)
    assert (comparison.fastest_peer, comparison.ratio) == ("torch", 0.25)
    assert "wrong result" in measurements["jax.jit"].failure
    assert [len(each.round_seconds) for each in measurements.values()] == [4, slowest_turns, 4, 4]


def test_a_warm_start_that_compiles_is_refused(tmp_path):
    with closing(worker.Worker(OURS, 1)) as cold, pytest.raises(EngineError, match="should have found in the cache"):
        cold.request("warm_start", Tiny(8), tmp_path)


@linux_only
def test_the_peak_sees_memory_that_was_freed_and_can_be_reset():
    before = memory.reset_peak()
    np.ones(128 << 20, np.uint8)
    assert memory.peak_bytes() - before > 100 << 20
    before = memory.reset_peak()
    assert memory.peak_bytes() - before < 28 << 20


FAULTS_OF_A_SECOND_BLOCK = """
import resource, threading

def touch():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    b"x" * (80 << 20)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

threading.Thread(target=lambda: print([touch(), touch()][1])).start()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the settings are glibc's")
def test_a_timed_engine_keeps_a_large_block_that_another_thread_freed():
    def faults(variables):
        return int(
            subprocess.check_output([sys.executable, "-c", FAULTS_OF_A_SECOND_BLOCK], env=os.environ | variables)
        )

    assert faults(KEEP_FREED_MEMORY) < 10 < faults(KEEP_FREED_MEMORY | {"MALLOC_ARENA_MAX": "8"})


def test_a_copy_too_small_to_time_has_no_bandwidth():
    assert ceilings.copy_bandwidth(1 << 10, 2, 1e-3) is None
    assert ceilings.copy_bandwidth(1 << 20, 2, 1e-3) > 0


@linux_only
def test_a_run_measures_everything_and_marks_missing_peers(tmp_path):
    extras = ["--extras", "warm", "memory", "scaling", "growth"]
    chosen = ["--small", "--only", "tiny", "train-mlp"]
    run = without_peers(tmp_path, *chosen, "--seconds", "1e-3", "--threads", "2", *extras)
    assert run.returncode == 0, run.stdout + run.stderr
    saved = results.Results.read(tmp_path / "out.json")
    assert set(saved.runs[0]["skipped"]) == {"torch", "torch.compile", "jax.jit", "onnxruntime", "openvino"}
    tiny, mlp = saved.workloads
    for row in tiny, mlp:
        assert row["ratio"] == row["engines"]["numpy"]["seconds"] / row["engines"][OURS]["seconds"]
        assert row["engines"][OURS]["first_seconds"] and row["warm_start"]["seconds"]
    assert mlp["peak_bytes"][OURS] and mlp["one_thread"]["seconds"] and mlp["peak_share"]
    assert len(saved.growth["shapes"]["resident_bytes"]) > 1
    assert run.stdout.count("x*") == 2
    assert run.stdout == cpu_report.whole(saved) + "\n"


def test_a_workload_without_a_reference_fails_and_the_run_goes_on(tmp_path):
    run = without_peers(tmp_path, "--small", "--quick", "--only", "autoencoder", "tiny", "--seconds", "1e-3")
    assert run.returncode == 1
    assert [list(row["failures"]) for row in results.Results.read(tmp_path / "out.json").workloads] == [
        [],
        ["reference"],
    ]


def saved_run(file, ratios, threads=2):
    rows = [{"name": name, "suite": "fusion", "run": file.stem, "ratio": ratio} for name, ratio in ratios.items()]
    results.Results([{"started": file.stem, "processor": "some", "threads": threads}], rows).save(file)
    return file


def test_merging_keeps_each_workloads_latest_row_in_the_tables_order(tmp_path):
    first, second = (workload.name for workload in workloads.WORKLOADS[:2])
    old, new = saved_run(tmp_path / "old", {second: 8}), saved_run(tmp_path / "new", {first: 2})
    merged = results.merge([saved_run(tmp_path / "oldest", {second: 1}), old, new])
    assert [(row["name"], row["run"]) for row in merged.workloads] == [(first, "new"), (second, "old")]
    assert [run["started"] for run in merged.runs] == ["old", "new"]
    assert results.mean_ratio(merged.workloads) == pytest.approx(4)
    with pytest.raises(ValueError, match="--threads 1"):
        results.merge([old, saved_run(tmp_path / "serial", {first: 2}, threads=1)])


def test_workloads_are_chosen_by_suite_or_by_part_of_a_name(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", "benchmarks --list --only resnet50 matmul-1024 --skip training n8".split())
    assert main() == 0
    assert capsys.readouterr().out.split() == ["matmul", "matmul-1024x1024x1024", "inference", "resnet50-224-n1"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--only nothing", "matches nothing"),
        ("--only gelu --skip fusion", "leaves no workload"),
        ("--seconds 0", "positive number"),
        ("--chart chart.gif", "end in .svg or .png"),
        ("--merge README.md", "cannot be read"),
        ("--streams --generic", "does not go with"),
        ("--streams --merge benchmarks/recorded/suites.json", "measured with it"),
        ("--analyses --engines torch", "does not go with"),
        ("--dry-run", "needs --device cuda"),
        ("--engines reduce-overhead", "choose from"),
        ("--device cuda --engines numpy", "choose from"),
        ("--device cuda --merge benchmarks/recorded/suites.json", "only runs of --device cuda"),
        ("--device cuda --quick", "needs --device cpu"),
    ],
)
def test_a_mistaken_option_is_explained(options, message, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["benchmarks", *options.split()])
    with pytest.raises(SystemExit):
        main()
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda page: page.name)
def test_the_manual_shows_the_recorded_measurements(page):
    text = page.read_text()
    assert tables.MARKED.search(text)
    assert text == tables.filled(text, tables.tables()), "run `python -m benchmarks.tables`"
