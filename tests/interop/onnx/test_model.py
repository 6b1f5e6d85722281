import copy
import pickle

import numpy as np
import pytest

import tracejit
from tests.onnx_models import imported, parsed
from tests.support import assert_same, interpreting, normal, run_python, strict

LAYER = """layer (float[n, 2] x, float[n, 1] z) => (y, h) <float[2, 1] w = {1, -2}, int64[1] axes = {0}> {
    [dense] p = MatMul(x, w)
    h = Tanh(p)
    q = Mul(h, z)
    y = ReduceSum<keepdims = 0>(q, axes)
}"""
W = np.float32([[1], [-2]])


def layer(w, x, z):
    return (np.tanh(x @ w) * z).sum(0), np.tanh(x @ w)


def inputs(n=3):
    return normal(n, 2, dtype=np.float32), normal(n, 1, dtype=np.float32)


@pytest.fixture
def model():
    with interpreting():
        yield imported(LAYER)


def test_a_model_runs_on_each_device(device):
    model = tracejit.from_onnx(parsed(LAYER), strict=True, device=device)
    assert_same(tracejit.to_device(model(*inputs()), "cpu"), layer(W, *inputs()))


def test_inputs_go_in_order_or_by_name(model):
    x, z = inputs()
    assert (model.input_names, model.output_names, [*model.weights]) == (("x", "z"), ("y", "h"), ["w"])
    for found in model(x, z=z), model(z=z, x=x), model(x.tolist(), z):
        assert_same(found, layer(W, x, z))


def test_shapes_computed_from_shapes_cost_no_trace():
    model = imported("""g (float[a, b, 4] x) => (y) <int64[1] one = {1}, int64[2] halves = {2, -1}> {
        shape = Shape<end = 2>(x)
        count = ReduceProd(shape)
        fewer = Sub(count, one)
        wanted = Concat<axis = 0>(count, halves)
        rows = Reshape(x, wanted)
        y = Slice(rows, one, fewer)
    }""")
    for a, b in (2, 3), (4, 5), (3, 7), (6, 2), (5, 9):
        x = normal(a, b, 4, dtype=np.float32)
        assert_same(model(x), (x.reshape(a * b, 2, 2)[1:-1],), exact=True)
    assert model.cache_info().misses == 2


def test_a_shape_that_comes_from_the_data_is_read_on_every_call():
    model = imported("g (float[6] x, int64[2] shape) => (y) { y = Reshape(x, shape) }")
    x = np.arange(6, dtype=np.float32)
    with interpreting():
        assert [model(x, shape)[0].shape for shape in ([2, 3], [3, -1], [1, 6], [2, 3])] == [
            *[(2, 3), (3, 2), (1, 6), (2, 3)]
        ]


def test_outputs_have_memory_of_their_own():
    model = imported("g (float[2] x) => (x, y, w) <float[2] w = {1, 2}> { y = Identity(x) }")
    x = np.zeros(2, np.float32)
    for output in model(x):
        output += 5
    assert [each.tolist() for each in model(x)] == [[0, 0], [0, 0], [1, 2]]


def test_apply_composes_with_the_transforms(model):
    x, z = inputs()
    gradient = tracejit.grad(lambda weights: model.apply(weights, x, z)[0].sum())({"w": W / 4})
    assert_same(gradient, {"w": x.T @ (z / np.cosh(x @ W / 4) ** 2)})
    both = tracejit.vmap(model.apply, (0, None, None))({"w": np.stack([W, -W])}, x, z)
    assert_same(both[0], np.stack([layer(w, x, z)[0] for w in (W, -W)]))
    assert_same(model.apply({}, x, z), layer(W, x, z))


def test_a_function_that_calls_a_model_sees_its_new_weights(model):
    doubled = strict(lambda x, z: 2 * model(x, z)[0])
    for w in W, tracejit.freeze(3 * W), -W:
        model.weights["w"] = w
        assert_same(doubled(*inputs()), 2 * layer(w, *inputs())[0])


def test_the_weights_cannot_be_written_by_mistake(model):
    with pytest.raises(ValueError, match="read-only"):
        model.weights["w"][0] = 0


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_keeps_its_weights(model, copied):
    model.weights["w"] = 3 * W
    assert_same(copied(model)(*inputs()), layer(3 * W, *inputs()))


def test_reports_name_the_nodes():
    model = imported(LAYER)
    assert "dense" in str(model.explain(*inputs())) and "dense" in str(model.profile(*inputs()))


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda model, x, z: model(x), TypeError, "`z` is missing"),
        (lambda model, x, z: model(x, z, z), TypeError, "3 were given"),
        (lambda model, x, z: model(x, z, x=x), TypeError, "`x` is given twice"),
        (lambda model, x, z: model(x, z, q=x), TypeError, "`q` is not one"),
        (lambda model, x, z: model(x.astype(float), z), TypeError, "`x` must be float32, not float64"),
        (lambda model, x, z: model("text", z), TypeError, "the input `x`"),
        (lambda model, x, z: model(x[:, :1], z), ValueError, r"`x` must have shape \(n, 2\), not \(3, 1\)"),
        (lambda model, x, z: model(x, z[:2]), ValueError, "Mul"),
        (lambda model, x, z: model.apply(x, z), TypeError, "a dict of weights"),
        (lambda model, x, z: model.apply({"v": W}, x, z), ValueError, "no weight `v`"),
        (lambda model, x, z: model.apply({"w": W.T}, x, z), ValueError, "the weight `w` must be"),
    ],
)
def test_a_wrong_input_is_named(model, call, kind, message):
    with pytest.raises(kind, match=message):
        call(model, *inputs())


def test_an_index_out_of_range_names_its_node_on_a_later_call():
    model = imported("g (int64[2] i) => (y) <float[3] table = {1, 2, 3}> { [lookup] y = Gather(table, i) }")
    assert model([0, -1])[0].tolist() == [1, 3]
    with pytest.raises(IndexError, match="lookup"):
        model([0, 3])


def test_neither_framework_is_imported_until_it_is_used():
    code = "import sys, tracejit; tracejit.from_onnx; print({'onnx', 'torch'} & sys.modules.keys())"
    assert run_python(code).stdout == "set()\n"
