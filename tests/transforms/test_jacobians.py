"""`jvp`, `jacobian` and `hessian`, against closed forms, and as SciPy's optimisers use them."""

import numpy as np
import pytest
import scipy.optimize
import scipy.special

import tracejit
from tests.support import assert_same, interpreting, normal, strict
from tracejit import TraceError, grad, hessian, jacobian, jvp, nn, stop_gradient, value_and_grad, vjp, vmap

X, V, A = normal(3), normal(3, seed=1), normal(5, 3)


@pytest.fixture
def interpreted():
    with interpreting():
        yield


on_interpreter = pytest.mark.usefixtures("interpreted")


def rosenbrock(x, steepness=100.0):
    return np.sum(steepness * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


@on_interpreter
def test_jvp_of_nested_values():
    def function(p, k, name):
        return {"y": p["w"] @ p["x"] * k, "rest": (p["x"].argmax(), None, 2.0)}

    result, tangent = jvp(function, ({"w": A, "x": X}, 2, "a"), [{"x": V, "w": None}, 1, None])
    assert_same(result, {"y": A @ X * 2, "rest": (X.argmax(), None, 2.0)})
    assert_same(tangent, {"y": A @ V * 2 + A @ X, "rest": (np.int64(0), None, np.float64(0))})
    assert_same(jvp(np.sin, (0.0,), (2.0,)), (np.float64(0), np.float64(2)))
    assert_same(jvp(lambda x: (x * x, "aux"), (X,), (V,), has_aux=True), (X * X, 2 * X * V, "aux"))


@on_interpreter
def test_a_tangent_takes_its_arguments_dtype_and_none_holds_it_constant():
    x, picks = X.astype(np.float32), np.array([2, 0])
    assert_same(jvp(lambda x, i: x[i], (x, picks), (np.arange(3), None)), (x[picks], np.float32([2, 0])))
    assert_same(jvp(lambda x, y: x, (X, V), (None, V)), (X, np.zeros(3)))
    assert_same(jvp(np.multiply, (X, X > 0), (V, np.zeros(3))), (X * (X > 0), V * (X > 0)))


@pytest.mark.parametrize(
    ("args", "tangents", "error", "message"),
    [
        (X, V, TypeError, r"jvp\(fn, \(x,\), \(v,\)\)"),
        ((X,), (V, V), ValueError, "tangents must match the arguments"),
        ((X,), (A,), ValueError, r"shape \(3,\) is given float64 of shape \(5, 3\)"),
        ((X,), (1.0,), ValueError, r"shape \(\)"),
        ((X,), (1j * V,), TypeError, "complex128"),
        ((X,), ({"a": V},), TypeError, "is given dict"),
        (({"a": X},), ({"b": V},), ValueError, r"entries \['a'\] at \[0\], but has \['b'\]"),
    ],
)
def test_mistakes_in_jvp(args, tangents, error, message):
    with pytest.raises(error, match=message):
        jvp(lambda x: x, args, tangents)


@on_interpreter
def test_an_unknown_derivative_raises_only_where_it_is_needed():
    for derivative in (lambda f: jvp(f, (X,), (V,))), (lambda f: jacobian(f)(X)), (lambda f: hessian(f)(X)):
        with pytest.raises(TraceError, match="ber` has no derivative"):
            derivative(lambda x: np.tile(scipy.special.ber(x * x + 2), 2))
        derivative(lambda x: np.where(scipy.special.ber(x * x + 2) > 1, x, 0))


@on_interpreter
def test_nested_derivatives_keep_their_variables_apart():
    def slope(f, x):
        return jvp(f, (x,), (1.0,))[1]

    assert slope(lambda x: x * slope(lambda y: x + y, 1.0), 1.0) == 1
    assert slope(lambda x: x * grad(lambda y: x * y)(x), 3.0) == grad(lambda x: x * slope(lambda y: x * y, x))(3.0) == 6
    assert slope(lambda x: slope(lambda x: slope(lambda x: x**4, x), x), 2.0) == 48


@pytest.mark.parametrize("rows", [2, 5], ids=["by rows", "by columns"])
def test_jacobian(rows, device):
    a = A[:rows]
    actual = strict(jacobian(lambda x: np.tanh(a @ x)), device)(X)
    assert_same(actual, a / np.cosh(a @ X)[:, None] ** 2)


@pytest.mark.parametrize("copies", [1, 9], ids=["by rows", "by columns"])
@on_interpreter
def test_blocks_are_nested_as_results_and_then_arguments(copies):
    def function(p, k):
        return {"y": np.tile(p["a"] @ p["x"] * k, (copies, 1)), "k": k * k, "none": None}, k

    a, x = A.astype(np.float32), X
    found, aux = jacobian(function, (0, 1), has_aux=True)({"a": a, "x": x}, 3.0)
    rows = {"a": np.einsum("ij,k->ijk", np.eye(5), 3 * x).astype(np.float32), "x": 3 * a.astype(float)}, a @ x
    expected = {
        "y": tracejit.tree.map_leaves(lambda block: np.stack([block] * copies), rows),
        "k": ({"a": np.zeros_like(a), "x": np.zeros(3)}, np.float64(6)),
        "none": None,
    }
    assert_same((found, aux), (expected, 3.0))


@pytest.mark.parametrize("rows", [2, 9], ids=["by rows", "by columns"])
@on_interpreter
def test_a_matrix_is_not_multiplied_by_unit_vectors(rows):
    def function(k, x, a):
        return k * np.ones(1), np.einsum("jri,ij->r", a, x)

    a, derivative = normal(2, rows, 3), jacobian(function, (0, 1))
    a[0, 0, 0] = np.inf
    assert_same(derivative(1.0, A[:3, :2], a)[1], (np.zeros(rows), a.transpose(1, 2, 0)), exact=True)
    assert "Contract" not in derivative.explain(1.0, A[:3, :2], a).graph


@on_interpreter
def test_jacobians_with_complex_numbers_and_without_elements():
    np.testing.assert_allclose(jacobian(np.fft.fft)(X), np.fft.fft(np.eye(3)))
    np.testing.assert_allclose(jacobian(lambda z: np.tile(abs(z) ** 2, 2))(X + 1j * V)[3:], np.diag(2 * (X - 1j * V)))
    assert jacobian(lambda x: x[:0])(X).shape == (0, 3) and jacobian(np.sum)(X[:0]).shape == (0,)
    with pytest.raises(TypeError, match="complex function of complex numbers"):
        jacobian(np.conj)(X + 1j)
    with pytest.raises(TypeError, match="floating-point results, but found int64"):
        jacobian(np.argmax)(X)


def test_hessian_and_its_products(device):
    x, v = normal(6), normal(6, seed=1)

    def products(x, v):
        return hessian(rosenbrock)(x), [
            jvp(grad(rosenbrock), (x,), (v,))[1],
            grad(lambda x: jvp(rosenbrock, (x,), (v,))[1])(x),
            vjp(grad(rosenbrock), x)[1](v)[0],
        ]

    expected = scipy.optimize.rosen_hess(x)
    assert_same(strict(products, device)(x, v), (expected, [expected @ v] * 3))


@on_interpreter
def test_hessians_of_several_arguments_and_results():
    found, aux = hessian(lambda x, k: (k * k * (x @ x), "aux"), (0, 1), has_aux=True)(X, 2.0)
    assert_same((found, aux), (((8 * np.eye(3), 8 * X), (8 * X, 2 * X @ X)), "aux"))
    assert_same(hessian(lambda x: x**3)(X), np.einsum("ij,ik,i->ijk", np.eye(3), np.eye(3), 6 * X))
    assert_same(hessian(np.sum)(X), np.zeros((3, 3)))
    assert_same(vmap(hessian(rosenbrock))(A), np.stack([*map(scipy.optimize.rosen_hess, A)]))
    assert_same(jacobian(vmap(np.sin))(X), np.diag(np.cos(X)))
    assert_same(grad(lambda x: np.trace(hessian(lambda x: (x**3).sum())(x)))(X), np.full(3, 6.0))


LAYERS = {
    "softmax": lambda x: nn.softmax(x),
    "cross-entropy": lambda x: nn.softmax_cross_entropy(x.reshape(2, -1), np.array([1, 5])),
    "batch norm": lambda x: nn.batch_norm_train(x, x[0, :, 0], x[1, :, 1])[0],
    "pooled convolution": lambda x: nn.max_pool(nn.relu(nn.conv(x, x[..., :2], padding=1)), 2),
    "solve": lambda x: np.linalg.solve(x[0, :, :2] + 3 * np.eye(2), np.sort(x[1])),
    "determinant": lambda x: np.linalg.det(x[..., :2]) * abs(np.fft.rfft(x)).sum(),
}


@pytest.mark.parametrize("name", LAYERS)
@on_interpreter
def test_hessians_of_operators(name):
    def loss(x):
        return np.sin(LAYERS[name](x) + 1).sum()

    x, first, step = normal(2, 2, 3), grad(loss), 1e-6
    columns = [first(x + change) - first(x - change) for change in step * np.eye(12).reshape(12, *x.shape)]
    np.testing.assert_allclose(hessian(loss)(x), np.reshape(columns, x.shape * 2) / (2 * step), rtol=1e-5, atol=1e-6)


@on_interpreter
def test_a_jacobian_goes_forward_through_a_loop_that_has_no_reverse_mode():
    def power(x):
        return tracejit.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] * x), (0, np.ones(3)))[1].sum()

    assert_same([jacobian(power)(X), hessian(power)(X)], [3 * X**2, np.diag(6 * X)])


@on_interpreter
def test_stop_gradient():
    def function(x):
        held = stop_gradient({"x": x, "rest": (x.argmax(), None, 2.0)})
        return (x * held["x"]).sum() * held["rest"][2] + stop_gradient(x[x > 0]).sum()

    assert_same(value_and_grad(function)(X), (function(X), 2 * X))
    assert_same([jvp(function, (X,), (V,))[1], hessian(function)(X)], [2 * X @ V, np.zeros((3, 3))])
    assert_same(vmap(grad(function))(A), 2 * A)
    assert not np.shares_memory(stop_gradient(X), X) and not np.shares_memory(strict(stop_gradient)(X), X)


def test_stop_gradient_refuses_an_object_that_may_hide_arrays():
    class Box:
        def __init__(self, x):
            self.x = x

    with pytest.raises(TypeError, match="found Box"):
        grad(lambda x: stop_gradient(Box(x)).x.sum())(X)


def test_scipy_minimizes_with_one_trace_of_each():
    objective, curvature = value_and_grad(rosenbrock), hessian(rosenbrock)
    product = tracejit.compile(lambda x, p, *args: jvp(lambda x: grad(rosenbrock)(x, *args), (x,), (p,))[1])
    methods = {"BFGS": {}, "L-BFGS-B": {}, "trust-exact": {"hess": curvature}, "Newton-CG": {"hessp": product}}
    for steepness, (method, options) in enumerate(methods.items(), 10):
        found = scipy.optimize.minimize(objective, np.zeros(4), (float(steepness),), method, True, tol=1e-9, **options)
        np.testing.assert_allclose(found.x, 1, atol=1e-3)
    assert [f.cache_info().misses for f in (objective, curvature, product)] == [1, 1, 1]


def test_jvp_of_a_new_gradient_function_is_not_traced_again(monkeypatch):
    def product(x, p):
        return jvp(grad(rosenbrock), (x,), (p,))[1]

    product(X, V)
    monkeypatch.setattr("tracejit.jit.building.record", None)
    assert_same(product(V, X), scipy.optimize.rosen_hess_prod(V, X))
