"""Functions of NumPy and SciPy that have no compiled form run as steps between kernels."""

import threading
import warnings

import numpy as np
import pytest
from numpy.linalg import LinAlgError, solve
from scipy import fft, linalg, ndimage, signal, sparse, spatial, special, stats
from scipy.fft import dct
from scipy.sparse import csr_array
from scipy.sparse.linalg import spsolve
from scipy.stats import norm

import tracejit
from tests.support import assert_same, check, interpreting, normal, strict, unrolling

PRIOR = stats.t(3, scale=2.0)


def positive(a):
    return a @ a.T + 4 * np.eye(len(a))


def sorted_in_place(a, v):
    a[::2].sort(axis=1)
    v.partition(2)


def filtered_into(a, v):
    smooth = np.empty_like(a)
    ndimage.uniform_filter(a, 3, output=smooth)
    return smooth


def named_results(a, v):
    fit = stats.linregress(v, a[0])
    return fit.slope, fit.intercept_stderr, np.linalg.eigh(positive(a)).eigenvalues, np.linalg.slogdet(a)


def written_through_a_view(a, v):
    factor = linalg.cholesky(positive(a))  # in Fortran's order, so that its ravel is a copy
    inverse = np.linalg.inv(a)
    factor.ravel()[0] = inverse.ravel()[0] = 7
    return factor, inverse


def assembled(a, v):
    laplacian = sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(5, 5)).tocsr()
    system = sparse.eye_array(5, format="csr") + laplacian * 0.5
    return spsolve(system, v), laplacian.T @ a, v @ system, csr_array(a) @ v


CALLS = {
    "solve": lambda a, v: (solve(a, v), np.linalg.inv(a) @ v, np.linalg.solve([[v[0], 1], [2, v[1]]], v[:2])),
    "factors": lambda a, v: (np.linalg.cholesky(positive(a)), np.linalg.qr(a), np.linalg.svd(a), np.linalg.det(a)),
    "ranks": lambda a, v: (np.linalg.pinv(a[:3]), np.linalg.lstsq(a[:, :2], v), np.linalg.matrix_rank(a)),
    "eigenvalues": lambda a, v: (np.linalg.eigvals(positive(a)), np.linalg.eig(a), np.linalg.cond(a)),
    "powers": lambda a, v: ([np.linalg.matrix_power(a, n) for n in (0, 1, 5, -2)], np.linalg.multi_dot([a, a, v])),
    "vector norms": lambda a, v: [np.linalg.norm(a, p, 1) for p in (0, 1, -1, 3, 0.5, np.inf, -np.inf)],
    "matrix norms": lambda a, v: [np.linalg.norm(a[1:], p) for p in (1, -1, 2, -2, np.inf, -np.inf, "nuc", "fro")],
    "masked norm": lambda a, v: (np.linalg.norm(a[a > 0]), np.linalg.norm(v[v > 9], 1), np.r_[v, 1]),
    "kept norms": lambda a, v: (np.linalg.vector_norm(a, ord=3, keepdims=True), np.linalg.matrix_norm(a, ord=2)),
    "fourier": lambda a, v: (np.fft.irfft2(np.fft.rfft2(a) * 2, a.shape), np.fft.fftshift(np.fft.fft(v, 8))),
    "sorts": lambda a, v: (np.sort(a, axis=None), a[np.argsort(v)], v.argsort(), np.lexsort((v, a[0] > 0))),
    "in place": sorted_in_place,
    "quantiles": lambda a, v: (np.median(a, axis=0), np.percentile(a, [10, 90]), np.quantile(v, abs(v[0]) % 1)),
    "searches": lambda a, v: (np.searchsorted(np.sort(v), a), np.digitize(a, [-1, 0, 1]), np.isin(a > 0, [True])),
    "histograms": lambda a, v: (np.histogram(a, 4), np.histogram2d(a[0], v, bins=3), np.histogramdd(a[:, :2], 2)),
    "counts": lambda a, v: (np.bincount((v > 0) * 2, v, 4), np.unique(a.round(), return_counts=True)),
    "fits": lambda a, v: (np.polyfit(v, a[0], 2), np.interp(a, np.sort(v), v)),
    "scipy.linalg": lambda a, v: (linalg.lu_solve(linalg.lu_factor(a), v), linalg.expm(a), linalg.eigh(positive(a))),
    "overwriting": lambda a, v: linalg.solve(a.T.copy(), v * 1, overwrite_a=True, overwrite_b=True),
    "scipy.fft": lambda a, v: (fft.idct(dct(a)), abs(fft.rfft(v))),
    "signal": lambda a, v: (signal.lfilter(*signal.butter(2, 0.3), v), signal.convolve2d(a, a[:2], mode="same")),
    "ndimage": lambda a, v: (ndimage.gaussian_filter(a, 1.0), ndimage.label(a > 0)),
    "output": filtered_into,
    "stats": lambda a, v: (norm.cdf(a), stats.gamma(2.0, scale=abs(v)).logpdf(1), stats.norm.ppf(0.3), stats.zscore(v)),
    "frozen": lambda a, v: (PRIOR.logpdf(a), PRIOR.std(), stats.ttest_ind(a[0], v).pvalue),
    "named results": named_results,
    "special": lambda a, v: (special.jv(1, a), special.zeta(2 + v * v), spatial.distance.cdist(a, a)),
    "strides": written_through_a_view,
    "sparse": assembled,
}
COMPILED = ["solve", "fourier", "special", "in place", "histograms"]


@pytest.mark.parametrize("name", CALLS)
def test_steps_agree_with_the_library(name):
    with interpreting():
        compiled = strict(CALLS[name])
        for seed in range(2):
            check(CALLS[name], normal(5, 5, seed=seed), normal(5, seed=seed), compiled=compiled, looseness=100)


@pytest.mark.parametrize("name", COMPILED)
def test_steps_run_between_kernels(name, device):
    check(CALLS[name], normal(10, 5)[::-2].T, normal(5), device=device, looseness=100)


def test_a_step_reads_part_of_a_complex_argument_with_gaps(device):
    z = (normal(6, 8) + 1j * normal(6, 8, seed=1))[::-2, ::2]
    check(lambda z: (np.fft.fft(z[1:]), np.sort(z.imag)), z, device=device)


def test_explain_lists_steps_and_merges_equal_ones():
    report = strict(lambda a, v: np.sort(v + 1) * np.sort(v + 1) + solve(a, v)).explain(normal(3, 3), normal(3))
    assert [step.operation for step in report.library_steps] == ["sort", "solve"]
    assert "2 library steps" in report.summary()
    assert "library solve -> float64[3]" in str(report)


def test_a_changing_float_costs_no_trace():
    def function(x, share):
        return np.quantile(x, share), np.interp(share, np.arange(3.0), np.array([1.0, 5.0, 2.0]))

    with interpreting():
        compiled = strict(function)
        for share in (0.1, 0.5, 0.75):
            check(function, normal(9), share, compiled=compiled)
    assert compiled.cache_info().misses == 1


def test_a_shape_that_depends_on_values_is_guarded():
    def function(labels, total):
        total += 1
        return np.unique(labels) * 2, np.bincount(labels)

    compiled = strict(function)
    for labels in ([1, 1, 3], [0, 0, 3], [1, 2, 3], [5, 5, 0], [3, 1, 1]):
        check(function, np.array(labels), np.zeros(2), compiled=compiled)
    assert compiled.cache_info().misses == 3


def test_a_dtype_that_depends_on_values_is_guarded():
    def function(a):
        return np.emath.sqrt(a) * 2

    compiled = strict(function)
    for turn in (1.0, -1.0, 2.0, -2.0):
        check(function, np.array([[0, 1], [turn, 0]]), compiled=compiled)
    assert compiled.cache_info().misses == 2


def test_an_error_in_a_step_names_the_line_and_keeps_earlier_writes(device):
    def function(a, v):
        v += 1
        v[:] = solve(a, v)

    compiled, v = strict(function, device), np.ones(2)
    compiled(2 * np.eye(2), v)
    with pytest.raises(LinAlgError, match=rf"(?s)Singular.*steps.py:{function.__code__.co_firstlineno + 2} "):
        compiled(np.zeros((2, 2)), v)
    assert v.tolist() == [2, 2]


def test_a_step_is_not_run_after_a_guard_has_failed():
    def function(a):
        return linalg.solve(a, a[0]) if a[1, 1] > 0.5 else a[0]

    compiled = strict(function)
    compiled(np.eye(2))
    with warnings.catch_warnings(record=True) as caught:  # solving with this would warn of its condition
        warnings.simplefilter("always")
        check(function, np.array([[1, 1e-20], [2e-20, 1e-30]]), compiled=compiled)
    assert not caught


def test_equal_guarded_steps_merge():
    report = strict(lambda a: np.linalg.inv(a) + np.linalg.inv(a)).explain(normal(3, 3))
    assert len(report.library_steps) == 1


def test_an_error_in_a_step_can_be_caught():
    def function(a):
        try:
            return np.linalg.cholesky(a) + 1
        except LinAlgError:
            return a * 0

    compiled = strict(function)
    for scale in (1, -1, 2, -2):
        check(function, scale * np.eye(2), compiled=compiled)
    assert compiled.cache_info().misses == 2


def test_a_sparse_argument_is_read_afresh():
    def function(matrix, v):
        return matrix @ v + matrix.T.dot(v) + v @ matrix, sparse.issparse(matrix), isinstance(matrix, np.ndarray)

    compiled, matrix = strict(function), csr_array(np.triu(normal(4, 4)))
    for _ in range(2):
        assert_same(compiled(matrix, normal(4)), function(matrix, normal(4)))
        matrix.data *= 2
        matrix.indices[-1] = 0
    assert compiled.cache_info().misses == 1


@unrolling()
def test_a_loop_of_steps_shares_its_kernels_among_threads():
    def function(a, v):
        for _ in range(40):
            v = np.sort(solve(a, v + 1))
        return v

    compiled, a, results = strict(function), positive(normal(4, 4)), {}
    check(function, a, normal(4), compiled=compiled)
    assert len({kernel.source for kernel in compiled.explain(a, normal(4)).kernels}) <= 6

    def work(seed):
        results[seed] = [compiled(a, normal(4, seed=seed) * 1e30) for _ in range(10)]

    threads = [threading.Thread(target=work, args=[seed]) for seed in range(3)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    for seed in range(3):
        assert_same(results[seed], [function(a, normal(4, seed=seed) * 1e30)] * 10)


def written_after_a_view(x):
    view = np.trim_zeros(x)
    x[1] = 5
    return view + 0


REFUSED = {
    "lies in memory": lambda x: np.lib.array_utils.byte_bounds(x),
    "shares memory": written_after_a_view,
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_is_no_pure_function_of_arrays_is_refused(reason):
    with pytest.raises(tracejit.TraceError, match=reason):
        strict(REFUSED[reason])(normal(4))
