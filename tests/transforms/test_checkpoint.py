import pickle

import numpy as np
import pytest

from tests.support import assert_same, interpreting, normal, plan_of, strict, unrolling
from tracejit import checkpoint, cond, custom_vjp, grad, hessian, jacobian, jvp, nn, scan, vjp, vmap, while_loop


def layer(w, x):
    return x + np.tanh(x @ w) @ w.T


def by_hand(fn):
    wrapped = custom_vjp(fn)
    wrapped.defvjp(lambda *args: (fn(*args), args), lambda args, cotangent: vjp(fn, *args)[1](cotangent))
    return wrapped


def total(fn):
    return lambda w, x: np.sin(fn(w, fn(w, x))).sum()


def in_scan(fn):
    return lambda w, x: scan(lambda x, scale: (fn(w * scale, x), None), x, np.arange(1.0, 4) / 4)[0]


def in_cond(fn):
    return lambda w, x: cond(x.sum() > 0, lambda: fn(w, x), lambda: fn(w / 2, -x))


def in_while(fn):
    return lambda w, x: while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, fn(w, s[1])), (np.int64(0), x))[1]


def in_python_loop(fn):
    def repeated(w, x):
        for _ in range(300):
            x = fn(w / 8, x) / 2 + 1
        return x

    return repeated


def with_rule(fn):
    doubled = custom_vjp(fn)
    doubled.defvjp(lambda w, x: (fn(w, x), (w, x)), lambda args, cotangent: vjp(fn, *args)[1](2 * cotangent))
    return doubled


def overwrites(w, x):
    x += np.tanh(x @ w) @ w.T


def fills(w, x):
    y = np.zeros_like(x)
    y[:, :2] = np.tanh(x @ w)[:, :2]
    return y.T, y


def aliased(c, w, x):
    first, second = c(fills)(w, x)
    first += 1
    return second


def in_place(c, w, x):
    c(overwrites)(w, x := x * 2)
    return x


def nested_results(c, w, x):
    both = c(lambda *, pair, name: {name: [layer(*pair), np.exp(pair[1])], "n": 2})(pair=(w, x), name="y")
    return both["y"][0] * both["y"][1] * both["n"]


# Each takes what to checkpoint with, and gives a function of (w, x).
FORMS = {
    "plain": lambda c: c(layer),
    "nested": lambda c: c(lambda w, x: c(layer)(w, np.sin(c(c(layer))(w, x)))),
    "closure": lambda c: lambda w, x: c(lambda: layer(np.cos(w), x))(),
    "trees and keywords": lambda c: lambda w, x: nested_results(c, w, x),
    "aliased results": lambda c: lambda w, x: aliased(c, w, x),
    "in place": lambda c: lambda w, x: in_place(c, w, x),
    "complex": lambda c: lambda w, x: c(lambda z: np.exp(z * z / 4))(x + 1j * layer(w, x)).real,
    "library step": lambda c: c(lambda w, x: np.sin(np.linalg.solve(w @ w.T + np.eye(3), np.cos(x).T).T)),
    "in scan": lambda c: in_scan(c(layer)),
    "of scan": lambda c: c(in_scan(layer)),
    "of scan in scan": lambda c: in_scan(c(in_scan(c(layer)))),
    "in cond": lambda c: in_cond(c(layer)),
    "of cond in scan": lambda c: in_scan(c(in_cond(layer))),
    "in while": lambda c: in_while(c(layer)),
    "of while": lambda c: c(lambda w, x: in_while(layer)(np.sin(w), x)),
    "in vmap": lambda c: lambda w, x: vmap(lambda row: c(layer)(w, row))(x),
    "of vmap": lambda c: c(lambda w, x: vmap(lambda row: layer(w, row))(x)),
    "of grad": lambda c: c(lambda w, x: grad(total(c(layer)), 1)(w, x)),
    "in custom_vjp": lambda c: with_rule(c(layer)),
    "of custom_vjp": lambda c: c(with_rule(layer)),
}
TRANSFORMS = {
    "second order": lambda f: grad(lambda w, x: (grad(f)(w, x) ** 2).sum(), (0, 1)),
    "hessian": hessian,
    "jacobian": jacobian,
    "jvp": lambda f: lambda w, x: jvp(f, (w, x), (w, x)),
    "vjp": lambda f: lambda w, x: vjp(f, w, x)[1](1.0),
    "vmap of grad": lambda f: lambda w, x: vmap(lambda row: grad(f)(w, row[None]))(x),
}
ARGS = normal(3, 3) / 2, normal(4, 3)


def unchanged(fn):
    return fn


@pytest.mark.parametrize("name", FORMS)
def test_gradients_are_those_of_the_function(name):
    with interpreting():
        ours, plain = (strict(grad(total(FORMS[name](c)), (0, 1)))(*ARGS) for c in (checkpoint, unchanged))
    assert_same(ours, plain, looseness=100)


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("form", ["nested", "in scan"])
def test_every_transform_composes(name, form):
    with interpreting():
        ours, plain = (strict(TRANSFORMS[name](total(FORMS[form](c))))(*ARGS) for c in (checkpoint, unchanged))
    assert_same(ours, plain, looseness=100)


def test_compiled_gradients_follow_changing_sizes():
    def loss(c):
        return total(lambda w, x: in_scan(c(layer))(w, c(layer)(w, x)))

    ours = strict(grad(loss(checkpoint)))
    for rows in 4, 5, 7:
        with interpreting():
            expected = grad(loss(unchanged))(ARGS[0], x := normal(rows, 3))
        assert_same(ours(ARGS[0], x), expected, looseness=100)
    assert ours.cache_info().misses == 2


def test_on_each_device(device):
    def loss(c):
        return lambda w, x: c(lambda: np.tanh(x @ w).sum(1) ** 2)().sum()

    with interpreting():
        expected = grad(loss(unchanged))(*ARGS)
    assert_same(strict(grad(loss(checkpoint)), device)(*ARGS), expected)


def test_a_rolled_loop_may_hold_one():
    ours, plain = (
        strict(grad(lambda w, x, c=c: in_python_loop(c(layer))(w, x).sum())) for c in (checkpoint, unchanged)
    )
    assert_same(ours(*ARGS), plain(*ARGS), looseness=100)
    assert "counted once" in ours.explain(*ARGS).summary()


def test_both_passes_draw_the_same_and_effects_happen_once(capsys):
    def run(c):
        rng, calls = np.random.default_rng(0), []

        def noisy(w, x):
            calls.append(1)
            print("forward")
            return np.sin(nn.dropout(x @ w, 0.5, rng=rng)) * np.cos(x * (rng.random(x.shape) < 0.5))

        step = strict(grad(lambda w, x: c(noisy)(w, x).sum(), (0, 1)))
        return [step(*ARGS), step(*ARGS)], calls, rng.random(), capsys.readouterr().out

    ours, plain = run(checkpoint), run(unchanged)
    assert_same(ours, plain)
    assert (ours[1], ours[3]) == ([1, 1], "forward\n" * 2)


def test_outside_a_derivative_it_is_the_function():
    wrapped = pickle.loads(pickle.dumps(checkpoint(layer)))
    assert_same(wrapped(*ARGS), layer(*ARGS), exact=True)
    assert_same(strict(wrapped)(*ARGS), layer(*ARGS))
    assert (wrapped.__name__, repr(wrapped)) == ("layer", "<checkpoint layer>")
    with pytest.raises(TypeError, match="checkpoint"):
        checkpoint(3)


def test_a_pullback_holds_only_the_inputs():
    w, x = normal(3, 50), normal(4, 3)
    with interpreting():
        pullback = pickle.loads(pickle.dumps(vjp(checkpoint(layer), w, x)[1]))
        assert_same(pullback(x), vjp(layer, w, x)[1](x))
    assert sorted(held.shape for held in pullback.args[-1] if type(held) is not int) == [w.shape, x.shape]


def block(w, x):
    h = x
    for _ in range(6):
        h = np.tanh(h @ w)
    return x + h


def written_out(block, weights, x):
    for w in weights:
        x = block(w, x)
    return x


def scanned(block, weights, x):
    return scan(lambda x, w: (block(w, x), None), x, weights)[0]


@unrolling()
@pytest.mark.parametrize(("network", "depth"), [(written_out, 8), (written_out, 12), (scanned, 12)])
def test_a_deep_network_takes_a_fraction_of_the_memory(network, depth):
    weights, x = np.ones((depth, 160, 160), "f"), np.ones((4096, 160), "f")

    def temporaries(c):
        return plan_of(grad(lambda x, weights: (network(c(block), weights, x) ** 2).mean()), x, weights).arena_bytes

    plain = temporaries(unchanged)
    assert temporaries(checkpoint) <= plain / 3 and temporaries(by_hand) <= plain / 3
