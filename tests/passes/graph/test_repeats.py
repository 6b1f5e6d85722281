"""A plan depends on what the operations are, never on the lines where they were written."""

import itertools

import numpy as np
import pytest

import tracejit
from tests.support import check, normal, strict, unrolling
from tracejit import nn, optim

STEPS = {
    "elementwise": ["np.tanh(x)", "x * 1.5", "x + y", "np.sin(x)", "x - 0.25"],
    "one operation": ["np.tanh(x)"],
    "layers": ["x @ w", "x + y", "np.tanh(x)"],
    "reductions": ["x - x.mean(1, keepdims=True)", "np.exp(-x * x)", "x / x.sum(0)", "x * y"],
    "shifts": ["np.roll(x, 1, 0) * 0.5", "x[::-1] + y", "np.cos(x)"],
}
ARGUMENTS = normal(6, 8), normal(8, seed=1), normal(8, 8, seed=2)


def defined(lines):
    namespace = {"np": np}
    exec(compile("\n    ".join(["def model(x, y, w):", *lines, "return x"]), "model.py", "exec"), namespace)
    return namespace["model"]


def written_out(steps):
    return defined([f"x = {step}" for step in steps])


def from_one_line(steps):
    """As an importer applies the nodes of a model file."""
    return defined([f"for step in ({''.join(f'lambda x: {step}, ' for step in steps)}): x = step(x)"])


def from_one_call(steps):
    """Each distinct operation has a single expression, as in a Python loop."""
    table = ", ".join(f"{step!r}: lambda x: {step}" for step in dict.fromkeys(steps))
    return defined([f"table = {{{table}}}", f"for step in {steps!r}: x = table[step](x)"])


def listings(function):
    return [kernel.listing for kernel in strict(function).explain(*ARGUMENTS).kernels]


@pytest.mark.parametrize("count", [11, 12, 60, 240])
@pytest.mark.parametrize("name", STEPS)
def test_the_same_operations_give_the_same_kernels(name, count):
    steps = list(itertools.islice(itertools.cycle(STEPS[name]), count))
    assert listings(written_out(steps)) == listings(from_one_line(steps)) == listings(from_one_call(steps))


def test_sixty_ufuncs_from_one_expression_are_one_kernel():
    ufuncs = [np.sin, np.tanh, np.cos, np.negative, np.square, np.arctan] * 10

    def applied(x, y, w):
        for ufunc in ufuncs:
            x = ufunc(x)
        return x

    assert listings(applied) == listings(written_out([f"np.{ufunc.__name__}(x)" for ufunc in ufuncs]))
    assert len(listings(applied)) == 1
    check(applied, *ARGUMENTS)


@unrolling()
def test_a_loop_whose_iterations_differ_shares_its_kernels():
    def irregular(count):
        def run(x, y, w):
            for i in range(count):
                x = np.tanh(x + y) if i % 3 == 0 else np.sin(x) * 0.9
                if i % 7 == 0:
                    x = x - x.mean()
                if i % 11 == 0:
                    y = y * 0.9
            return x

        return run

    for count in 200, 600:
        assert len(set(listings(irregular(count)))) <= 16
    check(irregular(200), *ARGUMENTS)


def test_a_deep_networks_training_step_fuses_as_a_shallow_ones_does():
    def loss(layers, x):
        for w, scale, bias in layers:
            x = nn.relu(nn.batch_norm_train(nn.conv(x, w, padding=1), scale, bias)[0])
        return x.mean()

    def step(layers, state, x):
        optim.sgd(layers, tracejit.grad(loss)(layers, x), state, rate=0.1, momentum=0.9, weight_decay=1e-4)

    def kinds(depth):
        layers = [(normal(4, 4, 3, 3), normal(4), normal(4)) for _ in range(depth)]
        report = strict(step).explain(layers, optim.sgd_state(layers), normal(2, 4, 6, 6))
        return {frozenset(kernel.operations) for kernel in report.kernels}

    assert kinds(40) == kinds(4)


def test_a_few_dense_blocks_are_not_taken_for_a_loop():
    def normalised(x):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)

    def loss(blocks, x):
        for up, down in blocks:
            x = x + np.tanh(normalised(x) @ up)
            x = x * np.exp(normalised(x) @ down)
        return x.mean()

    def report(depth):
        blocks = [(normal(64, 64), normal(64, 64)) for _ in range(depth)]
        return strict(tracejit.grad(loss)).explain(blocks, normal(128, 64))

    two, three, eight = (len(report(depth).kernels) for depth in (2, 3, 8))
    assert eight == two + 6 * (three - two)
