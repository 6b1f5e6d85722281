"""Sparse convolution, and how SciPy's matrices reach a compiled function."""

import gc
import re
import weakref
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from scipy import sparse

import tracejit
from tests import references
from tests.differences import check_derivatives
from tests.support import assert_same, interpreting, normal, run_python, strict
from tracejit import TraceError, freeze, grad, nn
from tracejit.nn.sparsity import pattern_of

X = normal(2, 4, 5, 6)


def ragged(lengths, columns, kind=sparse.csr_array, dtype=np.float64):
    """Its indices are unsorted, and repeat."""
    count = sum(lengths)
    indices = np.random.default_rng(count).integers(columns, size=count)
    return kind((normal(count, dtype=dtype), indices, np.cumsum([0, *lengths])), (len(lengths), columns))


def blocked(lengths, columns, side, kind=sparse.bsr_array):
    pattern = ragged(lengths, columns // side)
    return kind((normal(pattern.nnz, side, side), pattern.indices, pattern.indptr), (len(lengths) * side, columns))


def reference(x, matrix, b=None, *, size=1, values=None, **options):
    if values is not None:
        matrix = type(matrix)((values, matrix.indices, matrix.indptr), matrix.shape)
    w = matrix.toarray().reshape(matrix.shape[0], x.shape[1], *references.per_axis(size, x.ndim - 2))
    return references.conv(x, w, b, **options)


CASES = {
    "pointwise": (X, ragged([2, 3, 2], 4), {}),
    "uneven": (X, ragged([1, 0, 40, 2, 0, 9, 1, 0], 36, sparse.csr_matrix), {"size": 3, "padding": 1}),
    "strided": (X, ragged([5, 0, 6], 24), {"size": (2, 3), "stride": (2, 1), "padding": [(0, 1), (2, 0)]}),
    "blocks": (X, blocked([3, 0, 14], 36, 2), {"size": 3, "stride": 2, "padding": "same"}),
    "block matrix": (X, blocked([2, 1], 16, 4, sparse.bsr_matrix), {"size": 2}),
    "no entries": (X, sparse.csr_array((3, 4)), {}),
    "no examples": (X[:0], ragged([2, 3], 4), {}),
    "one axis": (normal(2, 3, 9), ragged([4, 2], 9), {"size": 3, "padding": 2}),
    "three axes": (normal(1, 2, 3, 4, 3), ragged([7, 6], 16), {"size": 2}),
    "float32": (X.astype(np.float32), ragged([2, 9], 4, dtype=np.float32), {}),
    "wider matrix": (X.astype(np.float32), ragged([2, 3], 4), {}),
    "integer matrix": (X, sparse.csr_array(np.arange(8).reshape(2, 4) % 3), {}),
    "channels last": (normal(2, 5, 6, 4).transpose(0, 3, 1, 2), ragged([7, 9], 16), {"size": 2, "padding": 1}),
}


@pytest.mark.parametrize("case", CASES)
def test_values(case, device):
    x, matrix, options = CASES[case]
    b = normal(matrix.shape[0], dtype=x.dtype)
    actual = strict(lambda x, matrix, b: nn.sparse_conv(x, matrix, b, **options), device)(x, matrix, b)
    assert_same(actual, reference(x, matrix, b, **options))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_floats_are_summed_in_float32(dtype, device):
    matrix, x = sparse.csr_array(np.ones((1, 3), np.float32)), np.array([4096, 1, -4096], dtype).reshape(1, 3, 1)
    y, gradient = strict(
        lambda x: (nn.sparse_conv(x, matrix), grad(lambda x: nn.sparse_conv(x, matrix).sum())(x)), device
    )(x)
    assert (y.dtype, y.item(), gradient.dtype, gradient.ravel().tolist()) == (dtype, 1, dtype, [1, 1, 1])


def test_the_matrix_follows_x_to_the_gpu(cuda):
    matrix, x = ragged([2, 3, 1], 4), tracejit.to_device(X, cuda)
    for _ in range(2):
        assert_same(tracejit.to_device(nn.sparse_conv(x, matrix), "cpu"), reference(X, matrix))
        matrix.data *= 2
        matrix.indices[:] = matrix.indices[::-1]


def test_a_matrix_without_rows():
    assert nn.sparse_conv(X, sparse.csr_array((0, 4))).shape == (2, 0, 5, 6)


def test_random_patterns_and_their_gradients():
    rng = np.random.default_rng(0)
    for _ in range(40):
        lengths = (rng.pareto(1, rng.integers(1, 12)) * 2).astype(int).clip(0, 60).tolist()
        side = int(rng.choice([1, 2, 4]))
        matrix = ragged(lengths, 16) if side == 1 else blocked(lengths, 16, side)
        dense = matrix.toarray().reshape(-1, 4, 2, 2)
        with interpreting():
            actual = tracejit.value_and_grad(lambda x, m: (nn.sparse_conv(x, m, size=2) ** 2).sum())(X, matrix)
            assert_same(actual, tracejit.value_and_grad(lambda x, w: (nn.conv(x, w) ** 2).sum())(X, dense))


@pytest.mark.parametrize("case", ["uneven", "block matrix"])
def test_derivatives_in_x_the_bias_and_the_values(case, device):
    x, matrix, options = CASES[case]
    check_derivatives(
        lambda x, b, values: nn.sparse_conv(x, matrix, b, values=values, **options),
        lambda x, b, values: reference(x, matrix, b, values=values, **options),
        *(x[:, :, :3, :3], normal(matrix.shape[0]), matrix.data),
        device=device,
    )


def test_only_stored_entries_meet_an_infinity(device):
    """The short row is padded, and the padding must read as nothing at all."""
    matrix = sparse.csr_array([[1.0, 2, 0], [0, 0, 3], [0, 0, 0]])
    x = np.array([np.inf, 1, 2]).reshape(1, 3, 1)
    assert strict(nn.sparse_conv, device)(x, matrix).ravel().tolist() == [np.inf, 6, 0]


@pytest.mark.parametrize("lengths", [[5000] + [1] * 5000, range(300), [2**n for n in range(14)] * 3, [0] * 900 + [70]])
def test_work_follows_the_entries_however_uneven_the_rows(lengths):
    outline = pattern_of(ragged(list(lengths), 64)).outline
    assert sum(rows * slots for rows, slots in outline.by_row) <= 1.25 * (sum(lengths) + len(lengths))
    assert len(outline.by_row) <= 2 + np.log2(max(lengths))


def test_a_matrix_too_large_to_be_dense():
    count = 200_000
    matrix = sparse.csr_array((np.full(count, 2.0), np.arange(count)[::-1], np.arange(count + 1)))
    x = normal(1, count, 2)
    assert_same(nn.sparse_conv(x, matrix), 2 * x[:, ::-1], exact=True)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_bias_and_activation_fuse(target):
    layer = strict(lambda x, m, b: nn.relu(nn.sparse_conv(x, m, b, size=3)), target)
    assert len(layer.explain(X, freeze(ragged([5, 4, 5], 36)), normal(3)).kernels) == 1


def test_after_a_convolution_maps_are_read_in_runs_and_without_masks():
    layers = strict(lambda x, w, m: nn.sparse_conv(nn.conv(x, w), m, size=3, padding=1))
    source = layers.explain(normal(1, 4, 9, 40), normal(32, 4, 1, 1), ragged([5, 4, 5], 288)).kernels[-1].listing
    across = re.search(r"(i\d) < 40", source)[1]
    (read,) = [line for line in source.splitlines() if "clamp" in line and across in line]
    assert re.search(rf"{across}\b(?!\*)", read) and " if " not in read


def test_the_backward_pass_has_no_scatter_and_stores_no_products():
    matrix, x = ragged([300, 2, 40, 3] * 8, 72), np.zeros((8, 8, 128, 128))

    def loss(x, values):
        return (nn.sparse_conv(x, matrix, size=3, padding=1, values=values) ** 2).sum()

    report = grad(loss, (0, 1)).explain(x, matrix.data)
    assert "scatter" not in [kernel.kind for kernel in report.kernels]
    temporaries = int(re.search(r"Temporaries take ([\d,]+)", report.summary())[1].replace(",", ""))
    assert temporaries < matrix.nnz * x[:, 0].nbytes / 4


GLOBAL = None


class Layer:
    def __init__(self, matrix):
        self.matrix = matrix

    @tracejit.compile(strict=True)
    def __call__(self, x):
        return nn.sparse_conv(x, self.matrix)


@pytest.mark.parametrize("place", ["eager", "argument", "nested", "closure", "global", "attribute"])
def test_a_matrix_is_never_stale(place, monkeypatch):
    matrix = ragged([2, 3, 1], 4)
    monkeypatch.setitem(globals(), "GLOBAL", matrix)
    function, *args = {
        "eager": (nn.sparse_conv, matrix),
        "argument": (strict(lambda x, m: nn.sparse_conv(x, m)), matrix),
        "nested": (strict(lambda x, tree: nn.sparse_conv(x, tree[0].m)), [SimpleNamespace(m=matrix)]),
        "closure": (strict(lambda x: nn.sparse_conv(x, matrix)),),
        "global": (strict(lambda x: nn.sparse_conv(x, GLOBAL)),),
        "attribute": (Layer(matrix),),
    }[place]
    edits = [
        lambda: None,
        lambda: matrix.data.fill(3),
        lambda: setattr(matrix, "data", normal(6)),
        lambda: np.copyto(matrix.indices, (matrix.indices + 1) % 4),
        lambda: np.copyto(matrix.indptr, [0, 3, 5, 6]),
        lambda: np.copyto(matrix.indptr, [0, 0, 0, 5]),
        lambda: matrix.resize(4, 4),
        matrix.sum_duplicates,
    ]
    for edit in edits:
        edit()
        assert_same(function(X, *args), reference(X, matrix))


def test_new_values_and_like_patterns_share_a_trace():
    function, matrix = strict(lambda x, m: nn.sparse_conv(x, m)), sparse.csr_array(np.eye(4))
    for other in (matrix, 2 * matrix, matrix[::-1]):
        assert_same(function(X, other), reference(X, other))
    assert function.cache_info().misses == 1


def test_a_frozen_matrix_is_a_snapshot(device):
    matrix, function = ragged([2, 12, 1, 0], 4), strict(lambda x, tree: nn.sparse_conv(x, tree["m"]), device)
    frozen, before = freeze({"m": matrix}), reference(X, matrix)
    matrix.data *= 2
    matrix.indices[:] = 0
    assert_same(function(X, frozen), before)
    assert_same(function(X, freeze({"m": matrix})), reference(X, matrix))
    with pytest.raises(ValueError, match="read-only"):
        frozen["m"].data[0] = 1


def test_a_training_step_updates_the_values_in_place(device):
    matrix = ragged([2, 3, 1], 4)

    def step(x):
        matrix.data -= 0.5 * grad(lambda values: nn.sparse_conv(x, matrix, values=values).sum())(matrix.data)
        return nn.sparse_conv(x, matrix) + np.zeros((matrix.shape[0], 1, 1), matrix.dtype)

    expected, compiled = matrix.data - X.sum((0, 2, 3))[matrix.indices], strict(step, device)
    compiled(X)
    assert_same(compiled(X), reference(X, matrix))
    assert_same(matrix.data, expected)


def test_a_matrix_is_not_kept_alive():
    matrix = ragged([2, 3, 1], 4)
    nn.sparse_conv(X, matrix)
    watched = [weakref.ref(matrix), weakref.ref(pattern_of(matrix).tables)]
    del matrix
    gc.collect()
    assert [reference() for reference in watched] == [None, None]


def test_other_uses_of_a_matrix_are_refused_or_left_to_python():
    matrix = ragged([2, 3, 1], 4)

    def restructure(x, indices):
        indices[0] = 3
        return nn.sparse_conv(x, matrix)

    with pytest.raises(TraceError, match="structure was changed"):
        strict(restructure)(X, matrix.indices)
    with pytest.raises(TraceError, match="values="):
        grad(lambda m: nn.sparse_conv(X, m).sum())(matrix)
    with pytest.raises(TypeError, match="float"):
        strict(lambda m: float(m))(matrix)
    assert_same(strict(lambda v: matrix.tolil() @ v)(normal(4)), matrix @ normal(4))
    data = normal(6)
    strict(lambda data: setattr(matrix, "data", data))(data)
    assert matrix.data is data


def edited(key, position, number):
    matrix = ragged([2, 3, 1], 4)
    getattr(matrix, key)[position] = number
    return matrix


@pytest.mark.parametrize(
    ("matrix", "options", "error", "message"),
    [
        (np.eye(4), {}, TypeError, "CSR or BSR format, not ndarray"),
        (sparse.csc_array(np.eye(4)), {}, TypeError, "not CSC.*tocsr"),
        (sparse.coo_matrix(np.eye(4)), {}, TypeError, "not COO"),
        (sparse.csr_array(np.eye(4) * 1j), {}, TypeError, "complex128"),
        (sparse.csr_array(np.ones(4)), {}, ValueError, r"two axes.*\(4,\)"),
        (sparse.bsr_array(np.eye(4), blocksize=(2, 1)), {}, ValueError, r"square blocks.*\(2, 1\)"),
        (ragged([2], 4), {"stride": 0}, ValueError, "stride must be a positive"),
        (ragged([2], 4), {"size": 3}, ValueError, r"36 columns.*\(1, 4\)"),
        (ragged([2], 4), {"size": 6}, ValueError, "does not fit"),
        (ragged([2], 4), {"b": np.ones(2)}, ValueError, r"b must have shape \(1,\)"),
        (ragged([2], 4), {"values": np.ones(3)}, ValueError, r"\(2,\) of matrix.data.*\(3,\)"),
        (edited("indices", 1, 4), {}, IndexError, "index 4"),
        (edited("indices", 1, -1), {}, IndexError, "index -1"),
        (edited("indptr", 1, 6), {}, ValueError, "indptr"),
        (edited("indptr", 3, 7), {}, ValueError, "at most 6"),
    ],
)
def test_errors(matrix, options, error, message):
    for function in (nn.sparse_conv, strict(lambda x, m, **options: nn.sparse_conv(x, m, **options))):
        with pytest.raises(error, match=message):
            function(X, matrix, **options)


def test_an_index_that_goes_bad_between_calls():
    matrix = ragged([2, 3, 1], 4)
    nn.sparse_conv(X, matrix)
    matrix.indices[0] = 9
    with pytest.raises(IndexError, match="index 9"):
        nn.sparse_conv(X, matrix)


def test_scipy_is_optional():
    code = "import sys; sys.modules['scipy'] = None; import tracejit; print(tracejit.nn.relu(tracejit.freeze(-1.0)))"
    assert run_python(code).stdout == "0.0\n"
