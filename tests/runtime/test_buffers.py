import ctypes
import mmap

import numpy as np
import pytest

from tests import references
from tests.support import check, normal, strict
from tracejit import nn
from tracejit.ir.graph import ArrayType
from tracejit.runtime import memory


def test_a_result_is_recycled_only_when_its_last_view_is_gone():
    double, x = strict(lambda x: x * 2), np.ones(100_003)
    first = double(x)
    address, view = first.ctypes.data, first[5:].reshape(2, -1).T
    del first
    second = double(x + 1)
    assert second.ctypes.data != address and (view == 2).all()
    del view
    assert double(x).ctypes.data == address
    assert (second == 4).all() and second.flags.writeable


def spare_bytes():
    return sum(size * len(blocks) for size, blocks in memory._spare.items())


def test_ever_new_shapes_share_a_few_blocks():
    before = spare_bytes()
    for size in range(100_000, 101_000):
        assert memory.allocator(ArrayType((size,), np.dtype("f4")), (1,))().shape == (size,)
    assert spare_bytes() - before < 1 << 20


def test_spare_results_are_given_back_beyond_a_limit():
    results = [memory.allocator(ArrayType((size << 20,), np.dtype("u1")), (1,))() for size in range(10, 60)]
    del results
    assert 200 << 20 < spare_bytes() <= 256 << 20


@pytest.mark.parametrize("wanted", ["result", "temporary"])
def test_an_impossible_allocation_is_a_memory_error_that_changes_nothing(wanted):
    def huge(x):
        x += 1
        table = x[:, None, None] * x[:, None] * x
        if wanted == "temporary":
            table[0] = 0
            return table.sum()
        return table

    x = np.zeros(100_000)
    with pytest.raises(MemoryError):
        strict(huge)(x)
    assert not x.any()


def fenced(values, at_end):
    """A copy that touches an unreadable page, so that a stray access of one byte kills the process."""
    page = mmap.PAGESIZE
    usable = -(-values.nbytes // page) * page
    pages = np.frombuffer(mmap.mmap(-1, usable + 2 * page), np.uint8)
    for start in (0, page + usable):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + start), page, 0) == 0
    start = page + (usable - values.nbytes) * at_end
    array = pages[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    array[...] = values
    return array


def in_place(x, nn):
    x[..., ::-1] *= 2
    x[..., 1::2] += 1


EDGES = {
    "pad": lambda x, nn: np.pad(x, 3),
    "strides": lambda x, nn: (x[..., ::2] + 1, x[..., ::-3] + 1, x.T.copy(), x.sum(-1)),
    "in place": in_place,
    "conv": lambda x, nn: nn.conv(x, x.reshape(5, 1, 3, -1)[..., -3:].repeat(5, 1), padding=2, stride=(1, 2)),
    "pool": lambda x, nn: nn.max_pool(x, 3, stride=2, padding=1),
}


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("name", EDGES)
def test_kernels_stay_inside_their_arrays(name, at_end):
    x = fenced(normal(1, 5, 9, 37, dtype=np.float32), at_end)
    check(lambda x: EDGES[name](x, nn), x, reference=lambda x: EDGES[name](x, references))


@pytest.mark.parametrize("index", [37, -38, 10**6, -(2**62), 2**63 - 1])
def test_a_bad_index_touches_no_memory(index):
    def bump(x, where):
        x[where] += 1

    x = fenced(np.zeros(37), at_end=index > 0)
    with pytest.raises(IndexError, match=str(index)):
        strict(bump)(x, np.array([0, index, 1]))
    assert not x.any()
