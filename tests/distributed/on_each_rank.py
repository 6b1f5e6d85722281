"""Checks that every rank of one job runs in turn. Each prints its name once it has passed on that rank."""

import dataclasses
import itertools
import os
import subprocess
import sys
import warnings
from contextlib import contextmanager, nullcontext, suppress
from typing import NamedTuple
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import tracejit
from tests.support import assert_same, careful_emulator, interpreting, normal, strict, verifying
from tracejit import nn, optim, tree
from tracejit.distributed import all_reduce, broadcast, rank, size, transfers
from tracejit.jit import ledger

CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def interpreted_check(function):
    """For what concerns the graph and the script, and not the kernels."""
    return check(interpreting()(function))


@contextmanager
def sends(count):
    """This rank really communicates so often in the block, and is in step with the others afterwards."""
    with mock.patch.object(transfers.Transfer, "perform", autospec=True, side_effect=transfers.Transfer.perform) as spy:
        yield
    assert spy.call_count == count
    assert all_reduce({"in step": rank()}) == {"in step": sum(range(size()))}


def everyones(make):
    return [make(number) for number in range(size())]


def ramp(number, length=3):
    return np.arange(1.0, length + 1) * (number + 1)


def total(length=3):
    return sum(ramp(number, length) for number in range(size()))


class Pair(NamedTuple):
    first: object
    second: object


@dataclasses.dataclass
class Box:
    item: object


def assorted(number):
    rng = np.random.default_rng(number)
    x = rng.integers(-100, 100, (2, 3))
    arrays = {dtype: x.astype(dtype) for dtype in ("i1", "u2", "i4", "i8", "u8", "f2", "f4", "f8")}
    arrays |= {"bool": x > 0, "bfloat16": x.astype(ml_dtypes.bfloat16), "c8": (x + 1j * x[::-1]).astype("c8")}
    arrays |= {"large halves": np.full(2, 40000 if number < 2 else -40000, "f2"), "empty": np.zeros((0, 2))}
    arrays |= {"strided": (x / 4).T[::-1], "nan": np.array([np.nan if number == 1 else 1.0, -np.inf, number])}
    numbers = Pair(number + 0.5, Box([number, number == 0, 1j * number, np.float32(number), np.array(number)]))
    return dict(list(arrays.items())[:: 1 - 2 * (number % 2)]), numbers, None, "text"


def reduced(op, leaves):
    if leaves[0] is None or isinstance(leaves[0], str):
        return leaves[0]
    stack = np.array(leaves)
    is_half = stack.dtype.itemsize == 2 and stack.dtype.kind in "fV"
    wide = stack.astype(np.float32) if is_half else stack
    divides_as_numpy = op == "mean" and stack.dtype.kind == "c"  # np.mean would divide in complex128
    result = np.asarray(wide.sum(axis=0) / size() if divides_as_numpy else getattr(np, op)(wide, axis=0))
    keeps_dtype = is_half or (op == "sum" and stack.dtype.kind in "iu")
    with np.errstate(over="ignore"):
        result = result.astype(stack.dtype) if keeps_dtype else result
    return (
        result if type(leaves[0]) is np.ndarray else result[()] if isinstance(leaves[0], np.generic) else result.item()
    )


def everything(nested):
    return [all_reduce(nested, op) for op in ("sum", "mean", "max")], broadcast(nested, root=size() - 1)


def expected_of_assorted():
    def in_our_order(nested):
        return {key: nested[0][key] for key in assorted(rank())[0]}, *nested[1:]

    trees = [*map(in_our_order, everyones(assorted))]

    def combined(op):
        remaining = iter([reduced(op, leaves) for leaves in zip(*map(tree.leaves, trees))])
        return tree.map_leaves(lambda _: next(remaining), trees[0])

    return [*map(combined, ("sum", "mean", "max"))], trees[-1]


@check
def trees_of_every_dtype():
    given = assorted(rank())
    assert_same(everything(given), expected_of_assorted())
    with interpreting():
        compiled = strict(everything)
        for _ in range(2):
            assert_same(compiled(given), expected_of_assorted())
    assert_same(given, assorted(rank()), exact=True)


@check
def both_devices_and_numpy_agree():
    def function(x, z, h):
        x, z, h = all_reduce((x * 2, z, h), "mean")
        return x + 1, z, h, broadcast(x[0] + rank(), 1), all_reduce(x.sum() > rank() * 1e9, "max"), all_reduce({})

    careful_emulator()
    given = ramp(rank()), ramp(rank()) * (1 + 2j), ramp(rank()).astype("f2")
    expected = function(*given)
    assert_same(expected[0], total() * 2 / size() + 1)
    # Ranks need not run a function in the same way.
    ways = [strict(function, "cpu"), strict(function, "cuda"), function]
    for turn in range(3):
        assert_same(ways[(rank() + turn) % 3](*given), expected)
    on_gpu = all_reduce(tracejit.to_device(given[0], "cuda"))
    assert hasattr(on_gpu, "__cuda_array_interface__")
    assert_same(np.asarray(on_gpu), total())


def network_loss(parameters, x, labels, average):
    h = nn.conv(x, parameters["filters"], padding=1)
    # Batch norm over the examples of all ranks, whose gradient has collectives of its own.
    h = h - average(h.mean(axis=(0, 2, 3), keepdims=True))
    h = h / np.sqrt(average(np.square(h).mean(axis=(0, 2, 3), keepdims=True)) + 1e-5)
    return nn.softmax_cross_entropy(nn.leaky_relu(h, 0.1).mean(axis=(2, 3)) @ parameters["output"], labels).mean()


def trained(part, average, seed):
    parameters = {"filters": normal(4, 2, 3, 3, seed=seed), "output": normal(4, 3, seed=seed)}
    parameters = broadcast(parameters)
    state = optim.sgd_state(parameters)

    @strict
    def step(x, labels, rate):
        loss, gradients = average(tracejit.value_and_grad(network_loss)(parameters, x, labels, average))
        optim.sgd(parameters, gradients, state, rate=rate, momentum=0.9)
        return loss

    batches = [(normal(6, 2, 5, 5, seed=turn)[part], np.roll(np.arange(6) % 3, turn)[part].copy()) for turn in range(5)]
    losses = [step(x.copy(), labels, 0.1 / (turn + 1)) for turn, (x, labels) in enumerate(batches)]
    assert step.cache_info().misses == 1
    return parameters, losses, step.explain(batches[0][0].copy(), batches[0][1], 0.1)


@check
def training_matches_one_process():
    *ours, report = trained(slice(rank(), None, size()), lambda x: all_reduce(x, "mean"), seed=rank())
    with interpreting():
        *whole, _ = trained(slice(None), lambda x: x, seed=0)
    assert_same(ours, whole, looseness=100)
    assert_same(broadcast(ours), ours, exact=True)
    assert [step.operation for step in report.library_steps] == ["all_reduce"] * 5


@check
def many_leaves_share_few_buckets():
    def function(arrays):
        return [x + 1 for x in all_reduce([x * 2 for x in arrays])]

    arrays, expected = [ramp(rank(), 8) + n for n in range(30)], [2 * (total(8) + n * size()) + 1 for n in range(30)]
    with sends(1):
        assert_same(strict(function)(arrays), expected)
    mixed = [x.astype(("f2", "f4", "f8")[n % 3]) for n, x in enumerate(arrays)]
    with interpreting(), sends(2):
        assert_same(
            (strict(function) if rank() else function)(mixed), [y.astype(x.dtype) for x, y in zip(mixed, expected)]
        )
    with mock.patch.object(transfers, "_MOST_SENT", 24), mock.patch.object(transfers, "_MOST_GATHERED", 48):
        assert_same(everything(arrays[0]), ([total(8), total(8) / size(), ramp(size() - 1, 8)], ramp(size() - 1, 8)))


@interpreted_check
def unused_equal_and_constant_collectives_all_happen():
    def function(x):
        first = all_reduce(x)
        second = all_reduce(x if rank() == 0 else 10 * x)
        third = all_reduce(np.ones(3) if rank() == 0 else x)
        return (third, second, first) if rank() else None

    compiled = strict(function)
    for _ in range(2):
        expected = function(ramp(rank()))
        with sends(3):
            assert_same(compiled(ramp(rank())), expected)


def branching(x, before, after):
    x = x * 2 if before[0] > 0 else x * 3
    first = all_reduce(x)
    if first.sum() * after[0] > 0:
        first = first + rank()
    return all_reduce(first), np.sort(first)[::-1]


@check
def one_rank_alone_changes_path():
    compiled = strict(branching)
    for before, after in [(1, 1), (1, 1), (-1, 1), (1, -1), (-1, -1), (1, 1), (-1, 1)]:
        given = ramp(rank()), *[np.array([sign if rank() == 1 else 1.0], float) for sign in (before, after)]
        expected = branching(*given)
        with sends(2):
            assert_same(compiled(*given), expected)
    assert compiled.cache_info().misses == (4 if rank() == 1 else 1)


@interpreted_check
def one_rank_alone_stops_between_stages():
    def function(x, limit):
        total = all_reduce(x)
        return all_reduce(np.sort(total[x > limit]).sum() + np.unique(np.maximum(x, limit)).size)

    compiled = strict(function)
    for limit in (0.5, 2.5, 4.5, 8.5, 12.5, 2.5):
        given = ramp(rank(), 5), np.array(limit if rank() == 1 else 0.0)
        expected = function(*given)
        with sends(2):
            assert_same(compiled(*given), expected)


@interpreted_check
def one_rank_alone_retraces():
    compiled = strict(lambda x: all_reduce(x.sum()))
    for length in (3, 4, 3):
        with sends(1):
            assert compiled(np.ones(length if rank() else 3)) == 3 + length * (size() - 1)


@interpreted_check
def a_loop_ends_on_a_reduced_value():
    def function(x):
        turns = 0
        while all_reduce(np.abs(x).max(), "max") > 1:
            x, turns = x / 2, turns + 1
        return x, turns

    compiled = strict(function)
    for scale in (1.0, 4.0, 0.5, 4.0):
        expected = function(ramp(rank()) * scale)
        with sends(expected[1] + 1):
            assert_same(compiled(ramp(rank()) * scale), expected)


@interpreted_check
def one_rank_alone_catches_a_bad_index():
    def pick(x, index):
        try:
            return x[index]
        except IndexError:
            return np.full(1, -1.0)

    def function(x, early, late):
        first = all_reduce(pick(x, early))
        return first, all_reduce(pick(x, late) + first)

    for sequence in ([(0, 0), (9, 0), (0, 9)], [(9, 9)], [(0, 9)]):
        compiled = strict(function)
        for indices in sequence:
            given = ramp(rank()), *[np.array([index if rank() == 1 else 1]) for index in indices]
            expected = function(*given)
            with sends(2):
                assert_same(compiled(*given), expected)


@interpreted_check
def a_call_that_raises_has_made_the_collectives_before_the_error():
    def function(x, mistake):
        y = all_reduce(x)
        if mistake == "raise":
            raise KeyError("on purpose")
        return y + np.ones(2) if mistake == "shape" else y[np.argmax(x) + (9 if mistake == "index" else 0)]

    for mistake, error in [("raise", KeyError), ("shape", ValueError), ("index", IndexError)] * 2:
        with sends(1), pytest.raises(error) if rank() == 1 else nullcontext():
            assert strict(function)(ramp(rank()), mistake if rank() == 1 else "") == total()[2]
    gradient = tracejit.grad(function)
    with sends(1), pytest.raises(KeyError):
        gradient(ramp(rank()), "raise")


@interpreted_check
def one_rank_alone_falls_back_or_splits():
    inner = strict(lambda x: all_reduce(x + 1))

    def function(x, flag, splits):
        first = inner(all_reduce(x))
        if first.sum() * flag[0] > 0:
            first = first + len(first.tobytes() if splits else os.environ["PMI_SIZE"])
        return all_reduce(first)

    for splits, signs in itertools.product((False, True), ([1, 1], [-1, 1, -1, 1, 1, 1, 1, -1])):
        compiled = tracejit.compile(function)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for sign in signs:
                given = ramp(rank()), np.array([sign if rank() == 1 else -1]), splits
                expected = function(*given)
                with sends(3):
                    assert_same(compiled(*given), expected)
        assert [warning.category for warning in caught] == [tracejit.FallbackWarning] * (rank() == 1 and not splits)


@interpreted_check
def a_run_that_goes_astray_sends_nothing():
    def reading(x):
        scale = 1 if all_reduce(x).sum() > 0 else 0
        with suppress(Exception):  # which hides the refusal, in a trace and in a rehearsal
            scale = int(os.environ["PMI_SIZE"])
        return all_reduce(scale * x)

    def identifying(x):
        is_positive = x.sum().item() > 0
        y = all_reduce(x if is_true(is_positive) else -x)
        return y if y.sum() > 0 else None

    with sends(2), pytest.warns(tracejit.FallbackWarning):
        assert_same(tracejit.compile(reading)(ramp(rank())), size() * total())
    with sends(1):
        assert_same(strict(identifying)(ramp(rank())), total())


def is_true(x):
    return x is True


@interpreted_check
def a_refused_call_leaves_nothing_to_the_next():
    compiled = strict(lambda x: os.environ["PMI_SIZE"] if all_reduce(x.sum()) > 0 else x)
    with sends(1), pytest.raises(tracejit.TraceError):
        compiled(ramp(rank()))
    with sends(1):
        assert_same(compiled(-ramp(rank())), -ramp(rank()))


@interpreted_check
def draws_are_not_repeated_or_changed():
    def function(rng, flag):
        noise = all_reduce(rng.standard_normal(3))
        return noise if flag[0] * rng.random() > 0 else -noise

    compiled, ours, theirs = strict(function), *[np.random.default_rng(rank()) for _ in range(2)]
    for sign in (1, -1, 1):
        flag = np.array([sign if rank() else 1])
        assert_same(compiled(ours, flag), function(theirs, flag))


@check
def looking_at_a_function_sends_nothing():
    compiled, given = strict(branching), (ramp(rank()), np.ones(1), np.ones(1))
    with sends(0):
        if rank() == 0:
            assert [step.operation for step in compiled.explain(*given).library_steps].count("all_reduce") == 2
            compiled.profile(*given)
            tracejit.benchmark(compiled, *given)
    expected = branching(*given)
    with sends(2):
        assert_same(compiled(*given), expected)


@interpreted_check
def derivatives():
    """Each rank gets the gradient of the sum of all ranks' results."""
    x, weight, weights = ramp(rank()), rank() + 1.0, sum(range(1, size() + 1))

    def loss(x, combine):
        return weight * np.square(combine({"x": x, "n": np.arange(2)})["x"]).sum()

    assert_same(tracejit.grad(loss)(x, all_reduce), 2 * weights * total())
    assert_same(tracejit.grad(loss)(x, lambda x: all_reduce(x, "mean")), 2 * weights * total() / size() ** 2)
    assert_same(tracejit.grad(loss)(x, lambda x: broadcast(x, 1)), 2 * weights * ramp(1) * (rank() == 1))
    second = tracejit.grad(lambda x: tracejit.grad(loss)(x, all_reduce).sum())(x)
    assert_same(second, np.full(3, 2.0 * weights * size()))
    result, pullback = tracejit.vjp(all_reduce, x)
    with sends(2):
        assert_same([result, *pullback(x), *pullback(2 * x)], [total(), total(), 2 * total()])
    with pytest.raises(tracejit.TraceError, match="no derivative"):
        tracejit.grad(loss)(x, lambda x: all_reduce(x, "max"))

    def clipped(x):
        gradient = tracejit.grad(loss)(x, all_reduce)
        return gradient / 2 if gradient.max() > 1 else gradient

    with sends(3):  # two buckets, and the gradient of one
        assert_same(strict(clipped)(x), weights * total())


@interpreted_check
def transforms():
    x, rows = ramp(rank()), np.outer([1, 10], ramp(rank()))
    assert_same(tracejit.jvp(lambda x: all_reduce(x * x), (x,), (np.ones(3),))[1], 2 * total())
    assert_same(tracejit.jacobian(lambda x: all_reduce(x * x))(x), np.diag(2.0 * size() * x))
    assert_same(tracejit.hessian(lambda x: np.square(all_reduce(x)).sum())(x), 2.0 * size() ** 2 * np.eye(3))
    assert_same(strict(tracejit.vmap(all_reduce))(rows), np.outer([1, 10], total()))
    pulled = strict(lambda rows: tracejit.vmap(tracejit.vjp(all_reduce, x)[1])(rows)[0] * 2)
    assert_same(pulled(rows), np.outer([2, 20], total()))

    shared = tracejit.custom_vjp(lambda x: x)
    shared.defvjp(lambda x: (x, None), lambda _, cotangent: (all_reduce(cotangent),))
    with sends(0), pytest.raises(tracejit.TraceError, match="a collective cannot be compiled inside"):
        tracejit.grad(lambda x: shared(x).sum())(x)
    joined = tracejit.custom_vjp(lambda x: all_reduce(x))
    joined.defvjp(lambda x: (all_reduce(x), None), lambda _, cotangent: (cotangent,))
    with sends(1):
        assert_same(tracejit.grad(lambda x: np.square(joined(x)).sum())(x), 2 * total())
    with sends(1):
        assert_same(strict(lambda x: joined(x))(x), total())


@interpreted_check
def control_flow():
    x, rows = ramp(rank()), np.outer([1, 10], ramp(rank()))

    def looping(x, rows, flag):
        def turn(carry, row):
            all_reduce(row)  # unused
            return carry + all_reduce(row * x), None

        y = tracejit.scan(turn, np.zeros(3), rows)[0]
        y = tracejit.while_loop(lambda y: all_reduce(y.max(), "max") > 100, lambda y: y / 2, y)
        return tracejit.cond(flag[0] > 0, all_reduce, lambda y: -y, y).sum()

    compiled = strict(looping)
    for flag in (np.ones(1), -np.ones(1)):
        y, halvings = 11 * sum(ramp(number) ** 2 for number in range(size())), 0
        while y.max() > 100:
            y, halvings = y / 2, halvings + 1
        with sends(4 + halvings + 1 + (flag[0] > 0)):
            assert_same(compiled(x, rows, flag), y.sum() * (size() if flag[0] > 0 else -1))
    assert_same(tracejit.grad(looping)(x, rows, flag), -size() * 11 * x / 2**halvings)


@check
def a_long_loop_with_the_state_on_either_device():
    def function(x, count, flag):
        for _ in range(broadcast(count)):
            x[1:] = all_reduce(x[:-1], "mean") + rank()
        return -all_reduce(x) if flag[0] > 0 else x * 1

    careful_emulator()
    compiled, device = strict(function), "cuda" if rank() else "cpu"
    for flag in (1, 0):
        ours, theirs = tracejit.to_device(ramp(rank(), 20), device), ramp(rank(), 20)
        expected = function(theirs, 14 + rank(), np.array([flag]))
        with sends(1 + 14 + flag):
            result = compiled(ours, 14 + rank(), np.array([flag]))
        assert_same(tracejit.to_device((result, ours), "cpu"), (expected, theirs))


@check
def a_native_loop_between_collectives():
    def function(rows):
        scaled = tracejit.scan(lambda carry, row: (carry / 2 + row, carry), np.zeros(3), all_reduce(rows))[0]
        return all_reduce(scaled.sum())

    rows = np.outer(np.arange(50.0), ramp(rank()))
    expected = size() * total().sum() * (np.arange(50.0) * 0.5 ** np.arange(49, -1, -1)).sum()
    with sends(4):
        value, gradient = tracejit.value_and_grad(function)(rows)
    assert_same((value, gradient), (expected, size() ** 2 * np.outer(0.5 ** np.arange(49, -1, -1), np.ones(3))))


@interpreted_check
def one_rank_alone_finds_a_nan():
    def function(x):
        return all_reduce(x), np.sqrt(x - rank() * 100)

    with sends(1), pytest.raises(FloatingPointError, match="sqrt") if rank() else nullcontext():
        tracejit.compile(function, strict=True, debug_nans=True)(ramp(rank()))


@interpreted_check
def ranks_that_disagree_all_get_an_error():
    odd = rank() == 1
    cases = [
        (lambda: all_reduce({"w": np.ones(3 + odd)}), r"tree\['w'\] of float64\[3\].*tree\['w'\] of float64\[4\]"),
        (lambda: all_reduce(np.ones((2, 3) if odd else (3, 2))), r"\[3, 2\].*\[2, 3\]"),
        (lambda: all_reduce(np.ones(3, "i8" if odd else "f8")), "float64.*int64"),
        (lambda: all_reduce({"b" if odd else "a": 1.0}), "'a'.*'b'"),
        (lambda: all_reduce([1.0] * odd), "no such entry"),
        (lambda: broadcast(None if odd else np.ones(2)), "None"),
        (lambda: all_reduce(1.0, "mean" if odd else "sum"), "'sum'.*'mean'"),
        (lambda: broadcast(1.0, root=int(odd)), "root=0.*root=1"),
        (lambda: broadcast(1.0) if odd else all_reduce(1.0), "all_reduce.*broadcast"),
    ]
    for function, message in cases:
        for way in (function, strict(function)):
            with sends(1), pytest.raises(ValueError, match=f"on_each_rank.py.*disagree.*{message}"):
                way()
    with sends(3), pytest.raises(ValueError, match="different collectives"):
        tracejit.grad(lambda x: [all_reduce(x), all_reduce(2 * x)][odd].sum())(np.ones(3))


@check
def a_disagreement_after_a_write_is_raised_once():
    def function(x, state):
        state += 1
        return all_reduce(state * x[0]), all_reduce(x) if all_reduce(x.sum()) > 0 else None

    writing, compiled = strict(lambda x, state: function(x, state)[0]), tracejit.compile(function)
    with sends(1), pytest.raises(ValueError, match="disagree"):
        writing(np.ones(2), np.ones(2 + rank()))
    with sends(1), pytest.raises(ValueError, match="disagree"):
        compiled(np.ones(2), np.ones(2 + rank()))


@interpreted_check
def children_are_no_ranks():
    compiled = strict(lambda x: all_reduce(x) + size())
    assert_same(compiled(ramp(rank())), total() + size())
    if (child := os.fork()) == 0:
        sys.exit(int((rank(), size()) != (0, 1) or compiled(np.ones(3)).tolist() != [2, 2, 2]))
    assert os.waitpid(child, 0)[1] == 0
    code = "import sys; from tracejit.distributed import *; print(rank(), size(), 'mpi4py' in sys.modules); sys.exit(4)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, close_fds=False)
    assert (result.returncode, result.stdout) == (4, "0 1 False\n")


@check
def the_program_may_use_mpi_itself():
    from mpi4py import MPI

    request = MPI.COMM_WORLD.irecv()
    assert all_reduce(1) == size() == MPI.COMM_WORLD.size
    MPI.COMM_WORLD.send("hello", (rank() + 1) % size())
    assert request.wait() == "hello"
    with pytest.raises(SystemExit):  # which is caught, so it must not end the job with a failure
        sys.exit(3)


if __name__ == "__main__":
    ledger.clock = lambda: 0.0  # as in conftest.py, so that no rank stops compiling because the machine is busy
    for name in sys.argv[1:]:
        with verifying():
            CHECKS[name]()
        print(f"{name} passed on {rank()}\n", end="", flush=True)
