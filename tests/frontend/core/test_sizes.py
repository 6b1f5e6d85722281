"""An extent that has changed is symbolic. The function still means what it does in NumPy, and is rarely traced."""

import math
import operator

import numpy as np
import pytest

import tracejit
from tests.support import assert_same, check, interpreting, normal, strict
from tracejit import nn
from tracejit.frontend.dispatch import implements
from tracejit.ir.sizes import Size

ROWS = (5, 7, 12, 9, 6, 11)
TABLE = tracejit.freeze(normal(16, 4))


def shifted(x):
    x[1:] += x[:-1]
    x[-1, ::2] = len(x)
    return x[::-2], x.T, x


def caught(x):
    try:
        return x.reshape(-1, 7)
    except ValueError:
        return x


def summed_rows(x):
    return tracejit.scan(lambda total, row: (total + row, total * row), np.zeros(x.shape[1]), x, reverse=True)


def loss(x):
    first, second = np.split(np.sqrt(abs(x) * (np.arange(len(x)) > 0)[:, None])[1:], 2, axis=1)
    y = x * x
    y[2:, 1] = 0
    return np.mean(first * second) + y.sum() + np.log(y + 1)[np.arange(len(x)), x.argmax(1)].sum()


def pooled(x):
    image = np.tile(x, 2)[None, None]
    y = nn.conv(image, np.ones((2, 1, 3, 3)), stride=2, padding="same")
    average = nn.avg_pool(y, 2, stride=1, padding=1, count_padding=False)
    return nn.global_avg_pool(average).sum() + nn.global_max_pool(nn.max_pool(image, 3, stride=2, padding=1)).sum()


FUNCTIONS = {
    "questions": lambda x: (x.shape, len(x), x.size, x.nbytes, x.T.strides, np.shape(x), np.size(x, 0), x.ndim),
    "indirect questions": lambda x: (
        getattr(x, "shape"),  # noqa: B009
        tracejit.tree.map_leaves(operator.attrgetter("size"), [x]),
        [*map(len, [x])],
        type(len(x)),
        isinstance(x.shape[0], int),
    ),
    "arithmetic": lambda x: (x / len(x), x * len(x) ** -0.5, np.sqrt(len(x)), len(x) / 2, math.ceil(x.size / 3)),
    "tests": lambda x: (x.shape == (len(x), 4), len(x) > 3, min(len(x), 512), len(x) in (0, 1), bool(x.size)),
    "reshapes": lambda x: (x.reshape(-1, 2), x.reshape(math.prod(x.shape)), x.T.reshape(np.prod(x.shape)), x[:, None]),
    "slices": lambda x: (x[-1], x[1:], x[::2], x[-3:], x[: len(x) // 2], x[len(x) - 2], x[:99], TABLE[2 : 2 + len(x)]),
    "fractions": lambda x: (x[: int(0.8 * len(x))], np.zeros(math.ceil(len(x) / 2))),
    "writes": shifted,
    "joins": lambda x: (np.concatenate([x, x[1:]]), np.stack([x, x]), np.tile(x, (2, 1)), x.repeat(len(x), 1)),
    "pads": lambda x: [
        *[np.pad(x, ((1, 13), (0, 0)), mode) for mode in ("edge", "wrap", "reflect", "symmetric")],
        np.pad(x, ((0, 16 - len(x)), (1, 1))),
        np.roll(x, (-1, 2), 0),
    ],
    "grids": lambda x: (
        np.arange(1, len(x), 2, dtype=np.float32),
        np.linspace(-1, 2, len(x)),
        np.triu(np.ones((len(x), len(x))), 1) + np.eye(len(x)) + np.tri(len(x), k=-1),
        np.full(x.shape, len(x)),
    ),
    "statistics": lambda x: (x.mean(), x.std(0, ddof=1), x.argmax(0), x.cumsum(0), np.einsum("ij,kj->ik", x, x)),
    "scan": summed_rows,
    "vmap": lambda x: tracejit.vmap(lambda row: row @ x.T)(x),
    "grad": lambda x: tracejit.grad(loss)(x),
    "jacobian": lambda x: tracejit.jacobian(lambda y: y[1:] * y[0, 0])(x),
    "networks": lambda x: (tracejit.grad(pooled)(x), nn.attention(x, x, x, causal=True)),
}


def traces_of(function, calls, looseness=16):
    """Check each call against NumPy, and return how many traces they took."""
    compiled = strict(function)
    with interpreting():
        for args in calls:
            check(function, *args, compiled=compiled, looseness=looseness)
    return compiled.cache_info().misses


@pytest.mark.parametrize("name", FUNCTIONS)
def test_one_trace_serves_every_length(name):
    assert traces_of(FUNCTIONS[name], [[normal(n, 4, seed=n)] for n in ROWS]) == 2


@pytest.mark.parametrize("name", ["questions", "reshapes", "joins", "grids"])
def test_lengths_of_zero_and_one_have_their_own_traces(name):
    assert traces_of(FUNCTIONS[name], [[normal(n, 4)] for n in (3, 4, 1, 0, 2, 1)]) >= 4


LAYOUTS = {
    "Fortran": lambda n: np.asfortranarray(normal(n, n + 1)),
    "gaps": lambda n: normal(3, 16, 2)[:, :n],
    "columns": lambda n: normal(4, n)[:, 1],
    "reversed": lambda n: normal(n, n + 2)[::-1, ::2],
    "unit axes": lambda n: normal(n, 3)[None, :, None],
    "broadcast": lambda n: np.broadcast_to(normal(3), (n, 3)),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_any_layout_may_change_its_size(name):
    def views(x):
        return x + 1, x.flags.c_contiguous, x[::-1]

    compiled = strict(views)
    with interpreting():
        for n in ROWS:
            result, expected = compiled(x := LAYOUTS[name](n)), views(x)
            assert_same(result, expected)
            assert np.shares_memory(result[2], x) and result[0].flags.c_contiguous == expected[0].flags.c_contiguous
    assert compiled.cache_info().misses == 2


@pytest.mark.parametrize("kind", [int, np.int64, np.int32, np.array])
def test_a_cache_is_written_and_read_at_any_position(kind):
    def attend(cache, keys, position):
        end = position + len(keys)
        cache[:, position:end] = keys.T
        cache[0, position] += 1
        return np.tri(len(keys), end, position) * (keys @ cache[:, :end]) + TABLE[position:end, :1]

    cache, calls = np.zeros((3, 16)), [(2, 1), (3, 3), (2, 14), (4, 0), (3, 7)]
    assert traces_of(attend, [(cache, normal(count, 3), kind(position)) for count, position in calls]) == 2


def test_bounds_are_clamped_and_wrap_as_in_numpy():
    def picked(x, start, stop):
        return x[start:stop], x[stop:start:-2], x[: np.int8(100) + np.int8(stop * 9)]

    with np.errstate(over="ignore"):
        traces_of(picked, [(normal(n), a, b) for n in (6, 4) for a in (-9, -2, 0, 3, 2**70) for b in (-5, 1, 4, 9)])


def test_extents_that_have_differed_stay_apart():
    shapes = [(3, 3), (4, 4), (5, 5), (5, 6), (7, 7), (2, 9), (9, 9)]
    assert traces_of(lambda x, y: np.outer(x, y), [(normal(m), normal(n)) for m, n in shapes]) == 3


def test_closures_of_one_function_keep_constant_shapes():
    def layer(w):
        return lambda x: x @ w

    layers = [layer(normal(2, 3)), layer(normal(3, 4))]
    assert "symbolic" not in strict(lambda x: layers[1](layers[0](x))).explain(normal(5, 2)).summary()


def test_python_pins_a_size_and_the_graph_stays_the_same():
    def padded(x):
        count = len(list(range(len(x))))
        return x + np.ones((count, 1)) * np.arange(len(x)).tolist()[1]

    assert traces_of(padded, [[normal(n, 4)] for n in ROWS]) == len(ROWS)
    compiled = strict(padded)
    with interpreting():
        compiled(normal(3, 4))
    first, second = (compiled.explain(normal(n, 4)) for n in (5, 6))
    assert first.graph == second.graph and "n0 = 5 is axis 0 of `x`" in first.summary()
    line = padded.__code__.co_firstlineno + 1
    assert f"axis 0 of `x` changes, and its value is needed at test_sizes.py:{line}" in " ".join(str(first).split())


def test_errors_speak_of_real_sizes():
    assert traces_of(caught, [[normal(n, 4)] for n in (3, 5, 7, 14, 21, 6)]) == 4
    compiled = strict(lambda x, y: nn.l2_loss(x, y))
    with interpreting():
        compiled(normal(3), normal(3))
        with pytest.raises(ValueError, match=r"\(4,\), not \(5,\)"):
            compiled(normal(4), normal(5))


def test_what_fails_only_with_symbols_is_traced_with_constants(monkeypatch):
    def fussy(a):
        assert not isinstance(a.extents[0], Size)
        return a * 2

    monkeypatch.setitem(implements, np.i0, fussy)
    compiled = strict(lambda x: np.i0(x))
    with interpreting():
        for n in ROWS:
            assert_same(compiled(x := normal(n)), x * 2)


def test_arguments_that_come_to_overlap_are_noticed():
    def doubled(x, y):
        x *= 2
        return x.sum() + y.sum()

    compiled = tracejit.compile(doubled, strict=True)
    with interpreting():
        memory = np.ones(12)
        for n in (3, 4, 5, 8):
            expected = np.ones(12)
            memory[:] = 1
            assert compiled(memory[:n], memory[6:]) == doubled(expected[:n], expected[6:])


def test_keys_that_no_query_sees_have_no_part_in_a_gradient():
    gradient = tracejit.grad(lambda q, k: np.where(np.tri(len(q), len(k), dtype=bool), np.tanh(q @ k.T), 0).sum())
    with interpreting():
        for queries, keys in (3, 2), (5, 4), (6, 6), (3, 5), (4, 9):
            k = np.where(np.arange(keys)[:, None] < queries, normal(keys, 2), np.nan)
            assert np.isfinite(gradient(normal(queries, 2), k)).all()
    assert gradient.cache_info().misses == 3


def test_a_pullback_keeps_the_sizes_of_its_call():
    def cubes(x):
        return (x[1:] ** 3).mean(0)

    with interpreting():
        pullbacks = [(x := normal(n, 2), tracejit.vjp(cubes, x)[1]) for n in ROWS]
        for x, pullback in pullbacks:
            assert_same(pullback(np.ones(2))[0], 3 * x**2 * (np.arange(len(x)) > 0)[:, None] / (len(x) - 1))
    assert len({pullback.args[0] for _, pullback in pullbacks}) <= 2


def test_arrays_may_change_their_size_wherever_they_are(device):
    class Model:
        pass

    model, other = Model(), {}

    def joined(items):
        return np.concatenate([model.cache, other["keys"], *items]) * 2

    compiled = strict(joined, device)
    for n in 2, 3, 5:
        model.cache, other["keys"] = normal(n, 4)[:, ::2], normal(n + 1, 2)
        items = [normal(2, n).T, normal(2 * n, 2)]
        assert_same(np.asarray(compiled([items[0], tracejit.to_device(items[1], device)])), joined(items))
    assert compiled.cache_info().misses == 2


def test_arrays_made_of_sizes_have_the_same_bits_as_constants_and_as_symbols():
    def function(x):
        bell, angles = np.exp(-(np.linspace(-2, 2, len(x)) ** 2)), np.arange(len(x)) * 0.1
        return bell / bell.sum(), x * angles.mean(), (x * np.cos(angles)).sum(), x * np.full(len(x), 0.1).sum()

    used = strict(function)
    used(normal(90))
    for x in normal(117), normal(301):
        assert_same(check(function, x, compiled=used), strict(function)(x), exact=True)


@pytest.mark.parametrize(
    "power",
    [lambda x, k: x**k, lambda x, k: np.power(abs(x), k / 6), lambda x, k: (x > 0) ** (k - 1)],
    ids=["product", "root", "boolean"],
)
def test_an_exponent_that_has_changed_gives_what_a_constant_one_does(power):
    x, compiled = normal(64, dtype=np.float32), strict(power)
    for k in (7, 8, 9):
        compiled(x, k)
    assert compiled.cache_info().misses == 2
    assert_same(compiled(x, 3), strict(power)(x, 3), exact=True)
