"""Matrix products and convolutions on each engine, and the choice among configurations."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tracejit
from tests import references
from tests.codegen.cuda.test_assembly import kernels_for
from tests.codegen.cuda.test_kernels import F4, channels_last
from tests.support import assert_same, check, interpreting, normal, strict
from tracejit import nn, pipeline
from tracejit.codegen.cuda import gemm, templates, tiles, tuning
from tracejit.ir import arithmetic
from tracejit.ir.gemm import Gemm
from tracejit.ir.target import H100
from tracejit.passes.kernels import layout
from tracejit.runtime.cuda import tuning as timing
from tracejit.runtime.cuda.driver import gpu


def three_modes(x, w, cotangent):
    y, pullback = tracejit.vjp(lambda x, w: nn.conv(x, w, stride=(1, 2), padding=1), x, w)
    return nn.relu(y + 1), *pullback(cotangent)


def one_mode(mode, *args):
    return three_modes(*args)[int(mode)]


@pytest.fixture
def eager_tensor_cores(monkeypatch):
    """Products of any size take the paths of large ones."""
    monkeypatch.setattr(arithmetic, "_WORTH_SPLITTING", 0)
    monkeypatch.setattr(tiles, "_WORTH_WARPGROUPS", 0)
    monkeypatch.setattr(layout, "_WORTH_A_LAUNCH", 0)
    monkeypatch.setattr(layout, "_ROWS_WORTH_WGMMA", 0)


def use_engine(monkeypatch, engine):
    if engine == "wgmma" and gpu().target.capability != (9, 0):
        pytest.skip("only Hopper has wgmma")
    monkeypatch.setattr(gpu(), "target", replace(gpu().target, warpgroups=engine == "wgmma"))


METHODS = {
    "fma": [(F4, "highest")],
    "mma": [(F4, "fast"), (F4, "default"), (np.float64, "default"), (np.float16, "default")],
    "wgmma": [(F4, "fast"), (F4, "default"), (np.float16, "default")],
}


@pytest.mark.parametrize("number", range(len(tiles.TILES)))
def test_every_tile_configuration(cuda, emulator, monkeypatch, eager_tensor_cores, number):
    """Small whole numbers are exact in every format, so a misplaced element cannot hide in a tolerance."""
    configuration, ranked = tiles.TILES[number], tiles.ranked_tiles
    use_engine(monkeypatch, configuration.engine)

    def only_this(product, target):
        options = ranked(product, target)
        return [t for t in options if t._replace(depth=configuration.depth) == configuration] or options

    monkeypatch.setattr(templates, "ranked_tiles", only_this)
    rng = np.random.default_rng(0)
    arrays = [rng.integers(-2, 3, shape).astype(F4) for shape in [(2, 40, 9, 15), (72, 40, 3, 3), (2, 72, 9, 8)]]
    with interpreting():
        expected = strict(three_modes)(*arrays)
    cases = list(itertools.product(METHODS[configuration.engine], [np.asarray, channels_last], range(3)))
    # The emulator is slow, so it runs one case of each configuration.
    for (dtype, precision), arrange, mode in [cases[7 * number % len(cases)]] if emulator else cases:
        x, w, cotangent = (array.astype(dtype) for array in arrays)
        compiled = tracejit.compile(one_mode, device=cuda, strict=True, precision=precision)
        np.testing.assert_array_equal(compiled(str(mode), arrange(x), w, arrange(cotangent)), expected[mode])


@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
@pytest.mark.parametrize(("dtype", "engine"), [(bfloat16, "wgmma"), (F4, "mma")])
def test_operands_lie_either_way_round(cuda, monkeypatch, eager_tensor_cores, orders, dtype, engine):
    use_engine(monkeypatch, engine)
    monkeypatch.setattr(
        templates, "ranked_tiles", lambda *args: [max(tiles.ranked_tiles(*args), key=lambda t: t.columns)]
    )
    rng = np.random.default_rng(0)
    a, b = (np.asarray(rng.integers(-3, 4, s), dtype, order=o) for s, o in zip([(136, 328), (328, 264)], orders))
    compiled = strict(np.matmul, cuda)
    np.testing.assert_array_equal(compiled(a, b), a.astype(F4) @ b.astype(F4))
    assert f"\t{engine}." in compiled.explain(a, b).kernels[-1].ptx


@pytest.mark.parametrize("engine", ["mma", "wgmma"])
def test_split_tf32_has_the_range_and_special_values_of_the_direct_sum(cuda, monkeypatch, eager_tensor_cores, engine):
    use_engine(monkeypatch, engine)
    compiled, a, b = strict(np.matmul, cuda), normal(70, 96, dtype=F4), normal(96, 72, dtype=F4)
    assert "tf32" in compiled.explain(a, b).kernels[-1].ptx
    for left, right in (1, 1), (1e-41, 1e30), (1e30, 1e-41), (1e37, 1e-3), (1e-3, 1e37), (1e15, 1e15), (1e-18, 1e-18):
        x, y = a * F4(left), b * F4(right)
        error = abs(compiled(x, y) - x.astype(float) @ y.astype(float)) / (abs(x.astype(float)) @ abs(y.astype(float)))
        assert error.max() < 4e-7, (left, right)
    ordinary = compiled(a, b)
    a[0], a[1, 5], a[2, 5], a[3, :2], a[4, 7] = 0, np.inf, np.nan, (np.inf, -np.inf), np.finfo(F4).max
    b[5, 0], b[9, 1], b[7, 2], b[7, 3] = 0, -np.inf, 1e30, -1e30
    b[7, 4:] /= 10
    with np.errstate(all="ignore"):
        expected = (a.astype(float)[:, :, None] * b).sum(1).astype(F4)
    actual = compiled(a, b)
    np.testing.assert_array_equal(*[np.where(np.isfinite(x), 0, x) for x in (actual, expected)])
    np.testing.assert_allclose(actual[:, 4:], expected[:, 4:], rtol=1e-5, atol=1e-4)
    assert not actual[0, 2:].any() and np.isfinite(ordinary).all()


@pytest.mark.parametrize("engine", ["mma", "wgmma"])
def test_a_long_split_sum_does_not_drift(cuda, emulator, monkeypatch, eager_tensor_cores, engine):
    """A tensor core truncates each sum, which only a real one shows."""
    use_engine(monkeypatch, engine)
    depth = 500 if emulator else 8000
    a, b = abs(normal(64, depth, dtype=F4)), abs(normal(depth, 64, dtype=F4))
    error = strict(np.matmul, cuda)(a, b) / (a.astype(float) @ b.astype(float)) - 1
    assert abs(error.mean()) < 4e-7 and abs(error).max() < 4e-6


def test_tiles_of_a_wide_result_are_walked_in_bands(cuda, monkeypatch):
    monkeypatch.setattr(templates, "ranked_tiles", lambda *args: [min(tiles.ranked_tiles(*args))])
    check(np.matmul, normal(2, 190, 8), normal(2, 8, 300), device=cuda)


def test_a_weight_gradient_is_summed_in_parts(cuda):
    x, w, cotangent = normal(3, 4, 33, 66), normal(8, 4, 3, 3), normal(3, 8, 33, 33)
    kinds = [found.kind for found in strict(three_modes, cuda).explain(x, w, cotangent).kernels]
    assert "reduce" in kinds
    with interpreting():
        expected = strict(three_modes)(x, w, cotangent)
    assert_same(strict(three_modes, cuda)(x, w, cotangent), expected)


@pytest.mark.parametrize(("precision", "is_exact"), [("highest", True), ("default", True), ("fast", False)])
def test_precision_decides_where_tf32_is_used(cuda, precision, is_exact):
    x, w, a = normal(1, 32, 8, 8, dtype=F4), normal(16, 32, 3, 3, dtype=F4), normal(40, 200, dtype=F4)
    both = tracejit.compile(lambda: (nn.conv(x, w), a @ a.T), device=cuda, strict=True, precision=precision)
    expected = references.conv(x.astype(float), w), a.astype(float) @ a.T
    for actual, wanted in zip(both(), expected):
        error = np.linalg.norm(actual - wanted) / np.linalg.norm(wanted)
        assert error < 1e-6 if is_exact else 1e-5 < error < 5e-4


def test_the_default_precision_sees_small_changes_on_a_large_offset(cuda):
    """Near 1000, TF32 counts in halves. Filters and cotangents that sum to zero leave only what it would lose."""
    x, w, cotangent = 1000 + normal(2, 16, 8, 8), normal(16, 16, 3, 3), normal(2, 16, 6, 6)
    w, cotangent = w - w.mean((1, 2, 3), keepdims=True), cotangent - cotangent.mean((0, 2, 3), keepdims=True)

    def modes(x, w, cotangent):
        y, pullback = tracejit.vjp(nn.conv, x, w)
        return y, *pullback(cotangent)

    args = [array.astype(F4) for array in (x, w, cotangent)]
    with interpreting():
        expected = strict(modes)(*[array.astype(float) for array in args])
    for actual, wanted in zip(strict(modes, cuda)(*args), expected, strict=True):
        assert np.abs(actual - wanted).max() < 1e-3 * np.abs(wanted).max()


def test_an_inner_function_keeps_its_highest_precision(cuda):
    inner = tracejit.compile(lambda x, w: nn.conv(x, w), precision="highest")
    outer = tracejit.compile(lambda x, w: inner(x, w) + 1, device=cuda, precision="fast")
    (found,) = outer.explain(normal(1, 8, 8, 8, dtype=F4), normal(16, 8, 3, 3, dtype=F4)).kernels
    assert "mma" not in found.ptx


def test_timing_chooses_tiles_once(cuda, monkeypatch, tmp_path):
    monkeypatch.setattr(tuning, "WORTH_TIMING", 0)
    monkeypatch.setenv("TRACEJIT_CACHE_DIR", str(tmp_path))
    timed, trials = {}, timing.trials

    def recorded(launch, codes):
        timed.update(zip(codes, times := trials(launch, codes)))
        return times

    monkeypatch.setattr(timing, "trials", recorded)
    a, b = normal(70, 50), normal(50, 90)[::-1]
    check(np.matmul, a, b, device=cuda)
    (entry,) = tmp_path.rglob("*.kernel")
    assert len(timed) > 1 and min(timed, key=timed.get).object_code in entry.read_bytes()
    timed.clear()
    check(np.matmul, a, b, device=cuda)
    assert not timed


def test_a_candidate_with_other_bits_is_not_chosen(cuda, monkeypatch, tmp_path):
    monkeypatch.setattr(tuning, "WORTH_TIMING", 0)
    monkeypatch.setenv("TRACEJIT_CACHE_DIR", str(tmp_path))
    trials, verdicts = timing.trials, []

    def with_one_that_skips_a_block(launch, codes):
        verdicts.extend(trials(launch, [codes[0], codes[1]._replace(tasks=codes[1].tasks - 1), codes[2]]))
        return verdicts

    monkeypatch.setattr(timing, "trials", with_one_that_skips_a_block)
    check(np.matmul, normal(170, 50), normal(50, 190), device=cuda)
    assert [time is None for time in verdicts] == [False, True, False]


def test_a_product_of_an_operand_gathered_by_contiguous_indices(cuda):
    def gathered(c):
        c.fill(0.5)
        return np.dot(np.take_along_axis(c, c.argmax(axis=0, keepdims=True), 0), c[2, 4:, :])

    check(gathered, np.ones((7, 12, 8)), device=cuda)


def as_blas_would(code, launch, arrays):
    """The product that a call of cuBLASLt describes, from the arrays that the launch's arguments start at."""
    described = Gemm.from_code(code)

    def stack(matrix):
        first = arrays[launch.arguments[matrix.argument][0]].ravel("K")[launch.arguments[matrix.argument][1] :]
        shape, steps = (described.batch, matrix.rows, matrix.columns), (matrix.batch_stride, 1, matrix.column_stride)
        lying = np.lib.stride_tricks.as_strided(first, shape, [step * first.itemsize for step in steps])
        return lying.swapaxes(1, 2) if matrix.transposed else lying

    stack(described.result)[...] = stack(described.left) @ stack(described.right)


PLAIN_PRODUCTS = {
    "matrices": (np.matmul, [(24, 16), (16, 40)], True),
    "transposes": (lambda a, b: a.T @ b.T, [(16, 24), (40, 16)], True),
    "stacks": (np.matmul, [(3, 2, 24, 16), (3, 2, 16, 40)], True),
    "a stack of rows": (np.matmul, [(3, 24, 16), (16, 40)], True),
    "a narrow result": (np.matmul, [(48, 16), (16, 3)], True),
    "slices": (lambda a, b: a[2:, 4:20] @ b[:, :20], [(26, 24), (16, 40)], True),
    "a misaligned slice": (lambda a, b: a[:, 1:] @ b, [(24, 17), (16, 40)], False),
    "reversed rows": (lambda a, b: a[::-1] @ b, [(24, 16), (16, 40)], False),
    "a prologue": (lambda a, b: -a @ b, [(24, 16), (16, 40)], False),
    "an epilogue": (lambda a, b: a @ b + 1, [(24, 16), (16, 40)], False),
}


@pytest.mark.parametrize("name", PLAIN_PRODUCTS)
def test_plain_products_are_described_to_the_library(monkeypatch, name):
    function, shapes, is_plain = PLAIN_PRODUCTS[name]
    monkeypatch.setattr(gemm, "_library_version", lambda: "13")
    plans, choose = [], pipeline.choose_kernels
    monkeypatch.setattr(pipeline, "choose_kernels", lambda plan, *rest: (plans.append(plan), choose(plan, *rest))[1])
    args = [normal(*shape) for shape in shapes]
    kernels_for(monkeypatch, H100, function, args)
    (launch,), result = plans[-1].launches, np.zeros_like(function(*args), order="C")
    candidates = gemm.library_candidates(launch, H100, 1)
    assert bool(candidates) == is_plain
    for candidate in candidates:
        as_blas_would(candidate.compile(), launch, dict(zip(plans[-1].inputs + plans[-1].outputs, [*args, result])))
        assert_same(result, function(*args))


@pytest.mark.parametrize(("dtype", "precision"), [(bfloat16, "default"), (np.float64, "default"), (F4, "fast")])
def test_the_library_runs_between_kernels(cuda, emulator, monkeypatch, tmp_path, dtype, precision):
    if emulator or not gemm._library_version():
        pytest.skip("cuBLASLt needs its package and a real GPU")
    monkeypatch.setenv("TRACEJIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "_WORTH_A_LIBRARY", 0)
    trials = timing.trials
    monkeypatch.setattr(timing, "trials", lambda *a: [t and t * bool(c.tasks) for t, c in zip(trials(*a), a[1])])
    monkeypatch.setattr(timing, "_pattern", lambda kind: (np.arange(1009) % 7 - 3).astype(kind))
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-1, 2, shape).astype(dtype) for shape in [(1024, 256), (256, 1280)])
    compiled = tracejit.compile(lambda a, b: np.dot(a, b).max(0), device=cuda, strict=True, precision=precision)
    np.testing.assert_array_equal(compiled(a, b), (a.astype(F4) @ b.astype(F4)).max(0).astype(dtype))
    assert [found.ptx for found in compiled.explain(a, b).kernels if found.operations == ("dot",)] == [None]


@pytest.mark.parametrize(("engine", "precision"), [("fma", "highest"), ("mma", "fast"), ("wgmma", "default")])
@pytest.mark.parametrize("arrange", [np.asarray, channels_last])
def test_a_prologue_is_applied_to_the_copied_tiles(cuda, monkeypatch, eager_tensor_cores, engine, precision, arrange):
    """Padding stays zero, although the prologue of zero is not. The infinity sends split TF32 round again."""
    use_engine(monkeypatch, engine)

    def layer(x, shift, w):
        return nn.conv(np.maximum(x + shift, 1), w, padding=1)

    rng = np.random.default_rng(0)
    x, shift, w = (rng.integers(-3, 4, shape).astype(F4) for shape in [(2, 12, 7, 9), (12, 1, 1), (32, 12, 3, 3)])
    x[1, 2, 3, 4] = np.inf
    compiled = tracejit.compile(layer, device=cuda, strict=True, precision=precision)
    assert compiled.explain(arrange(x), shift, w).kernels[-1].operations == ("add", "maximum", "conv")
    with np.errstate(invalid="ignore"):
        expected = references.conv(np.maximum(x + shift, 1), w, padding=1)
    np.testing.assert_array_equal(compiled(arrange(x), shift, w), expected)


def test_a_deep_product_with_few_results_is_summed_in_parts(cuda):
    def layers(a, b, x, w):
        return np.tanh(a @ b), nn.relu(nn.conv_transpose(x, w, padding=1))

    args = normal(9, 2101) / 50, normal(2101, 20), channels_last(normal(1, 260, 3, 4)), normal(260, 10, 3, 3)
    assert [found.kind for found in strict(layers, cuda).explain(*args).kernels].count("reduce") == 2
    assert_same(strict(layers, cuda)(*args), strict(layers)(*args), looseness=4)
