"""Rules that differ from the true derivative, so that it shows which was used."""

import functools
import pickle

import numpy as np
import pytest
import scipy.special

from tests.support import assert_same, interpreting, normal, strict
from tracejit import (
    TraceError,
    cond,
    custom_vjp,
    grad,
    hessian,
    jacobian,
    jvp,
    scan,
    stop_gradient,
    value_and_grad,
    vjp,
    vmap,
    while_loop,
)

X, V, A = normal(3), normal(3, seed=1), normal(4, 3)


@pytest.fixture(autouse=True)
def interpreted(request):
    if "device" in request.fixturenames:
        yield
    else:
        with interpreting():
            yield


@custom_vjp
def sine(x):
    """With twice the slope."""
    return np.sin(x)


sine.defvjp(lambda x: (sine(x), np.cos(x)), lambda slope, g: (2 * slope * g,))


@functools.partial(custom_vjp, nondiff_argnums=(0,))
def clipped(limit, x):
    return x


clipped.defvjp(lambda limit, x: (x, None), lambda limit, _, g: (np.clip(g, -limit, limit),))


def with_rule(fn, fwd, bwd, **options):
    custom = custom_vjp(fn, **options)
    custom.defvjp(fwd, bwd)
    return custom


def total(function):
    return lambda *args, **kwargs: function(*args, **kwargs).sum()


def test_without_differentiation_it_is_the_function():
    assert_same([sine(X), strict(sine)(X), vmap(sine)(X), custom_vjp(np.sin)(X)], [np.sin(X)] * 4)
    assert (sine.__name__, sine.__doc__) == ("sine", "With twice the slope.")
    assert pickle.loads(pickle.dumps(sine)) is sine


def test_every_transform_uses_the_rule(device):
    def derivatives(x, v):
        return [
            grad(total(sine))(x) * v,
            vjp(sine, x)[1](v)[0],
            jvp(sine, (x,), (v,))[1],
            jacobian(lambda x: np.tile(sine(x), 2))(x)[3:] @ v,
            vmap(grad(sine))(x) * v,
            grad(total(vmap(sine)))(x) * v,
            jvp(vmap(sine), (x,), (v,))[1],
            vmap(lambda x, v: jvp(sine, (x,), (v,))[1])(x, v),
        ]

    assert_same(strict(derivatives, device)(X, V), [2 * np.cos(X) * V] * 8)


def test_higher_orders_differentiate_the_rule():
    def square(x):
        return (sine(x) ** 2).sum()

    expected = 8 * np.cos(X) ** 2 - 4 * np.sin(X) ** 2
    assert_same(grad(total(grad(square)))(X), expected)
    assert_same(hessian(square)(X), np.diag(expected))
    assert_same(grad(lambda x: jvp(square, (x,), (V,))[1])(X), expected * V)
    assert_same(jvp(lambda x: jvp(square, (x,), (V,))[1], (X,), (V,))[1], expected @ V**2)
    assert_same(grad(grad(grad(sine)))(1.0), -2 * np.cos(1.0))


def test_a_residual_that_is_the_result_follows_the_rule_too():
    @custom_vjp
    def exponential(x):
        return np.exp(x)

    exponential.defvjp(lambda x: (exponential(x),) * 2, lambda y, g: (3 * y * g,))
    assert grad(grad(grad(exponential)))(0.0) == 27


def test_the_forward_rule_gives_the_value_and_needs_no_derivative():
    opaque = with_rule(np.sin, lambda x: (scipy.special.ber(x * x + 2), x), lambda x, g: (g * x,))
    assert_same(value_and_grad(total(opaque))(X), (scipy.special.ber(X * X + 2).sum(), X))
    assert_same(hessian(total(opaque))(X), np.eye(3))


def test_a_rule_that_is_not_linear():
    def loss(x, k):
        return (clipped(0.5, x) * k).sum()

    assert_same(grad(loss)(X, 3 * V), np.clip(3 * V, -0.5, 0.5))
    assert_same(vmap(grad(loss), (None, 0))(X, A), np.clip(A, -0.5, 0.5))
    assert_same(jacobian(lambda x: np.tile(clipped(0.5, x), 2))(X), np.tile(np.eye(3) / 2, (2, 1)))
    for rule in np.sign, np.abs, lambda g: g * g, lambda g: g.astype(int) * 1.0, lambda g: g + 1, np.ones_like:
        with pytest.raises(TraceError, match="not linear in the cotangent"):
            jvp(with_rule(np.sin, lambda x: (x, None), lambda _, g: (rule(g),)), (X,), (V,))  # noqa: B023


def test_nested_values_none_and_keywords():
    def function(p, picks, scale=2.0):
        return {"y": p["a"][picks] * scale, "best": p["b"].argmax(), "unused": p["b"]}

    def bwd(scale, g):
        return {"b": None, "a": np.full(3, g["y"].sum() * scale) + g["unused"] + g["best"]}, None, 7.0

    custom, picks = with_rule(function, lambda *args: (function(*args), args[2]), bwd), np.array([0, 0])
    p = {"a": X.astype(np.float32), "b": V}
    expected = {"a": np.full(3, 4, np.float32), "b": np.zeros(3)}
    assert_same(grad(lambda p: custom(p, picks=picks)["y"].sum())(p), expected)
    assert grad(lambda k: custom(p, picks, scale=k)["y"].sum())(1.0) == 7


def test_a_shared_argument_gets_the_sum_of_the_examples_cotangents():
    product = with_rule(np.multiply, lambda x, w: (x * w, (x, w)), lambda r, g: (g * r[1], np.clip(g * r[0], 0, 1)))
    assert_same(grad(total(vmap(product, (0, None))), (0, 1))(A, X), (np.tile(X, (4, 1)), np.clip(A, 0, 1).sum(0)))


def test_closures():
    def loss(x, w):
        return with_rule(lambda x: x * w, lambda x: (x * w, None), lambda _, g: (5 * g * w,))(x).sum()

    assert_same(grad(loss, (0, 1))(X, V), (5 * V, X))
    assert_same(grad(loss, 1)(X, V), X)
    assert_same(vmap(grad(loss), (None, 0))(X, A), 5 * A)
    assert_same(grad(lambda x: vmap(loss, (None, 0))(x, A).sum())(X), 5 * A.sum(0))
    assert_same(grad(lambda w: grad(loss)(X, w).sum())(V), np.full(3, 5.0))


def test_a_function_as_an_argument_and_library_steps_in_the_rule():
    def fwd(transform, a, b):
        return (x := np.linalg.solve(transform(a), b)), (a, x)

    def bwd(transform, residuals, g):
        a, x = residuals
        y = np.linalg.solve(transform(a).T, g)
        return vjp(transform, a)[1](-np.outer(y, x))[0], y

    def plain(transform, a, b):
        return np.linalg.solve(transform(a), b)

    def derivatives(solve):
        def loss(a, b):
            return (solve(np.tanh, a, b) ** 2).sum()

        return vmap(grad(loss, (0, 1)), (None, 0))(A[:3], A), hessian(loss, 1)(A[:3], X)

    assert_same(derivatives(with_rule(plain, fwd, bwd, nondiff_argnums=(0,))), derivatives(plain), looseness=1000)


def test_a_bad_index_in_the_backward_rule_raises():
    picking = with_rule(lambda x, i: x, lambda x, i: (x, i), lambda i, g: (g * g[i], None))
    mapped = grad(lambda x, i: vmap(picking, (None, 0))(x, i[None]).sum())
    for gradient in grad(total(picking)), mapped:
        assert_same(gradient(X, np.array(2)), np.ones(3))
        with pytest.raises(IndexError, match="3 is out of bounds"):
            gradient(X, np.array(3))


def test_a_failure_that_depends_on_the_cotangent_is_nan():
    picking = with_rule(lambda x: x, lambda x: (x, x), lambda x, g: (x[g.astype(int)],))
    gradient = grad(lambda x, k: k * picking(x).sum())
    assert_same([gradient(X, np.array(k)) for k in (2.0, 3.0)], [np.full(3, X[2]), np.full(3, np.nan)])


bent = with_rule(lambda w: w, lambda w: (w, None), lambda _, g: (np.clip(g, -1, 1) + 0.25,))


def looped(body, rows):
    return np.stack([body(row) for row in rows])


def scanned(body, rows):
    return scan(lambda _, row: (None, body(row)), None, rows)[1]


def mapped(body, rows):
    return vmap(body)(rows)


REPEATED = {
    "shared argument": lambda each, w, xs: each(lambda x: bent(w) @ x, xs),
    "shared result": lambda each, w, xs: each(lambda x: bent(w) * 3, xs),
    "two uses": lambda each, w, xs: each(lambda x: (h := bent(x * w[0])) @ A.T @ A + h * 3, xs),
    "branch on a row": lambda each, w, xs: each(lambda x: cond(x[0] > 0, lambda: bent(w) @ x, lambda: x @ w), xs),
    "shared branch": lambda each, w, xs: each(lambda x: cond(w[0, 0] < 9, lambda: bent(w), lambda: w) @ x, xs),
    "inner scan": lambda each, w, xs: each(lambda x: scanned(lambda y: bent(w) @ y, xs) * x, xs),
    "inner map": lambda each, w, xs: each(lambda x: mapped(lambda y: bent(w) @ y, xs) * x, xs),
}


@pytest.mark.parametrize("name", REPEATED)
def test_a_rule_that_is_not_linear_runs_for_each_row(name):
    def derivatives(each):
        def loss(w):
            return (REPEATED[name](each, w, 3 * normal(3, 3)) ** 2).sum() / 9

        return grad(loss)(A[:3]), grad(lambda w: (grad(loss)(w) ** 2).sum())(A[:3])

    with interpreting():
        assert_same([derivatives(scanned), derivatives(mapped)], [derivatives(looped)] * 2, looseness=100)


def test_rules_may_branch_on_arguments_and_be_replaced():
    custom = with_rule(np.sin, lambda x: (x, x if x > 0 else -x), lambda r, g: (g * r if r > 1 else g,))
    gradient = grad(custom)
    assert [gradient(np.array(x)) for x in (-3.0, 2.0, 0.5)] == [3, 2, 1]
    custom.defvjp(lambda x: (x, None), lambda _, g: (9 * g,))
    assert gradient(np.array(0.5)) == 9


def test_inside_loops_and_branches():
    def step(carry, x):
        y = cond(x.sum() > 0, sine, lambda y: np.linalg.solve(np.eye(3) + np.outer(y, y), y), carry + x)
        return sine(y) * stop_gradient(x), None

    def unrolled(carry, xs):
        for x in xs:
            carry, _ = step(carry, x)
        return carry.sum()

    def derivatives(f):
        return grad(f, (0, 1))(X, A), jvp(f, (X, A), (V, A)), hessian(f)(X, A), vmap(grad(f), (0, None))(A, A)

    assert_same(derivatives(lambda c, xs: scan(step, c, xs)[0].sum()), derivatives(unrolled), looseness=1000)


def test_loops_inside_rules():
    """The derivative of a fixed point is another fixed point."""

    def iterate(step, start):
        return while_loop(lambda s: abs(s[0] - s[1]) > 1e-14, lambda s: (step(s[0]), s[0]), (step(start), start))[0]

    def root(a):
        return iterate(lambda x: (x + a / x) / 2, a)

    def bwd(residuals, g):
        a, x = residuals
        _, pull_back = vjp(lambda x, a: (x + a / x) / 2, x, a)
        return pull_back(scan(lambda u, _: (g + pull_back(u)[0], None), g, None, length=20)[0])[1:]

    custom = custom_vjp(root)
    custom.defvjp(lambda a: (x := custom(a), (a, x)), bwd)
    a = np.array([2.0, 9.0])
    assert_same([vmap(grad(custom))(a), grad(total(vmap(custom)))(a)], [0.5 * a**-0.5] * 2)
    assert_same(vmap(grad(grad(custom)))(a), -0.25 * a**-1.5, looseness=100)


def doubling(x):
    x *= 2
    return x, None


@pytest.mark.parametrize(
    ("fwd", "bwd", "error", "message"),
    [
        (lambda x: x, None, TypeError, "must return a pair"),
        (doubling, None, TraceError, "writes to an argument"),
        (None, lambda r, g: g, TypeError, "a tuple of 1, one for each argument, but returned a ndarray"),
        (None, lambda r, g: (g, g), TypeError, "but returned 2"),
        (None, lambda r, g: (g[:2],), ValueError, r"shape \(3,\) .* but returned \(2,\)"),
        (None, lambda r, g: ({"x": g},), TypeError, "returned a dict"),
        (None, lambda r, g: (g if g[0] > 0 else -g,), TraceError, "must select on the cotangent"),
        (None, lambda r, g: (g * np.random.rand(3),), TraceError, "a random draw.*in the forward rule"),
        (None, lambda r, g: (doubling(r)[0],), TraceError, "writes to a residual"),
    ],
)
def test_mistakes_in_rules(fwd, bwd, error, message):
    with pytest.raises(error, match=message):
        grad(total(with_rule(np.sin, fwd or (lambda x: (x, x + 1)), bwd or (lambda r, g: (g,)))))(X.copy())


def test_mistakes_in_definitions():
    with pytest.raises(TypeError, match=r"sin.defvjp\(fwd, bwd\)"):
        grad(custom_vjp(np.sin))(1.0)
    with pytest.raises(TypeError, match="List it in nondiff_argnums"):
        grad(lambda x: custom_vjp(lambda f, x: f(x))(np.sin, x))(1.0)
    with pytest.raises(TypeError, match=r"nondiff_argnums=\(1,\) needs more"):
        grad(custom_vjp(np.sin, (1,)))(1.0)
    with pytest.raises(TypeError, match="sequence of ints"):
        custom_vjp(np.sin, 0)
