import numpy as np
import pytest

from tracejit.ir.index import Index, Quotient, Variable, fresh_axes, ravel, unravel


def evaluate(index, values):
    def atom(part):
        if isinstance(part, Variable):
            return values[part]
        numerator = evaluate(part.numerator, values)
        return numerator // part.divisor if isinstance(part, Quotient) else numerator % part.divisor

    return index.constant + sum(atom(part) * factor for part, factor in index.terms.items())


@pytest.mark.parametrize("seed", range(10))
def test_simplified_arithmetic_equals_pythons(seed):
    rng = np.random.default_rng(seed)
    for _ in range(200):
        variables = [Variable(int(extent)) for extent in rng.choice([1, 2, 3, 4, 6, 12], 3)]
        values = dict(zip(variables, np.indices([variable.extent for variable in variables])))
        pairs = [(Index.of(variable), values[variable]) for variable in variables]
        for _ in range(6):
            (a, x), (b, y) = (pairs[position] for position in rng.integers(len(pairs), size=2))
            n, shift = int(rng.choice([1, 2, 3, 4, 6, 8, 12])), int(rng.integers(-7, 8))
            options = [(a * n + b, x * n + y), (a - b + shift, x - y + shift), (a // n, x // n), (a % n, x % n)]
            pairs.append([*options, (a // n * n + a % n, x)][rng.integers(5)])
            index, expected = pairs[-1]
            assert np.all(evaluate(index, values) == expected)
            assert np.all(evaluate(index.recombined(), values) == expected)
            assert index.low <= expected.min() and expected.max() <= index.high


def test_a_reshape_and_its_inverse_leave_no_division():
    _, coordinates = fresh_axes((6, 20))
    flat = ravel(coordinates, (6, 20))
    assert ravel(unravel(flat, (4, 3, 10)), (4, 3, 10)) == flat
    assert unravel(flat, (6, 20)) == coordinates
