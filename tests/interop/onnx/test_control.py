"""Branches, loops and functions."""

import numpy as np

import tracejit
from tests.onnx_models import imported
from tests.support import assert_same, interpreting, normal


def test_both_sides_of_a_branch_are_one_trace():
    model = imported("""g (float[2] x, bool c) => (y) {
        y = If(c) <then_branch = t () => (a) { a = Neg(x) }, else_branch = e () => (a) { a = Mul(x, x) }>
    }""")
    assert [model([2, 3], np.array(c))[0].tolist() for c in (True, False, True)] == [[-2, -3], [4, 9], [-2, -3]]
    assert model.cache_info().misses == 1


def test_the_sides_may_differ_in_shape_and_the_other_may_be_impossible():
    model = imported("""g (float[n] x, bool c) => (y) <int64[2] square = {2, 2}> {
        y = If(c) <then_branch = t () => (a) { a = Reshape(x, square) }, else_branch = e () => (a) { a = Neg(x) }>
    }""")
    calls = [(4, True), (4, False), (3, False), (4, True)]
    with interpreting():
        assert [model(np.ones(n, np.float32), np.array(c))[0].shape for n, c in calls] == [(2, 2), (4,), (3,), (2, 2)]


def test_a_loop_ends_by_its_data_or_its_limit_and_stacks_its_rows():
    model = imported("""g (int64 limit, float x) => (last, rows) <bool yes = {1}, float most = {20}> {
        last, rows = Loop(limit, yes, x) <body = b (i, c, v) => (again, doubled, v) {
            doubled = Add(v, v)
            again = Less(doubled, most)
        }>
    }""")
    for limit, x, rows in (9, 3, [3, 6, 12]), (2, 3, [3, 6]), (9, 1, [1, 2, 4, 8, 16]), (0, 5, []):
        found = model(np.array(limit), np.float32(x))
        assert (found[0], found[1].tolist()) == (2 * rows[-1] if rows else x, rows)
    misses = model.cache_info().misses
    assert len(model(np.array(50), np.float32(2**-20))[1]) == 25 and model.cache_info().misses == misses


def test_a_loops_body_sees_its_condition_in_the_shape_that_it_was_given():
    model = imported("g (n, yes) => (rows) { rows = Loop(n, yes) <body = b (i, c) => (c, no) { no = Not(c) }> }")
    with interpreting():
        assert model(np.array(2), np.array([True]))[0].tolist() == [[False], [False]]


def test_a_loops_value_may_grow():
    model = imported("""g (int64 count, float[1] x) => (y) {
        y = Loop(count, , x) <body = b (i, c, v) => (c, longer) { longer = Concat<axis = 0>(v, x) }>
    }""")
    with interpreting():
        assert [model(np.array(count), [7])[0].tolist() for count in (2, 0, 3)] == [[7] * 3, [7], [7] * 4]


def test_a_scan_is_differentiable_in_a_weight_that_its_body_reads():
    model = imported("""g (double[2] h, double[n, 2] xs) => (last, hs) <double[2] w = {0.5, 2}> {
        last, hs = Scan(h, xs) <num_scan_inputs = 1, scan_input_directions = [1], body = b (a, x) => (new, new) {
            kept = Mul(a, w)
            new = Add(kept, x)
        }>
    }""")
    h, xs, w = np.zeros(2), normal(3, 2), np.array([0.5, 2])
    value, gradient = tracejit.value_and_grad(lambda weights: model.apply(weights, h, xs)[0].sum())({"w": w})
    assert_same((value, gradient), ((xs[0] + w * xs[1] + w * w * xs[2]).sum(), {"w": xs[1] + 2 * w * xs[2]}))


def test_functions_pass_attributes_on_and_have_defaults():
    functions = """
        <domain: "own", opset_import: ["" : 20]>
        leak <slope: float = 0.5> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }
        <domain: "own", opset_import: ["own" : 1]>
        twice <by> (a) => (c) { b = own.leak<slope: float = @by>(a)  c = own.leak(b) }
    """
    model = imported("g (float[2] x) => (y, z) { y = own.twice<by = 0.25>(x)  z = own.twice(x) }", functions=functions)
    with interpreting():
        assert [each.tolist() for each in model([-8, 8])] == [[-1, 8], [-2, 8]]
