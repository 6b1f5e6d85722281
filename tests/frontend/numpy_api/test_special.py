"""The rarer ufuncs, against NumPy, and scipy.special, against SciPy."""

import numpy as np
import pytest
from scipy import special

import tracejit
from tests.support import assert_same, check, in_numpy, interpreting, normal, strict


def awkward(dtype):
    limits = np.finfo(dtype)
    sizes = [0, limits.smallest_subnormal, limits.tiny / 3, limits.tiny, 0.3, 1, 2.5, 4, 1000.7, limits.max, np.inf]
    return np.array([*sizes, *[-float(size) for size in sizes], np.nan], dtype)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_functions_of_a_floats_bits(dtype, device):
    def bits(x, exponents):
        pairs = x[:, None], x
        return (
            np.modf(x),
            np.frexp(x),
            np.ldexp(x[:, None], exponents),
            np.divmod(*pairs),
            np.spacing(x),
            np.nextafter(*pairs),
        )

    limits = np.finfo(dtype)
    reach = np.array([0, 1, 7, limits.maxexp, limits.maxexp + limits.nmant - 3, 2 * limits.maxexp + 5, 2**40])
    check(bits, awkward(dtype), np.concatenate([reach, -reach]), device=device, exact=True)


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.int64, np.uint64])
def test_functions_of_integers(dtype, device):
    def whole(k):
        pairs = k[:, None], k
        return np.bitwise_count(k), np.reciprocal(k), np.divmod(*pairs), np.gcd(*pairs), np.lcm(*pairs)

    limits = np.iinfo(dtype)
    k = np.concatenate([np.array([0, 1, -1, 6, -27, 100]).astype(dtype), np.array([limits.min, limits.max], dtype)])
    check(whole, k, device=device)


def test_only_arrays_take_a_square_root_for_the_power_of_a_half():
    check(lambda x: (x**0.5, [each**0.5 for each in x]), np.array([-0.0, -np.inf, 4]), exact=True)


def test_several_results_go_to_their_outputs():
    def into(x, first, second):
        np.modf(x, out=(first, second), where=x > 0)
        return np.divmod(x, 0.3, out=(None, x))

    check(into, normal(6), normal(6, seed=1), normal(6, dtype=np.float32), exact=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_formulas_are_within_four_ulp(dtype, device):
    def formulas(x, p):
        pairs = p[:, None], p
        of_reals = special.expit(x), special.log_expit(x), special.erfc(x / 4), special.ndtr(x / 4), special.softplus(x)
        products = special.xlogy(*pairs), special.xlog1py(*pairs), special.entr(p), special.huber(*pairs)
        return *of_reals, special.logit(p), *products, np.logaddexp2(*pairs), np.sinc(x / 20)

    x = np.concatenate([4 * normal(100), [0, -0.0, 1e-20, np.inf, -np.inf, np.nan]]).astype(dtype)
    p = np.array([0, 1e-30, 1e-3, 0.2, 0.3, 0.4999, 0.5, 0.51, 0.9, 0.99999, 1, 3, -1, -2, np.inf, np.nan], dtype)
    for number, (actual, expected) in enumerate(zip(strict(formulas, device)(x, p), in_numpy(formulas, x, p))):
        assert actual.dtype == expected.dtype
        np.testing.assert_allclose(actual, expected, 4 * np.finfo(dtype).eps, err_msg=str(number))


def softened(x, b):
    totals = [special.logsumexp(x), special.logsumexp(x, 1), special.logsumexp(x, (0,), keepdims=True)]
    weighted = special.logsumexp(x, -1, abs(b)), special.logsumexp(x, axis=0, b=b, return_sign=True)
    return totals, weighted, special.softmax(x, 1), special.log_softmax(x, axis=1), special.logsumexp([x[0, 0], 2])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_logsumexp_and_softmax(dtype, device):
    x, b = 30 * normal(5, 4, dtype=dtype), np.array([1, 0, -2, 0.5], dtype)
    compiled = strict(softened, device)
    check(softened, x, b, compiled=compiled)
    x[1], x[2, 0], x[3, 1], x[4] = -np.inf, np.inf, np.nan, [0, -50, -60, -np.inf]
    actual, expected = compiled(x, b), in_numpy(softened, x, b)
    assert_same((actual[0], actual[2:]), (expected[0], expected[2:]))
    np.testing.assert_allclose(actual[0][1], expected[0][1], 4 * np.finfo(dtype).eps)


def test_the_rest_run_in_scipy(device):
    def rest(x, k):
        gammas = special.gammaln(k + 1), special.gamma(x), special.digamma(x), special.polygamma(2, x)
        return gammas, special.betaln(x, 2), special.j0(x.astype(np.float32)), special.erf(x * 1j), special.jv(2, x)

    check(rest, 3 * normal(7), np.arange(7), device=device, exact=True)


UNARY = "expit logit log_expit erf erfc ndtr entr softplus logsumexp softmax log_softmax".split()
DIFFERENTIABLE = {
    **{name: getattr(special, name) for name in UNARY},
    **{name: lambda x, name=name: getattr(special, name)(x, x[::-1] ** 2) for name in ("xlogy", "xlog1py", "huber")},
    "polygamma": lambda x: special.polygamma(1, x),
    "weighted": lambda x: special.logsumexp(x, b=x - 0.1),
    "bits": lambda x: np.modf(-3 * x)[0] + np.frexp(x)[0] + np.ldexp(x, 3) + np.nextafter(x, 0) + np.divmod(x, 0.3)[1],
    "logaddexp2": lambda x: np.logaddexp2(x, x[::-1]),
    "sinc": lambda x: np.sinc(x - 0.45),
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_first_and_second_derivatives(name):
    function, x, weights = DIFFERENTIABLE[name], np.array([0.1, 0.45, 0.8]), np.array([1.0, -2.0, 0.7])
    for _ in range(2):

        def loss(x, function=function):
            return (function(x) * weights).sum()

        function = tracejit.grad(loss)
        with interpreting():
            expected = [(loss(x + step) - loss(x - step)) / 2e-6 for step in 1e-6 * np.eye(3)]
            np.testing.assert_allclose(function(x), expected, 1e-6, 1e-8)


@pytest.mark.parametrize("function", [special.ber, lambda x: special.kv(x, 2.0)])
def test_a_missing_derivative_raises(function):
    with pytest.raises(tracejit.TraceError, match="no derivative"):
        tracejit.grad(lambda x: function(x).sum())(np.array([0.5, 1.5]))
