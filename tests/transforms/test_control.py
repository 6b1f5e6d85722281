"""`scan`, `while_loop` and `cond`, against the Python that they stand for."""

import warnings
from typing import NamedTuple

import numpy as np
import pytest

import tracejit
from tests.nested_programs import Plain
from tests.support import assert_same, check, interpreting, normal, optimized, strict
from tracejit import FallbackWarning, TraceError, nn, tree
from tracejit.ir.ops import Control
from tracejit.jit import zero_copy
from tracejit.transforms import control


class State(NamedTuple):
    position: np.ndarray
    speed: np.ndarray


def running_sum(c, xs):
    return c.scan(lambda total, x: (total + x, total * x), 0.0, xs)


def recurrent(c, w, u, h, xs):
    def cell(h, x):
        h = np.tanh(h @ w + x @ u)
        return h, h.sum(axis=1)

    return c.scan(cell, h, xs)


def gated(c, w, b, xs):
    def cell(state, x):
        gates = np.concatenate([state["h"], x]) @ w + b
        keep, new = np.split(gates, 2)
        memory = nn.sigmoid(keep) * state["c"] + nn.relu(new)
        return {"c": memory, "h": np.tanh(memory)}, (memory, None)

    state, ys = c.scan(cell, {"h": np.zeros(3), "c": np.ones(3)}, xs, reverse=True)
    return state["h"], state["c"], ys


def pendulum(c, position, speed, step):
    def advance(state, _):
        return State(state.position + step * state.speed, state.speed - step * np.sin(state.position)), None

    return c.scan(advance, State(position, speed), length=20)


def swapping(c, a, b):
    return c.scan(lambda pair, _: ((pair[1], pair[0] + pair[1][::-1]), pair[0]), (a, b), length=5)


def one_array_thrice(c, a):
    a = a * 2
    return c.scan(lambda pair, x: ((pair[0] * 0.5 + a, pair[1] - x), pair[1]), (a, a), a), a


def strided_rows(c, xs):
    return c.scan(
        lambda total, x: (total * 0.5 + x[0] * x[1], total), xs[0, ::2].T[0], (xs[::-1, ::2, 0], xs[:, 1::2, 1])
    )


def filling_a_table(c, table, xs):
    def turn(state, x):
        place, found = state
        found[place] = table[place % 3] * x + found[place - 1]
        return (place + 1, found), place

    return c.scan(turn, (0, np.ones(len(xs))), xs)


def writing_outside(c, out, xs):
    def turn(place, x):
        out[place] += x * out[0]
        return place + 1, None

    return c.scan(turn, np.int64(0), xs)[0], out * 2


def nested(c, w, xs):
    def outer(h, row):
        h, parts = c.scan(lambda g, x: (np.sin(g * w + x), g.sum()), h, row)
        return h, parts * h[0]

    return c.scan(outer, np.zeros(3), xs)


def with_library_steps(c, a, xs):
    def turn(v, x):
        v = np.linalg.solve(a + np.diag(v * v) + 4 * np.eye(3), x)
        return v, np.sort(v)

    return c.scan(turn, np.ones(3), xs)


def spiral(c, z, xs):
    z, zs = c.scan(lambda z, x: (z * np.exp(1j * x) + x, z), z + 1j, xs)
    return np.abs(z), zs.imag


def convolving(c, w, x):
    return c.scan(lambda h, _: (np.tanh(nn.conv(h, w, padding=1)), h.mean()), x, length=3)


def clipped(c, xs):
    def turn(level, x):
        level = max(0.0, level + x)
        return level, level * 2

    return c.scan(turn, np.float64(0), xs)


def branching(c, w, x):
    return [
        c.cond(sign * x[0, 0] > 0, lambda v: (np.tanh(v @ w), 1.0), lambda v: (v * 2, v.sum()), x)[0]
        for sign in (1, -1)
    ]


def branch_in_loop(c, w, xs):
    def turn(h, x):
        h = c.cond(x[0] > 0, lambda: np.tanh(w @ h) + x, lambda: h)
        return h, c.cond(x[1] > 0, np.sqrt, np.square, x[1])

    return c.scan(turn, np.ones(3), xs)


def loop_in_branch(c, xs):
    return [c.cond(sign * xs[0] > 0, lambda: running_sum(c, xs)[1], lambda: -xs) for sign in (1, -1)]


def writing_in_branch(c, xs):
    def turn(state, x):
        count, kept = state

        def keep():
            kept[count] = x
            return count + 1

        return (c.cond(x.sum() > 0, keep, lambda: count), kept), None

    return c.scan(turn, (np.int64(0), np.zeros_like(xs)), xs)[0]


def square_root(c, x):
    x = x * x + 1
    root, count = c.while_loop(
        lambda s: np.abs(s[0] ** 2 - x).max() > 1e-13, lambda s: ((s[0] + x / s[0]) / 2, s[1] + 1), (x, 0)
    )
    return root, count * np.int64(1)


def never_entered(c, x):
    return c.while_loop(lambda v: v.sum() > 100, lambda v: v - 1, x)


def while_in_scan(c, xs):
    return c.scan(
        lambda total, x: (total + c.while_loop(lambda v: v < 9, lambda v: v * 2 + 0.1, x * x), total), np.float64(0), xs
    )


def while_with_library_step(c, a):
    return c.while_loop(lambda m: np.abs(np.linalg.det(m)) < 50, lambda m: m * 1.5, a)


# The shapes of each program's arguments.
PROGRAMS = {
    recurrent: [(4, 4), (3, 4), (2, 4), (5, 2, 3)],
    gated: [(5, 6), (6,), (4, 2)],
    pendulum: [(3,), (3,), ()],
    swapping: [(3,), (3,)],
    one_array_thrice: [(3,)],
    strided_rows: [(5, 6, 2)],
    filling_a_table: [(3,), (5,)],
    writing_outside: [(5,), (4,)],
    nested: [(3,), (4, 2)],
    with_library_steps: [(3, 3), (4, 3)],
    spiral: [(2,), (4,)],
    convolving: [(2, 2, 3, 3), (1, 2, 4, 4)],
    clipped: [(7,)],
    branching: [(3, 3), (2, 3)],
    branch_in_loop: [(3, 3), (8, 3)],
    loop_in_branch: [(5,)],
    writing_in_branch: [(6, 2)],
    square_root: [(3,)],
    never_entered: [(3,)],
    while_in_scan: [(4,)],
    while_with_library_step: [(2, 2)],
}
each_program = pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)


def arguments_of(program, seed=0):
    return [normal(*shape, seed=seed * 10 + number) for number, shape in enumerate(PROGRAMS[program])]


def real(program):
    return lambda *args: program(tracejit, *args)


def loss_of(program, constructs):
    def loss(*args):
        leaves = tree.leaves(program(constructs, *[x.copy() for x in args]))
        return sum(np.sin(leaf).sum() for leaf in leaves if getattr(leaf, "dtype", None) == np.float64)

    return loss


def close(actual, expected, tolerance=1e-9):
    for got, want in zip(tree.leaves(actual), tree.leaves(expected), strict=True):
        assert (got is None) == (want is None)
        if want is not None:
            np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)


def slope(function, args, directions, step=1e-6):
    ends = [function(*[x + sign * step * v for x, v in zip(args, directions)]) for sign in (1, -1)]
    return (ends[0] - ends[1]) / (2 * step)


def has_control(function, *args):
    return any(name in function.explain(*args).graph for name in ("Scan(", "Cond("))


@each_program
def test_programs_agree_with_python(program, device):
    compiled = strict(real(program), device)
    for seed in range(3):
        ours, theirs = arguments_of(program, seed), arguments_of(program, seed)
        assert_same(compiled(*ours), program(Plain, *theirs), looseness=100)
        assert_same(ours, theirs)
    assert compiled.cache_info().misses == 1
    assert has_control(compiled, *ours)


@each_program
def test_the_plain_form_has_the_same_meaning(program, monkeypatch):
    expected = program(Plain, *arguments_of(program))
    monkeypatch.setattr(control.regions, "may_open", lambda: False)
    with interpreting():
        assert_same(strict(real(program))(*arguments_of(program)), expected, looseness=100)
    for name in "_SCAN", "_WHILE_LOOP", "_COND":
        monkeypatch.setattr(control, name, getattr(control, name).function)
    assert_same(program(tracejit, *arguments_of(program)), expected, looseness=100)


def derivatives_of(program):
    """The slope along some directions in each way that there is, and the curvature."""
    loss, shapes = loss_of(program, tracejit), PROGRAMS[program]
    everything = tuple(range(len(shapes)))

    def derivatives(args, directions):
        def forwards(*args):
            return tracejit.jvp(loss, args, directions)[1]

        def backwards(*args):
            return sum((g * v).sum() for g, v in zip(tracejit.grad(loss, everything)(*args), directions))

        firsts = [forwards, backwards]
        seconds = [tracejit.jvp(first, args, directions)[1] for first in firsts]
        for first in firsts:
            seconds.append(sum((g * v).sum() for g, v in zip(tracejit.grad(first, everything)(*args), directions)))
        return [first(*args) for first in firsts], seconds

    return derivatives


@each_program
def test_derivatives_of_two_orders_in_both_modes(program):
    args, directions, reference = arguments_of(program), arguments_of(program, 5), loss_of(program, Plain)
    with interpreting(), pytest.MonkeyPatch.context() as patch:
        if program is not spiral:  # whose arguments would be pairs
            patch.setattr(tracejit.pipeline, "build", lambda graph, *_: tracejit.pipeline.interpreted(optimized(graph)))
        firsts, seconds = strict(derivatives_of(program))(args, directions)
    close(firsts, [slope(reference, args, directions)] * len(firsts), 1e-5)
    curvature = slope(lambda *args: slope(reference, args, directions, 1e-5), args, directions, 1e-5)
    close(seconds, [curvature] * len(seconds), 2e-3)
    close(seconds, seconds[:1] * len(seconds))


@pytest.mark.parametrize("program", [recurrent, gated, filling_a_table, nested, branch_in_loop, with_library_steps])
def test_compiled_gradients(program, device):
    args, directions = arguments_of(program), arguments_of(program, 5)
    gradients = strict(tracejit.grad(loss_of(program, tracejit), tuple(range(len(args)))), device)(*args)
    close(
        sum((g * v).sum() for g, v in zip(gradients, directions)),
        slope(loss_of(program, Plain), args, directions),
        1e-6,
    )


@each_program
@pytest.mark.parametrize("mapped", ["first", "last"])
def test_under_vmap_and_with_gradients_on_either_side(program, mapped):
    shared, loss, reference = arguments_of(program), loss_of(program, tracejit), loss_of(program, Plain)
    place = 0 if mapped == "first" else len(shared) - 1
    examples = np.stack([arguments_of(program, seed)[place] for seed in range(3)])

    def of_one(function):
        return lambda x: function(*shared[:place], x, *shared[place + 1 :])

    def everything(examples):
        found = [tracejit.vmap(of_one(loss))(examples)]
        found.append(tracejit.vmap(tracejit.grad(of_one(loss)))(examples))
        found.append(tracejit.grad(lambda xs: tracejit.vmap(of_one(loss))(xs).sum())(examples))
        return found

    with interpreting():
        values, *gradients = strict(everything)(examples)
    close(values, np.array([of_one(reference)(x) for x in examples]))
    for gradient in gradients:
        slopes = [slope(of_one(reference), [x], [shared[place]]) for x in examples]
        close((gradient * shared[place]).reshape(3, -1).sum(axis=1), np.array(slopes), 1e-5)


@pytest.mark.parametrize("program", [square_root, branch_in_loop, while_in_scan])
def test_compiled_under_vmap(program, device):
    examples = [np.stack(each) for each in zip(*[arguments_of(program, seed) for seed in range(3)])]
    found = strict(tracejit.vmap(loss_of(program, tracejit)), device)(*examples)
    close(found, np.array([loss_of(program, Plain)(*example) for example in zip(*examples)]))


def test_the_gradient_of_a_long_scan_compiles_its_body_once():
    def loss(rate, xs):
        def turn(level, x):
            level = np.tanh(rate * level + x)
            return level, level

        return tracejit.scan(turn, np.zeros(4), xs)[1].sum()

    xs, rate = normal(10_000, 4), np.array(0.9)
    both = tracejit.value_and_grad(loss)
    short, long = both.explain(rate, xs[:10]), both.explain(rate, xs)
    assert long.graph.count("Scan(") == 2 and len(long.graph.splitlines()) == len(short.graph.splitlines())
    value, gradient = both(rate, xs)
    assert both.cache_info().compiled <= 6
    level, change, total = np.zeros(4), np.zeros(4), np.zeros(2)
    for x in xs:
        new = np.tanh(rate * level + x)
        level, change = new, (1 - new**2) * (level + rate * change)
        total += level.sum(), change.sum()
    close((value, gradient), tuple(total))


def test_products_with_rows_and_weight_gradients_leave_the_loop():
    graphs = []
    optimize = tracejit.pipeline.optimize
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tracejit.pipeline, "optimize", lambda given: graphs.append(optimize(given)) or graphs[-1])
        tracejit.grad(loss_of(recurrent, tracejit), (0, 1)).explain(
            normal(16, 16), normal(3, 16), normal(2, 16), normal(5, 2, 3)
        )
    bodies = [node.op.body for node in graphs[0].graph.nodes if isinstance(node.op, Control)]
    assert [sum(type(node.op).__name__ == "Contract" for node in body.nodes) for body in bodies] == [1, 1]


def test_they_compile_themselves_outside_and_see_fresh_closures():
    before = control._SCAN.cache_info().misses
    for scale in np.float64(2), np.float64(3):
        assert tracejit.scan(lambda c, x, scale=scale: (c + scale * x, c), 0.0, np.arange(4.0))[0] == 6 * scale
    assert control._SCAN.cache_info().misses == before + 1
    assert tracejit.while_loop(lambda n: n < 1000, lambda n: n * 3, 1) == 2187
    assert [tracejit.cond(x > 0, np.sqrt, np.abs, x) for x in np.array([4.0, -4.0])] == [2, 4]


def test_empty_loops_and_rows(device):
    def empty(xs):
        return tracejit.scan(lambda c, x: (c + x.sum(), x * c), np.float64(1), xs)

    for shape in (0, 3), (3, 0), (1, 2):
        assert_same(strict(empty, device)(np.zeros(shape)), (np.float64(1), np.zeros(shape)))
        assert_same(strict(tracejit.grad(lambda xs: empty(xs)[0]), device)(np.zeros(shape)), np.ones(shape))


def test_a_bad_index_in_any_turn_raises_after_the_earlier_writes(device):
    def gather(out, table, places):
        out += 1
        return tracejit.scan(lambda total, place: (total + table[place], None), 0.0, places)[0]

    compiled, out = strict(gather, device), np.zeros(2)
    assert compiled(out, np.arange(4.0), np.array([1, -1, 2])) == 6
    with pytest.raises(IndexError, match=r"test_control.py.*index 7 is out of bounds"):
        compiled(out, np.arange(4.0), np.array([1, 7, 2]))
    assert out.tolist() == [2, 2]
    assert compiled(out, np.arange(4.0), np.array([1, 1, 2])) == 4 and compiled.cache_info().misses == 1


def test_an_error_late_in_a_loop_too_long_to_unroll(monkeypatch):
    def summed(table, places):
        return tracejit.scan(lambda total, place: (total + table[place], None), 0.0, places)[0]

    def counted(table, limit):
        return tracejit.while_loop(lambda n: n < limit, lambda n: n + table[n // 300], 0)

    monkeypatch.setattr("tracejit.frontend.core.trace.MOST_OPERATIONS", 200)
    for function, argument in (summed, np.arange(1000) // 300), (counted, np.array(1000)):
        with pytest.raises(IndexError, match="index 3 is out of bounds"):
            strict(function)(np.ones(3, int), argument)


@pytest.mark.parametrize("has_tensors", [False, True])
def test_a_library_error_is_raised_as_itself(has_tensors, monkeypatch):
    monkeypatch.setattr(type(zero_copy.census), "has_dlpack_arrays", lambda _: has_tensors)
    factors = strict(lambda a: tracejit.scan(lambda _, x: (None, np.linalg.cholesky(x)), None, a)[1])
    for signs in [1, -1], [-1, 1]:
        with pytest.raises(np.linalg.LinAlgError):
            factors(np.multiply.outer(signs, np.eye(2)))


def test_state_that_a_body_keeps_in_python_is_followed(capsys):
    def stateful(constructs, xs):
        total, count, items = xs[0] * 0, 0, iter([2, 3, 5, 7])

        def adding(_, x):
            nonlocal total
            total = total + x
            return None, total

        def counting(_, x):
            nonlocal count
            count += 1
            return None, x * count

        for x in xs:
            constructs.cond(x > 1, lambda: print("large"), lambda: None)
        return [constructs.scan(f, None, xs)[1] for f in (adding, counting, lambda _, x: (None, x * next(items)))]

    expected, printed = stateful(Plain, np.arange(4.0)), capsys.readouterr().out
    assert_same(strict(real(stateful))(np.arange(4.0)), expected)
    assert capsys.readouterr().out == printed


def test_later_turns_see_a_write_to_the_rows():
    def spread(constructs, xs):
        def turn(place, x):
            xs[(place + 1) % len(xs)] += x
            return place + 1, x

        return constructs.scan(turn, 0, xs)[1]

    check(real(spread), np.arange(5.0), reference=lambda xs: spread(Plain, xs))


def test_errors_count_only_on_the_side_that_is_taken():
    def lookup(table, place):
        return tracejit.cond(place < len(table), lambda: table[place], lambda: np.float64(-1))

    table = np.arange(3.0)
    assert [strict(lookup)(table, np.array(place)) for place in (5, 2)] == [-1, 2]
    assert strict(tracejit.vmap(lookup, (None, 0)))(table, np.array([5, 2])).tolist() == [-1, 2]
    with pytest.raises(IndexError):
        strict(lambda table, place: lookup(table, place) + table[place])(table, np.array(5))
    with pytest.raises(IndexError):
        strict(tracejit.vmap(lookup, (None, 0)))(table, np.array([-5, 2]))

    invert = strict(lambda a: tracejit.cond(np.abs(np.linalg.det(a)) > 0, np.linalg.inv, np.zeros_like, a))
    for scale in 0, 2, 0:
        assert_same(invert(scale * np.eye(2)), scale / 4 * np.eye(2))


def test_a_while_loop_ends_when_its_data_has_an_error():
    """A clamped index would go round for ever."""
    follow = strict(lambda links: tracejit.while_loop(lambda place: place != 0, lambda place: links[place], links[0]))
    assert follow(np.array([1, 2, 0])) == 0
    with pytest.raises(IndexError):
        follow(np.array([1, 2, 9]))


def test_a_while_loop_is_not_entered_after_a_failed_guard_or_on_a_side_not_taken():
    def climb(x):
        return tracejit.while_loop(lambda v: v < 10, lambda v: v * 2, x)

    guarded = strict(lambda x: climb(x) if x > 0 else x)
    assert [guarded(np.array(x)) for x in (3.0, -1.0)] == [12, -1]
    mapped = strict(tracejit.vmap(lambda x: tracejit.cond(x > 0, climb, np.positive, x)))
    assert mapped(np.array([3.0, -1.0])).tolist() == [12, -1]


@pytest.mark.parametrize("seed_inside", [False, True])
def test_every_turn_draws_anew(seed_inside):
    def walk(constructs, rng):
        rng = np.random.default_rng(1) if seed_inside else rng
        return constructs.scan(lambda x, _: (x + rng.normal(size=2), x), np.zeros(2), length=4)

    compiled, ours, theirs = strict(real(walk)), np.random.default_rng(0), np.random.default_rng(0)
    for _ in range(2):
        assert_same(compiled(ours), walk(Plain, theirs))


def test_values_that_escape_are_those_of_every_turn(capsys):
    def logged(constructs, xs):
        seen = []
        constructs.scan(lambda c, x: (c + x, seen.append(c * 2)), np.float64(1), xs)
        constructs.scan(lambda c, x: (c + x, print(c)), np.float64(1), xs)
        return seen

    xs = np.arange(3.0)
    expected, printed = logged(Plain, xs), capsys.readouterr().out
    assert_same(strict(real(logged))(xs), expected)
    assert capsys.readouterr().out == printed


def test_a_global_that_the_body_is_first_to_reach_is_written_in_every_turn():
    counts = np.zeros(3)

    def tally(place, _):
        counts[place % 3] += 1
        return place + 1, None

    compiled = strict(lambda: tracejit.scan(tally, 0, length=7)[0])
    assert (compiled(), compiled(), counts.tolist()) == (7, 7, [6, 4, 4])
    assert has_control(compiled)


def test_a_python_branch_on_the_carry_is_refused_or_falls_back():
    def folded(xs):
        return tracejit.scan(lambda c, x: (c + x if c < 2 else c - x, None), np.float64(0), xs)[0]

    with pytest.raises(TraceError, match=r"test_control.py.*inside `scan`.*tracejit.cond"):
        strict(folded)(np.ones(5))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert tracejit.compile(folded)(np.ones(5)) == 1
    assert {warning.category for warning in caught} == {FallbackWarning}


def test_a_python_branch_on_something_outside_is_guarded():
    def chosen(flag, xs):
        return tracejit.scan(lambda c, x: (c + x if flag[0] > 0 else c - x, None), np.float64(0), xs)[0]

    compiled = strict(chosen)
    assert [compiled(np.array([flag]), np.ones(3)) for flag in (1, -1, 1)] == [3, -3, 3]


MISTAKES = [
    (lambda x: tracejit.scan(lambda c, r: c + r, 0.0, x), TypeError, r"returns a pair"),
    (lambda x: tracejit.scan(lambda c, r: (c + x, r), 0.0, x), TypeError, r"float64\[3\] in place of a Python float"),
    (lambda x: tracejit.scan(lambda c, r: (c + r, r), np.float32(0), x), TypeError, r"float64\[\] in place of float32"),
    (lambda x: tracejit.scan(lambda c, r: ({"b": r}, r), {"a": 0.0}, x), TypeError, r"keys \['b'\] in place of"),
    (lambda x: tracejit.scan(lambda c, r: (c, r), 0.0, (x, x[1:])), ValueError, r"one length.*\[3, 2\]"),
    (lambda x: tracejit.scan(lambda c, r: (c, r), 0.0, x, length=4), ValueError, r"one length"),
    (lambda x: tracejit.scan(lambda c, r: (c, r), 0.0), ValueError, r"one length"),
    (lambda x: tracejit.scan(lambda c, r: (c, r), 0.0, [1, 2]), ValueError, r"first axis"),
    (lambda x: tracejit.scan(lambda c, r: (c, r), "a", x), TypeError, r"`init` must be arrays"),
    (lambda x: tracejit.while_loop(lambda v: v < 1, lambda v: v, x), TypeError, r"single boolean, not float|bool\[3\]"),
    (lambda x: tracejit.while_loop(lambda v: v[0] < 1, lambda v: v[1:], x), TypeError, r"in place of float64\[3\]"),
    (lambda x: tracejit.cond(x > 0, np.sin, np.cos, x), TypeError, r"single boolean"),
    (lambda x: tracejit.cond(x[0] > 0, np.sin, np.sum, x), TypeError, r"false_fun.*must match.*true_fun"),
]


@pytest.mark.parametrize(("function", "kind", "message"), MISTAKES, ids=range(len(MISTAKES)))
def test_mistakes_name_the_line_and_the_cause(function, kind, message):
    with pytest.raises(kind, match=rf"(?s)test_control.py.*({message})"):
        strict(function)(np.zeros(3))


def test_a_jacobian_goes_through_a_while_loop():
    x = np.array([1.0, 2.0])
    close(tracejit.jacobian(lambda x: square_root(tracejit, x)[0])(x), np.diag(x / np.hypot(x, 1)))
