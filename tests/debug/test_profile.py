"""`f.profile`: its counts, its table, and that it changes nothing."""

import inspect
import itertools
import math
import random
import types
from unittest import mock

import numpy as np
import pytest

import tracejit
from tests.support import assert_same, normal, strict, unrolling
from tracejit import nn
from tracejit.debug import profile as profiling
from tracejit.debug import timing


@pytest.fixture(autouse=True)
def two_rounds():
    with mock.patch.object(profiling, "_MOST_ROUNDS", 2):
        yield


def totals(profile):
    return sum(kernel.flops for kernel in profile.kernels), sum(kernel.bytes for kernel in profile.kernels)


def test_each_kind_of_kernel_has_its_work_counted(device):
    def work(a, b, x, w, p, q, rows):
        return a @ b, nn.conv(x, w, padding=1), np.exp(p) * q + 1, rows.sum(axis=1)

    shapes = (12, 20), (20, 16), (2, 3, 6, 6), (4, 3, 3, 3), (50,), (50,), (7, 30)
    profile = strict(work, device).profile(*[normal(*shape, dtype=np.float32) for shape in shapes])
    assert {kernel.kind: (kernel.count, kernel.flops, kernel.bytes) for kernel in profile.kernels} == {
        "matmul": (1, 2 * 12 * 20 * 16, 4 * (12 * 20 + 20 * 16 + 12 * 16)),
        "conv": (1, 2 * (2 * 4 * 6 * 6) * (3 * 3 * 3), 4 * (2 * 3 * 6 * 6 + 4 * 3 * 3 * 3 + 2 * 4 * 6 * 6)),
        "map": (1, 3 * 50, 4 * 3 * 50),
        "reduce": (1, 7 * 30, 4 * (7 * 30 + 7)),
    }
    assert (profile.device, profile.library_steps, profile.fallback) == (device, (), None)
    assert profile.seconds == pytest.approx(sum(kernel.seconds for kernel in profile.kernels))
    for kernel in profile.kernels:
        assert kernel.seconds > 0 and kernel.share == pytest.approx(kernel.seconds / profile.seconds)
        assert kernel.gflop_per_second == pytest.approx(kernel.flops / kernel.seconds / 1e9)
        assert kernel.gb_per_second == pytest.approx(kernel.bytes / kernel.seconds / 1e9)


def softmax(x):
    powers = np.exp(x)
    return powers, powers / powers.sum(axis=1, keepdims=True)


@pytest.mark.parametrize(
    ("function", "shapes", "flops", "elements"),
    [
        (lambda x: x[2:] - x[:-2], [(100,)], 98, 100 + 98),
        (lambda x: x[1:, 0] - x[:-1, 0], [(20, 9)], 19, 20 + 19),
        (lambda x: x[::4] * 2, [(100,)], 25, 25 + 25),
        (lambda x, row: x * row, [(8, 32), (32,)], 256, 256 + 32 + 256),
        (lambda x: x.T.copy(), [(8, 32)], 0, 512),
        (lambda x, v: x @ v, [(24, 40), (40,)], 2 * 24 * 40, 24 * 40 + 40 + 24),
        (lambda a, b: np.tanh(a @ b), [(8, 20), (20, 16)], 2 * 8 * 20 * 16 + 128, 160 + 320 + 128),
        (softmax, [(6, 40)], 3 * 240, 3 * 240),
    ],
    ids="stencil column strided broadcast transpose vector epilogue fused".split(),
)
def test_memory_counts_each_element_once(function, shapes, flops, elements):
    assert totals(strict(function).profile(*[normal(*shape) for shape in shapes])) == (flops, 8 * elements)


def test_the_gradients_of_a_strided_convolution_count_no_inserted_zeros():
    def pulled(x, w, cotangent):
        return tracejit.vjp(lambda x, w: nn.conv(x, w, padding=1, stride=2), x, w)[1](cotangent)

    arrays = normal(2, 4, 8, 8), normal(6, 4, 3, 3), normal(2, 6, 4, 4)
    work = 2 * arrays[2].size * 4 * 3 * 3, sum(array.nbytes for array in arrays)
    assert [(kernel.flops, kernel.bytes) for kernel in strict(pulled).profile(*arrays).kernels] == [work, work]


def test_a_split_reduction_counts_only_the_elements_that_its_ragged_parts_have():
    size = 300_007
    first, *merges = strict(lambda x: x.sum()).profile(normal(size)).kernels
    assert merges and first.flops == size and first.bytes == 8 * (size + merges[0].flops)


def eliminate(a):
    for k in range(len(a) - 1):
        a[k + 1 :, k + 1 :] -= a[k + 1 :, k : k + 1] * a[k : k + 1, k + 1 :]


@unrolling()
def test_loops_count_the_extents_of_each_launch(device):
    profile = strict(eliminate, device).profile(normal(15, 15) / 8)
    assert len(profile.kernels) <= 2 and sum(kernel.count for kernel in profile.kernels) == 14
    assert totals(profile) == (sum(2 * n * n for n in range(15)), sum(8 * (2 * n * n + 2 * n) for n in range(15)))


@pytest.mark.parametrize("iterations", [5, 40])
def test_repeats_of_a_kernel_are_added_up(iterations):
    def relax(x, w):
        for _ in range(iterations):
            x = np.tanh(x @ w)
        return x

    ticks = itertools.count()
    with mock.patch.object(timing.time, "perf_counter", lambda: next(ticks) / 1024):
        profile = strict(relax).profile(normal(16, 16), normal(16, 16, seed=1))
    most = max(profile.kernels, key=lambda kernel: kernel.count)
    assert most.count == iterations and most.seconds == most.count / 1024
    assert most.flops == most.count * (2 * 16**3 + 16**2)


def test_the_turns_of_scan_and_while_loop_are_added_up(device):
    def looping(x, rows, limit):
        x, _ = tracejit.scan(lambda x, row: (np.sin(x) + row, None), x, rows)
        _, x = tracejit.while_loop(lambda state: state[0] < limit, lambda s: (s[0] + 1, np.cos(s[1])), (0, x))
        return tracejit.cond(limit > 0, np.tanh, lambda x: np.sort(np.exp(x)), x)

    profile = strict(looping, device).profile(normal(100), normal(7, 100), np.array(5))
    found = {name: (kernel.count, kernel.flops) for kernel in profile.kernels for name in kernel.operations}
    assert (found["sin"], found["cos"], found["tanh"]) == ((7, 7 * 200), (5, 5 * 100), (1, 100)) and "exp" not in found


def test_a_routine_is_one_row_with_the_work_of_all_its_iterations():
    compiled = strict(lambda rows: tracejit.scan(lambda x, row: (np.sin(x) + row, None), np.zeros(3), rows)[0], "cpu")
    (kernel,) = compiled.profile(normal(7, 3)).kernels
    assert (kernel.kind, kernel.count, kernel.flops, kernel.bytes) == ("routine", 1, 7 * 6, 8 * (7 * 3 + 3))


def solved(a, b):
    return np.linalg.solve(a + np.eye(4), b) * 2


def test_library_steps_have_rows_of_their_own(device):
    profile = strict(solved, device).profile(normal(4, 4), normal(4))
    (step,) = profile.library_steps
    assert (step.kind, step.operations, step.flops, step.gflop_per_second) == ("library", ("solve",), None, None)
    assert step.seconds > 0 and 8 * 24 <= step.bytes <= 8 * 25
    assert [(line.line, line.function) for line in step.lines] == [(inspect.getsourcelines(solved)[1] + 1, "solved")]
    assert math.isclose(sum(each.share for each in (step, *profile.kernels)), 1)


class Model:
    def __init__(self):
        self.weights, self.steps, self.losses, self.rng = normal(6), 0, [], np.random.default_rng(1)

    def step(self, x, *, rate):
        noise = self.rng.normal(size=6) + np.random.rand() + random.random()
        self.weights -= rate * self.rng.permutation(x) * noise
        x[::2] += 1
        self.steps += 1
        self.losses.append(self.weights.sum())
        print("loss", self.losses[-1])


def test_nothing_is_changed_or_printed(device, capsys):
    class Compiled(Model):
        step = strict(Model.step, device)

    model, x = Compiled(), normal(6)
    np.random.seed(0), random.seed(0)
    assert model.step.profile(x, rate=0.5).kernels
    assert capsys.readouterr() == ("", "") and model.step.cache_info() == (0, 0, 0, 0)
    assert_same((x, model.weights, model.steps, model.losses), (normal(6), normal(6), 0, []), exact=True)
    drawn = model.rng.random(), np.random.rand(), random.random()
    assert drawn == (np.random.default_rng(1).random(), np.random.RandomState(0).rand(), random.Random(0).random())


def test_a_function_without_kernels_has_no_effects_either(capsys):
    log = []
    profile = strict(lambda x: print(log.append(1))).profile(normal(3))
    assert (profile.kernels, profile.seconds, log, capsys.readouterr().out) == ((), 0, [], "")
    assert "no kernels" in str(profile)


def shift(x, y):
    x += y


def test_device_arrays_are_left_as_they_were(cuda):
    x, y = tracejit.to_device((normal(9), normal(9, seed=1)), cuda)
    profile = strict(shift).profile(x, y)
    assert (profile.device, totals(profile)) == ("cuda", (9, 8 * 27))
    assert_same(np.asarray(x), normal(9), exact=True)


def test_arguments_may_overlap():
    base = normal(12)
    assert totals(strict(shift).profile(base[1:], base[:-1]))[0] == 11
    assert_same(base, normal(12), exact=True)


def test_transforms_have_profiles():
    x = normal(5, 9)
    assert totals(tracejit.grad(lambda x: np.sin(x).sum()).profile(x))[1] == 8 * 2 * x.size
    assert totals(tracejit.vmap(lambda row: row @ row).profile(x)) == (2 * x.size, 8 * (x.size + 5))


def test_the_path_is_that_of_the_call():
    compiled = strict(lambda x: np.exp(x) if x[0] > 0 else np.sin(x))
    assert "exp" in str(compiled.profile(np.ones(3))) and "exp" not in str(compiled.profile(-np.ones(3)))


def test_bad_data_raises_as_a_call_would():
    with pytest.raises(IndexError, match="index 7"):
        strict(lambda x, picks: x[picks]).profile(normal(3), np.array([0, 7]))


def test_a_fallback_is_reported_and_not_run():
    def reads(x):
        x += 1
        return open(__file__)

    profile = tracejit.compile(reads).profile(x := np.zeros(2))
    assert not profile.kernels and "`open`" in profile.fallback and "runs in NumPy" in str(profile) and not x.any()
    with pytest.raises(tracejit.TraceError, match="`open`"):
        strict(reads).profile(x)


def test_the_table_is_sorted_by_time_and_escaped():
    function = types.FunctionType(solved.__code__, globals())
    function.__qualname__ = "<script>\x1b\ud800"
    profile = strict(function).profile(normal(4, 4), normal(4))
    title, headings, *rows = repr(profile).splitlines()
    assert title.startswith(r"<script>\x1b\ud800 on cpu")
    assert headings.split() == "time share count GFLOP/s GB/s kernel".split()
    shares = [float(row.split()[2].rstrip("%")) for row in rows]
    assert shares == sorted(shares, reverse=True) and len(rows) == len(profile.kernels) + 1
    assert f"test_profile.py:{inspect.getsourcelines(solved)[1] + 1}" in rows[0]
    page = profile._repr_html_().encode().decode()
    assert "<script>" not in page and "&lt;script&gt;" in page and page.count("<tr>") == len(rows) + 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.tanh(x @ x.T).sum(0)[1:] + np.sort(x[1:, 0]),
        lambda x: sum(x[i] * i for i in range(len(x))),
        lambda x: tracejit.scan(lambda total, row: (np.tanh(total + row), total), np.zeros(4), x),
        lambda x: np.tile(x, (20_000, 1)).sum(),
    ],
    ids=["product", "pinned", "scan", "ragged parts"],
)
@unrolling()
def test_symbolic_sizes_have_the_work_of_constant_ones(function, device):
    compiled = strict(function, device)
    constant = compiled.profile(normal(7, 4))
    compiled(normal(5, 4))
    assert "symbolic" in str(compiled.explain(normal(7, 4)))
    assert totals(compiled.profile(normal(7, 4))) == totals(constant)


def test_every_stage_is_profiled(device):
    compiled = strict(lambda x: np.exp(x[x > 0][::-1]), device)
    compiled(np.arange(-3.0, 4))
    profile = compiled.profile(np.arange(-3.0, 6))
    assert any("greater" in kernel.operations for kernel in profile.kernels)
    assert [kernel.flops for kernel in profile.kernels if "exp" in kernel.operations] == [5]
