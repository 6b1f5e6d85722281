"""`vmap` against the loop that it stands for."""

import copy
import functools
import pickle
from collections import namedtuple
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import scipy.special

import tracejit
from tests.support import assert_same, in_numpy, interpreting, normal, strict
from tracejit import FallbackWarning, TraceError, grad, jvp, nn, tree, vmap

X, W = normal(5, 3), normal(3, 4)
X.flags.writeable = W.flags.writeable = False
Pair = namedtuple("Pair", "first second")


@dataclass
class Layer:
    w: np.ndarray
    b: np.ndarray


def looped(function, *args, axes=None):
    axes = axes or (0,) * len(args)
    size = next(len(x) for x, axis in zip(args, axes) if axis is not None)
    results = [in_numpy(function, *[x if a is None else x[n] for x, a in zip(args, axes)]) for n in range(size)]
    stacks = iter(map(np.stack, zip(*map(tree.leaves, results))))
    return tree.map_leaves(lambda _: next(stacks), results[0])


def count_operations(function, *args):
    return len(strict(function).explain(*args).graph.splitlines())


@pytest.fixture
def interpreted():
    with interpreting():
        yield


on_interpreter = pytest.mark.usefixtures("interpreted")


@on_interpreter
def test_axes():
    x = normal(2, 3, 4)
    assert_same(vmap(np.cumsum, 1, 1)(x[0]), np.cumsum(x[0], 0))
    assert_same(vmap(lambda x: x.T, -1, -2)(x), x.transpose(1, 2, 0).copy())
    assert_same(vmap(np.dot, [1, None])(X.T, W), X @ W)
    assert_same(vmap(vmap(np.multiply, (None, 0)), (0, None))(X[0], W[0]), np.outer(X[0], W[0]))
    assert_same(vmap(vmap(vmap(np.sin), 1), 2)(x), np.sin(x).T)
    assert_same(vmap(lambda x, *, y: x - y, in_axes=1)(X.T, y=X[::-1]), X - X[::-1])


@on_interpreter
def test_nested_arguments_and_results():
    def function(layer, batch, nothing, name):
        y = batch["x"] @ layer.w + layer.b
        return {"y": Pair(y, y.sum()), "shared": (batch["k"] * 2, name), "constant": 1.5, "nothing": nothing}

    b = normal(4, 5)
    in_axes = Layer(None, 1), {"k": None, "x": 0}, 0, None
    out_axes = {"y": Pair(1, 0), "shared": None, "constant": 0, "nothing": 0}
    y = X @ W + b.T
    expected = {"y": Pair(y.T, y.sum(1)), "shared": (2 * W, "a"), "constant": np.full(5, 1.5), "nothing": None}
    assert_same(vmap(function, in_axes, out_axes)(Layer(W, b), {"x": X, "k": W}, None, "a"), expected)


@on_interpreter
def test_results_are_new_contiguous_arrays():
    same, shared = vmap(lambda x, w: (x, w), (1, None))(X, W)
    assert_same((same, shared), (X.T, np.stack([W] * 3)))
    assert all(y.flags.c_contiguous and y.flags.writeable and y.base is not X for y in (same, shared))


@pytest.mark.parametrize("size", [0, 1])
def test_no_example_and_one(size, device):
    images, kernels = normal(size, 2, 3, 5, 5), normal(size, 4, 3, 3, 3)

    def function(x, w, i):
        y = nn.max_pool(nn.conv(x, w), 3)
        return np.sort(y.ravel())[i], grad(lambda w: nn.conv(x, w).sum())(w)

    picked, gradient = strict(vmap(function), device)(images, kernels, np.ones(size, int))
    assert (picked.shape, gradient.shape) == ((size,), kernels.shape)
    if size:
        with interpreting():
            assert_same((picked, gradient), looped(strict(function), images, kernels, [1]))


@pytest.mark.parametrize(
    ("options", "args", "error", "message"),
    [
        ({}, (X, W), ValueError, "argument 0 has 5 along axis 0, argument 1 has 3 along axis 0"),
        ({}, ({"a": X, "b": [W]}, X), ValueError, r"argument 0\['b'\]\[0\] has 3"),
        ({"in_axes": (0,)}, (X, X), ValueError, "has 1 for 2"),
        ({"in_axes": (2, 0)}, (X, X), ValueError, r"axis 2 of argument 0, which has shape \(5, 3\)"),
        ({"in_axes": -3}, (X, X), ValueError, "axis -3"),
        ({}, (X, 2.0), ValueError, "argument 1, which is a float.*None in in_axes"),
        ({}, (X, "text"), TypeError, "argument 1, which is a str"),
        ({"in_axes": None}, (X, X), ValueError, "needs an array to map over"),
        ({"in_axes": ({"a": 0}, 0)}, ({"b": X}, X), ValueError, r"entries \['a'\] for argument 0, which has \['b'\]"),
        ({"in_axes": ((0, 0), 0)}, (X, X), ValueError, "is a single ndarray"),
        ({"in_axes": {"a": 0}}, (X, X), TypeError, "in_axes must be an int, None, or a tuple"),
        ({"in_axes": (0, 1.0)}, (X, X), TypeError, "has a float"),
        ({"out_axes": True}, (X, X), TypeError, "has a bool"),
        ({"out_axes": 2}, (X, X), ValueError, "has 2 axes once it is stacked"),
        ({"out_axes": (0, 0)}, (X, X), ValueError, "out_axes has the entries"),
        ({"out_axes": None}, (X, X), ValueError, "differs between the examples"),
    ],
)
def test_mistakes(options, args, error, message):
    with pytest.raises(error, match=message):
        vmap(lambda a, b: a + b, **options)(*args)


def test_a_constant_index_out_of_range_raises_as_in_the_loop():
    def picked(x):
        return vmap(lambda i: x[i])(np.arange(5)).sum()

    for function in strict(picked), grad(picked):
        with pytest.raises(IndexError, match="3 is out of bounds"):
            function(np.ones(3))


def test_a_result_is_not_shared_just_because_the_examples_are_equal():
    with pytest.raises(ValueError, match="differs between the examples"):
        vmap(np.sin, out_axes=None)(np.ones(3))


def test_a_mistake_in_the_function_names_its_line():
    with pytest.raises(ValueError, match=r"test_vmap.py:\d+ .*`vmap\(lambda x: x @ W.T\)"):
        vmap(lambda x: x @ W.T)(X)


def test_what_is_shared_is_neither_copied_nor_computed_again():
    def graph(function, *args):
        return vmap(function, (0, None)).explain(*args).graph

    assert "[7,3,4]" not in graph(lambda x, w: x @ np.exp(w), normal(7, 3), W)
    assert "[7,4,2,3]" not in graph(lambda x, w: nn.conv(x, np.exp(w)), normal(7, 1, 2, 9), normal(4, 2, 3))
    assert "[7,3,3]" not in graph(lambda i, a: (a[i], np.linalg.inv(a)[0] * i), np.zeros(7, int), W[:, :3])


def test_the_graph_does_not_grow_with_the_examples():
    def function(x, i, rng):
        x = nn.dropout(x, rng=rng)
        return np.linalg.solve(np.eye(3) + np.outer(x, x), x)[i] + np.median(x) + x[x > 0].sum()

    mapped, rng = vmap(function, (0, 0, None)), np.random.default_rng(0)
    assert len({count_operations(mapped, normal(size, 3), np.zeros(size, int), rng) for size in (2, 50)}) == 1


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("axes", [(0, None, None), (None, 0, None), (None, None, 0), (0, 0, 0)], ids=str)
@on_interpreter
def test_every_mode_of_convolution(axes, groups):
    def function(x, w, cotangent):
        y, pull_back = tracejit.vjp(functools.partial(nn.conv, stride=2, padding=1, groups=groups), x, w)
        return y, pull_back(cotangent)

    args = [normal(3, *shape) for shape in ((2, 4, 5, 6), (6, 4 // groups, 3, 2), (2, 6, 3, 4))]
    args = [x if axis == 0 else x[0] for x, axis in zip(args, axes)]
    assert_same(strict(vmap(function, axes))(*args), looped(strict(function), *args, axes=axes))


def test_gradients_of_each_example_of_a_network(device):
    def loss(p, x, label):
        h, _, _ = nn.batch_norm_train(nn.conv(x[None], p["w"], padding=1), p["scale"], p["bias"])
        h = nn.conv(nn.max_pool(nn.relu(h), 2), p["second"])
        return nn.softmax_cross_entropy(nn.avg_pool(h, 2).reshape(1, -1), label[None])[0]

    p = {"w": normal(4, 2, 3, 3), "scale": normal(4), "bias": normal(4, seed=1), "second": normal(3, 4, 2, 2)}
    x, labels = normal(3, 2, 6, 6), np.array([2, 0, 1])
    actual = strict(vmap(grad(loss), (None, 0, 0)), device)(p, x, labels)
    with interpreting():
        assert_same(actual, looped(grad(loss), p, x, labels, axes=(None, 0, 0)), looseness=100)
        total = grad(lambda p: vmap(loss, (None, 0, 0))(p, x, labels).sum())(p)
    assert_same(total, {name: value.sum(0) for name, value in actual.items()}, looseness=100)


def test_clipped_gradients_of_dense_weights_are_never_stored():
    def clipped_sum(w, xs):
        each = vmap(grad(lambda w, x: np.tanh(x @ w).sum()), (None, 0))(w, xs)
        return (each / np.sqrt((each**2).sum((1, 2), keepdims=True)).clip(min=1)).sum(0)

    w, xs = normal(20, 30), normal(17, 20)
    assert not any("[17,20,30]" in kernel.description for kernel in strict(clipped_sum).explain(w, xs).kernels)
    each = xs[:, :, None] / np.cosh(xs @ w)[:, None] ** 2
    expected = (each / np.linalg.norm(each, axis=(1, 2), keepdims=True).clip(min=1)).sum(0)
    assert_same(strict(clipped_sum)(w, xs), expected, looseness=10)


def spread(a):
    return a @ a.T + np.eye(3)


SPARSE = scipy.sparse.csr_array(np.triu(normal(3, 3)))
STEPS = {
    "solve": lambda a, b: (np.linalg.solve(a, b), np.linalg.solve(a, np.outer(b, b))),
    "inverses": lambda a, b: (np.linalg.inv(a), np.linalg.det(a), np.linalg.slogdet(a)[1], np.linalg.pinv(a[:2])),
    "factors": lambda a, b: (np.linalg.cholesky(spread(a)), np.linalg.eigh(spread(a))[0], np.linalg.svdvals(a)),
    "sort": lambda a, b: (np.sort(a), np.sort(a, 0), np.sort(a, axis=None), a[np.argsort(b)]),
    "median": lambda a, b: (np.median(a), np.median(a, 1, keepdims=True), np.median(b)),
    "fft": lambda a, b: [abs(z) for z in (np.fft.fft(a, axis=0), np.fft.rfft2(a), np.fft.fftn(a), np.fft.ifft(b, 4))],
    "special": lambda a, b: (scipy.special.gammaln(a * a + 1), scipy.special.betaln(a * a + 1, b * b + 1)),
    "interp": lambda a, b: (np.interp(a, np.arange(3.0) - 1, b), b[np.searchsorted(np.arange(2.0), a)]),
    "scipy": lambda a, b: (scipy.linalg.solve_triangular(spread(a), b), SPARSE @ b),
}


@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)], ids=str)
@pytest.mark.parametrize("name", STEPS)
@on_interpreter
def test_library_steps_keep_their_derivatives(name, axes):
    step = STEPS[name]

    def total(function):
        return lambda a, b: sum(np.sin(y).sum() for y in tree.leaves(function(a, b)))

    args = [x if axis == 0 else x[0] for x, axis in zip((normal(4, 3, 3), normal(4, 3)), axes)]
    assert_same(strict(vmap(step, axes))(*args), looped(step, *args, axes=axes), looseness=100)
    each = looped(grad(total(step), (0, 1)), *args, axes=axes)
    assert_same(strict(vmap(grad(total(step), (0, 1)), axes))(*args), each, looseness=1000)
    together = tuple(g if axis == 0 else g.sum(0) for g, axis in zip(each, axes))
    assert_same(grad(total(vmap(step, axes)), (0, 1))(*args), together, looseness=1000)
    slope = jvp(total(vmap(step, axes)), args, args)[1]
    assert slope == pytest.approx(sum((g * x).sum() for g, x in zip(together, args)))


def test_nested_batches_of_a_step_are_one_call(device):
    a, b = normal(2, 3, 3), normal(4, 3)
    solve = strict(vmap(vmap(lambda a, b: np.linalg.solve(a, b + 0j), (None, 0)), (0, None)), device)
    np.testing.assert_allclose(solve(a, b), np.linalg.solve(a, b.T).mT)
    with mock.patch.object(np.linalg._umath_linalg, "solve", wraps=np.linalg._umath_linalg.solve) as routine:
        solve(a, b)
    assert routine.call_count == 1


def test_errors_in_one_example_are_raised(device):
    pick, x = strict(vmap(lambda x, i: x[i]), device), X.copy()
    assert_same(pick(x, np.array([0, 1, 2, -1, -3])), x[range(5), [0, 1, 2, -1, -3]])
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        pick(x, np.array([0, 1, 2, 3, 0]))
    invert, a = strict(vmap(vmap(np.linalg.inv)), device), normal(2, 2, 3, 3)
    assert_same(invert(a), np.linalg.inv(a))
    a[1, 0] = 0
    with pytest.raises(np.linalg.LinAlgError):
        invert(a)
    assert count_operations(pick, x, np.zeros(5, int)) == count_operations(pick, x[:2], np.zeros(2, int))


def scaled_in_place(x, y, total):
    x *= 2
    return x.sum() + y.sum()


def accumulating(x, y, total):
    total += x
    return total * y


def reading_others(x, y, total):
    x += total.sum(0)
    return x


@pytest.mark.parametrize(
    ("function", "make"),
    [
        (scaled_in_place, lambda x: (x, x + 1, None)),
        (scaled_in_place, lambda x: (x, x, None)),
        (scaled_in_place, lambda x: (x, x[::-1], None)),
        (scaled_in_place, lambda x: (x[:, 0], x + 1, None)),
        (accumulating, lambda x: (x, x + 1, x[0] * 0)),
        (reading_others, lambda x: (x, x + 1, x)),
    ],
)
@on_interpreter
def test_writes_are_those_of_the_loop(function, make):
    ours, theirs, axes = X.copy(), X.copy(), (0, 0, None)
    actual = strict(lambda x: (vmap(function, axes)(*(args := make(x))), args))(ours)
    assert_same(actual, (looped(function, *(args := make(theirs)), axes=axes), args))
    assert_same(ours, theirs)


def test_a_read_only_argument_stays_so():
    with pytest.raises(ValueError, match="read-only"):
        vmap(scaled_in_place, (0, 0, None))(X, X, None)


@on_interpreter
def test_masks_and_selections():
    def function(x):
        y = x.copy()
        y[y < 0] *= 2
        return y, x[x > 0].sum(), max(x[0], x[1]), x[int(x.argmax())]

    assert_same(strict(vmap(function))(X), looped(function, X))


@pytest.mark.parametrize("function", [lambda x: x if x[0] > 0 else -x, lambda x: x * {0: 1.0}.get(len(x[x > 0]), 2.0)])
def test_what_python_needs_of_an_example_runs_as_a_loop(function):
    with pytest.raises(TraceError, match="varies inside `vmap`"):
        strict(vmap(function))(X)
    with pytest.warns(FallbackWarning, match="varies inside `vmap`"):
        assert_same(vmap(function)(X), looped(function, X))


def patches(image, i, j, side):
    marked = image.copy()
    marked[j, None, i - 1 : i + 1] = image[0, :2]
    marked[i : i + side, j : j + 1] = 7
    return marked, image[i : i + side, j : side + j], image[j * side : (j + 1) * side, 1], image[..., i - 1 : i]


@on_interpreter
def test_slices_of_one_length_at_mapped_places():
    image, rows, columns, axes = normal(6, 7), np.array([1, 3, 2], np.int32), np.array([1, 0, 1]), (None, 0, 0, None)
    mapped = strict(vmap(patches, axes))
    for side in 2, 3, 1:
        assert_same(mapped(image, rows, columns, side), looped(patches, image, rows, columns, side, axes=axes))
    total = grad(lambda x, starts: vmap(lambda i: x[i : i + 2].sum())(starts).sum())
    assert total(X[:, 0], np.array([0, 1, 1])).tolist() == [1, 3, 2, 0, 0]
    assert total(X[:, 0], np.array([4, -3, -1])).tolist() == [0, 0, 1, 1, 1]


@on_interpreter
def test_a_write_through_such_a_slice_is_not_lost():
    def function(x, i):
        y = x.copy()
        y[i : i + 2][0] = 0
        return y

    assert_same(strict(vmap(function))(X, np.arange(5) % 2), looped(function, X, np.arange(5) % 2))


@on_interpreter
def test_a_branch_on_what_is_shared():
    function = strict(vmap(lambda x, w: x if w.sum() > 0 else -x, (0, None)))
    assert_same([function(X, w) for w in (abs(W), -abs(W))], [X.copy(), -X])


def noisy(x, rng, other):
    return nn.dropout(x, rng=rng) + nn.rrelu(x, rng=other) + nn.dropout(x, 0.2, rng=rng)


@pytest.mark.parametrize(
    "function",
    [
        noisy,
        lambda x, rng, other: vmap(noisy, (0, None, None))(nn.dropout(x, rng=rng), rng, other),
        lambda x, rng, other: grad(lambda x: (noisy(x, rng, other) ** 2).sum())(x),
        lambda x, rng, other: nn.dropout(x, rng=rng) + rng.normal(size=x.shape),
        lambda x, rng, other: nn.dropout(x, rng=np.random.default_rng(3)),
    ],
    ids=["keys", "nested", "gradient", "draws", "seeded"],
)
@on_interpreter
def test_random_numbers_are_those_of_the_loop(function):
    x, axes, ours = np.ones((3, 2, 20)) * normal(20), (0, None, None), [*map(np.random.default_rng, (1, 2))]
    theirs, mapped = copy.deepcopy(ours), strict(vmap(function, axes))
    for _ in range(2):
        assert_same(mapped(x, *ours), looped(strict(function), x, *theirs, axes=axes))
    assert [rng.random() for rng in ours] == [rng.random() for rng in theirs]


def test_each_example_has_its_own_mask(device):
    def with_fixed_seed(x):
        rng = np.random.default_rng(0)
        return vmap(lambda x: nn.dropout(x, rng=rng))(x)

    for function in vmap(nn.dropout), with_fixed_seed:
        assert len({row.tobytes() for row in strict(function, device)(np.ones((4, 64)))}) == 4


@on_interpreter
def test_values_that_leave_by_another_way():
    def function(x):
        kept = []
        vmap(lambda row: kept.append(row * 2))(x)
        return kept

    assert_same(strict(function)(X), [*X * 2])


@on_interpreter
def test_state_that_python_keeps_between_examples():
    def function(x):
        factors = [1, 2, 3, 4, 5]
        return vmap(lambda row: row * factors.pop())(x), factors

    assert_same(strict(function)(X), (X * np.arange(5, 0, -1)[:, None], []))


@on_interpreter
def test_it_is_traced_once_and_pickles():
    mapped = pickle.loads(pickle.dumps(vmap(np.multiply, (1, None))))
    assert_same([mapped(X, 2.0), mapped(X, 3.0)], [2 * X.T, 3 * X.T])
    assert mapped.cache_info()[:2] == (1, 1)


def test_it_is_a_loop_when_compiling_is_off(monkeypatch):
    monkeypatch.setenv("TRACEJIT_DISABLE", "1")
    mapped = vmap(lambda x, w: (x @ w, w), (1, None), (-1, None))
    assert_same([mapped(X.T, W), mapped(X.T[:, :0], W)], [((X @ W).T, W), (np.zeros((4, 0)), W)])
    assert mapped.cache_info().misses == 0
