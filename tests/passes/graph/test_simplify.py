import numpy as np

import tracejit
from tests.support import assert_same, interpreting, normal, strict
from tracejit import nn
from tracejit.ir import ops
from tracejit.ir.graph import ArrayType, Value, building
from tracejit.passes.graph.simplify import simplify

VECTOR = ArrayType((5,), np.dtype(np.float32))


def simplified(function):
    x = Value(VECTOR)
    with building() as builder:
        return simplify(builder.finish([x], [function(x)]))


def names(graph):
    return [getattr(node.op, "name", type(node.op).__name__) for node in graph.nodes]


def test_constants_fold():
    graph = simplified(lambda x: x + ops.apply("sqrt", ops.constant(np.arange(5, dtype=np.float32) ** 2)) * 2)
    assert names(graph) == ["Const", "add"]
    assert graph.nodes[0].op.array.tolist() == [0, 2, 4, 6, 8]


def test_common_subexpressions_merge():
    assert names(simplified(lambda x: ops.apply("exp", x) + ops.apply("exp", x))) == ["exp", "add"]


def test_dead_code_goes():
    assert names(simplified(lambda x: (ops.apply("exp", x), -x)[1])) == ["negative"]


def test_movements_cancel():
    def there_and_back(x):
        flip = ops.Slice(ops.Section((4,), (-1,), (5,)))
        return ops.reshape(ops.reshape(flip(flip(x)), (5, 1)), (5,))

    assert names(simplified(there_and_back)) == []


def test_identities_that_fail_for_nan_or_signed_zero_are_left_alone():
    kept = [name for name in names(simplified(lambda x: x * 0.0 + (x - x) + 0.0 + x * -0.0)) if name != "Full"]
    assert kept == ["multiply", "subtract", "add", "add", "multiply", "add"]


def test_a_constant_has_the_bits_that_it_has_once_its_operands_change():
    table = tracejit.freeze(np.linspace(0.1, 9, 300, dtype=np.float32))
    rotary = tracejit.compile(lambda position: (np.sin(table * position), np.log(table[:position]).sum()), strict=True)
    again = tracejit.compile(rotary.__wrapped__, strict=True)
    last = [again(position) for position in (150, 100, 200)][-1]
    assert [x.tobytes() for x in rotary(200)] == [x.tobytes() for x in last]


def test_a_sum_under_a_broadcast_constant_mask_has_the_same_bits_at_symbolic_sizes():
    slope = tracejit.grad(lambda x: np.sin((x * x[1, 6])[:, 14:0:-1]).sum())
    generic, x = tracejit.compile(slope, strict=True), np.random.default_rng(0).standard_normal((20, 17), np.float32)
    generic(x[:9])
    assert generic(x).tobytes() == tracejit.compile(slope, strict=True)(x).tobytes()


def test_a_convolution_absorbs_zeros_around_its_image():
    def loss(w, x, fill=0):
        padded = np.pad(x, [(0, 0), (0, 0), (0, 1), (4, 2)], constant_values=fill)
        return np.sin(nn.conv(padded, w, stride=2, padding=1)).sum()

    w, both = normal(3, 2, 3, 3), strict(tracejit.value_and_grad(loss))
    assert "Pad" not in both.explain(w, normal(2, 2, 5, 4)).graph
    assert "Pad" in strict(lambda w, x: loss(w, x, 1)).explain(w, normal(2, 2, 5, 4)).graph
    for x in normal(2, 2, 5, 4), normal(3, 2, 8, 7), normal(1, 2, 1, 1):
        with interpreting():
            expected = strict(tracejit.value_and_grad(loss))(w, x)
        assert_same(both(w, x), expected)
