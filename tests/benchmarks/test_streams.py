"""The streams and the comparison of generic kernels, at tiny sizes. No time is looked at."""

import subprocess
import sys

import numpy as np
import pytest

from benchmarks import generic, results, workloads
from benchmarks.engines import OURS
from benchmarks.networks import Network
from benchmarks.streams import report
from benchmarks.streams.functions import CASES, ColdCalls, Lookup, ManyShapes
from benchmarks.streams.language import Embedding
from benchmarks.streams.learning import RaggedTraining
from benchmarks.streams.run import largest_error
from benchmarks.streams.stream import Meter
from benchmarks.worker import EngineError
from tests.support import ROOT, interpreting

STREAMS = [*(ColdCalls(name, 2) for name in CASES), ManyShapes(1, 2, True), Lookup(1, True), RaggedTraining(1, 9, 4)]


@pytest.mark.parametrize("stream", STREAMS, ids=repr)
def test_a_stream_gives_numpys_results_and_a_wrong_one_is_refused(stream):
    ours, theirs = Meter(OURS, 1), Meter("numpy", 1)
    stream.run(theirs)
    with interpreting():
        stream.run(ours)
    assert len(ours.traces) == len(ours.seconds) == len(theirs.seconds) > 1
    largest_error(ours.kept, theirs.kept, stream.tolerance)
    for wrong in ours.kept[:-1], [each * 2 for each in ours.kept]:
        with pytest.raises(EngineError, match="wrong result"):
            largest_error(wrong, theirs.kept, stream.tolerance)


def test_every_sentence_is_in_one_ragged_batch():
    masks = [mask for _, mask in Embedding(200).batches()]
    assert sum(map(len, masks)) == 200
    assert all(mask[:, -1].any() for mask in masks) and len({mask.shape for mask in masks}) > 5


def test_the_bound_is_twice_numpys_total_and_three_first_calls():
    ours = {"seconds": 8, "first_seconds": 2, "compiler_start_seconds": 4}
    row = {"engines": {OURS: ours, "numpy": {"seconds": 3}}}
    assert (report.share_of_bound(row, is_started=True), report.share_of_bound(row, is_started=False)) == (8 / 12, 0.5)


def test_every_workload_has_other_sizes():
    for workload in workloads.SMALL:
        if not isinstance(workload.program, Network):  # which needs a file
            first, second = (generic.other_arguments(workload.program, (), step) for step in (1, 2))
            assert len(first) == len(second)
            assert workload.suite in ("programs", "loops") or list(map(np.shape, first)) != list(map(np.shape, second))


@pytest.mark.parametrize(("mode", "name", "shown"), [("--streams", "softmax", report), ("--generic", "tiny", generic)])
def test_a_run_saves_what_it_shows(mode, name, shown, tmp_path):
    options = mode, "--small", "--only", name, "--rounds", "1", "--json", tmp_path / "out.json"
    run = subprocess.run([sys.executable, "-m", "benchmarks", *options], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert f"| {name}" in run.stdout
    assert run.stdout.endswith(shown.whole(results.merge([tmp_path / "out.json"])) + "\n")
