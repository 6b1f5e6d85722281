"""Loops over elements, written with `c.scan`, `c.while_loop` and `c.cond`. Each comes with its arguments for a size."""

import numpy as np

PROGRAMS = {}


def program(arguments):
    def register(function):
        PROGRAMS[function] = lambda size: arguments(np.random.default_rng(size), size)
        return function

    return register


def counted(c, start, count, body, state):
    """state = body(i, state) for i in range(start, start + count)"""
    return c.scan(lambda carry, _: ((carry[0] + 1, body(*carry)), None), (np.int64(start), state), length=count)[0][1]


def ranged(c, start, stop, body, state, step=1):
    """state = body(i, state) for i in range(start, stop, step), whose ends may come from the data"""

    def goes_on(carry):
        return carry[0] < stop if step > 0 else stop < carry[0]

    return c.while_loop(goes_on, lambda carry: (carry[0] + step, body(*carry)), (np.int64(start), state))[1]


@program(lambda rng, n: [rng.normal(size=n)])
def recurrence(c, x):
    y = np.zeros_like(x)

    def step(i, _):
        y[i] = 0.5 * y[i - 1] + x[i]

    counted(c, 1, len(x) - 1, step, None)
    return y


@program(lambda rng, n: [rng.integers(0, 4, n), rng.integers(0, 4, n + 3)])
def edit_distance(c, a, b):
    def row(i, rows):
        previous, current = rows
        current[0] = i + 1

        def cell(j, _):
            changed = previous[j] + (a[i] != b[j])
            current[j + 1] = np.minimum(np.minimum(previous[j + 1], current[j]) + 1, changed)

        counted(c, 0, len(b), cell, None)
        return current, previous

    return counted(c, 0, len(a), row, (np.arange(len(b) + 1), np.zeros(len(b) + 1, np.int64)))


@program(lambda rng, n: [rng.normal(size=n)])
def histogram(c, x):
    counts = np.zeros(100, np.int64)

    def add(value):
        counts[((value + 2) * 25).astype(np.int64)] += 1

    counted(c, 0, len(x), lambda i, _: c.cond(abs(x[i]) < 2, add, lambda _: None, x[i]), None)
    return counts


def sparse_matrix(rng, n):
    starts = np.concatenate([[0], np.cumsum(rng.integers(0, 16, n))])
    return [starts, rng.integers(-n, n, starts[-1]), rng.normal(size=starts[-1]), rng.normal(size=n)]


@program(sparse_matrix)
def sparse_rows(c, starts, columns, data, x):
    y = np.zeros_like(x)

    def row(r, _):
        y[r] = ranged(c, starts[r], starts[r + 1], lambda k, total: total + data[k] * x[columns[k]], np.float64(0))

    counted(c, 0, len(x), row, None)
    return y


@program(lambda rng, n: [rng.uniform(-2, 1, n), rng.uniform(-1, 1, n)])
def escape_times(c, xs, ys):
    def point(_, place):
        def step(z):
            return z[0] * z[0] - z[1] * z[1] + place[0], 2 * z[0] * z[1] + place[1], z[2] + 1

        start = np.float64(0), np.float64(0), np.int64(0)
        return None, c.while_loop(lambda z: (z[0] * z[0] + z[1] * z[1] <= 4) & (z[2] < 50), step, start)[2]

    return c.scan(point, None, (xs, ys))[1]


@program(lambda rng, n: [rng.normal(size=n)])
def insertion_sort(c, x):
    a = x.copy()

    def insert(i, _):
        def shift(j):
            a[j + 1] = a[j]
            return j - 1

        key = a[i]
        a[c.while_loop(lambda j: (j >= 0) & (a[j] > key), shift, i - 1) + 1] = key

    counted(c, 1, len(a) - 1, insert, None)
    return a


@program(lambda rng, n: [np.sort(rng.normal(size=n)), rng.normal(size=n)])
def binary_search(c, table, keys):
    def find(_, key):
        def halve(ends):
            middle = (ends[0] + ends[1]) // 2
            return c.cond(table[middle] < key, lambda: (middle + 1, ends[1]), lambda: (ends[0], middle))

        return None, c.while_loop(lambda ends: ends[0] < ends[1], halve, (np.int64(0), np.int64(len(table))))[0]

    return c.scan(find, None, keys)[1]


@program(lambda rng, n: [rng.integers(0, n, (n, 2))])
def union_find(c, edges):
    parents = np.arange(len(edges))

    def root(node):
        def climb(node):
            parents[node] = parents[parents[node]]
            return parents[node]

        return c.while_loop(lambda node: parents[node] != node, climb, node)

    def join(i, _):
        def link():
            parents[first] = second

        first, second = root(edges[i, 0]), root(edges[i, 1])
        c.cond(first != second, link, lambda: None)

    counted(c, 0, len(edges), join, None)
    return parents


@program(lambda rng, n: [rng.normal(size=(n, 3))])
def particles(c, positions):
    forces = np.zeros_like(positions)

    def pairs(i, energy):
        def pair(j, energy):
            def push():
                forces[i] += gap / square
                forces[j] -= gap / square
                return energy + np.exp(-square)

            gap = positions[i] - positions[j]
            return c.cond((square := gap @ gap) < 1, push, lambda: energy)

        return ranged(c, i + 1, len(positions), pair, energy)

    return counted(c, 0, len(positions), pairs, np.float64(0)), forces


@program(lambda rng, n: [rng.normal(size=(n, n))])
def rows_and_columns(c, given):
    """It writes through views, exchanges rows, and walks backwards in steps."""
    a = given.copy()

    def row(i, _):
        def cell(j, _):
            a[0][j] += 0.25 * a[i, j]
            a.T[j, i] *= 0.5
            a[1:, -1][j - 1] -= 1

        ranged(c, i, -1, cell, None, step=-2)
        kept = a[i].copy()
        a[i] = a[1] - 0.5 * a[i]
        a[1] = kept[::-1]
        return a[i].sum()

    return counted(c, 0, len(a), row, np.float64(0)), a


@program(lambda rng, n: [rng.normal(size=n)])
def time_levels(c, x):
    """Three arrays take turns, two of them only sometimes, and one old version is really needed."""

    def step(t, levels):
        old, now, spare = levels
        before = now.copy()

        def cell(i, _):
            now[i] = 0.5 * (before[i - 1] - old[i])
            fresh[i] = spare[i] * 0.5 + now[i - 1]

        fresh = np.zeros_like(x)
        counted(c, 0, len(x), cell, None)
        return *c.cond(t % 3 == 0, lambda: (now, fresh), lambda: (fresh, now)), old

    return counted(c, 0, len(x) % 4 + 3, step, (x, x * 2, x + 1))
