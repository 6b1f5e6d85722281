"""Products whose extents change: few kernels serve them all, with the bits of a kernel for one shape."""

import numpy as np
import pytest

import tracejit
from tests.support import assert_same, normal, strict
from tracejit import nn, vjp
from tracejit.codegen.cpu import templates
from tracejit.runtime import program


@pytest.fixture
def products(monkeypatch, tmp_path):
    """The template of each product compiled with symbols."""
    made, template_for = [], templates.template_for

    def recording(kernel, target):
        template = template_for(kernel, target)
        made.extend([type(template).__name__] if kernel.product and kernel.symbols else [])
        return template

    monkeypatch.setenv("TRACEJIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(templates, "template_for", recording)
    return made


def singles(*shape):
    return normal(*shape, dtype=np.float32)


def check_bits(function, first, *others):
    generic = strict(function)
    generic(*first)
    for arguments in others:
        assert_same(generic(*arguments), strict(lambda *arguments: function(*arguments))(*arguments), exact=True)


def test_one_kernel_serves_any_rows_depth_and_columns(products):
    shapes = [(20, 30, 40), (37, 301, 90), (2, 3, 5), (301, 137, 700), (8, 272, 32)]
    check_bits(np.matmul, *[(singles(rows, depth), singles(depth, columns)) for rows, depth, columns in shapes])
    assert len(products) == 1


def test_attention_over_part_of_a_cache(products):
    def attend(q, cache):
        keys = cache[:, : q.shape[1]]
        return q @ keys.swapaxes(1, 2) @ keys

    cache = singles(3, 200, 32)
    check_bits(attend, *[(singles(3, length, 32), cache) for length in (20, 9, 145)])
    assert len(products) == 2


def three_modes(**options):
    def function(x, w):
        y, pullback = vjp(lambda x, w: nn.conv(x, w, **options), x, w)
        return y, *pullback(y)

    return function


def test_a_strided_convolution_has_no_guard_on_parity(products):
    w, shapes = singles(24, 4, 3, 3), [(2, 20, 21), (3, 18, 30), (5, 11, 15)]
    check_bits(three_modes(stride=2, padding=1, groups=2), *[(singles(n, 8, h, side), w) for n, h, side in shapes])
    assert products == ["DirectProductTemplate"] * 3


def test_winograd_sends_the_same_rows_to_the_direct_sum(products):
    """The later batches are large enough for their weight gradients to be summed in parts."""
    w, shapes = singles(48, 32, 3, 3), [(2, 6, 7), (3, 35, 30), (4, 39, 30)]
    images = [singles(n, 32, h, side) * np.exp(2 * singles(n, 1, h, side)) for n, h, side in shapes]
    check_bits(three_modes(padding=1), *[(x, w) for x in images])
    assert products == ["WinogradTemplate"] * 3


def test_one_row_reads_the_same_packed_weights_as_many(monkeypatch):

    sizes, empty = [], program._empty_constant
    monkeypatch.setattr(program, "_empty_constant", lambda buffer: sizes.append(buffer.type.size) or empty(buffer))
    w, x = tracejit.freeze(singles(600, 450)), singles(9, 600)
    dense = strict(lambda x: x @ w)
    many = dense(x)
    assert_same(many, x @ w, looseness=10)
    for rows in 1, 5:
        assert_same(dense(x[:rows]), many[:rows], exact=True)
    assert len(sizes) == 1
