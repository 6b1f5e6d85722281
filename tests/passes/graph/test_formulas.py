import pickle
from unittest import mock

import numpy as np
import pytest

from tests.support import assert_same, check, interpreting, normal, plan_of, strict, unrolling
from tracejit import grad, value_and_grad
from tracejit.codegen.cuda import pieces
from tracejit.frontend.core import trace

LARGE = 1 << 15


def terms_of(s, t, count):
    terms = [s, t]
    for c in np.linspace(0.1, 0.9, count):
        terms.append(float(c) * terms[-1] * s + terms[len(terms) * 7 // 11 - 1] * t)
    return terms


def formula(s, t, count=45):
    terms = terms_of(s, t, count)
    return sum(a * b for a, b in zip(terms, terms[::-1]))


def uniform(*shape, seed=0, dtype=np.float64):
    return np.random.default_rng(seed).uniform(0.2, 0.7, shape).astype(dtype)


def several_results(s, t):
    terms = terms_of(s, t, 70)
    total = sum(terms[::3])
    return total, terms[20] > 0.01, total.sum(-1), (terms[30] * terms[-1]).max(-1), total.mean(0)


def mixed_types(s, t):
    count, narrow = (s * 100).astype(np.int32), t.astype(np.float32)
    for n in range(45):
        is_odd = (count + n) % 2 == 1
        count = np.where(is_odd, 3 * count + 1, count // 2) % 1000
        narrow = np.where(is_odd, narrow / 2, narrow + 1).astype(np.float16).astype(np.float32)
    return count, narrow * s


def in_place(s, t):
    t[1:] = formula(s[1:], t[:-1])
    s *= t


CASES = {
    "one result": (formula, (37, 45), (37, 45)),
    "broadcast operands": (formula, (37, 1), (45,)),
    "several results": (several_results, (37, 45), (45,)),
    "reduction of all": (lambda s, t: formula(s, t).sum(), (1501,), ()),
    "mixed types": (mixed_types, (1501,), (1501,)),
    "in place": (in_place, (1501,), (1501,)),
}


@unrolling()
@pytest.mark.parametrize("name", CASES)
def test_a_long_formula_agrees_with_numpy(name):
    function, *shapes = CASES[name]
    args = [uniform(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    assert len(plan_of(function, *args).launches) <= 3
    check(function, *args)


@unrolling()
def test_on_each_device(device):
    def function(s, t):
        return (total := formula(s, t, 25)), total.sum(-1)

    args = uniform(4, 256, dtype="f"), uniform(256, seed=1, dtype="f")
    assert len(plan_of(function, *args, device=device).launches) == 1
    check(function, *args, device=device)


@unrolling()
@mock.patch.object(pieces, "_MOST_IN_REGISTERS", 0)
def test_a_gpu_passes_values_of_every_type_through_local_memory(cuda):
    args = uniform(1024), uniform(1024, seed=1)
    (kernel,) = (compiled := strict(mixed_types, "cuda")).explain(*args).kernels
    assert "ld.local" in kernel.ptx
    check(mixed_types, *args, compiled=compiled)


@unrolling()
def test_changing_sizes_give_the_same_bits():
    def function(s, t):
        return (total := formula(s, t)), total.sum()

    generic = strict(function)
    for size in 1100, 1200, 1237:
        result = generic(*(args := (uniform(size), uniform(size, seed=1))))
    assert generic.cache_info().misses == 2
    assert_same(result, strict(function)(*args), exact=True)


@unrolling()
def test_a_gradient_in_arrays_and_numbers():
    def loss(s, weights):
        y = s
        for n in range(30):
            y = np.sin(y * weights[n]) + s * y / 2
        return (y * y).sum()

    args = uniform(1100), uniform(30, seed=1)
    with interpreting():
        expected = value_and_grad(loss, (0, 1))(*args)
    assert plan_of(value_and_grad(loss, (0, 1)), *args).arena_bytes < args[0].nbytes
    assert_same(strict(value_and_grad(loss, (0, 1)))(*args), expected)


def steps(s, t):
    for _ in range(60):
        s = s + np.sin(s * t) / 8
    return s.sum()


@pytest.mark.parametrize("function", [formula, grad(lambda s, t: formula(s, t).sum(), (0, 1)), grad(steps)])
def test_loops_that_spell_out_a_formula_keep_no_arrays(function):
    plan = plan_of(function, uniform(LARGE), uniform(LARGE))
    assert (len(plan.launches), plan.arena_bytes) == (1, 0)


def pendulum(s, count):
    for _ in range(count):
        s = s + np.sin(s) / 8
    return s.sum()


def is_rolled(compiled, *args):
    return "counted once" in compiled.explain(*args).summary()


@pytest.mark.parametrize("function", [grad(pendulum), lambda s, count: formula(s, s, count)])
def test_a_formula_whose_length_changes_is_rolled(function):
    compiled = strict(function)
    with interpreting():
        for count in range(13, 17):
            compiled(uniform(LARGE), count)
    assert compiled.cache_info().misses == 2


def test_a_formula_that_would_take_long_to_compile_stays_rolled():
    assert is_rolled(strict(grad(pendulum)), uniform(LARGE), 1000)


@mock.patch.object(trace, "MOST_OPERATIONS", 2000)
def test_a_formula_stays_rolled_if_its_loop_is_also_run_at_length():
    assert is_rolled(strict(lambda s: pendulum(grad(pendulum)(s, 13), 10**6)), uniform(LARGE))


def test_a_value_and_its_gradient_share_the_formula():
    plan = plan_of(value_and_grad(lambda s, t: formula(s, t).sum()), uniform(4 * LARGE), uniform(4 * LARGE))
    assert sum(len(launch.kernel.expressions) > 100 for launch in plan.launches) == 1


def test_a_deep_formula_never_recurses():
    report = strict(lambda s, t: formula(s, t, 400)).explain(uniform(LARGE), uniform(LARGE))
    (kernel,) = pickle.loads(pickle.dumps(report)).kernels
    assert kernel.source.count(" * ") > 1000


def history(s, t):
    states = [s]
    for _ in range(60):
        states.append(states[-1] * t + s * s)
    return np.stack(states)


def test_a_loop_that_collects_its_states_stays_rolled():
    assert is_rolled(strict(history), uniform(LARGE), uniform(LARGE))


def test_joined_iterations_that_read_a_table_take_one_pass():
    def horner(x, coefficients):
        y = x
        for c in coefficients:
            y = y * x + c
        return y

    args = uniform(LARGE), uniform(64)
    assert len([*plan_of(horner, *args).steps()]) <= 5
    check(horner, *args)


@unrolling()
def test_a_sum_of_many_products_does_not_keep_them_all():
    def function(x, w):
        total = x
        for _ in range(40):
            x = x @ w
            for _ in range(5):
                total = total * 0.5 + np.abs(total - 1) * 0.1
            total = total + x
        return total

    x = normal(64, 32)
    assert plan_of(function, x, normal(32, 32)).arena_bytes <= 6 * x.nbytes


@unrolling()
def test_iterations_that_each_hold_a_formula_share_its_kernel():
    def function(s, t):
        for _ in range(13):
            s[1:] = formula(s[:-1], t, 22) / 8
        return s

    args = uniform(1101), uniform(1100)
    assert sum(len(kernel.expressions) > 100 for kernel in plan_of(function, *args).distinct_launches()) in (1, 2)
    check(function, *args)


@mock.patch("tracejit.ir.locality.LONG_FORMULA", 1)
@mock.patch("tracejit.codegen.cpu.pieces.LONG_FORMULA", 1)
def test_pieces_keep_every_lane_of_a_finished_reduction():
    check(lambda s: (s * s * 3 + s).sum(0) * 7 + 1, uniform(9, 37))
