"""`tracejit.benchmark`: what it times, what it admits to, and that it leaves everything as it was."""

import collections
import dataclasses
import functools
import os
import random
import tempfile
from unittest import mock

import numpy as np
import pytest

import tracejit
from tests.support import assert_same, normal, strict
from tracejit import nn, pipeline
from tracejit.commands import benchmark as benchmarking
from tracejit.commands.benchmark import Benchmark, benchmark
from tracejit.runtime import loader


@pytest.fixture(autouse=True)
def two_rounds():
    with mock.patch.object(benchmarking, "_MOST_ROUNDS", 2):
        yield


def wave(x, scale=2.0):
    return np.sin(x) * scale


def test_the_first_call_compiles_and_the_second_start_loads(device, tmp_path, monkeypatch):
    monkeypatch.setenv("TRACEJIT_CACHE_DIR", str(cache := tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (compiled := strict(wave, device))(x := normal(10), scale=3.0)
    files, info, built = sorted(tmp_path.rglob("*")), compiled.cache_info(), []
    build = pipeline.build

    def counting(boundary, placement, counts, *others):
        built.append((placement.device, counts))
        return build(boundary, placement, counts, *others)

    with mock.patch.object(pipeline, "build", counting):
        result = benchmark(compiled, x, scale=3.0)
    assert built == [(device, loader.Counts(compiled=1)), (device, loader.Counts(loaded=1))]
    assert min(result.numpy_seconds, result.first_call_seconds, result.disk_start_seconds, result.cached_seconds) > 0
    assert (result.agrees, result.fallback, result.speedup) == (
        True,
        None,
        result.numpy_seconds / result.cached_seconds,
    )
    assert (sorted(tmp_path.rglob("*")), compiled.cache_info()) == (files, info)
    assert os.environ["TRACEJIT_CACHE_DIR"] == str(cache)


def test_break_even_is_the_first_count_at_which_compiling_is_ahead():
    result = Benchmark("f", numpy_seconds=3.0, first_call_seconds=22.0, disk_start_seconds=2.0, cached_seconds=1.0)
    assert result.break_even == min(calls for calls in range(1, 99) if 22 + (calls - 1) <= 3 * calls) == 11
    assert "3.00 times as fast" in str(result) and "call 11, or from call 1 " in str(result)
    slower = dataclasses.replace(result, cached_seconds=6.0)
    assert slower.break_even is None and "2.00 times as long as NumPy, so compiling never pays" in repr(slower)
    assert "&lt;lambda&gt;" in dataclasses.replace(result, name="<lambda>")._repr_html_()


calls, table = 0, np.zeros(3)


class Slotted:
    __slots__ = ("last", "total")
    instances = 0


def test_every_call_starts_from_the_same_state_and_leaves_it(capsys):
    rng, history, count, slotted = np.random.default_rng(2), collections.deque(), 0, Slotted()
    slotted.total = 1.0

    def step(params, x):
        global calls
        nonlocal count
        calls, count, Slotted.instances = calls + 1, count + 1, Slotted.instances + 1
        table[...] *= -1
        params["w"] += rng.normal(size=3) + np.random.rand() + random.random() + count
        params["new"] = slotted.last = x[::2] * slotted.total
        slotted.total += 1
        x[1] = 7
        history.append(params["w"].sum())
        print("step", count)
        return params["w"]

    np.random.seed(0), random.seed(0)
    params, x = {"w": (w := np.ones(3))}, normal(6)
    assert benchmark(step, params, x).agrees is True
    assert_same((params, x, table), ({"w": np.ones(3)}, normal(6), np.zeros(3)), exact=True)
    assert params["w"] is w and (calls, count, Slotted.instances, slotted.total, len(history)) == (0, 0, 0, 1.0, 0)
    assert not hasattr(slotted, "last") and capsys.readouterr() == ("", "")
    drawn = rng.random(), np.random.rand(), random.random()
    assert drawn == (np.random.default_rng(2).random(), np.random.RandomState(0).rand(), random.Random(0).random())


class Filter:
    def __init__(self):
        self.level = np.zeros(4)

    @tracejit.compile(strict=True)
    def update(self, x, rate):
        self.level += rate * x


def test_methods_and_notebook_functions():
    smoother = Filter()
    result = benchmark(functools.partial(smoother.update, rate=0.5), normal(4))
    assert (result.name, result.agrees, smoother.level.any()) == ("Filter.update", True, False)
    exec("import numpy as np\nk = np.ones(4)\ndef cell(x): return x * k", namespace := {"__name__": "__main__"})
    assert benchmark(namespace["cell"], normal(4)).agrees is True


def test_device_arrays_are_compared_on_the_host(cuda):
    def double(x):
        x *= 2
        return x + 1

    x = tracejit.to_device(normal(5), cuda)
    assert benchmark(double, x).agrees is True
    assert_same(np.asarray(x), normal(5), exact=True)


def test_inner_compiled_functions_run_in_numpy_for_its_column():
    inner = strict(wave)
    assert benchmark(lambda x: inner(x), normal(10)).agrees is True
    assert inner.cache_info() == (0, 0, 0, 0)
    inner(normal(10))
    assert inner.cache_info().misses == 1


def descend(x):
    x -= tracejit.grad(lambda x: nn.relu(wave(x)).sum())(x)


@pytest.mark.parametrize("function", [descend, nn.relu, tracejit.vmap(wave)])
def test_what_has_no_numpy_form_is_timed_by_its_graph(function):
    result = benchmark(function, x := normal(10))
    assert result.agrees is True and result.speedup > 0 and "traced graph" in str(result)
    assert_same(x, normal(10), exact=True)


def test_notes_say_what_numpy_has_run():
    assert "checks that scan" in str(benchmark(tracejit.scan, lambda total, x: (total + x, None), 0.0, normal(3)))
    assert benchmark(wave, normal(10)).notes == ("The results agree.",)
    result = benchmark(lambda x: (nn.relu(x), os.getpid()), normal(10))
    assert result.numpy_seconds is None and "no plain NumPy form" in str(result) and "getpid" in result.fallback


def reads_a_file(x):
    with open(os.devnull) as file:
        x += len(file.read()) + 1


def test_a_fallback_is_not_passed_off_as_compiled():
    result = benchmark(reads_a_file, x := np.zeros(2))
    assert result.numpy_seconds > 0 and (result.cached_seconds, result.speedup, result.agrees) == (None,) * 3
    assert "`open`" in result.fallback and "cannot be compiled" in str(result) and not x.any()
    with pytest.raises(tracejit.TraceError, match="`open`"):
        benchmark(strict(reads_a_file), x)
    assert not x.any()


@pytest.mark.parametrize("where", ["a result", "an argument", "a captured array"])
def test_a_disagreement_is_reported(where):
    captured = np.zeros(3)

    def work(x):
        x += 1
        captured[...] += 2
        return x + captured

    def spoiling(boundary, *_):
        def run(*inputs):
            results = pipeline.interpreted(boundary)(*inputs)
            {"a result": results[0], "an argument": x, "a captured array": captured}[where][1] *= 1.001
            return results

        return run

    with mock.patch.object(pipeline, "build", spoiling):
        result = benchmark(work, x := np.zeros(3))
    assert result.agrees is False and f"DO NOT AGREE: {where} holds" in str(result)


def test_unseeded_numbers_are_not_compared():
    result = benchmark(lambda x: x + np.random.default_rng().random(3), np.zeros(3))
    assert result.agrees is None and result.speedup > 0 and "differ from call to call" in str(result)


def test_errors_are_raised_with_the_arguments_intact(monkeypatch):
    def fails(x):
        x += 1
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        benchmark(fails, x := np.zeros(2))
    assert not x.any()
    with pytest.raises(TypeError, match="takes a function"):
        benchmark(x)
    with pytest.raises(tracejit.TraceError, match="`benchmark` cannot be compiled"):
        strict(lambda x: benchmark(wave, x))(x)
    monkeypatch.setenv("TRACEJIT_DISABLE", "1")
    with pytest.raises(RuntimeError, match="TRACEJIT_DISABLE"):
        benchmark(wave, x)
