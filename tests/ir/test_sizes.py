"""Symbolic sizes behave as the integers that they stand for, under the guards that they leave."""

import operator
import pickle
import random

import numpy as np
import pytest

from tracejit.ir.assumptions import assuming, choice, memoized
from tracejit.ir.index import Index, Lookup, Quotient, Variable, power_of_two, ravel, unravel
from tracejit.ir.size_classes import estimate, size_class
from tracejit.ir.sizes import holds, lowest, maximum, minimum, substituted, symbol, value_of
from tracejit.runtime.formulas import Formulas

N, K, M = symbol(0), symbol(1), symbol(2, is_extent=False)
ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, maximum, minimum]
TESTS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]


def values(rng):
    return {"n0": rng.randint(2, 12), "n1": rng.randint(2, 12), "m2": rng.randint(-6, 6)}


def formula(seed, leaves):
    rng = random.Random(seed)

    def grow(depth):
        if not depth:
            return rng.choice([*leaves, rng.randint(-4, 9)])
        return rng.choice(ARITHMETIC)(grow(depth - 1), grow(rng.randrange(depth)))

    size = grow(3)
    return size, rng.choice(TESTS)(size, grow(1))


def test_arithmetic_and_tests_agree_with_integers_wherever_the_guards_hold():
    rng, compared = random.Random(0), 0
    for seed in range(600):
        with assuming(first := values(rng)) as assumptions:
            try:
                size, outcome = formula(seed, [N, K, M])
            except ZeroDivisionError:
                with pytest.raises(ZeroDivisionError):
                    formula(seed, first.values())
                continue
        assert holds(assumptions.guards, first) and pickle.loads(pickle.dumps(size)) == size
        place = (formulas := Formulas([*first])).place(size)
        for other in [first, *[values(rng) for _ in range(6)]]:
            if holds(assumptions.guards, other):
                wanted = formula(seed, other.values())
                assert (substituted(size, other), outcome) == wanted
                assert formulas.evaluate(*other.values())[place] == wanted[0] >= lowest(size)
                compared += 1
    assert compared > 2000


def test_what_holds_for_every_value_needs_no_guard():
    with assuming({"n0": 5, "n1": 7, "m2": 0}) as assumptions:
        assert N * K // K is N and (M + N) - M is N and (N * K - 1) // K == N - 1 and N * 6 % 3 == 0
        assert N * K > N >= 2 and N != 1 and (N + 1) // 2 // 2 is (N + 1) // 4
    assert assumptions.guards == ()


@pytest.mark.parametrize("use", [int, float, range, np.zeros, np.array, lambda n: n / 2, lambda n: [0] * n])
def test_whatever_needs_the_value_pins_it(use):
    with assuming({"n0": 5}) as assumptions:
        np.testing.assert_equal(use(N), use(5))
    assert assumptions.guards == ("n0 == 5",)


def test_a_size_without_a_value_raises():
    with pytest.raises(RuntimeError, match="no values"):
        bool(N > 5)


def test_classes_are_guarded_and_choices_are_soft():
    with assuming({"n0": 100, "n1": 100}) as assumptions:
        assert estimate(N) == size_class(100) == 64 and estimate(100) == 100 and choice(power_of_two)(K) == 128
        assert N < 1000
    assert assumptions.guards == ("n0 >= 16", "n0 <= 255", "n1 >= 65", "n1 <= 128")
    assert assumptions.hard_guards == ("n0 <= 999",)


def test_a_memoized_decision_is_made_again_for_other_values():
    is_long = memoized(lambda n: n > 9)
    for value in 5, 50:
        with assuming({"n0": value}) as assumptions:
            assert is_long(N) == (value > 9) and assumptions.guards


def nested(size, count):
    for _ in range(count):
        size = (size + 1) // 2 + (size + 1) // 3 + 3
    return size


def chunks(size, count):
    return [size * (k + 1) // count - size * k // count for k in range(count)]


@pytest.mark.parametrize(
    "grow, is_pinned",
    [
        (lambda n: nested(n, 50), False),
        (lambda n: nested(n, 400), True),
        (lambda n: maximum(*chunks(n, 701)), False),
        (lambda n: sum(n // k for k in range(2, 500)), False),
    ],
    ids=["deep", "too deep", "largest of many", "sum of many"],
)
def test_long_sizes_can_be_written_and_evaluated(grow, is_pinned):
    with assuming({"n0": 10**9}) as assumptions:
        size = grow(N)
        assert value_of(size) == grow(10**9) and bool(assumptions.guards) == is_pinned
    place = (formulas := Formulas(["n0"])).place(size)
    for value in [10**9] if is_pinned else [12345, 7]:
        assert holds(assumptions.guards, {"n0": value})
        assert formulas.evaluate(value)[place] == substituted(size, {"n0": value}) == grow(value)


def _at(index, counters):
    total = value_of(index.constant)
    for atom, factor in index.terms.items():
        assert not isinstance(atom, Lookup)
        if isinstance(atom, Variable):
            part = counters[atom]
        else:
            part = divmod(_at(atom.numerator, counters), value_of(atom.divisor))[not isinstance(atom, Quotient)]
        total += part * value_of(factor)
    return total


@pytest.mark.parametrize("new", [(K, 6 * N), (2 * N, 3, K), (3, K * N, 2), (N * K, 6)], ids=str)
def test_reshaping_indices_by_sizes(new):
    with assuming({"n0": 4, "n1": 3}) as assumptions:
        loops = [Variable(extent) for extent in (N, K, 6)]
        moved = unravel(ravel([*map(Index.of, loops)], (N, K, 6)), new)
    for n, k in (4, 3), (2, 2), (5, 7):
        if holds(assumptions.guards, sizes := {"n0": n, "n1": k}):
            with assuming(sizes):
                found = [[_at(index, dict(zip(loops, point))) for index in moved] for point in np.ndindex(n, k, 6)]
                assert found == [list(point) for point in np.ndindex(*map(value_of, new))]


def test_sizes_whose_numbers_hash_alike_are_not_compared():
    with assuming({"n0": 5}) as assumptions:
        assert len({(N + 4) + K, (N + 2**63) + K, (N - 1) + K, (N - 2) + K}) == 4
    assert not assumptions.guards
