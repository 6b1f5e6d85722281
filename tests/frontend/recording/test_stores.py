"""A call stores only to the elements that the user's code wrote, and a failed guard stores nothing."""

import mmap
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import tracejit
from tests.support import assert_same, check, interpreting, normal, strict

SHAPE = 6, 20
INDICES = np.array([4, 1, 4])
MASK = normal(*SHAPE) > 0.5


class Watched:
    """An array in a private map of a file. A page that has been stored to no longer follows the file."""

    def __init__(self, contents, strides, offset=0):
        self._size = offset + contents.shape[0] * strides[0] + mmap.PAGESIZE
        with tempfile.TemporaryFile() as file:
            file.truncate(self._size)
            self._shared = mmap.mmap(file.fileno(), self._size)
            self._private = mmap.mmap(file.fileno(), self._size, access=mmap.ACCESS_COPY)
        np.ndarray(contents.shape, contents.dtype, self._shared, offset, strides)[...] = contents
        self.array = np.ndarray(contents.shape, contents.dtype, self._private, offset, strides)

    def stored_pages(self):
        shared, private = (np.frombuffer(x, np.uint8)[:: mmap.PAGESIZE] for x in (self._shared, self._private))
        before = private.copy()
        shared += 1
        stored = private == before
        shared -= 1
        return set(np.flatnonzero(stored).tolist())


def page_for_each_element(contents):
    return Watched(contents, (contents.shape[1] * mmap.PAGESIZE, mmap.PAGESIZE))


def plain_while_loop(goes_on, body, value):
    while goes_on(value):
        value = body(value)


def in_plain_python(function, *args):
    """Called by themselves, the transforms would compile too."""
    with mock.patch.multiple(
        tracejit,
        cond=lambda choice, first, second: first() if choice else second(),
        scan=lambda body, _, rows: [body(None, row) for row in rows],
        while_loop=plain_while_loop,
        vmap=lambda example: lambda rows: np.array([example(row) for row in rows]),
        value_and_grad=lambda loss: lambda w: (loss(w), None),
    ):
        return function(*args)


def check_stores(function, watch, contents, *others, compiled=None):
    ours, theirs = watch(contents), watch(contents)
    expected = in_plain_python(function, theirs.array, *others)
    assert_same((compiled or strict(function))(ours.array, *others), expected, looseness=4)
    assert_same(ours.array, theirs.array, looseness=4)
    assert ours.stored_pages() <= theirs.stored_pages()


def row(x, rows, mask):
    x[2] += 1


def computed_row(x, rows, mask):
    x[rows[0], 3:] *= 2


def index_array(x, rows, mask):
    x[rows] += 1
    np.add.at(x, (0, rows), 1)
    return x[1] * 2


def masks(x, rows, mask):
    x[mask] = 0
    np.copyto(x[1:], 3, where=mask[:-1])
    np.add(x.T, 1, out=x.T, where=mask.T)
    np.putmask(x[0], mask[2], 7)
    x[rows[0]][mask[0]] = 5


def selected_indices(x, rows, mask):
    x[rows[rows < 3], 0] = 1
    x[rows[rows > 9], 1] = 1
    np.add.at(x[:, 2], rows[rows > 3], 1)


def views(x, rows, mask):
    x.reshape(12, 10).T[2:4, 1] = 1
    x[:, 5:9].flat[rows] = 2
    np.fill_diagonal(x[:, :6], 3)
    x[rows[0]].reshape(4, 5)[1:, 0] = 4


def old_contents_needed(x, rows, mask):
    old = x.copy()
    x[1] = 0
    x[rows[0]] = 2
    return old * x


def scratch_copy(x, rows, mask):
    scratch = x.T.copy()
    for column in range(14):
        scratch[column] += 1
    x[0, 0] = scratch.sum()


def stencil(x, rows, mask):
    for _ in range(13):
        old = x.copy()
        x[1:-1, 1:-1] = (x[:-2, 1:-1] + x[2:, 1:-1]) / 2
        x[0, 1:] = old[1, 1:]


def many_sections(x, rows, mask):
    old = x.copy()
    for column in range(1, 19):
        x[1:, column] += x[:-1, column - 1] * old[1:, column + 1]


def guards_between_writes(x, rows, mask):
    for column in range(12):
        x[1, column] += 1
        if x[:2].real.max() > 99:
            break


def library_step(x, rows, mask):
    x[3].sort()
    np.divide.at(x[1], rows, 2)


def in_cond(x, rows, mask):
    tracejit.cond(mask[0, 0], lambda: x[1].fill(0), lambda: x[2, 3:].fill(1))


def all_in_cond(x, rows, mask):
    tracejit.cond(rows[0] < 0, lambda: x.fill(0), lambda: None)
    tracejit.cond(rows[0] > 0, lambda: np.add.at(x, (rows, 1), 1), lambda: x.fill(1))


def mask_in_cond(x, rows, mask):
    tracejit.cond(rows[0] > 0, lambda: np.copyto(x[1], 0, where=mask[0]), lambda: None)


def in_scan(x, rows, mask):
    tracejit.scan(lambda _, index: (None, x[index, :4].fill(0)), None, rows)


def in_while_loop(x, rows, mask):
    def body(turn):
        x[turn, 2] += 1
        return turn + 1

    tracejit.while_loop(lambda turn: turn < rows[0], body, np.int64(1))


def element_loop(x, rows, mask):
    total = 0.0
    for column in range(1, 19):
        if mask[1, column]:
            x[1, column] += x[1, column - 1]
        total += x[1, column]
    return total


def loop_that_keeps_old_contents(x, rows, mask):
    total, other = np.zeros_like(x), x.copy()
    for column in range(14):
        old = x.copy()
        x[2, column] = 1
        other[3, column] = 2
        total += old * x
    return total, other


def loop_with_tests(x, rows, mask):
    for turn in range(12):
        x[rows[turn % 3], turn] += 1


def in_vmap(x, rows, mask):
    def example(line):
        line[3] = 0
        return line.sum()

    return tracejit.vmap(example)(x)


def differentiated(x, rows, mask):
    def loss(w):
        w[1] = 0
        return w.sum()

    return tracejit.value_and_grad(loss)(x)[0]


def components(x, rows, mask):
    x.real[1] = 1
    x.imag[rows, 2] = 2
    x[rows[0]].imag[mask[0]] = 3


WRITERS = [row, computed_row, index_array, masks, selected_indices, views, old_contents_needed, scratch_copy]
WRITERS += [stencil, many_sections, guards_between_writes, library_step]
WRITERS += [element_loop, loop_that_keeps_old_contents, loop_with_tests]
WRITERS += [in_cond, all_in_cond, mask_in_cond, in_scan, in_while_loop, in_vmap, differentiated]


def guarded(function):
    def with_branch(x, rows, mask):
        result = function(x, rows, mask)
        if rows.min() < 0:
            raise ValueError("a negative row")
        return result

    return with_branch


@pytest.mark.parametrize("function", WRITERS + [*map(guarded, WRITERS)], ids=[f.__name__ for f in WRITERS] * 2)
def test_only_written_elements_are_stored(function):
    check_stores(function, page_for_each_element, normal(*SHAPE), INDICES, MASK)


@pytest.mark.parametrize("function", [row, index_array, masks, views, stencil, in_cond, components])
def test_only_written_elements_of_a_complex_array_are_stored(function):
    check_stores(function, page_for_each_element, normal(*SHAPE) + 1j * normal(*SHAPE, seed=1), INDICES, MASK)


@pytest.mark.parametrize("function", [masks, in_scan])
def test_a_numpy_argument_of_a_cuda_program_gets_only_its_changes(function, cuda):
    compiled = strict(guarded(function), cuda)
    check_stores(function, page_for_each_element, normal(*SHAPE), INDICES, MASK, compiled=compiled)


@pytest.mark.parametrize("function", WRITERS)
def test_an_interpreted_call_stores_only_written_elements(function):
    with interpreting():
        check_stores(guarded(function), page_for_each_element, normal(*SHAPE), INDICES, MASK)


def test_debug_nans_stores_only_written_elements():
    compiled = tracejit.compile(masks, strict=True, debug_nans=True)
    check_stores(masks, page_for_each_element, normal(*SHAPE), INDICES, MASK, compiled=compiled)


@pytest.mark.parametrize("dtype", [np.bool_, np.float16, np.float32])
def test_a_vector_stores_only_its_chosen_lanes(dtype, device):
    """A page ends after the third element of each row."""

    def fill(x, mask):
        x[mask] = 1

    def watch(contents):
        return Watched(contents, (2 * mmap.PAGESIZE, contents.itemsize), mmap.PAGESIZE - 3 * contents.itemsize)

    mask = normal(4, 300) > 0
    mask[0, :3], mask[1, 3:], mask[2] = False, False, True
    check_stores(fill, watch, np.zeros(mask.shape, dtype), mask, compiled=strict(fill, device))


@pytest.mark.parametrize(
    "function", [lambda x, *_: x.fill(0), row, masks, stencil, guards_between_writes, in_scan, element_loop]
)
def test_a_failed_guard_stores_nothing(function):
    def maybe(x, rows, mask):
        if rows.min() > 0:
            function(x, rows, mask)

    compiled = strict(maybe)
    compiled(page_for_each_element(normal(*SHAPE)).array, INDICES, MASK)
    watched = page_for_each_element(normal(*SHAPE))
    compiled(watched.array, INDICES - 1, MASK)
    assert not watched.stored_pages()


def test_a_loop_before_a_failed_guard_sees_the_writes_before_it():
    """Without the write, this loop would never end."""

    def count_down(x, limit):
        x[0] = 3
        turns = tracejit.while_loop(lambda turn: turn != x[0], lambda turn: turn + 1, np.float64(0))
        return turns if limit > 0 else -turns

    compiled = strict(count_down)
    assert [compiled(np.full(2, -1.0), np.float64(limit)) for limit in (1, -1)] == [3, -3]


def cached_attention(cache, key, position):
    for layer in range(2):
        cache[layer, position + layer + np.arange(1)] = key
        key = key + cache[layer].sum(axis=0)
    return key


def branch_on_other_rows(cache, key, position):
    cache[:, position] += key
    cache[1, 3] = key
    np.add.at(cache, (0, position), key)
    return 1 if cache[:, 2:7].real.sum() == 80 else 2


def old_row(cache, key, position):
    old = cache.reshape(-1, 16)[5] * 2
    cache[0, position] = key
    return old + cache[0, position]


def row_in_cond(cache, key, position):
    tracejit.cond(position > 0, lambda: cache[0, position].fill(1), lambda: cache[1, 2].fill(2))


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
@pytest.mark.parametrize("function", [cached_attention, branch_on_other_rows, old_row, row_in_cond])
def test_a_row_costs_the_memory_of_a_row(function, dtype):
    cache, key = np.zeros((2, 1 << 14, 16), dtype), np.ones(16, dtype)
    compiled = strict(function)
    report = str(compiled.explain(cache, key, np.array(5)))
    assert int(re.search(r"Temporaries take (\S+) bytes", report)[1].replace(",", "")) < cache.nbytes // 20, report
    expected = function(theirs := cache.copy(), key, np.array(5))
    assert_same((compiled(cache, key, np.array(5)), cache), (expected, theirs))


def few_elements(x, places):
    for i in range(20):
        x[i] += i


def few_elements_after_a_test(x, places):
    x[places[0]] = 1
    few_elements(x, places)
    x[3] *= 2


def few_computed_elements(x, places):
    for i in range(20):
        x[places[i]] += i


def few_elements_in_a_nest(x, places):
    for i in range(20):
        j = 0
        while j < places[i] and j < 9:
            x[i] += j
            j += 1


@pytest.mark.parametrize(
    "function", [few_elements, few_elements_after_a_test, few_computed_elements, few_elements_in_a_nest]
)
def test_a_short_loop_copies_no_long_argument(function):
    x, places, compiled = normal(1 << 16), np.arange(20) * 7 % 13, strict(function)
    report = str(compiled.explain(x, places))
    assert int((re.search(r"Temporaries take (\S+) bytes", report) or [0, "0"])[1].replace(",", "")) < x.nbytes // 20
    check(function, x, places, compiled=compiled)


def test_a_loop_that_meets_a_bad_index_writes_what_numpy_does():
    compiled, places = strict(few_computed_elements), np.arange(20)
    compiled(np.zeros(1000), places)
    places[15], ours, theirs = 1000, np.zeros(1000), np.zeros(1000)
    for function, x in (compiled, ours), (few_computed_elements, theirs):
        with pytest.raises(IndexError):
            function(x, places)
    assert_same(ours, theirs)


def test_a_stencil_that_alternates_stores_only_its_sections():
    def smooth(x, steps):
        for _ in range(steps):
            x[1:-1] = (x[:-2] + x[2:]) / 2

    def watch(contents):
        return Watched(contents, (mmap.PAGESIZE, 8))

    check_stores(smooth, watch, normal(5, mmap.PAGESIZE // 8), 13)


def test_threads_that_write_disjoint_elements_lose_nothing():
    @strict
    def count(out, where, step):
        if step.max() > 0:
            out[where] += step[0]
            out[where[0], ::2] += step[1]

    out, step, parts = np.zeros((64, 1000)), np.ones(2), np.arange(64).reshape(-1, 4).T.copy()
    expected = out.copy()
    for part in parts:
        count.__wrapped__(expected, part, step * 100)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda part: [count(out, part, step) for _ in range(100)], parts))
    assert_same(out, expected)
