"""float16 and bfloat16: NumPy's bits for each operation, and float32 inside every sum."""

import operator
import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from ml_dtypes import bfloat16

import tracejit
from tests import references
from tests.codegen.cpu.test_targets import TARGETS, X86, assembled
from tests.codegen.cuda.test_kernels import channels_last
from tests.runtime.cuda.test_runtime import Described, Packed
from tests.support import assert_same, check, in_numpy, interpreting, normal, run_python, strict
from tracejit import nn, pipeline, tree
from tracejit.codegen.cpu.machine import host_target
from tracejit.foreign import tensor_in
from tracejit.ir.target import CpuTarget
from tracejit.runtime.cuda import arrays
from tracejit.runtime.cuda.driver import gpu

F2, F4, F8 = np.float16, np.float32, np.float64


@pytest.fixture(params=[F2, bfloat16], ids=["float16", "bfloat16"])
def half(request):
    return request.param


@pytest.fixture(params=["cpu", "cpu without F16C", "cuda", "cuda 7.5"])
def any_device(request, monkeypatch):
    """With the conversion instructions, and without."""
    if request.param == "cpu without F16C":
        if not host_target().is_x86:
            pytest.skip("it needs an x86 processor")
        monkeypatch.setattr(pipeline, "host_target", lambda: replace(host_target(), processor="x86-64", features=""))
    if request.param.startswith("cpu"):
        return "cpu"
    request.getfixturevalue("cuda")
    if request.param == "cuda 7.5":
        if (emulator := request.getfixturevalue("emulator")) is None:
            pytest.skip("a real card runs only code of its own generation")
        monkeypatch.setattr(gpu(), "target", replace(gpu().target, capability=(7, 5), shared_bytes=64 << 10))
        monkeypatch.setattr(emulator, "capability", (7, 5))
    return "cuda"


def every(half):
    return np.arange(1 << 16, dtype=np.uint16).view(half)


def pairs(half):
    """Every number meets another at random, and the special ones all meet each other."""
    limits = ml_dtypes.finfo(half)
    special = np.array([0, 1, 3, np.inf, np.nan, *map(float, (limits.max, limits.smallest_subnormal))], half)
    left, right = np.meshgrid(*[np.concatenate([special, -special])] * 2)
    partners = np.random.default_rng(0).permutation(every(half))
    return np.concatenate([every(half), left.ravel()]), np.concatenate([partners, right.ravel()])


def as_dtype(arrays, dtype):
    return tree.map_leaves(lambda x: x.astype(dtype), arrays)


def rounded_once(function, half):
    """The function in float64, on the same numbers."""
    return lambda *args: as_dtype(function(*as_dtype(args, F8)), half)


def test_arithmetic_has_numpys_bits(any_device, half):
    def arithmetic(a, b):
        return a + b, a - b, a * b, a / b, np.sqrt(a), a * b + a, (a + 0.1) * 3, a < b, a == b

    check(arithmetic, *pairs(half), device=any_device, exact=True)


def test_selections_and_roundings_have_numpys_bits(device, half):
    def others(a, b):
        unary = [-a, abs(a), np.sign(a), np.floor(a), np.rint(a), np.isnan(a), np.isinf(a), np.signbit(a), a**2]
        binary = [np.maximum(a, b), np.minimum(a, b), np.copysign(a, b), np.where(a > 0, a, b), np.logical_and(a, b)]
        return unary, binary, a / 2.0**-20, a / 4, np.round(a, 1), np.deg2rad(a)

    check(others, *pairs(half), device=device, exact=True)


@pytest.mark.parametrize("name", ["exp", "log", "tanh", "sin", "log1p", "arctan"])
def test_math_is_within_one_ulp(device, half, name):
    function, x = getattr(np, name), every(half)
    x = in_numpy(lambda: np.where(abs(x) > 1e4, half(np.inf), x)) if name == "sin" else x
    got, want = strict(lambda x: function(x), device)(x), in_numpy(rounded_once(function, half), x)
    assert got.dtype == half
    np.testing.assert_array_equal(np.isnan(got), np.isnan(want))
    assert abs(got.view(np.int16).astype(int) - want.view(np.int16))[~np.isnan(want)].max() <= 1


@pytest.mark.parametrize("source", [F4, F8])
def test_narrowing_rounds_once(any_device, half, source):
    """Every tie and its two neighbours. By way of float32, those of a float64 would become the tie itself."""
    numbers = in_numpy(lambda: every(half).astype(F8))
    steps = np.sort(numbers[np.isfinite(numbers)])
    beyond = 2.0 ** ml_dtypes.finfo(half).maxexp
    ties = (np.append(-beyond, steps) + np.append(steps, beyond)) / 2
    x = in_numpy(lambda: np.concatenate([ties, numbers, [1e300, -1e300, 1e-300, -1e-300, beyond]]).astype(source))
    x = in_numpy(lambda: np.stack([np.nextafter(x, source(-np.inf)), x, np.nextafter(x, source(np.inf))]))
    check(lambda x: x.astype(half), x, device=any_device, exact=True)


def test_casts_from_halves(any_device, half):
    def casts(x):
        return [x.astype(dtype) for dtype in (*"?bBhHiIqQefd", bfloat16)]

    check(casts, every(half), device=any_device, exact=True)


def test_casts_from_integers(device, half):
    ties = [(1 << power) + (odd << power - 8) for power in range(8, 64) for odd in (1, 3)]
    x = np.array([sign * (tie + step) % 2**64 for tie in ties for step in (-1, 0, 1) for sign in (1, -1)], np.uint64)
    integers = [np.concatenate([x, np.arange(70_000, dtype=np.uint64)]).astype(code) for code in "?bBhHiIqQ"]
    check(lambda xs: [x.astype(half) for x in xs], integers, device=device, exact=True)


@pytest.mark.parametrize("other", [*"?bBhiqefd", bfloat16, 2, 2.5, F4(2), F2(2), bfloat16(2)], ids=repr)
def test_promotion_is_numpys(half, other):
    def mixtures(x, y):
        joined = np.concatenate([x, np.broadcast_to(y, x.shape)])
        return x + y, y / x, x > y, np.where(x > 2, x, y), np.clip(x, y, 3), np.clip(x, y, None), x[0] * y, joined

    is_number = not isinstance(other, str | type)
    with interpreting():
        check(mixtures, np.arange(1, 5).astype(half), other if is_number else np.arange(4).astype(other), exact=True)


def test_products_and_statistics_have_numpys_dtypes(half):
    def results(x):
        return (
            x @ x.T,
            np.dot(x, x.T),
            x[0] @ x[1],
            np.linalg.norm(x),
            x.sum(),
            x.mean(0),
            x.std(),
            x.prod(0),
            x.item(1),
        )

    with interpreting():
        check(results, np.arange(6).reshape(2, 3).astype(half))


def test_a_scalar_changes_without_a_trace(device, half):
    compiled, x = strict(lambda x, rate, shift: (x * rate + shift, shift, x[1]), device), normal(9, dtype=half)
    for number in (0.1, 0.7, 1e-7):
        check(compiled.function, x, number, half(number), compiled=compiled, exact=True)
    assert compiled.cache_info().misses == 1


def test_the_types_can_be_named_and_called_in_compiled_code(half):
    def convert(x):
        made = np.zeros(3, ml_dtypes.bfloat16) + bfloat16(0.1), np.full(3, 0.3, np.float16), np.ones(2, "bfloat16")
        return x.astype(bfloat16), np.float16(x), bfloat16(x), bfloat16(x[0]), made, x.dtype == bfloat16

    check(convert, normal(3, dtype=half), exact=True)
    check(lambda x: x * ml_dtypes.finfo(x.dtype).eps, normal(3, dtype=half), exact=True)


def test_one_function_tells_the_two_apart(device):
    compiled = strict(lambda x: x * x + 1, device)
    for half in (F2, bfloat16):
        check(compiled.function, normal(20, dtype=half), compiled=compiled, exact=True)
    with pytest.raises(TypeError, match="V2"):
        compiled(np.zeros(20, "V2"))


def test_moves_and_writes(device, half):
    def moves(x, index, wide):
        x[1::2] += x[::2] * 0.5
        x[0] = wide
        np.add.at(x, index, x[:6].copy())
        return x.T.copy(), x[index], np.pad(x, 1, constant_values=0.1), np.concatenate([x[::-1], x]), x.argmax(1)

    check(moves, normal(40, 36, dtype=half), np.array([3, 3, 0, 39, 3, 7]), normal(36), device=device, exact=True)


def test_an_infinite_scalar_cannot_be_stored_as_an_integer(half):
    with pytest.raises(OverflowError):
        strict(lambda counts, x: operator.setitem(counts, 0, x[0]))(np.zeros(1, np.int32), np.full(1, -np.inf, half))


SUMS = {
    "everything": (lambda x: (x.mean(), x.var(), x.std(), x.max(), x.mean(where=x > 3)), (300, 301)),
    "rows": (lambda x: (x.sum(1), x.min(1), (x / 4).prod(1, where=np.arange(1000) < 6)), (7, 1000)),
    "columns": (lambda x: (x.sum(0), x.mean(0), x.var(0)), (5000, 12)),
    "a vector's product": (lambda x: np.dot(x, x[0] / 4), (3, 5000)),
    "a product in parts": (lambda x: np.dot(x.T / 8, x), (9000, 8)),
}


@pytest.mark.parametrize("name", SUMS)
def test_sums_are_kept_in_float32(device, half, name):
    """Kept in 16 bits, each would stall or overflow."""
    function, shape = SUMS[name]
    x = (normal(*shape) + 4).astype(half)
    check(function, x, reference=rounded_once(function, half), device=device, looseness=0.5)


def test_the_interpreter_keeps_sums_in_float32_too(half):
    def sums(x, conv=nn.conv):
        return x.sum(0), np.dot(x.T, x), conv(x.T[None], x.T[None])

    with interpreting():
        check(sums, np.ones((5000, 2), half), reference=rounded_once(lambda x: sums(x, references.conv), half))


def test_a_norm_does_not_overflow_in_its_squares():
    assert_same(strict(np.linalg.norm)(np.full(4, 200, F2)), F2(400), exact=True)


def test_repeated_indices_sum_their_gradients_in_float32(half):
    gradient = strict(tracejit.grad(lambda x, index: x[index].sum()))(np.ones(2, half), np.zeros(4096, int))
    assert_same(gradient, np.array([4096, 0], half), exact=True)


@pytest.mark.parametrize("shape", [(40, 72, 48), (33, 36, 20), (19, 70, 10), (21, 37, 13)], ids=str)
def test_matmul_in_every_layout(device, half, shape):
    def layouts(a, b, a_fortran, b_fortran):
        return np.dot(a, b), np.dot(a_fortran, b_fortran)

    a, b = normal(*shape[:2], dtype=half), normal(*shape[1:], dtype=half)
    args = a, b, np.asfortranarray(a), np.asfortranarray(b)
    check(layouts, *args, reference=rounded_once(layouts, half), device=device, looseness=0.5)


def test_operands_that_are_not_all_halves_keep_their_digits(device):
    def products(x, y, wide):
        return x @ y, x @ wide, np.pad(x.astype(F4), ((1, 0), (0, 0)), constant_values=0.1) @ x.T

    args = normal(20, 24, dtype=F2), normal(24, 16, dtype=bfloat16), normal(24, 16, dtype=F4)
    check(products, *args, device=device)


@pytest.mark.parametrize("layout", [np.asarray, channels_last])
def test_convolution_in_all_three_modes(any_device, half, layout):
    def modes(x, w, seed):
        y, pullback = tracejit.vjp(lambda x, w: nn.conv(x, w, stride=2, padding=1), x, w)
        return y, *pullback(seed)

    args = layout(normal(2, 16, 9, 8, dtype=half)), normal(24, 16, 3, 3, dtype=half), normal(2, 24, 5, 4, dtype=half)
    with interpreting():
        expected = rounded_once(strict(modes), half)(*args)
    assert_same(strict(modes, any_device)(*args), expected, looseness=0.5)


def test_a_frozen_layer_is_one_kernel(device, half):
    def layer(x, w, b, conv=nn.conv):
        return np.maximum(conv(x, w, b, padding=1), 0)

    x = normal(1, 8, 7, 7, dtype=half)
    w, b = tracejit.freeze([normal(40, 8, 3, 3, dtype=half), normal(40, dtype=half)])
    compiled = strict(layer, device)
    assert_same(compiled(x, w, b), rounded_once(lambda *args: layer(*args, references.conv), half)(x, w, b))
    assert len(compiled.explain(x, w, b).kernels) == 1


def test_gradients_to_second_order(device, half):
    def loss(x, w):
        hidden = nn.max_pool(nn.sigmoid(x) * x, 3, stride=1).reshape(4, -1)
        return np.log(np.tanh(np.dot(hidden, w) / 8) ** 2 + 1).mean() + nn.softmax(w, 0).max()

    def orders(x, w):
        first = tracejit.grad(loss, (0, 1))
        return first(x, w), tracejit.grad(lambda x, w: sum((g * 16).sum() for g in first(x, w)), (0, 1))(x, w)

    x = (np.random.default_rng(0).permutation(128).reshape(4, 2, 16) / 64).astype(half)  # no window has a tie
    w = normal(28, 8, dtype=half)
    with interpreting():
        expected = rounded_once(strict(orders), half)(x, w)
    assert_same(strict(orders, device)(x, w), expected, looseness=4)


def test_a_derivative_is_rounded_only_once_it_is_scaled():
    x = np.full(2, 2.0**-20, F2)
    assert_same(strict(tracejit.grad(lambda x: np.log(x).sum() / 1024))(x), np.full(2, 1024, F2), exact=True)


@pytest.mark.parametrize("operator", [nn.conv, nn.conv_transpose], ids=["conv", "conv_transpose"])
@pytest.mark.parametrize("dtypes", [(F2, bfloat16, F2), (bfloat16, F4, F8), (F4, bfloat16, F2), (F2, F8, F4)], ids=str)
def test_mixed_dtypes_in_convolutions(operator, dtypes):
    def results(*args):
        y, pullback = tracejit.vjp(operator, *args)
        return y, *pullback(y)

    args = [normal(*shape, dtype=dtype) for shape, dtype in zip([(2, 4, 9), (4, 4, 3), (4,)], dtypes)]
    with interpreting():
        expected = strict(results)(*as_dtype(args, F8))
    for got, want, dtype in zip(strict(results)(*args), expected, (dtypes[0], *dtypes)):
        assert got.dtype == dtype
        np.testing.assert_allclose(got.astype(F8), want, atol=2**-5 * abs(want).max())


def test_rrelu_in_float16(device):
    def orders(x, seed, second_seed, rng):
        def backward(seed):
            (y, r), pullback = tracejit.vjp(lambda x: nn.rrelu(x, rng=rng, return_r=True), x)
            return y, r, pullback((seed, np.zeros_like(r)))[0]

        (y, r, first), pullback = tracejit.vjp(backward, seed)
        return y, r, first, pullback((np.zeros_like(y), np.zeros_like(r), second_seed))[0]

    x, seed, second_seed = np.random.default_rng(0).uniform(-1, 1, (3, 30, 20)).astype(F2)
    y, r, first, second = results = strict(orders, device)(x, seed, second_seed, np.random.default_rng(1))
    slopes = np.where(x >= 0, 1, r.astype(F8))
    assert {result.dtype for result in results} == {np.dtype(F2)}
    assert 1 / 8 <= r.min() < 0.14 and 0.32 < r.max() <= 1 / 3
    np.testing.assert_allclose(y, slopes * x, atol=1e-4, rtol=1e-3)
    np.testing.assert_allclose(first, slopes * seed, atol=5e-4, rtol=5e-3)
    np.testing.assert_allclose(second, slopes * second_seed, atol=5e-4, rtol=5e-3)


def test_dropout_in_float16(device):
    def orders(x, rng):
        def backward(x):
            y, pullback = tracejit.vjp(lambda x: nn.dropout(x, 0.3, rng=rng), x)
            return pullback(y)[0].sum(), (y, pullback(y)[0])

        return tracejit.grad(backward, has_aux=True)(x)

    x = np.random.default_rng(0).uniform(0.1, 1, (60, 50)).astype(F2)
    second, (y, first) = strict(orders, device)(x, np.random.default_rng(1))
    factors = (y != 0) / 0.7
    assert y.dtype == first.dtype == second.dtype == F2 and abs((y == 0).mean() - 0.3) < 0.03
    np.testing.assert_allclose(y, factors * x, atol=1e-4, rtol=1e-3)
    np.testing.assert_allclose(first, factors**2 * x, atol=5e-4, rtol=5e-3)
    np.testing.assert_allclose(second, factors**2, atol=5e-4, rtol=5e-3)


CPUS = {name: target for name, (target, *_) in TARGETS.items()} | {
    "sse2": CpuTarget(X86, "x86-64", "", 2),
    "f16c": CpuTarget(X86, "haswell", "+avx,+avx2,+fma,+f16c", 2),
    "armv8.0": CpuTarget("aarch64-unknown-linux-gnu", "generic", "+neon", 2),
}


@pytest.mark.parametrize("name", CPUS)
def test_no_processor_needs_a_helper_library(monkeypatch, half, name):
    def conversions(x, wide, counts):
        return (x * wide.astype(half) + counts.astype(half)).astype(F8), x[0] / x[1], x.sum()

    text = "".join(assembled(monkeypatch, CPUS[name], conversions, np.ones(99, half), np.ones(99), np.arange(99)))
    assert not re.search(r"\b(callq?|bl|blr)\b|__trunc|__extend|__gnu_", text)
    assert ("vcvtps2ph" in text) == (name == "f16c" and half is F2)


@pytest.mark.parametrize("wrap", [Described, Packed])
def test_device_arrays_are_exchanged_in_place(cuda, half, wrap):
    host = normal(3, 4, dtype=half)
    x = tracejit.to_device(host, cuda)
    doubled = strict(lambda x: operator.iadd(x, 1) * 2)(wrap(x))
    assert_same(tracejit.to_device([x, doubled], "cpu"), [host + 1, (host + 1) * 2], exact=True)
    assert float(strict(np.max)(x)) == float((host + 1).max()) and np.dtype(half).name in repr(x)
    tensor = tensor_in(capsule := x.__dlpack__())
    described = tensor.code, tensor.bits, x.__cuda_array_interface__["typestr"]
    assert capsule and described == ((2, 16, "<f2") if half is F2 else (4, 16, "<V2"))


def test_a_foreign_bfloat16_array_asks_for_ml_dtypes(cuda, monkeypatch):
    foreign = Described(tracejit.to_device(np.ones(4, bfloat16), cuda))
    monkeypatch.setattr(arrays, "bfloat16_type", lambda: None)
    with pytest.raises(tracejit.DeviceError, match="ml_dtypes"):
        strict(np.negative)(foreign)


def test_ml_dtypes_is_never_imported_and_may_come_late():
    run_python("""
import sys, numpy as np, tracejit
double = tracejit.compile(lambda x: x * 2, strict=True)
assert double(np.ones(3, np.float16)).tolist() == [2] * 3 and "ml_dtypes" not in sys.modules
import ml_dtypes
assert double(np.ones(3, ml_dtypes.bfloat16)).dtype == ml_dtypes.bfloat16
""")


def test_operators_do_not_overflow_inside():
    sixes, spread = np.full((1, 1, 112, 112), 6, F2), (300 * normal(64, 2)).astype(F2)
    assert_same(nn.global_avg_pool(sixes), sixes[..., :1, :1])
    expected = references.batch_norm_train(spread.astype(F8), np.ones(2), np.zeros(2))[0]
    assert_same(nn.batch_norm_train(spread, np.ones(2, F2), np.zeros(2, F2))[0], expected.astype(F2))
    logits = np.zeros((1, 70_000), F2)
    assert_same(nn.softmax(logits), np.full_like(logits, 1 / 70_000))
    assert_same(nn.softmax_cross_entropy(logits, np.array([3])), np.log([70_000]).astype(F2))
    assert nn.spectral_norm(spread.astype(bfloat16), normal(64)).dtype == bfloat16


def test_the_scalar_type_converts_through_its_module():
    check(lambda x: ml_dtypes.bfloat16(x) * 3, normal(9, dtype=F4), exact=True)
