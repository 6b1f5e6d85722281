"""Sorting, selection and searching on the GPU, none of which goes through the host."""

from functools import partial

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tracejit
from tests.support import assert_same, check, interpreting, normal, strict

F4 = np.float32


def on_device(function, *args):
    """Return the compiled function, once it is seen to make no library step."""
    compiled = strict(function, "cuda")
    assert not compiled.explain(*args).library_steps
    return compiled


def check_on_device(function, *args, **options):
    return check(function, *args, compiled=on_device(function, *args), **options)


def awkward(dtype, *shape):
    """Return numbers with many ties, and the dtype's extremes."""
    rng = np.random.default_rng(shape)
    if np.dtype(dtype).kind == "b":
        return rng.random(shape) < 0.5
    if np.dtype(dtype).kind in "iu":
        limits = np.iinfo(dtype)
        special, usual = [limits.min, limits.max, 0], rng.integers(limits.min, limits.max, 50, dtype)
    else:
        special, usual = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-40, -1e-310], rng.normal(size=50)
    return rng.choice(np.concatenate([np.array(special, dtype), usual.astype(dtype)]), shape)


def stable_order(x, axis=-1):
    return np.argsort(x.astype(F4) if x.dtype == bfloat16 else x, axis, kind="stable")


@pytest.mark.parametrize(
    ("dtype", "shape", "axis"),
    [
        (np.float32, (40, 7), 1),
        (np.float64, (2, 100), -1),
        (bfloat16, (300, 3), 0),
        (np.int64, (3, 64), 1),
        (np.uint32, (5, 9), None),
        (bool, (4096,), 0),
        (np.float16, (2, 4500), 1),
        (np.int8, (8192,), 0),
    ],
)
def test_sorts_are_stable(cuda, dtype, shape, axis):
    x = awkward(dtype, *shape)
    values, order = on_device(lambda x: (np.sort(x, axis), x.argsort(axis, kind="stable")), x)(x)
    assert_same(order, stable_order(x, axis))
    assert values.tobytes() == np.take_along_axis(x, order, axis).tobytes()


def test_selection_keeps_the_order_of_ties_and_stores_little(cuda, emulator):
    def ends(x):
        return np.argsort(x, kind="stable")[:, 1:4], np.argsort(x[::-1], kind="stable")[:, ::-1][:, :3]

    x = awkward(F4, 3, 20_003)
    x[1], x[2, -2:] = np.nan, -np.inf
    compiled = on_device(ends, x)
    if emulator is not None:
        emulator.memory.sectors.clear()
    check(ends, x, compiled=compiled)
    if emulator is not None:
        assert emulator.memory.sectors["store"] < x.nbytes / 32 / 4


def test_partitions_are_valid(cuda):
    def top(x):
        return np.argpartition(-x, 2)[:, :2], np.partition(x, -3, axis=1)[:, -3:], np.partition(x, [1, 4], 0)

    x = normal(6, 30)
    positions, values, columns = on_device(top, x)(x)
    assert_same(np.sort(positions), np.sort(top(x)[0]))
    assert_same([np.sort(values), columns[[1, 4]]], [np.sort(top(x)[1]), top(x)[2][[1, 4]]], exact=True)


@pytest.mark.parametrize("order", [np.argsort, lambda x: np.argpartition(x, 3)], ids=["sort", "partition"])
def test_python_sees_the_kernels_order_of_ties(cuda, order):
    def program(x):
        first = order(x)[:3]
        return np.zeros(first), first, tracejit.vmap(order)(x[None])[0, :3].tolist()

    ties = np.ones(300, F4)
    ties[0] = 2
    for compiled, x in (strict(program, cuda), ties), (strict(program, None), tracejit.to_device(ties, cuda)):
        for _ in range(2):
            zeros, first, listed = compiled(x)
            assert [*zeros.shape] == tracejit.to_device(first, "cpu").tolist() == listed == [1, 2, 3]
        assert compiled.cache_info()[:2] == (1, 1)


def test_sorts_in_place_in_loops_and_under_transforms(cuda):
    def program(x):
        x[1].sort()
        total, _ = tracejit.scan(lambda total, row: (np.sort(total + row), None), x[0], x)
        slopes = tracejit.vmap(tracejit.grad(lambda row: (np.sort(row)[-2:] * [1, 2]).sum()))(x)
        return total, slopes, tracejit.vmap(lambda row: np.searchsorted(x[1], row))(x)

    check_on_device(program, normal(4, 6), reference=strict(program, "cpu"))


@pytest.mark.parametrize("length", [1, 37])
def test_searchsorted(cuda, length):
    def found(row, values):
        return (
            np.searchsorted(row, values),
            row.searchsorted(values[0, 0], "right"),
            np.searchsorted(row, [0, 1], "right"),
        )

    check_on_device(found, np.sort(awkward(F4, length)), awkward(np.float64, 9, 20))


def test_bincount_checks_its_labels(cuda):
    def counts(labels, weights):
        return np.bincount(labels), np.bincount(labels, weights, minlength=12)

    labels, weights = np.arange(400) % 9, normal(400, dtype=F4)
    compiled = on_device(counts, labels, weights)
    for other in (labels, labels[::-1] // 2 * 2, labels + 1):
        check(counts, other, weights, compiled=compiled)
    with pytest.raises(ValueError, match="negative"):
        compiled(np.where(labels == 3, -1, labels), weights)


def test_what_has_no_kernels_is_still_right(cuda):
    def others(z, x):
        return np.sort(z), np.searchsorted(x, x, sorter=np.argsort(x))

    check(others, normal(5) + 1j, normal(6), device=cuda)


def test_the_work_of_a_sort_is_linear(cuda, emulator):
    if emulator is None:
        pytest.skip("only the emulator counts instructions")
    work = []
    for length in (8192, 65_536):
        before = emulator.instructions
        check_on_device(np.sort, awkward(np.int8, length))
        work.append((emulator.instructions - before) / length)
    assert work[1] <= 1.1 * work[0]


def transformer(weights, tokens):
    x = weights["tokens"][tokens] + weights["places"][np.arange(tokens.shape[-1])]
    scores = x @ weights["attention"] @ x.swapaxes(-1, -2)
    x = x + tracejit.nn.softmax(np.where(np.tri(tokens.shape[-1], dtype=bool), scores, -np.inf), axis=-1) @ x
    return x @ weights["tokens"].T


def transformer_weights(vocabulary, length, width):
    shapes = {"tokens": (vocabulary, width), "places": (length, width), "attention": (width, width)}
    return {name: np.zeros(shape, F4) for name, shape in shapes.items()}


def training_step(weights, tokens, labels):
    def loss(weights):
        logits = transformer(weights, tokens).reshape(labels.size, -1)
        return -tracejit.nn.log_softmax(logits, axis=-1)[np.arange(labels.size), labels.ravel()].mean()

    for name, slope in tracejit.grad(loss)(weights).items():
        weights[name] -= 0.1 * slope


def decoding_step(weights, tokens, uniform):
    logits = transformer(weights, tokens)[0, -1]
    best = np.argpartition(logits, -50)[-50:]
    best = best[np.argsort(-logits[best])]
    shares = np.cumsum(tracejit.nn.softmax(logits[best], axis=0))
    return best[np.minimum(np.searchsorted(shares, uniform), 49)]


def test_a_language_model_trains_and_decodes_without_the_host(cuda):
    weights, tokens = transformer_weights(50_257, 128, 16), np.zeros((8, 128), int)
    on_device(training_step, weights, tokens, tokens.copy())
    on_device(decoding_step, weights, tokens[:1], 0.5)


def test_a_small_language_model_trains_and_decodes_rightly(cuda):
    weights = {name: normal(*x.shape, dtype=F4) / 2 for name, x in transformer_weights(70, 10, 4).items()}
    tokens, labels = np.random.default_rng(0).integers(0, 70, (2, 2, 10))

    def interpreted(function, *args):
        with interpreting():
            return strict(function)(*args)

    check(training_step, weights, tokens, labels, device=cuda, reference=partial(interpreted, training_step))
    decode, expected = strict(decoding_step, cuda), partial(interpreted, decoding_step)
    for uniform in (0.0, 0.5, 0.9, 1.5):
        check(decoding_step, weights, tokens[:1], uniform, compiled=decode, reference=expected)
