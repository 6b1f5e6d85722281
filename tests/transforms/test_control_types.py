"""Python numbers, NumPy scalars and containers keep their own types through `scan`, `while_loop`, `cond` and `vmap`."""

import enum
import itertools
import math

import numpy as np
import pytest

import tracejit
from tests.nested_programs import Plain
from tests.support import assert_same, in_numpy, interpreting, strict
from tracejit import TraceError

SIGNS = [[3, 1, 2], [0, 0, 0], [0, 3, 0], [3, 0, 3]]


def agrees(program, *calls, traces=None, device=None):
    """program(constructs, x) gives what plain Python does, for each x."""
    compiled = strict(lambda x: program(tracejit, x), device)
    for x in calls:
        assert_same(compiled(x), in_numpy(program, Plain, x))
    assert traces is None or compiled.cache_info().misses == traces
    return compiled


def picked(c, x, number):
    return c.cond(x > 0, lambda: x, lambda: number)


def stored(r, x):
    out = np.zeros(2)
    out[1] = r
    return out


def updated(r, x):
    alias = r
    r += 1
    return r, alias


USES = {
    "itself": lambda r, x: r,
    "plus 100": lambda r, x: r + 100,
    "squared": lambda r, x: r * r - r**2 / 4,
    "compared": lambda r, x: ~(r > 1),
    "with float32": lambda r, x: r * x.astype(np.float32),
    "with a constant": lambda r, x: np.float16(3) * r,
    "ufunc": lambda r, x: (np.sqrt(r), np.maximum(x, r)),
    "where": lambda r, x: np.where(x > 1, r, x),
    "listed": lambda r, x: np.array([r, x[1]]),
    "filled": lambda r, x: np.full(2, r),
    "converted": lambda r, x: (float(r), int(r), np.float32(r), math.exp(r / 100), round(r)),
    "asked": lambda r, x: (isinstance(r, np.generic), type(r) is float),
    "stored": stored,
    "updated": updated,
}
PAIRS = [("u1", 200), ("f4", 0.1), ("f8", 0.1), ("i8", 7), ("f2", 2049), ("f4", True)]


@pytest.mark.parametrize(("dtype", "number"), PAIRS)
def test_a_number_from_a_side_of_cond_computes_as_one(dtype, number):
    with interpreting():
        for name, use in USES.items():
            if dtype != "f2" or name != "squared":
                agrees(lambda c, x, use=use: use(picked(c, x[0], number), x), *np.array(SIGNS[:2], dtype))


def test_sides_of_other_kinds():
    sides = [lambda x: 2, lambda x: 2.5, lambda x: True, lambda x: x[0], lambda x: x[0, ...]]
    with interpreting():
        for first, second in itertools.permutations(sides, 2):
            for use in USES["itself"], USES["with float32"], USES["plus 100"]:
                program = lambda c, x: use(c.cond(x[0] > 0, first, second, x), x)  # noqa: B023, E731
                agrees(program, *np.array(SIGNS[:2], float))
        agrees(lambda c, x: updated(c.cond(x[0] > 0, *sides[3:], x), x), *np.array(SIGNS[:2], float), traces=1)


def test_a_uint8_beside_a_python_integer(device):
    agrees(lambda c, x: picked(c, x[0], 200) + 100, *np.array([[0], [180]], "u1"), traces=1, device=device)


def test_errors_are_those_of_the_side_that_is_taken():
    def inverse(c, x):
        return 1 / c.cond(x[0] > 0, lambda: x[1], lambda: float(x[1]))

    compiled = agrees(inverse, np.array([1.0, 0.0]), np.array([0.0, 2.0]), traces=1)
    with pytest.raises(ZeroDivisionError):
        compiled(np.zeros(2))


def decaying(c, x):
    def turn(level, v):
        level = picked(c, level * 0.5 + v - 1, 0.0)
        return level, np.tanh(level * v) + level**2 * v

    return c.scan(turn, 0.0, x)


ORDINARY = {
    "arithmetic": lambda c, x: np.exp(-(r := picked(c, x[0], 0.0)) / 2 * np.minimum(x - 1, r)).sum(),
    "mapped": lambda c, x: c.vmap(lambda v: picked(c, v, 0.0) * v + 1)(x).sum(),
    "scanned": lambda c, x: c.scan(lambda t, v: (t + picked(c, v, 0.0) + v, None), 0.0, x)[0],
    "summed": lambda c, x: c.scan(lambda t, v: (t + picked(c, v, 0.0), None), 0.0, x)[0],
    "carried": lambda c, x: decaying(c, x)[1].sum(),
    "returned": lambda c, x: picked(c, x[0] * x[1] - 0.5, 0.0),
    "sliced": lambda c, x: x[(i := c.cond(x[0] > 0, lambda: x[1:].argmin(), lambda: 0)) : i + 2].sum(),
    "written": lambda c, x: np.multiply(x, picked(c, x[0], 0.0), out=np.empty_like(x)).sum(),
    "indexed": lambda c, x: x[c.cond(x[0] > 0, x.argmin, lambda: -1)],
}


@pytest.mark.parametrize("name", ORDINARY)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_ordinary_code_takes_one_trace_under_every_transform(name, dtype):
    program, xs = ORDINARY[name], (np.array(SIGNS) + [-0.1, -0.2, -0.3]).astype(dtype)
    agrees(program, *xs, traces=1)

    def loss(x):
        return program(tracejit, x)

    with interpreting():
        assert_same(strict(tracejit.vmap(loss))(xs), Plain.vmap(lambda x: program(Plain, x))(xs))
        gradients = strict(tracejit.vmap(tracejit.grad(loss)))(xs)
    steps = 1e-6 * np.eye(3)
    slopes = [[(program(Plain, x + step) - program(Plain, x - step)) / 2e-6 for step in steps] for x in xs]
    np.testing.assert_allclose(gradients, slopes, rtol=1e-4, atol=1e-5)


def test_every_derivative_takes_a_result_of_two_types():
    def square(v):
        return tracejit.cond(v > 0, lambda: v * v, lambda: 0.0)

    def derivatives(v):
        held = tracejit.grad(lambda v: tracejit.stop_gradient(square(v)) * v)(v)
        slopes = tracejit.jvp(square, (v,), (1.0,))[1], *tracejit.vjp(square, v)[1](1.0), tracejit.jacobian(square)(v)
        return np.array([*slopes, tracejit.hessian(square)(v), held])

    with interpreting():
        found = strict(tracejit.vmap(derivatives))(np.array([3, -1], np.float32))
    assert_same(found, np.array([[6, 6, 6, 2, 9], [0] * 5], np.float32))


LOOPS = {
    "a number returned": lambda c, x: c.scan(lambda t, v: (200, t + 100), x[0], x),
    "a number stacked first": lambda c, x: c.scan(lambda t, v: (t + v, t), 0, x),
    "stacked backwards": lambda c, x: c.scan(lambda t, v: (t + v, picked(c, v, 200)), 0, x, reverse=True),
    "mapped": lambda c, x: c.vmap(lambda v: picked(c, v, 200))(x) + 100,
    "changing places": lambda c, x: c.scan(lambda s, v: (s[::-1], s[0] + 100), (200, x[0]), np.tile(x, 3)),
    "never turning": lambda c, x: c.while_loop(lambda t: (t > 100) & (x[0] > 0), lambda t: x[1], 200) + 100,
    "turning once first": lambda c, x: c.while_loop(lambda t: t > 199 + x[0] // 3, lambda t: t // 2 + x[1], 200),
    "integer to float": lambda c, x: c.while_loop(lambda t: t < x[0], lambda t: t + 0.5, 0),
    "through three types": lambda c, x: c.while_loop(
        lambda s: s[1] < x[0], lambda s: (s[1] + 1, s[0] + x[0]), (1, False)
    ),
    "no axes": lambda c, x: c.while_loop(lambda t: t < x[0], lambda t: t + 1, np.zeros((), x.dtype)),
    "a flag": lambda c, x: c.while_loop(lambda s: s[0] < x[0], lambda s: (s[0] + 1, s[1] | (x[1] > 0)), (0, False)),
    "a list to a tuple": lambda c, x: c.while_loop(lambda s: s[0] < x[0], lambda s: (s[0] + 1, s[1]), [0, x]),
    "keys in another order": lambda c, x: [*c.cond(x[0] > 0, lambda: dict(a=1, b=2), lambda: dict(b=3, a=4)).values()],
}


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_loops_have_the_types_of_plain_python(name, dtype):
    with interpreting():
        agrees(LOOPS[name], *np.array(SIGNS, dtype))


def test_a_first_turn_differs_even_where_the_dtype_stays(device):
    def program(c, x):
        return c.scan(lambda t, v: (t + v + np.int64(0), None), 200, x)

    agrees(program, np.array([100, 100], "u1"), device=device)


def test_a_sum_from_a_python_zero_is_one_loop():
    for loop in (
        lambda x: tracejit.scan(lambda t, v: (t + v, None), 0.0, x),
        lambda x: tracejit.while_loop(lambda s: s[0] < x[0], lambda s: (s[0] + 1, s[1] + x[1]), (0, 0.0)),
    ):
        for dtype in "f4", "f8":
            graph = strict(loop).explain(np.ones(50, dtype)).graph
            assert graph.count("Scan(") == 1 and "Cond(" not in graph and "[49]" not in graph


def test_members_of_an_enum_stay_members():
    Mode = enum.IntEnum("Mode", "OFF ON")
    with interpreting():
        agrees(lambda c, x: c.cond(x[0] > 0, lambda: Mode.ON, lambda: Mode.OFF).name, np.ones(1), np.zeros(1))


def test_the_test_of_a_while_loop_may_write_to_the_carry():
    def halving(v):
        v *= 0.5
        return v[0] > 1

    with interpreting():
        agrees(lambda c, x: c.while_loop(halving, lambda v: v - 1, x), np.array([40.0]), np.ones(1), traces=1)


def test_no_rows_leave_no_mark():
    def counting(seen, xs):
        def turn(total, x):
            seen[0] += 1
            return total + x, x

        return tracejit.scan(turn, 0.0, xs)

    seen, xs = np.zeros(1), np.zeros(0, np.float32)
    assert_same((strict(counting)(seen, xs), seen), ((0.0, xs), np.zeros(1)))
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match="no rows"):
        strict(lambda: tracejit.scan(lambda c, _: (c, rng.random()), 0.0, length=0))()
    with pytest.raises(ValueError, match="no examples"):
        strict(tracejit.vmap(lambda x: rng.random()))(xs)


def test_a_type_that_varies_where_it_matters_is_refused():
    mapped = tracejit.vmap(lambda v: np.full(2, picked(tracejit, v, 0.0)))
    with pytest.raises(TraceError, match=r"test_control_types.py.*float or float32.*`vmap`.*np.float32\(0\)"):
        strict(mapped)(np.arange(3, dtype=np.float32))
