"""Maps, reductions, transposes and stencils: their results, and how much memory they move on how many blocks."""

from unittest import mock

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tracejit
from examples.models import MODELS
from tests.passes.kernels.test_fusion import layer_norm, softmax
from tests.support import check, interpreting, normal, strict, unrolling
from tracejit import nn, pipeline
from tracejit.codegen.cuda import maps, transposes
from tracejit.codegen.cuda.kernel import CudaKernel
from tracejit.debug.work import WorkCounter
from tracejit.ir.target import H100, CudaTarget
from tracejit.passes.kernels import column_sums
from tracejit.passes.order import make_plan

F4, SECTOR = np.float32, 32
TURING = CudaTarget((7, 5), 40, 64 << 10)


class Planned(BaseException):
    """Carries a plan out of `explain`, before any kernel is compiled."""


def planned(function, *args, target=H100):
    """The launches of a call on `target`. It needs no driver."""

    def stop(boundary, *_):
        raise Planned(make_plan(boundary, target))

    with mock.patch.object(pipeline, "make_plan", stop), pytest.raises(Planned) as caught:
        strict(function, "cpu").explain(*args)
    return caught.value.args[0].launches


def interpreted(function):
    return interpreting()(strict(function))


def empty(*shape):
    return np.empty(shape, F4)


@pytest.fixture
def sectors(cuda, emulator):
    """A function that checks a program, and returns the sectors that its kernels load and store."""
    if emulator is None:
        pytest.skip("only the emulator counts sectors")

    def count(function, *args):
        emulator.memory.sectors.clear()
        check(function, *args, device=cuda)
        return emulator.memory.sectors["load"], emulator.memory.sectors["store"]

    return count


@pytest.fixture
def small_card(monkeypatch, tmp_path):
    """Small arrays get the code that large ones do."""
    monkeypatch.setattr(maps, "_BUSY_THREADS", 64)
    monkeypatch.setattr(transposes, "_BUSY_BLOCKS", 1)
    monkeypatch.setenv("TRACEJIT_CACHE_DIR", str(tmp_path))


# Each has its arguments' shapes and dtype, and the number of arrays of the result's size that it reads.
ELEMENTWISE = {
    "odd size": (lambda x, y: x * y, [(37, 271)] * 2, F4, 2),
    "one misaligned slice": (lambda x, y: x[1:] + y, [(10_001,), (10_000,)], F4, 2),
    "misaligned rows": (lambda x: x[:, 1:-3] + x[:, 4:], [(9, 1028)], F4, 2),
    "odd rows and a row": (np.add, [(9, 1003), (1003,)], F4, 2),
    "a column": (np.add, [(9, 1024), (9, 1)], F4, 1),
    "reversed": (lambda x: x + x[::-1], [(10_003,)], np.float64, 2),
    "transposed": (lambda x: np.ascontiguousarray(x.T), [(120, 184)], F4, 1),
    "16 bits, odd size": (lambda x, y: x * y, [(10_003,)] * 2, bfloat16, 2),
    "16 bits, misaligned": (lambda x, y: x[1:] + y, [(10_001,), (10_000,)], np.float16, 2),
    "8 bits, odd size": (lambda x, y: x + y, [(10_003,)] * 2, np.int8, 2),
}


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_a_map_touches_few_more_sectors_than_it_needs(sectors, small_card, name):
    function, shapes, dtype, reads = ELEMENTWISE[name]
    args = [(8 * normal(*shape, seed=n)).astype(dtype) for n, shape in enumerate(shapes)]
    assert sum(sectors(function, *args)) <= 1.25 * (reads + 1) * function(*args).nbytes / SECTOR


def cross_entropy_gradient(x, labels):
    if type(x) is not np.ndarray:
        return tracejit.grad(lambda x: nn.softmax_cross_entropy(x, labels).sum())(x)
    return softmax(x) - (np.arange(x.shape[1]) == labels[:, None]).astype(x.dtype)


def softmax_in_place(x):
    x[...] = softmax(x)


@pytest.mark.parametrize("length", [1003, 20_001])
@pytest.mark.parametrize("function", [softmax, softmax_in_place, cross_entropy_gradient])
def test_an_odd_row_is_read_once(sectors, function, length):
    x = normal(4, length, dtype=F4)
    labels = [np.array([0, 1, length - 1, 7])] * (function is cross_entropy_gradient)
    assert max(sectors(function, x, *labels)) <= 1.25 * x.nbytes / SECTOR


@pytest.mark.parametrize("shape", [(150_001,), (9001, 12), (3, 70_001)])
@pytest.mark.parametrize("reduction", [np.argmax, np.var])
def test_dependent_reductions_read_once(sectors, reduction, shape):
    x = normal(*shape, dtype=F4)
    assert sectors(lambda x: reduction(x, int(np.argmax(shape))), x)[0] <= 1.4 * x.nbytes / SECTOR


@pytest.mark.parametrize("dtype", [F4, np.float16, np.int8])
def test_the_first_extreme_wins_across_parts(cuda, dtype):
    positions = strict(lambda x: (x.argmax(), x.argmin()), cuda)
    for value in (0, 5, *[np.nan, -np.inf] * (dtype is not np.int8)):
        x = np.zeros(40_003, dtype)
        x[[9000, 9001, 30_000, -1]] = value
        assert positions(x) == (x.argmax(), x.argmin())


def test_a_variance_in_parts_keeps_its_digits_and_its_infinities(cuda):
    variance, noise = strict(np.var, cuda), normal(40_003)
    for x in (1000 + noise, np.arange(40_003) + noise, np.r_[1e6, noise[1:]]):
        assert variance(x.astype(F4)) == pytest.approx(x.astype(F4).var(dtype=float), rel=2e-6)
    assert variance(np.full(40_003, 3, F4)) == 0 and variance((1e30 * noise).astype(F4)) == np.inf
    assert np.isnan(variance(np.r_[noise[1:], np.inf].astype(F4)))


def test_deviations_in_parts_are_numpys_where_the_sum_is_infinite(cuda):
    def deviations(x, y):
        return x.sum(), ((x - x.max()) ** 2).sum(), (y - y.mean()).sum()

    compiled, huge = strict(deviations, cuda), np.full(40_003, 2.0**120, F4)
    for x in (huge, np.r_[huge[1:] * 0, -np.inf].astype(F4)):
        check(deviations, x, huge.copy(), compiled=compiled, exact=True)


def shift_after_use(x):
    """The row of squares cannot be computed again, since x has changed by the time that it is used."""
    squares = x * x
    total = squares.sum(-1, keepdims=True)
    x += 1
    return squares / total, squares.max(-1)


def shrinking_in_place(x):
    for step in range(14):
        rows = x[: len(x) - step]
        rows -= 0.5 * rows.max(1, keepdims=True)


PROGRAMS = {
    "rows whose number varies": (shrinking_in_place, [(70, 8)]),
    "a row whose operand changes": (shift_after_use, [(2, 17_001)]),
    "a row too long for shared memory": (softmax, [(2, 60_001)]),
    "odd rows with shared weights": (layer_norm, [(7, 1001), (1001,)]),
    "three columns": (lambda x: x.mean(0), [(30_001, 3)]),
    "columns in shared memory": (lambda x: softmax(x, 0), [(2000, 20)]),
    "maps longer than a part": (lambda x: (x.mean((0, 2)), x.var((0, 2))), [(3, 2, 9001)]),
}


@pytest.mark.parametrize("name", PROGRAMS)
@unrolling()
def test_programs(cuda, name):
    function, shapes = PROGRAMS[name]
    check(function, *[normal(*shape, dtype=F4, seed=n) + 1 for n, shape in enumerate(shapes)], device=cuda)


def test_batch_norm_and_its_gradient_in_parts(cuda):
    def gradients(x, scale, bias, cotangent):
        y, pullback = tracejit.vjp(lambda *args: nn.batch_norm_train(*args)[0], x, scale, bias)
        return y, *pullback(cotangent)

    x, cotangent = (np.moveaxis(normal(3, 29, 31, 12, seed=n) + 3 - 3 * n, -1, 1) for n in range(2))
    args = x, normal(12), normal(12, seed=1), cotangent
    check(gradients, *args, device=cuda, reference=interpreted(gradients), looseness=4)


def layer_norm_gradients(x, scale, cotangent):
    return tracejit.vjp(layer_norm, x, scale)[1](cotangent)


def sums_before_and_after(x, scale, y):
    before = y.sum(0)
    x[...] = softmax(x + y)
    return before, (x * y).sum(0)


@pytest.mark.parametrize("shape", [(32, 256), (37, 131)])
@pytest.mark.parametrize("function", [layer_norm_gradients, sums_before_and_after])
def test_column_sums_join_a_kernel_over_rows(cuda, monkeypatch, function, shape):
    monkeypatch.setattr(column_sums, "_PARTIAL_SUMS", 1024)
    args = normal(*shape), normal(shape[1]), normal(*shape, seed=1)
    assert any(launch.kernel.serial for launch in planned(function, *args))
    check(function, *args, device=cuda, reference=interpreted(function))


def test_a_layer_norm_gradient_reads_its_operands_once():
    x, work = empty(4096, 4096), WorkCounter()
    launches = planned(layer_norm_gradients, x, empty(4096), empty(4096, 4096))
    assert sum(work(launch).bytes for launch in launches) < 3.2 * x.nbytes


def test_a_one_hot_sum_ignores_an_index_outside_the_row(device):
    def picked(x, labels):
        chosen = np.arange(300) == labels[:, None]
        return np.where(chosen, x, 0).sum(1), (-np.where(chosen, x, 0)).sum(1), chosen.any(1)

    x = np.tile(np.r_[-0.0, np.nan, normal(298)], (6, 1))
    check(picked, x, np.array([0, 1, 299, 300, -1, -(2**63)]), device=device, exact=True)


def compiled_for(target, function, *args):
    return [CudaKernel(launch, target).compile() for launch in planned(function, *args, target=target)]


@unrolling()
def test_many_sums_fit_the_smallest_shared_memory(cuda):
    codes = compiled_for(TURING, lambda x: sum((x + n).sum(0) for n in range(17)), empty(64, 8192))
    assert max(code.shared_bytes for code in codes) <= 16 << 10


@pytest.mark.parametrize("target", [H100, TURING], ids=["sm_90", "sm_75"])
def test_a_long_softmax_needs_no_scratch_memory(cuda, target):
    (code,) = compiled_for(target, softmax, empty(4096, 50257))
    assert code.scratch_bytes == 0 and code.shared_bytes <= target.shared_bytes


def heat(u, steps=20):
    for _ in range(steps):
        u[1:-1, 1:-1] += 0.1 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1])


def heat_with_moving_edges(u):
    kept = []
    for step in range(30):
        heat(u, 1)
        u[0] = u[1]
        if step % 7 == 0:
            u[3:5, -1] += 1
            kept.append(u.copy())
    return kept


@pytest.mark.parametrize("function", [heat, heat_with_moving_edges])
@unrolling()
def test_a_stencil_in_place(device, function):
    check(function, normal(21, 34), device=device)


@unrolling()
def test_loops_take_few_launches():
    assert len(planned(lambda u: heat(u, 100), empty(1024, 1024))) < 110
    assert len(planned(lambda arrays: sum(arrays), [empty(100) for _ in range(600)])) < 20


def test_a_resnet_step_fills_the_card():
    model = MODELS["imagenet_resnet50"]
    parameters, statistics = model.initialise()

    def step(parameters, velocities, statistics, x, labels):
        value, gradients = tracejit.value_and_grad(model.loss)(parameters, statistics, x, labels)
        tracejit.optim.sgd(parameters, gradients, {"velocity": velocities}, rate=0.1, momentum=0.9)
        return value

    velocities = {name: np.empty_like(value) for name, value in parameters.items()}
    launches = planned(step, parameters, velocities, statistics, empty(32, 3, 224, 224), np.zeros(32, int))
    work = WorkCounter()
    large = [launch for launch in launches if work(launch).bytes > 10e6]
    assert len(large) > 100
    assert min(CudaKernel(launch, H100)._template().blocks for launch in large) >= H100.multiprocessors
