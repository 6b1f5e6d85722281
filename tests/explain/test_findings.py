"""What a report says of lines, fusion, memory and guards is true."""

import numpy as np
import pytest

import tracejit
from tests.explain.reading import flat
from tests.support import normal, strict, unrolling
from tracejit import nn
from tracejit.ir.expressions import Role
from tracejit.ir.plan import Launch

F4 = np.float32


def handovers(report):
    return [handover for item in report._findings.items for handover in item.incoming.values()]


def test_each_kernel_has_its_own_lines_with_their_text():
    def layer(x, w):
        h = x @ w
        h = np.tanh(h)
        return h @ w.T

    report = strict(layer).explain(normal(40, 30), normal(30, 20))
    first = layer.__code__.co_firstlineno
    assert [[(line.line - first, line.text) for line in kernel.lines] for kernel in report.kernels] == [
        [(1, "h = x @ w"), (2, "h = np.tanh(h)")],
        [(3, "return h @ w.T")],
    ]
    assert report.kernels[0].lines[0][::2] == (__file__, "layer")
    assert f"test_findings.py:{first + 2} h = np.tanh(h) 2. matmul" in flat(report)


def test_lines_that_share_a_kernels_code_each_get_their_own_launch():
    def twice(x):
        x = np.sort(x * x)
        x = np.sort(x * x)[::1]
        return np.sort(x * x)

    report = strict(twice).explain(normal(9))
    assert len({kernel.source for kernel in report.kernels}) == 1
    assert [kernel.lines for kernel in report.kernels] == [step.lines for step in report.library_steps]
    assert len({kernel.lines for kernel in report.kernels}) == 3


def test_the_parts_of_a_long_sum_share_out_its_operations():
    report = strict(lambda x: np.sqrt(np.exp(x).sum())).explain(normal(1 << 18))
    assert [kernel.operations for kernel in report.kernels] == [("exp", "sum"), ("sum", "sqrt")]


def costly(x):
    return np.exp(x) + np.sin(x)


def scattered(x, places):
    out = np.zeros(9)
    np.add.at(out, places, x)
    return out * 2


def looped(x):
    x = np.exp(x)
    for row in range(1, len(x)):
        x[row] += x[row - 1]
    return x


def swept(x):
    for _ in range(20):
        x[1:] *= 0.5
        x[:, 1:] += 1


def around_a_loop(x, y):
    doubled = costly(x)
    return looped(y) + doubled


def around_a_step(x, y):
    doubled = costly(x)
    return doubled + np.sort(y * 2)


def checked(w, x, places):
    w += x[places].sum(axis=0) * np.ones((5, 1))


SQUARE, IMAGE, FILTERS = normal(40, 40), normal(1, 8, 12, 12), normal(8, 8, 3, 3)
REASONS = {
    "a product of a product": (lambda x: x @ x @ x, [SQUARE], "`matmul` reads each element many times"),
    "a sum of a product": (lambda x: (x @ x).sum(1), [SQUARE], "in tiles, and `sum` may reduce across them"),
    "a product in parts": (lambda x: x.T @ x, [normal(40_000, 8)], "sums of `matmul` are computed in parts"),
    "a long sum": (np.sum, [normal(1 << 18)], "its parts are computed in parallel"),
    "a long sum, used": (lambda x: x / x.sum(), [normal(1 << 18)], "finished in a pass of its own"),
    "sums across each other": (lambda x: x.sum(0).max(), [SQUARE], "`max` reduces over other axes"),
    "a broadcast": (lambda x: costly(x[0]) * x, [SQUARE], "`multiply` uses each element many times"),
    "a third kernel": (lambda x: (y := x @ x) / y.sum(0), [SQUARE], "another kernel has to run between them (step 2)"),
    "two producers": (lambda x, y: x @ x + y @ y, [SQUARE, SQUARE + 1], "`add` can join only one kernel"),
    "a slice": (lambda x: np.exp((x @ x)[3:9]), [SQUARE], "`exp` reads a slice"),
    "indices": (lambda x, i: (x @ x)[i], [SQUARE, np.arange(5)], "`index` picks elements by index"),
    "windows": (lambda x, w: nn.max_pool(nn.conv(x, w), 3, stride=1), [IMAGE, FILTERS], "through windows"),
    "a running sum": (lambda x: np.cumsum(x @ x, 1), [SQUARE], "`cumsum` takes its elements one after another"),
    "a scatter": (scattered, [normal(5), np.arange(5)], "writes wherever its indices point"),
    "parts": (lambda x: np.concatenate([x @ x, x.T @ x]) @ x, [SQUARE], "written part by part"),
    "packing": (lambda x, w: x @ w.T, [normal(2000, 40), SQUARE], "copied into the order in which `matmul` reads"),
    "a step's operand": (lambda x: np.sort(x * 2), [SQUARE], "`sort` is a library call, which takes its operands"),
    "a step's result": (lambda x: np.sort(x) * 2, [SQUARE], "`sort` is a library call, which leaves its results"),
    "a step between": (around_a_step, [SQUARE, SQUARE + 1], "runs between them, and nothing is fused across a library"),
    "before a loop": (looped, [SQUARE], "is repeated, as in a loop"),
    "the next iteration": (looped, [SQUARE], "one iteration of a Python loop hands it to a later one"),
    "within an iteration": (swept, [SQUARE.copy()], "a Python loop is cut at each iteration, assignment and slice"),
    "a loop between": (around_a_loop, [SQUARE, SQUARE + 1], "nothing is fused across a Python loop"),
    "a check": (checked, [normal(5, 40), SQUARE, np.arange(7)], "known to pass the test of `index`"),
}


@pytest.mark.parametrize("name", REASONS)
@unrolling()
def test_the_reason_that_two_steps_did_not_fuse(name):
    function, args, reason = REASONS[name]
    assert reason in flat(strict(function).explain(*args))


def training_step(weights, x, labels):
    def loss(weights):
        first, scale, bias, second, out = weights
        h = nn.relu(nn.batch_norm_train(nn.conv(x, first, padding=1), scale, bias)[0])
        h = nn.max_pool(np.concatenate([h, nn.conv(h, second, padding=1) + h], axis=1), 2)
        return nn.softmax_cross_entropy(h.mean(axis=(2, 3)) @ out, labels).mean()

    for weight, gradient in zip(weights, tracejit.grad(loss)(weights)):
        weight -= 0.1 * gradient


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_every_value_that_goes_through_memory_has_a_reason(device, monkeypatch):
    plans, make_plan = [], tracejit.pipeline.make_plan
    monkeypatch.setattr(tracejit.pipeline, "make_plan", lambda *args: plans.append(make_plan(*args)) or plans[-1])
    weights = [normal(8, 3, 3, 3), normal(8), normal(8, seed=1), normal(8, 8, 3, 3), normal(16, 10)]
    compiled = tracejit.compile(training_step, device=device, strict=True)
    report = compiled.explain(weights, normal(32, 3, 16, 16), np.zeros(32, int))
    writers, expected = {}, set()
    for number, launch in enumerate(plans[0].launches, 1):
        assert isinstance(launch, Launch)
        buffers = {parameter: buffer for parameter, (buffer, _) in zip(launch.parameters, launch.arguments)}
        read = {buffers.get(access.buffer) for access in launch.kernel.reads}
        expected |= {(writers[buffer], number) for buffer in read if buffer in writers}
        writers |= {buffers[w.buffer]: number for w in launch.kernel.writes if w.buffer.role is not Role.LOCAL}
    found = {(each.producer.number, each.consumer.number): each for each in handovers(report)}
    assert len(expected) > 30 and expected <= found.keys()
    # This program has neither, so a reason that speaks of them would be a guess.
    assert not [each.reason for each in found.values() if "loop " in each.reason or "library" in each.reason]
    assert all(each.bytes > 0 and "{" not in each.reason for each in found.values())


def test_a_step_is_not_said_to_read_a_part_that_it_does_not():
    def halves(x):
        both = np.concatenate([x @ x, x.T @ x])
        return both, both[40:] @ x

    assert [(each.producer.number, each.consumer.number) for each in handovers(strict(halves).explain(SQUARE))] == [
        (2, 3)
    ]


def test_memory_is_counted_by_role():
    def chain(x, w):
        return np.tanh(np.tanh(np.tanh(x @ w) @ w) @ w) @ w[:, :16]

    report = strict(chain).explain(normal(1000, 64, dtype=F4), tracejit.freeze(normal(64, 64, dtype=F4)))
    memory, layer = report._findings.memory, 1000 * 64 * 4
    assert (memory.arguments, memory.results, memory.arena, memory.temporaries) == (
        layer,
        layer // 4,
        2 * layer,
        3 * layer,
    )
    assert memory.constants == (3 * 64 + 16) * 64 * 4
    assert memory.peak == memory.arena + memory.results + memory.constants
    assert "temporaries 512 kB in one arena, which is fullest at step 2" in flat(report)
    assert "largest 256 kB float32[1000,64] temporary, step 1, from `tanh`" in flat(report)


@unrolling()
def test_a_python_loop_is_shown_once_with_its_count():
    report = strict(looped).explain(normal(500, 8))
    assert len(report.kernels) == 500 and len(report._findings.items) <= 3
    assert sum(item.runs for item in report._findings.items) == 500
    assert f"({max(item.runs for item in report._findings.items)} times)" in str(report)


@unrolling()
def test_an_extent_that_changes_in_a_loop_is_not_given_a_number():
    def triangle(x):
        for row in range(2, len(x)):
            x[row, :row] *= 2

    assert "-> float64[n]" in strict(triangle).explain(SQUARE.copy()).kernels[-1].description


def iterate(x, tolerance, mode="halve"):
    while x.max() > 1:
        x = x / 2
    if tolerance > 0.5 and mode == "halve":
        return np.zeros(x.argmax())
    return x


@unrolling()
def test_guards_name_their_lines_and_outcomes():
    text = flat(strict(iterate).explain(np.array([1.0, 2.0, 7.0]), 0.75, mode="halve"))
    assert "while x.max() > 1: The program holds while the test is true (3 times) and the test is false." in text
    assert "return np.zeros(x.argmax()) The program holds while the value is 2." in text
    assert "if the shape, dtype or layout of `x` changes" in text
    assert "if the value of `mode` changes" in text
    assert f"a test on `tolerance` at test_findings.py:{iterate.__code__.co_firstlineno + 3} changes" in text


def test_the_cause_of_the_last_retrace_is_remembered():
    @strict
    def clamp(values):
        return values if values.sum() > 0 else -values

    clamp(np.ones(3))
    assert "last traced again" not in str(clamp.explain(np.ones(3)))
    clamp(np.ones(4))
    assert "last traced again because the shape, dtype or layout of values changes" in flat(clamp.explain(np.ones(4)))
    clamp(-np.ones(4))
    assert "because a branch went another way at test_findings.py" in flat(clamp.explain(np.ones(4)))
