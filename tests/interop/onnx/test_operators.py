"""A sample of the node tests that `onnx` generates. `make onnx-nodes` runs them all."""

import zlib

import numpy as np
import pytest

import tracejit
from tests import onnx_nodes
from tests.onnx_models import imported
from tests.support import assert_same, interpreting, normal


def test_a_sample_of_the_standards_node_tests():
    """This is one test, since making the cases takes each process some seconds."""
    numeric = [case for case in onnx_nodes.cases().values() if onnx_nodes.is_numeric(case)]
    sample, refused = [case for case in numeric if zlib.crc32(case.name.encode()) % 12 == 0], []
    for number, case in enumerate(sample):
        try:
            if number % 8:
                with interpreting():
                    onnx_nodes.run(case)
            else:
                onnx_nodes.run(case)
        except tracejit.TraceError:
            refused.append(case.name)
        except Exception as error:
            raise AssertionError(case.name) from error
    assert len(sample) > 100 and len(refused) < 0.1 * len(sample), refused


def test_softmax_of_an_old_opset_takes_all_the_trailing_axes():
    x = normal(2, 3, 4, dtype=np.float32)
    graph = "g (float[2, 3, 4] x) => (y) { y = Softmax<axis = 1>(x) }"
    with interpreting():
        for opset, axes in (11, (1, 2)), (13, 1):
            assert_same(imported(graph, opset=opset)(x), (np.exp(x) / np.exp(x).sum(axes, keepdims=True),))


def test_integers_divide_towards_zero():
    model = imported("g (int64[4] a, int64[4] b) => (y) { y = Div(a, b) }")
    assert model([7, -7, 7, -7], [2, 2, -2, -2])[0].tolist() == [3, -3, -3, 3]


@pytest.mark.parametrize(
    ("scale", "transformation", "rounding", "cells"),
    [(0.1, "asymmetric", "floor", [0, 10]), (0.2, "half_pixel", "floor", [2, 7, 12, 17])],
)
def test_the_nearest_cell_is_found_in_the_precision_of_the_scale(scale, transformation, rounding, cells):
    model = imported(f"""g (float[n] x) => (y) <float[1] scales = {{{scale}}}> {{
        y = Resize<coordinate_transformation_mode = "{transformation}", nearest_mode = "{rounding}">(x, , scales)
    }}""")
    assert model([*range(20)])[0].tolist() == cells


def test_empty_inputs_and_the_mask_of_an_old_dropout():
    x = np.float32([1, 2])
    with interpreting():
        assert_same(imported("g (x) => (y, kept) { y, kept = Dropout(x) }", opset=9)(x), (x, np.ones_like(x)))
        assert_same(imported("g (x, s) => (a, b) { a, b = Split(x, s) }", opset=13)(x, np.arange(0)), (x[:1], x[1:]))
        assert imported("g (x) => (y) { y, scale, zero = DynamicQuantizeLinear(x) }")(x[:0])[0].shape == (0,)
