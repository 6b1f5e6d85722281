"""Which operations share memory and which copy, as later writes reveal it."""

import itertools
import random
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest

import tracejit
from tests.support import assert_same, check, interpreting, normal, strict
from tracejit import pipeline
from tracejit.ir import ops

STEPS = [
    lambda a: a.T,
    lambda a: np.moveaxis(a, 0, -1),
    lambda a: a[::-1],
    lambda a: a[..., ::2],
    lambda a: a[1:] if len(a) > 1 else a,
    lambda a: a[:, None],
    lambda a: a[0] if a.ndim > 1 else a,
    lambda a: a[..., :1],
    lambda a: np.atleast_1d(a.squeeze()),
    lambda a: a.reshape(-1),
    lambda a: a.reshape(len(a), -1),
    lambda a: a.reshape(-1, a.shape[-1], order="F"),
    lambda a: a.reshape(2, -1) if a.size % 2 == 0 else a,
    lambda a: a.ravel(),
    lambda a: a.ravel("F"),
    lambda a: a.flatten(),
    lambda a: a.copy(),
    lambda a: np.copy(a),
    lambda a: np.asarray(a),
    lambda a: np.ascontiguousarray(a),
    lambda a: np.asfortranarray(a),
    lambda a: a.astype(float, copy=False),
    lambda a: a.astype(float),
    lambda a: a + 1,
    lambda a: a + a[:1],
    lambda a: np.where(a > 0, a, 0),
    lambda a: np.zeros_like(a),
    lambda a: a.max(0, keepdims=True),
    lambda a: a[[0, -1]],
    lambda a: a[..., [0, -1]],
    lambda a: np.concatenate([a, a]),
    lambda a: np.stack([a, a], -1),
    lambda a: np.tile(a, 1),
    lambda a: np.repeat(a[:2], [1, 2][: len(a)], 0),
    lambda a: np.pad(a, (0, 1)),
    lambda a: np.array_split(a, 2)[0],
]
LAYOUTS = [
    lambda a: a,
    np.asfortranarray,
    lambda a: a.transpose(1, 0, 2),
    lambda a: a[::-1, 1:],
    lambda a: a[..., ::2],
]


def write_to_each(x, steps):
    arrays = [x]
    for step in steps:
        arrays.append(STEPS[step](arrays[-1]))
    for number, array in enumerate(arrays):
        array += 2**number
    return arrays


def sharing(arrays):
    return [[np.shares_memory(a, b) for a in arrays] for b in arrays]


@pytest.mark.parametrize(("mode", "seeds"), [(interpreting, range(1000)), (nullcontext, range(1000, 1015))])
def test_random_chains_share_memory_as_in_numpy(mode, seeds):
    for seed in seeds:
        rng = random.Random(seed)
        layout, steps = rng.choice(LAYOUTS), [rng.randrange(len(STEPS)) for _ in range(4)]
        ours, theirs = layout(normal(2, 3, 4)), layout(normal(2, 3, 4))
        with mode():
            actual, expected = strict(write_to_each)(ours, steps), write_to_each(theirs, steps)
        assert sharing([ours, *actual]) == sharing([theirs, *expected]), (seed, steps)
        assert_same([ours, *actual], [theirs, *expected], exact=True)


def swap_rows(x):
    x[0], x[1] = x[1], x[0]


def swap_elements(x):
    x[0, 0], x[0, 1] = x[0, 1], x[0, 0]


def add_to_a_scalar(x):
    element = kept = x[0, 0]
    element += 1
    return element, kept


def add_to_a_0d_view(x):
    element = x[0, 0, ...]
    element += 1


def unpack_rows(x):
    first, second, _ = x
    first += second


def fill_what_numpy_made(x):
    made = [np.eye(4), np.arange(4.0), np.array([1, 2, 3, 4]), np.ndarray((1, 4)), np.ones(4).cumsum()]
    for array in made:
        array[...] = x[0]
    made[0].fill(x[1, 1])
    return made


def out_by_position(x):
    np.clip(x, -0.5, 0.5, x)
    np.max(x[1:], 0, x[0])
    np.add(x, 1, x)


@pytest.mark.parametrize(
    "function",
    [swap_rows, swap_elements, add_to_a_scalar, add_to_a_0d_view, unpack_rows, fill_what_numpy_made, out_by_position],
)
def test_writes(function):
    check(function, normal(3, 4), exact=True)


def test_a_broadcast_is_read_only():
    def write(x):
        np.broadcast_to(x, (2, 3))[0] = 1

    with pytest.raises(ValueError, match="read-only"):
        strict(write)(normal(3))


def store_through_chains(x, k, v):
    k = k[0]
    x[1][2] = v[0]
    x.T[1, 2] = v[:5]
    row = x[2, None].swapaxes(1, 2)[0, 3]
    row[1:] += v[:5]
    x[:, 1:][::-1, :, k][0, k] = x[k, 0, 1]
    x[1:, 0, k] += v[:4]
    x[:, 3].T[[2, 0, 2]] = v[:5]
    np.add.at(x[k, ::-2].T, [1, 1], v[:3])
    return x[k][::-1].T[2, k]


def test_chains_of_views_touch_only_what_they_show(device):
    x, k, v = normal(5, 6, 7), np.array([-2]), normal(6)
    with mock.patch.object(pipeline, "build", side_effect=pipeline.build) as build:
        check(store_through_chains, x, k, v, exact=True, device=device)
    nodes = build.call_args.args[0].graph.nodes
    stores = [node for node in nodes if isinstance(node.op, ops.Store)]
    assert [node.outputs[0].shape for node in stores] == [x.shape] * 7
    assert all(later.inputs[0] is earlier.outputs[0] for earlier, later in itertools.pairwise(stores))
    others = [node for node in nodes[: nodes.index(stores[-1])] if node not in stores]
    assert max(node.outputs[0].type.size for node in others) <= 15


@pytest.mark.parametrize("order", "CF")
def test_vectors_that_cross_are_copied_in_numpys_order(order):
    def function(x, line):
        for i, j in (1, 3), (3, 1), (2, 2):
            x[:, j] = x[i]
            np.copyto(x[j, ::-1], x[::-1, i])
        line[::2] = line[:5]
        line[-1::-3] = line[:-5:-1]

    check(function, normal(4, 4).copy(order), normal(10), exact=True)


def test_a_computed_row_is_mirrored_but_does_not_cross_another_column():
    def mirrored(x, at):
        i = at[0]
        x[:, i] = x[i]

    check(mirrored, normal(4, 4), np.array([1, 3]), exact=True)
    with pytest.raises(tracejit.TraceError, match="may cross"):
        strict(lambda x, at: x.__setitem__((slice(None), at[1]), x[at[0]]))(normal(4, 4), np.array([1, 3]))
