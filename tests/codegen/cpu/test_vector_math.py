"""Vector math, compiled on its own and compared with references of higher precision."""

import ctypes
import functools
import re

import llvmlite.binding as llvm
import numpy as np
import pytest
import scipy.special
from llvmlite import ir

from tracejit.codegen.cpu import vector_math
from tracejit.codegen.vectors import Vector, llvm_type, loop

LANES = 8
SAMPLES = 40_000
DTYPES = [np.float32, np.float64]

# The bound in ulp, then the interval where the function does something other than saturate.
FUNCTIONS = {
    "exp": (2, -750, 715),
    "exp2": (1.5, -1080, 1030),
    "expm1": (2, -45, 715),
    "tanh": (3, -21, 21),
    "log": (1.5, 0, 4),
    "log2": (1.5, 0, 4),
    "log10": (2, 0, 4),
    "log1p": (2, -1, 4),
    "sin": (2, -3e5, 3e5),
    "cos": (2, -3e5, 3e5),
    "erf": (2.5, -7, 7),
}

each_dtype = pytest.mark.parametrize("dtype", DTYPES)
each_function = pytest.mark.parametrize("name", FUNCTIONS)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def build(name, dtype, lanes):
    """A module with `kernel(count, result, x, y)`, where `count` is in vectors."""
    dtype, module = np.dtype(dtype), ir.Module()
    signature = ir.FunctionType(ir.VoidType(), [ir.IntType(64), *[llvm_type(dtype, lanes).as_pointer()] * 3])
    kernel = ir.Function(module, signature, "kernel")
    builder = ir.IRBuilder(kernel.append_basic_block())
    count, result, *inputs = kernel.args
    with loop(builder, 0, Vector(builder, count, np.dtype(np.int64))) as index:
        loads = [builder.load(builder.gep(pointer, [index.value]), align=1) for pointer in inputs]
        operands = [Vector(builder, load, dtype, lanes) for load in loads[: 2 if name == "power" else 1]]
        value = getattr(vector_math, name)(*operands).value
        builder.store(value, builder.gep(result, [index.value]), align=1)
    builder.ret_void()
    return llvm.parse_assembly(str(module))


@functools.cache
def compile_for_host(name, dtype, lanes):
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    cpu, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    machine = llvm.Target.from_default_triple().create_target_machine(cpu, features, jit=True)
    engine = llvm.create_mcjit_compiler(build(name, dtype, lanes), machine)
    engine.finalize_object()
    return engine


def evaluate(name, *operands, lanes=LANES):
    size, dtype = operands[0].size, operands[0].dtype
    padded = [np.pad(operand, (0, -size % lanes)) for operand in operands]
    result = np.empty_like(padded[0])
    address = compile_for_host(name, dtype, lanes).get_function_address("kernel")
    kernel = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * 3)(address)
    kernel(result.size // lanes, result.ctypes.data, padded[0].ctypes.data, padded[-1].ctypes.data)
    return result[:size]


def extended_erf(x):
    """exp(-x^2) times a series of positive terms, since SciPy has no long double erf."""
    x = np.clip(x, -7, 7)
    total = np.ones_like(x)
    for odd in range(301, 1, -2):
        total = 1 + total * (2 * x * x) / odd
    return x * total * np.exp(-x * x) / np.sqrt(np.arctan(x.dtype.type(1)))


def reference(name, *operands):
    single = operands[0].dtype == np.float32
    if not single and np.finfo(np.longdouble).nmant <= 52:
        pytest.skip("long double is no wider than float64 here")
    function = (scipy.special.erf if single else extended_erf) if name == "erf" else getattr(np, name)
    return function(*(operand.astype(np.float64 if single else np.longdouble) for operand in operands))


def errors_in_ulp(actual, exact):
    """Infinite where a NaN, an infinity or a sign is wrong."""
    rounded, limits = exact.astype(actual.dtype), np.finfo(actual.dtype)
    exponent = np.frexp(np.maximum(abs(exact), limits.smallest_normal))[1]
    errors = np.ldexp(abs(actual - exact), limits.nmant + 1 - exponent)
    errors[actual == rounded] = 0
    errors[np.isnan(errors) | (np.signbit(actual) != np.signbit(rounded))] = np.inf
    errors[np.isnan(actual) & np.isnan(rounded)] = 0
    return errors


def assert_accurate(name, bound, *operands):
    errors = errors_in_ulp(evaluate(name, *operands), reference(name, *operands))
    worst = errors.argmax()
    assert errors[worst] <= bound, f"{name}{tuple(operand[worst] for operand in operands)}"


def same_bits(left, right):
    return (left.view(f"u{left.itemsize}") == right.view(f"u{left.itemsize}")) | np.isnan(left) & np.isnan(right)


def any_floats(random, dtype, count):
    """Every bit pattern is as likely as any other, so all exponents and NaN payloads turn up."""
    return np.frombuffer(random.bytes(count * np.dtype(dtype).itemsize), dtype)


def special_values(dtype):
    limits = np.finfo(dtype)
    tiny = [limits.smallest_subnormal, 3 * limits.smallest_subnormal, limits.smallest_normal]
    values = np.array([0, *tiny, 0.5, 1, 2, 2.5, 3, 2**24 - 1, 2**53 - 1, limits.max, np.inf, np.nan], dtype)
    return np.concatenate([values, -values])


def neighbours(centres, dtype, reach):
    bits = np.asarray(centres, dtype).view(f"i{np.dtype(dtype).itemsize}")
    return (bits[:, None] + np.arange(-reach, reach + 1, dtype=bits.dtype)).ravel().view(dtype)


def samples(name, dtype, count=SAMPLES, seed=0):
    random, limits = np.random.default_rng(seed), np.finfo(dtype)
    _, low, high = FUNCTIONS[name]
    ends = np.array([limits.max, limits.smallest_normal, limits.smallest_subnormal], np.float64)
    edges = [1, -1, np.sqrt(0.5), np.sqrt(2), 2**18, 2**40, 2.0**64, *ends, *np.log(ends), *np.log2(ends)]
    groups = [
        special_values(dtype),
        neighbours([*edges, np.pi / 2], dtype, 50),
        any_floats(random, dtype, count),
        random.uniform(low, high, count),
        random.uniform(low, high, count) / 7,
        random.normal(size=count),
        random.choice([-1, 1], count) * np.exp2(random.uniform(-30, 42, count)),
    ]
    return np.concatenate([group.astype(dtype) for group in groups])


def power_samples(dtype, count=SAMPLES, seed=0):
    """Exponents are chosen to spread the results from underflow to overflow, where errors are largest."""
    random, special = np.random.default_rng(seed), special_values(dtype)
    near_one = 1 + random.normal(size=count) * np.exp2(random.uniform(-50, -3, count))
    bases = np.concatenate([abs(any_floats(random, dtype, count)), random.uniform(0.5, 2, count), near_one])
    bases = bases.astype(dtype)
    exponents = random.uniform(-1.2, 1.05, bases.size) * np.finfo(dtype).maxexp / np.log2(bases)
    groups = [
        (np.repeat(special, special.size), np.tile(special, special.size)),
        (bases, exponents),
        (random.normal(size=count), random.integers(-40, 40, count) / 2),
        (any_floats(random, dtype, count), any_floats(random, dtype, count)),
    ]
    return [np.concatenate([part.astype(dtype) for part in parts]) for parts in zip(*groups)]


@each_dtype
@each_function
def test_accuracy(name, dtype):
    assert_accurate(name, FUNCTIONS[name][0], samples(name, dtype))


@each_dtype
def test_power_accuracy(dtype):
    assert_accurate("power", 1.5, *power_samples(dtype))


@each_dtype
@pytest.mark.parametrize("name", ["sin", "cos"])
def test_relative_accuracy_at_multiples_of_half_pi(name, dtype):
    multiples = np.concatenate([np.arange(1, 170_000), np.random.default_rng(0).integers(1, 2**40, SAMPLES)])
    assert_accurate(name, 2, (multiples * 2 * np.arctan(np.longdouble(1))).astype(dtype))


@each_dtype
@each_function
def test_zeros_and_infinities_are_exact(name, dtype):
    x = np.array([0.0, -0.0, np.inf, -np.inf, np.nan], dtype)
    expected = scipy.special.erf(x) if name == "erf" else getattr(np, name)(x)
    assert same_bits(evaluate(name, x), expected).all()


@each_dtype
@pytest.mark.parametrize("name", ["tanh", "erf", "sin", "cos"])
def test_bounded_functions_stay_within_one(name, dtype):
    assert np.nanmax(abs(evaluate(name, samples(name, dtype)))) == 1


@each_dtype
def test_whole_powers_and_their_logarithms_are_exact(dtype):
    """Programs truncate these results to integers, which turns the last place into a whole unit."""
    limits = np.finfo(dtype)
    exponents = np.arange(limits.minexp - limits.nmant, limits.maxexp)
    powers = np.ldexp(dtype(1), exponents)
    np.testing.assert_array_equal(evaluate("exp2", exponents.astype(dtype)), powers)
    np.testing.assert_array_equal(evaluate("power", np.full_like(powers, 2), exponents.astype(dtype)), powers)
    np.testing.assert_array_equal(evaluate("log2", powers), exponents)
    decades = range(-30, 31)
    np.testing.assert_array_equal(evaluate("log10", np.array([f"1e{n}" for n in decades], dtype)), decades)
    rows = [(x, y, x**y) for x in range(-300, 300) for y in range(40) if abs(x**y) < 2 ** (limits.nmant + 1)]
    x, y, expected = np.array(rows, dtype).T
    np.testing.assert_array_equal(evaluate("power", x, y), expected)


@each_dtype
@pytest.mark.parametrize("name", [*FUNCTIONS, "power"])
def test_bits_do_not_depend_on_the_lane_count(name, dtype):
    operands = power_samples(dtype, 2000) if name == "power" else [samples(name, dtype, 2000)]
    for lanes in (1, 2, 32):
        assert same_bits(evaluate(name, *operands, lanes=lanes), evaluate(name, *operands)).all()


def assembly(name, dtype, lanes, triple, cpu):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        target = llvm.Target.from_triple(triple)
    except RuntimeError:
        pytest.skip(f"this LLVM cannot compile for {triple}")
    return target.create_target_machine(cpu).emit_assembly(build(name, dtype, lanes))


@each_dtype
@pytest.mark.parametrize(("name", "budgets"), [("exp", (16, 22)), ("tanh", (15, 19))])
def test_instruction_budget_on_avx2(name, budgets, dtype):
    """Softmax and GELU are bound by these two, and a change that LLVM matches worse is otherwise silent."""
    text = assembly(name, dtype, 32 // np.dtype(dtype).itemsize, "x86_64-unknown-linux-gnu", "haswell")
    blocks = re.split(r"(?m)^\s+j\w+\s.*$|^\.LBB\w+:", text)
    *others, longest = sorted((re.findall(r"(?m)^\s+v(?!mov|p?broadcast|zeroupper)\w+", b) for b in blocks), key=len)
    # The longest block of `exp` is for extreme arguments, and the others are its usual path.
    assert max(len(longest), sum(map(len, others))) <= budgets[DTYPES.index(dtype)], text
