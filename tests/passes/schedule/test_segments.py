"""The cut of a graph into segments, run step by step in NumPy on the memory that it names."""

import copy
import random
from unittest import mock

import numpy as np
import pytest

from tests.support import assert_same, check, in_numpy, normal, strict
from tracejit import pipeline
from tracejit.codegen.cpu.machine import host_target
from tracejit.ir.expressions import Role
from tracejit.ir.interpret import evaluate
from tracejit.ir.plan import LibraryCall, View
from tracejit.passes.schedule.segments import cut
from tracejit.passes.schedule.sites import Sites
from tracejit.passes.schedule.views import same_elements


def stepwise(boundary, *_):
    """A stand-in for the program. Kernels may store while they read, so no result may overlap another operand."""
    boundary = pipeline.optimize(boundary)
    pieces = cut(boundary, Sites(boundary.graph.nodes), plan_body=None, target=host_target())

    def run(*inputs):
        memory = dict(zip(pieces.inputs, inputs))

        def array(view):
            buffer = view.buffer
            if buffer not in memory:
                blank = buffer.data is None
                memory[buffer] = np.full(buffer.type.size, 77, buffer.type.dtype) if blank else buffer.data
            whole, size = memory[buffer], buffer.type.dtype.itemsize
            start = np.lib.stride_tricks.as_strided(whole, (2,), (view.offset * size,))[1:]
            return np.lib.stride_tricks.as_strided(start, view.shape, [stride * size for stride in view.strides])

        for step in pieces.steps:
            operands = [array(view) for view in step.operands]
            overwritten = dict(zip(getattr(step, "overwritten", ())[::-1], step.results[::-1]))
            if isinstance(step, LibraryCall):
                computed = step.op.evaluate(*operands)
                computed = computed if isinstance(computed, list) else [computed]
            elif step.nodes:
                values = dict(zip(step.inputs, operands))
                for node in step.nodes:
                    values.update(zip(node.outputs, evaluate(node, [values[value] for value in node.inputs])))
                computed = [values[value].copy() for value in step.outputs]
            else:
                computed = operands
            for view, contents in zip(step.results, computed, strict=True):
                assert view.buffer.role is not Role.CONSTANT
                for number, operand in enumerate(operands):
                    if overwritten.get(number) is view:
                        assert same_elements(step.operands[number], view)
                    else:
                        assert not np.shares_memory(operand, array(view))
                array(view)[...] = contents
        return [array(View(buffer, 0, buffer.type.shape, buffer.strides)) for buffer in pieces.outputs]

    return run


SIZE, TRIPS = 16, 14
LINES = ("a[i]", "a[:, i]", "b[i + 1]", "b[::-1, 2]", "a.T[3]", "v", "v[::-1]", "kept", "b.reshape(-1)[i : i + 16]")
GROWING = (
    "a[i, :i]",
    "a[:i, i]",
    "v[:i]",
    "v[1 : i + 1]",
    "b[2, 16 - i :]",
    "kept[:i]",
    "a[i + 1, :i][::-1]",
    "a.reshape(-1)[:: i + 1][:i]",
    "b.reshape(-1)[:: -i - 1][:i]",
)
BLOCKS = ("a[:i, :i]", "a[1 : i + 1, :i]", "b[:i, 2 : i + 2]", "a[:i, :i].T", "b[16 - i :, 16 - i :]")
WHOLES = ("a", "b", "a.T", "b[::-1]")
INSIDES = ("a[1:-1, 1:-1]", "a[2:, 1:-1]", "b[1:-1, :-2]", "b[1:-1, 1:-1]")
ELEMENTS = ("a[i, i]", "a[0, 0]", "v[i]", "v[i - 1]", "b[order[i], 3]", "v[order[i]]")
FORMULAS = (
    "{0}",
    "{0} - {1}",
    "{0} * 0.5 + i",
    "{0} - {2}",
    "{0} - np.sum({1}) / 64",
    "np.maximum({0}, {1})",
    "np.copy({0})",
    "0.25 * i",
)


def statement(rng):
    family = rng.choice([LINES, GROWING, BLOCKS, WHOLES, INSIDES, ELEMENTS])
    value = rng.choice(FORMULAS).format(rng.choice(family), rng.choice(family), rng.choice(ELEMENTS))
    target = rng.choice(family) + "[...]" * (family is not ELEMENTS)
    line, other = rng.choice(LINES), rng.choice(LINES)
    return rng.choice(
        [
            *[f"{target} = {value}"] * 4,
            *[f"{target} -= {value}"] * 2,
            f"saved.append(np.copy({value}))",
            f"kept = {line}.copy()",
            f"kept = np.roll({line}, i) - {other}",
            f"v = np.concatenate([{line}[i:] * 0.5, {other}[:i]])",
            "a, b = b, a",
            f"{rng.choice(WHOLES)}.fill(1.5)",
            f"b = {rng.choice(WHOLES)}.copy()",
            f"b = np.broadcast_to({line}, (16, 16)).copy()",
            f"a[order[:i], 1] = {rng.choice(GROWING)}.copy()",
            f"v[order] = {line}.copy()",
            f"a[:i, :i] = {rng.choice(BLOCKS)} @ {rng.choice(BLOCKS)} / 64",
            f"kept = np.pad({rng.choice(GROWING)}, (1, 15 - i))",
            f"saved.append({rng.choice(BLOCKS)}.ravel() * 2)",
        ]
    )


def looping_program(seed):
    rng = random.Random(seed)
    body = "".join(f"        {statement(rng)}\n" for _ in range(rng.randint(1, 5)))
    ending = "".join(f"    {statement(rng)}\n" for _ in range(rng.randint(0, 3)))
    text = (
        "def program(a, b, v, order):\n    saved, kept = [], np.ones(16)\n"
        f"    for i in range({TRIPS}):\n{body}{ending}    return a * 1, b.copy(), v.copy(), kept, saved\n"
    )
    namespace = {"np": np, "__name__": "looping"}
    exec(compile(text, f"looping{seed}.py", "exec"), namespace)
    arguments = normal(SIZE, SIZE), normal(SIZE, SIZE, seed=1), normal(SIZE), np.arange(SIZE) * 7 % SIZE
    return text, namespace["program"], arguments


def agrees(seed, device=None):
    text, program, arguments = looping_program(seed)
    print(text)
    theirs = copy.deepcopy(arguments)
    expected = in_numpy(program, *theirs)
    assert_same((strict(program, device)(*arguments), arguments), (expected, theirs), looseness=1e4)


@pytest.mark.parametrize("seeds", [range(start, start + 40) for start in range(0, 160, 40)], ids=str)
def test_no_step_overwrites_what_is_still_needed(seeds, monkeypatch):
    monkeypatch.setattr("tracejit.passes.schedule.segments._WORTH_A_BORDER", 64)
    with mock.patch.object(pipeline, "build", stepwise):
        for seed in seeds:
            agrees(seed)


@pytest.mark.parametrize("seed", range(6))
def test_the_kernels_of_a_random_loop_agree_with_numpy(seed, device):
    agrees(seed, device)


def test_an_element_that_is_kept_survives_the_next_update():
    def history(x):
        u, kept = x.copy(), []
        for step in range(14):
            kept.append(u[0].copy())
            u[:6] = x[:6] * 3 + step
        return kept

    check(history, np.arange(8))
