"""Library steps in plans made by hand: views of every kind of buffer, and interruptions."""

import ml_dtypes
import numpy as np
import pytest

from tests.support import run_python
from tracejit.errors import Source
from tracejit.ir.executable import Executable
from tracejit.ir.expressions import Buffer, Role
from tracejit.ir.graph import ArrayType
from tracejit.ir.ops.library import Library, Routine
from tracejit.ir.plan import LibraryCall, Plan, View
from tracejit.runtime.cuda.program import CudaProgram
from tracejit.runtime.program import Program


class Alone:
    threads = 1


def buffer_for(array, role):
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return Buffer(ArrayType(array.shape, array.dtype), role, strides, array if role is Role.CONSTANT else None)


def row(buffer, number):
    return View(buffer, number * buffer.strides[0], buffer.type.shape[1:], buffer.strides[1:])


def step(function, operands, result):
    routine = Routine()
    routine.run = function
    op = Library("step", routine, (result.buffer.type.with_shape(result.shape),))
    return LibraryCall(op, tuple(operands), (result,), Source())


LAYOUTS = {
    "dense": lambda x: x[:2, :3].copy(),
    "fortran": lambda x: x[:3, :2].copy().T,
    "gaps": lambda x: x[::-2, ::-2],
}


@pytest.mark.parametrize("dtype", [np.float64, ml_dtypes.bfloat16])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_steps_see_and_fill_views_of_any_buffer(layout, dtype, device):
    whole = np.arange(24).reshape(4, 6).astype(dtype)
    x, table = LAYOUTS[layout](whole), np.array([[1, 2, 3], [4, 5, 6]], dtype)
    given, fixed = buffer_for(x, Role.INPUT), buffer_for(table, Role.CONSTANT)
    between, output = buffer_for(table, Role.TEMPORARY), buffer_for(table, Role.OUTPUT)
    launches = (
        step(np.subtract, [row(given, 1), row(fixed, 1)], row(between, 1)),
        step(np.flip, [row(between, 1)], row(output, 0)),
        step(np.square, [row(fixed, 0)], row(output, 1)),
        step(np.positive, [row(between, 1)], row(given, 0)),
    )
    plan = Plan((given,), (output,), (), launches, (), offsets={between: 64}, arena_bytes=128)
    total, last = x[1] - table[1], x[1].copy()
    executable = Executable(plan, None, {})
    (result,) = (
        Program(executable, {}, Alone()).run(x) if device == "cpu" else CudaProgram(executable, {}, [0], False)(x)
    )
    np.testing.assert_array_equal(result, [total[::-1], table[0] ** 2])
    np.testing.assert_array_equal(x, [total, last])


@pytest.mark.parametrize(("interrupted", "expected"), [(0, [0, 0, 0]), (2, [1, 2, 0]), (3, [1, 2, 3])])
def test_an_interrupted_call_writes_all_of_its_arguments_or_none(interrupted, expected):
    calls, x = [], np.zeros((3, 1))

    def counting(number):
        def function():
            calls.append(number)
            if number == interrupted and calls.count(number) == 1:
                raise KeyboardInterrupt
            return np.array([number])

        return function

    given, between = buffer_for(x, Role.INPUT), buffer_for(x, Role.TEMPORARY)
    places = [row(between, 0), *[row(given, number) for number in range(np.count_nonzero(expected) or 3)]]
    launches = tuple(step(counting(number), [], place) for number, place in enumerate(places))
    with pytest.raises(KeyboardInterrupt):
        Program(
            Executable(Plan((given,), (), (), launches, (), offsets={between: 0}, arena_bytes=64), None, {}),
            {},
            Alone(),
        ).run(x)
    assert x.ravel().tolist() == expected


def test_programs_with_steps_survive_a_fork_and_a_signal():
    code = """
import os, signal, numpy as np, tracejit

@tracejit.compile(strict=True)
def step(x):
    for _ in range(20):
        x[:] = np.sort(x[::-1] + 1)

def interrupt(*_):
    raise KeyboardInterrupt

x = np.zeros(100_000)
step(x)
if os.fork() == 0:
    step(x)
    os._exit(int((x != 40).any()))
assert os.wait()[1] == 0
signal.signal(signal.SIGALRM, interrupt)
for _ in range(5):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.003)
        while True:
            step(x)
    except KeyboardInterrupt:
        assert (x == x[0]).all() and x[0] % 20 == 0, x
"""
    run_python(code, TRACEJIT_NUM_THREADS=2)
