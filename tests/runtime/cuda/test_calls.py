"""What a cached call asks of the driver: launches, patches, uploads and waits."""

import itertools
import random

import numpy as np
import pytest

import tracejit
from tests.runtime.cuda.support import LAUNCHES, WAITS, calls_during, counts_calls, total
from tests.support import assert_same, check, normal, strict
from tracejit import nn, to_device
from tracejit.codegen.cuda import compiler
from tracejit.runtime.cuda import control, graph, staging
from tracejit.runtime.cuda.graph import Extent, KernelNode

PATCH = "cuGraphExecKernelNodeSetParams"


def train(weights, x, labels):
    loss, gradient = tracejit.value_and_grad(lambda w: nn.softmax_cross_entropy(x @ w, labels).mean())(weights)
    weights -= 0.1 * gradient
    return loss


@counts_calls
def test_one_kernel_needs_no_graph(cuda, emulator):
    double = strict(lambda x: x * 2)
    calls = calls_during(emulator, lambda: [double(to_device(np.ones(5), cuda)) for _ in range(2)])
    assert (calls["cuLaunchKernel"], calls["cuGraphCreate"]) == (2, 0)


@counts_calls
def test_results_that_take_turns_need_no_patches(cuda, emulator):
    compiled = strict(lambda arrays: {name: x * 2 for name, x in arrays.items()})
    arrays = to_device({n: np.ones(n) for n in (3, 4, 5)}, cuda)
    for _ in range(6):
        emulator.calls.clear()
        arrays = compiled(arrays)
    assert (emulator.calls[PATCH], emulator.calls["cuGraphCreate"]) == (0, 0)
    assert np.asarray(arrays[4]).tolist() == [64] * 4


def test_nodes_are_ordered_exactly_where_they_conflict_or_lie_far_apart():
    generator = random.Random(0)

    def extents(count):
        return [Extent(generator.randrange(3), start := generator.randrange(40), start + 2) for _ in range(count)]

    nodes = [KernelNode(None, extents(2), extents(1) if generator.random() < 0.98 else None) for _ in range(200)]
    ancestors, expected = [], []
    for position, edges in enumerate(graph.dependencies(nodes)):
        assert not any(a in ancestors[b] for a, b in itertools.permutations(edges, 2))
        ancestors.append({*edges}.union(*[ancestors[edge] for edge in edges]))
        needed = [
            n for n in range(position) if position - n >= graph._WINDOW or graph._conflict(nodes[n], nodes[position])
        ]
        expected.append({*needed}.union(*[expected[n] for n in needed]))
    assert ancestors == expected


@pytest.mark.parametrize("name", control.SOURCES)
def test_the_runtimes_own_kernels_assemble(cuda, name):
    for capability in ((7, 5), (12, 0)):
        assert not compiler.assemble(control.SOURCES[name], capability).spilled_bytes


def test_each_call_gets_its_own_scalars(cuda):
    def combine(x, rate, count, small, flag):
        return np.where(flag, x * rate + count, small)

    compiled, x = strict(combine), to_device(host := normal(3), cuda)
    calls = [
        (rate, np.int16(n), normal(3, seed=n), np.array(n % 2 == 0)) for n, rate in enumerate([0.5, 0.5, -0.0, 2.0])
    ]
    for rest, result in [(rest, compiled(x, *rest)) for rest in calls]:
        assert_same(np.asarray(result), combine(host, *rest))


@counts_calls
def test_scalars_go_by_value_and_only_when_they_change(cuda, emulator):
    scale, x = strict(lambda x, rate: x * rate), to_device(np.ones(5), cuda)
    scale(x, 0.5)
    for rate, launches in ((0.5, 1), (0.25, 2), (0.25, 1)):
        calls = calls_during(emulator, scale, x, rate)
        assert (total(calls, LAUNCHES), calls["cuMemcpyHtoDAsync"], calls["cuMemAlloc"]) == (launches, 0, 0)


@counts_calls
def test_an_upload_is_staged_and_does_not_wait(cuda, emulator):
    add, x = strict(np.add), to_device(np.ones(100), cuda)
    staging.release_staging()  # earlier tests may have left a segment nearly full
    add(x, np.ones(100))
    calls = calls_during(emulator, add, x, np.ones(100))
    assert (calls["cuMemcpyHtoDAsync"], calls["pageable upload"], total(calls, WAITS)) == (1, 0, 0)


def test_staging_memory_is_reused_only_once_it_has_been_read(cuda, monkeypatch):
    """The emulator faults otherwise."""
    tracejit.empty_cache()
    monkeypatch.setattr(staging, "_SEGMENT_BYTES", 1024)
    monkeypatch.setattr(staging, "_MOST_SEGMENTS", 3)
    arrays = [normal(size) for size in (1000, 10, 100, 128, 129, 1) * 3]
    try:
        assert_same(to_device(to_device(arrays, cuda), "cpu"), arrays, exact=True)
    finally:
        tracejit.empty_cache()


VIEWS = {
    "column": lambda x: x[:, 3],
    "reversed": lambda x: x[::-9, ::-7].T,
    "repeated": lambda x: np.broadcast_to(x[0], (50, 64)),
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_strided_input_is_uploaded_without_its_gaps(cuda, emulator, view):
    x, before = VIEWS[view](normal(64, 64)), emulator and emulator.uploaded_bytes
    check(lambda x: x + 1, x, device=cuda)
    assert emulator is None or emulator.uploaded_bytes - before <= 64 * 10 * 8


@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_a_bad_label_raises_from_its_own_call_and_changes_nothing(cuda, where):
    compiled, host, x = strict(train), normal(6, 4), normal(50, 6)
    weights, good = to_device(host, cuda), np.arange(50) % 4
    for labels in (good, np.where(np.arange(50) == 17, 9, good), good[::-1].copy()):
        if labels.max() < 4:
            assert float(compiled(weights, x, to_device(labels, where))) == pytest.approx(train(host, x, labels))
        else:
            with pytest.raises((IndexError, ValueError), match=r"test_calls\.py.*9"):
                compiled(weights, x, to_device(labels, where))
        assert_same(np.asarray(weights), host)


@counts_calls
@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_a_training_step_does_not_wait_for_its_kernels(cuda, emulator, where):
    compiled = strict(train)
    args = *to_device((normal(6, 4), normal(50, 6)), cuda), to_device(np.arange(50) % 4, where)
    compiled(*args)
    calls = calls_during(emulator, compiled, *args)
    assert (total(calls, WAITS), calls["cuMemcpyDtoHAsync"], calls["cuGraphLaunch"]) == (0, 0, 1)


def test_a_branch_on_the_devices_data_takes_each_calls_side(cuda):
    def clip(x):
        if x.sum() > 0:
            x *= -2

    compiled, x = strict(clip), to_device(np.ones(5), cuda)
    for _ in range(3):
        compiled(x)
    assert np.asarray(x).tolist() == [-2] * 5


@counts_calls
def test_new_sizes_patch_only_the_nodes_that_use_them(cuda, emulator):
    def function(x, y):
        y += np.roll(y, 1).sum()
        return x.sum()

    compiled, (y, *xs) = strict(function), to_device([np.ones(n) for n in (40, 9, 11)], cuda)
    whole = to_device(np.arange(16.0), cuda)
    for x in xs:
        compiled(x, y)
    compiled(whole.view_at(whole.address_map()[:11]), y)
    calls = calls_during(emulator, compiled, shorter := whole.view_at(whole.address_map()[:9]), y)
    assert (calls["cuGraphExecKernelNodeSetParams"], calls["cuGraphLaunch"], calls["cuGraphInstantiate"]) == (1, 1, 0)
    assert float(compiled(shorter, y)) == 36
