"""Loops over elements run as one kernel, in place, and give what plain Python gives."""

import pickle

import numpy as np
import pytest

import tracejit
from tests import element_loops, oracle
from tests.element_loops import PROGRAMS, counted, ranged
from tests.nested_programs import Plain
from tests.support import assert_same, normal, strict
from tracejit import pipeline
from tracejit.codegen.cpu.kernel import CpuKernel
from tracejit.codegen.cpu.machine import host_target
from tracejit.errors import Source
from tracejit.ir import ops
from tracejit.ir.expressions import Role
from tracejit.ir.graph import BOOL, INT64, ArrayType
from tracejit.ir.plan import Boundary
from tracejit.ir.regions import graph_of, types_of
from tracejit.ir.routines import For, Locate, RoutineKernel, SwapBuffers, While, instructions
from tracejit.runtime.loader import Counts


def real(program):
    return lambda *args: program(tracejit, *args)


def routine_of(function, *args):
    (launch,) = [each for each in oracle.launches_of(function, args, "cpu") if isinstance(each.kernel, RoutineKernel)]
    return launch


def scratch_of(launch):
    return [buffer.type.size for buffer in launch.kernel.buffers if buffer.role is Role.LOCAL]


def count_of(kind, launch):
    return sum(isinstance(each, kind) for each in instructions(launch.kernel.body))


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_a_nest_is_one_kernel_at_any_size(program):
    compiled = strict(real(program), "cpu")
    for size in 36, 37, 42, 3:
        arguments = PROGRAMS[program](size)
        assert_same(compiled(*arguments), program(Plain, *arguments))
    assert [kernel.kind for kernel in compiled.explain(*arguments).kernels].count("routine") == 1


@pytest.mark.parametrize(
    ("name", "copies"),
    [("edit_distance", 0), ("histogram", 0), ("union_find", 0), ("rows_and_columns", 1), ("time_levels", 2)],
)
def test_an_array_is_copied_only_if_its_old_version_is_needed(name, copies):
    program = getattr(element_loops, name)
    launch = routine_of(real(program), *PROGRAMS[program](50))
    assert len([size for size in scratch_of(launch) if size >= 50]) == copies
    assert bool(count_of(SwapBuffers, launch)) == (name in ("edit_distance", "time_levels"))


def test_a_loop_that_stores_has_a_gradient():
    def loss(x):
        def step(i, y):
            y[i] = np.sin(y[i - 1]) + x[i]
            return y

        return (counted(tracejit, 1, len(x) - 1, step, x * 2) ** 2).sum()

    x = normal(40)
    expected = [(loss(x + 1e-6 * e) - loss(x - 1e-6 * e)) / 2e-6 for e in np.eye(40)[:3]]
    np.testing.assert_allclose(strict(tracejit.grad(loss), "cpu")(x)[:3], expected, rtol=1e-5)


@pytest.mark.parametrize("step", [1, 3, -1, -2])
def test_a_range_from_the_data_is_a_counted_loop(step):
    def visit(c, ends):
        def row(_, pair):
            return None, ranged(c, pair[0], pair[1], lambda i, total: total * 3 + i, np.int64(1), step)

        return c.scan(row, None, ends)[1]

    ends = np.random.default_rng(0).integers(-6, 7, (60, 2), np.int32).astype(np.int64)
    ends[:2] = [[2**63 - 4, 2**63 - 4], [-(2**63), -(2**63)]]
    with np.errstate(over="ignore"):
        assert_same(strict(real(visit), "cpu")(ends), visit(Plain, ends))
    assert count_of(While, routine_of(real(visit), ends)) == (abs(step) > 1)  # a longer step might wrap


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_sum_is_accurate_and_has_the_same_bits_at_symbolic_sizes(dtype):
    def sums(rows):
        def row(_, x):
            return None, (x.sum(), counted(tracejit, 0, 2, lambda i, total: total + x[i], dtype(0)))

        return tracejit.scan(row, None, rows)[1]

    generic = strict(sums, "cpu")
    generic(np.ones((3, 50), dtype))
    for width in 4000, 131, 5:
        rows = np.stack([np.full(width, 0.1, dtype), np.abs(normal(width, dtype=dtype)), np.full(width, np.inf, dtype)])
        found = generic(rows)
        assert_same(found, strict(sums, "cpu")(rows), exact=True)
        np.testing.assert_allclose(found[0], rows.astype(np.longdouble).sum(1), rtol=4 * np.finfo(dtype).eps)


def test_a_bad_index_raises_and_leaves_the_arguments_as_they_were():
    def mark(seen, indices):
        def step(i, _):
            seen[indices[i]] += 1

        counted(tracejit, 0, len(indices), step, None)

    compiled, seen = strict(mark, "cpu"), np.zeros(40)
    compiled(seen, np.array([1, -1, 1]))
    assert seen[1] == 2 and seen[-1] == 1
    expected = seen.copy()
    with pytest.raises(IndexError):
        compiled(seen, np.array([40, 2, 3]))
    assert_same(seen, expected)


@pytest.mark.parametrize("halts", [True, False])
def test_a_position_counts_from_the_end_and_is_checked(halts):
    def body(holds, total, table, subscript):
        position = ops.apply("position", subscript, 5)
        return [holds & (position >= 0), total + ops.Gather()(table, position)]

    def whole(table, subscripts):
        operands = [ops.full(True, ArrayType((), BOOL)), ops.full(0, ArrayType((), INT64)), table]
        graph = graph_of(body, [*types_of(operands), ArrayType((), INT64)], Source())
        return ops.Scan(graph, 3, 2, 1, halts=halts).results(*operands, subscripts)

    graph = graph_of(whole, [ArrayType((5,), INT64), ArrayType((3,), INT64)], Source())
    boundary, table = Boundary(graph, ((1,), (1,)), ((), ()), ()), 10 ** np.arange(5)
    (launch,) = pipeline.prepare(pipeline.optimize(boundary), pipeline.Placement()).plan.launches
    assert count_of(Locate, launch) == halts and count_of(For, launch) == 1
    assert ("maximum" in CpuKernel(launch, host_target()).listing()) != halts
    run = pipeline.build(boundary, pipeline.Placement(), Counts())
    assert [*run(table, np.array([4, -5, -2]))] == [True, 11001]
    assert not any(run(table, np.array([0, bad, 1]))[0] for bad in (5, -6, 2**63 - 1, -(2**63)))
    oracle.check_launch(launch, "cpu")


@pytest.mark.parametrize("name", ["edit_distance", "insertion_sort", "particles"])
def test_the_printed_source_computes_the_same(name):
    program = getattr(element_loops, name)
    oracle.check_launch(routine_of(real(program), *PROGRAMS[program](35)), "cpu")


def test_another_process_would_compile_the_same_code():
    kernel = CpuKernel(routine_of(real(element_loops.time_levels), normal(50)), host_target())
    copy = pickle.loads(pickle.dumps(kernel))
    assert copy.description == kernel.description
    assert copy.compile()[1:] == kernel.compile()[1:]
