"""Lists, tables, comprehensions and outer variables in rolled loops."""

from collections import namedtuple

import numpy as np
import pytest

import tracejit
from tests.frontend.rolling.outcomes import assert_rolled, assert_unrolled, traces_of
from tests.support import assert_same, normal, strict

Point = namedtuple("Point", "position value")
STEPS = [(0, 1), (1, 0), (0, -1), (-1, 0)]
RATES = (0.5, 0.25, 1, 0.125)
calls = 0


def stacked(x):
    out = [0.0]
    for value in x:
        out.append(out[-1] * 0.5 + value)
    out.append(2.0)
    return np.array(out), np.mean(out), len(out), out[3], out[-2], np.sqrt(np.abs(out)), np.mean(out[-4:])


def twice_in_a_nest(x):
    out = []
    for i in range(2, len(x), 3):
        out.append(x[i])
        for j in range(len(x)):
            out += [x[i] * x[j], x[j]]
    return np.asarray(out, np.float32), out


def joined(x):
    rows, state = [x[:3]], x[:3]
    for value in x:
        state = np.tanh(state + value)
        rows.append(state)
    joins = [np.stack(rows), np.stack(rows, axis=1), np.vstack(rows), np.hstack(rows), np.column_stack(rows)]
    return state, joins, np.concatenate(rows), np.sum(rows, axis=0), sum(rows)


def backwards(x):
    states, squares = [np.zeros(2)], []
    for t in range(len(x)):
        states.append(np.tanh(states[-1] + x[t]))
        squares.append(states[-1] ** 2)
        x[t] = squares[t][0]
    total = np.zeros(2)
    for t in range(len(x) - 1, -1, -1):
        total += states[t + 1] * states[t] + squares[t]
    return total


def chosen(x):
    found = []
    for i, value in enumerate(x):
        if value > 0:
            found.append(Point(i, value))
    total = 0.0
    for position, value in reversed(found):
        total += position * value
    return found, np.array(found), total, len(found)


def records(x):
    best = []
    for value in x:
        if not best or value > best[-1]:
            best.append(value)
    return best, max(best), min(best), sum(best)


def until_small(x):
    path, x = [x], x * 1
    while np.abs(x).max() > 0.01:
        x = x * 0.7
        path.append(x.copy())
    return x, path


def mixed_types(x):
    out = []
    for value in x:
        out.append(max(0, value))
    return out, np.array(out)


def stack_of_maxima(x):
    stack, spans = [], []
    for i in range(len(x)):
        while stack and x[stack[-1]] <= x[i]:
            stack.pop()
        spans.append(i - stack[-1] if stack else i + 1)
        stack.append(i)
    return spans, stack


def made_in_the_body(x):
    y = np.zeros(len(x))
    for i in range(len(x)):
        smaller = []
        for value in x:
            if value < x[i]:
                smaller.append(value)
        y[i] = sum(smaller) + len(smaller)
    return y


def second_name(x):
    first = []
    holder = {"items": first}

    def keep(value):
        holder["items"].append(value)

    for value in x:
        keep(value * 2)
    return first, holder


def knapsack(x):
    best = [0] * (len(x) + 1)
    for i in range(len(x)):
        for room in range(len(x), i % 5, -1):
            best[room] = max(best[room], best[room - i % 5 - 1] + int(10 * x[i]))
    return best


def tables(x):
    a = b = 0
    for i in range(len(x)):
        across, down = STEPS[int(x[i] * 10) % 4]
        a, b = a + across * RATES[-1 - i % 4], b + down * [x[0], x[1]][int(x[i] > 0)]
    return a, b


def comprehensions(x):
    squares = [x[i] ** 2 for i in range(len(x))]
    pairs = [(i, j) for i in range(len(x)) for j in range(i) if x[i] < x[j] if j % 2]
    return np.array(squares), pairs, [a + b for a, b in zip(squares, x)]


def generators(x):
    total = sum(x[i] * x[-i] for i in range(len(x)))
    largest = max(a * b for a in x for b in x if a < b)
    return total, largest, any(a > 1.5 for a in x), all(a < b + 3 for a in x for b in x), sum(1 for a in x if a > 0)


def outer_variables(x):
    global calls
    calls, total = 0, 0.0

    def add(value):
        global calls
        nonlocal total
        if value > 0:
            calls += 1
            total += value

    for value in x:
        add(value)
    return calls, total


ROLLED = [stacked, twice_in_a_nest, joined, backwards, chosen, records, until_small, mixed_types, stack_of_maxima]
ROLLED += [made_in_the_body, second_name, knapsack, tables, comprehensions, generators, outer_variables]


@pytest.mark.parametrize("function", ROLLED)
def test_rolls_and_gives_what_python_does(function):
    assert_rolled(function, *[(normal(n),) for n in (13, 15, 14)])


def changed_later(x):
    out, state = [], np.zeros(2)
    for value in x:
        state += value
        out.append(state)
    return np.array(out)


def first_changed_afterwards(x):
    start = np.ones(2)
    out, state = [], start
    for value in x:
        out.append(state)
        state = state * value
    start += 1
    return np.array(out)


def one_of_two_changed(x):
    out, a, b = [], np.zeros(2), np.ones(2)
    for value in x:
        out.append(a if value > 0 else b)
    a += 5
    return np.array(out)


def item_changed(x):
    out = [np.full(2, value) for value in x]
    out[3][0] = 7
    return np.array(out)


def sorted_in_place(x):
    out = []
    for i in range(len(x)):
        out.append(i * i % 7)
    out.sort()
    return out


def grows_while_walked(x):
    queue = [0]
    for i in range(len(x)):
        queue.append(i)
    for item in queue:
        if item > 10:
            queue.append(item - 5)
    return queue


def rows_changed(x):
    rows = []
    for value in x:
        rows.append([value])
    rows[0].append(1)
    return rows


@pytest.mark.parametrize(
    "function",
    [
        changed_later,
        first_changed_afterwards,
        one_of_two_changed,
        item_changed,
        sorted_in_place,
        grows_while_walked,
        rows_changed,
    ],
)
def test_other_uses_unroll_the_loop(function):
    assert_unrolled(function, (normal(13),))


def test_a_returned_list_keeps_the_identity_of_its_arrays():
    def descend(x):
        path = [x]
        for _ in range(12):
            x = x * 0.5
            path.append(x)
        return x, path

    last, path = strict(descend)(start := normal(3))
    assert path[0] is start and path[-1] is last


def test_a_buffer_grows_without_another_trace():
    def multiples(x, limit):
        found, k = [], 0
        while k < limit[0]:
            k += 1
            x[0] += 1
            if k % 2 == 0:
                found.append(k if len(found) < 2 else found[-2] + 4)
        return np.array(found)

    calls = [(np.zeros(1), np.array([n])) for n in (10, 70_000, 30, 400_000)]
    assert len(traces_of(multiples, *calls, is_compiled=True)) == 1


@pytest.mark.parametrize("scale", [0, -1])
def test_an_empty_list_is_what_python_makes_of_it(scale):
    def positive(x):
        out = []
        for i in range(len(x)):
            if x[i] > 0:
                out.append(x[i : i + 1] * 2)
        return np.array(out), out

    traces_of(positive, (np.abs(normal(13)),), (scale * np.abs(normal(13)),), (np.eye(13)[2],))


def test_errors_are_pythons():
    def largest(x):
        return max(value for value in x if value > 0)

    def looked_up(x):
        return sum(RATES[int(value)] for value in x)

    for function, error in (largest, ValueError), (looked_up, IndexError):
        compiled = strict(function)
        assert compiled(np.ones(13)) == function(np.ones(13))
        with pytest.raises(error):
            compiled(np.full(13, -9.0))


def test_appends_to_a_list_of_the_callers():
    def train(x, history):
        for value in x:
            history.append(value * 2)
            x[0] += history[-1]
        return len(history)

    history, compiled, theirs = ["start"], strict(train), ["start"]
    for _ in range(4):
        assert compiled(normal(13), history) == train(normal(13), theirs)
    assert_same(history, theirs)
    assert compiled.cache_info().misses <= 2
    assert_rolled(train, (normal(13), []))


def test_a_gradient_goes_through_a_list():
    def loss(x):
        kept = []
        for value in x:
            if value > 0:
                kept.append(value**2)
        return np.sum(kept) + np.sum([3 * value for value in x])

    x = normal(13)
    assert_same(tracejit.grad(loss)(x), 2 * x * (x > 0) + 3)
