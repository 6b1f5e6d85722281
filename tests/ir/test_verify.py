"""The verifiers of kernels and plans notice what they are there to notice."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support import normal, strict
from tracejit.ir.expressions import Literal
from tracejit.ir.observers import observing_passes
from tracejit.ir.verify import VerificationError, verify_kernel, verify_pass, verify_plan
from tracejit.passes import order


def layers(x):
    return np.tanh(np.tanh(np.tanh(x @ x) @ x) @ x).sum(1)


@pytest.fixture(scope="module")
def after():
    """What each pass has made of `layers`, by the name of the pass."""
    results = {}
    with observing_passes(results.__setitem__):
        strict(layers).explain(normal(8, 8))
    return results


def with_statement(kernel, **changes):
    (step,) = kernel.steps
    return replace(kernel, steps=(step._replace(statements=(step.statements[0]._replace(**changes),)),))


def with_launch(plan, **changes):
    return replace(plan, launches=(plan.launches[0]._replace(**changes), *plan.launches[1:]))


BROKEN_KERNELS = {
    "used twice": lambda kernel: replace(kernel, axes=kernel.axes * 2),
    "a value has a free variable": lambda kernel: replace(kernel, inner=()),
    "stored as": lambda kernel: with_statement(kernel, value=Literal(b"\1", np.dtype(np.int8))),
}
BROKEN_PLANS = {
    "overlap": lambda plan: replace(plan, offsets=dict.fromkeys(plan.offsets, 0)),
    "outside the arena": lambda plan: replace(plan, arena_bytes=8),
    "has no place": lambda plan: replace(plan, offsets={}),
    "number of arguments": lambda plan: with_launch(plan, arguments=plan.launches[0].arguments[1:]),
    "not a parameter": lambda plan: with_launch(plan, parameters=(), arguments=()),
}


@pytest.mark.parametrize("fault", BROKEN_KERNELS)
def test_a_broken_kernel(after, fault):
    reduction = after["lower"][-1]
    verify_kernel(reduction)
    with pytest.raises(VerificationError, match=fault):
        verify_kernel(BROKEN_KERNELS[fault](reduction))


@pytest.mark.parametrize("fault", BROKEN_PLANS)
def test_a_broken_plan(after, fault):
    verify_plan(plan := after["plan_arena"])
    with pytest.raises(VerificationError, match=fault):
        verify_pass("plan_arena", BROKEN_PLANS[fault](plan))


def test_every_test_has_the_faulty_pass_named(monkeypatch):
    monkeypatch.setattr(order, "split_reductions", lambda kernels, _: [replace(k, axes=k.axes * 2) for k in kernels])
    with pytest.raises(VerificationError, match="after split_reductions: a loop variable is used twice"):
        strict(lambda x: x + 1).explain(normal(4))
