"""Results share memory, with the arguments and with each other, as they do in NumPy."""

import itertools
import random

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided, sliding_window_view

import tracejit
from tests.support import assert_same, interpreting, normal, strict


def geometry(results, x):
    """Each result's place in the argument or in the first result, and whether it can be written."""

    def place(array, base):
        if not np.shares_memory(array, base):
            return None
        steps = [stride for stride, extent in zip(array.strides, array.shape) if extent > 1]
        return array.ctypes.data - base.ctypes.data, steps

    return [(place(y, x), y is not results[0] and place(y, results[0]), y.flags.writeable) for y in results]


def with_temporary(x, i):
    y = x * 2
    return y, y[i], y.T[1:, i]


def bits_of_temporary(x, i):
    y = x * 2
    return y.view(np.int64), y.view(np.uint8)[i]


def written_bits(x, i):
    bits = (x * 2).view(np.int64)
    bits += 1
    return bits, bits[i]


def written_then_viewed(x, i):
    x[i] = 3
    return x[i].view(np.int64).view(np.uint8)[8:], x.view(np.complex128)


RETURNS = {
    "row": lambda x, i: [x[i]],
    "from data": lambda x, i: [x[x[:, 0].argmax()], x[::-1, x[0].argmin()][1:]],
    "chain": lambda x, i: [x.reshape(2, 2, 6)[1, i % 2].reshape(3, 2).T[i % 2]],
    "temporary": with_temporary,
    "bits": lambda x, i: [x.view(np.int64)[i], x[i].view("u1")],
    "bits of a temporary": bits_of_temporary,
    "written bits": written_bits,
    "written then viewed": written_then_viewed,
    "read-only": lambda x, i: [x.diagonal(), np.broadcast_to(x[i], (2, 6)), sliding_window_view(x[i], 2)],
    "read-only temporaries": lambda x, i: [(x + 1).diagonal(), np.broadcast_to(x[i] + 1, (2, 6))],
    "writable windows": lambda x, i: [as_strided(x[i], (3, 2), (8, 8)), sliding_window_view(x, 2, 0, writeable=True)],
}


@pytest.mark.parametrize("name", RETURNS)
def test_results_alias_as_in_numpy(name):
    function, compiled = RETURNS[name], strict(RETURNS[name])
    for i in (0, 1, 2, 3, -1, -2):
        ours, theirs = normal(4, 6, seed=i + 2), normal(4, 6, seed=i + 2)
        actual, expected = compiled(ours, i), function(theirs, i)
        assert_same((actual, ours), (expected, theirs))
        assert geometry(actual, ours) == geometry(expected, theirs)
    assert compiled.cache_info().misses <= 2


def test_a_stored_row_is_a_view():
    @strict
    def remember(state, table, i):
        state["row"] = table[i]

    state, table = {"row": None}, np.zeros((5, 2))
    for i in range(5):
        remember(state, table, i)
        state["row"] += i
    assert table[:, 1].tolist() == [0, 1, 2, 3, 4]


def test_a_library_step_that_returns_a_view_is_repeated():
    compiled = strict(lambda x: np.trim_zeros(x))
    for x in np.array([0.0, 1, 2, 0]), np.array([0.0, 0, 1, 2]):
        compiled(x)[:] = 7
        assert sorted(x) == [0, 0, 7, 7]


def test_a_view_follows_an_argument_that_becomes_writable():
    compiled, x = strict(lambda x: (x[0], x.diagonal())), normal(3, 3)
    for is_writable in (False, True, False):
        x.flags.writeable = is_writable
        assert [y.flags.writeable for y in compiled(x)] == [is_writable, False]


def test_an_argument_picked_at_random_is_not_returned_as_a_copy():
    generator = random.Random(0)
    with pytest.raises(tracejit.TraceError, match="shares memory with an argument"):
        strict(lambda a, b: generator.choice([a, b]))(normal(3), normal(3, seed=1))


def test_a_write_is_refused_while_a_view_of_a_view_is_alive():
    def stale(x):
        octets = x.view(np.int64).view(np.uint8)
        x[0] = 1
        return octets.sum()

    with pytest.raises(tracejit.TraceError, match="shares memory"):
        strict(stale)(normal(3))


def test_results_on_the_gpu_are_views(cuda):
    fill = strict(lambda y: y.fill(0))
    for function in RETURNS["row"], RETURNS["bits"], with_temporary:
        ours, theirs = tracejit.to_device(normal(4, 6), cuda), normal(4, 6)
        actual, expected = strict(function)(ours, np.int64(1)), function(theirs, 1)
        fill(actual[-1])
        expected[-1].fill(0)
        assert_same([*map(np.asarray, (ours, *actual))], [theirs, *expected])


def test_two_maps_of_one_file_overlap(tmp_path):
    def shift(target, source):
        target[:] = 5
        return source.sum()

    for name in "ab":
        np.zeros(2000).tofile(tmp_path / name)
    first, other = (np.memmap(tmp_path / name, float) for name in "ab")
    second, compiled = np.memmap(tmp_path / "a", float, offset=8000), strict(shift)
    assert compiled(first[:1000], second) == compiled(other[1000:], second) == 0
    with pytest.raises(tracejit.TraceError, match="overlaps"):
        compiled(np.asarray(first)[500:1500], second)
    with pytest.warns(tracejit.FallbackWarning):
        assert tracejit.compile(shift)(first[500:1500], second) == 2500


LAYOUTS = [np.ascontiguousarray, np.asfortranarray, lambda x: np.flip(np.flip(x).copy())]


@pytest.mark.parametrize("shape", [(12,), (3, 4)])
def test_the_last_of_several_stores_is_numpys(shape):
    def store(line, table, indices, values):
        line[indices] = values
        table[indices, indices] = values

    indices = np.array([0, 1, 2, 0, 1, 2, 1, 0, 2, 0, 0, 1]).reshape(shape)
    for index_layout, value_layout in itertools.product(LAYOUTS, repeat=2):
        ours, theirs = ([np.zeros(3), np.zeros((3, 3))] for _ in range(2))
        with interpreting():
            strict(store)(*ours, index_layout(indices), value_layout(normal(*shape)))
        store(*theirs, index_layout(indices), value_layout(normal(*shape)))
        assert_same(ours, theirs)
