"""Ctrl-C, in programs that would otherwise run for hours."""

import pytest

from tests.support import run_python

PROGRAMS = """
import signal, numpy as np, tracejit

def endless(x, limit):
    return tracejit.while_loop(lambda v: v[0] < limit, np.sin, x)

def with_a_library_step(x, limit):
    x += 0
    return tracejit.while_loop(lambda v: v[0] < limit, lambda v: np.sort(np.sin(v)), x)

def counted(x, limit):
    def long():
        return tracejit.scan(lambda v, _: (np.sin(v), None), x, length=10**15)[0]

    return tracejit.cond(x[0] < limit, long, lambda: x)

def interrupt(*_):
    signal.setitimer(signal.ITIMER_REAL, 0)
    raise KeyboardInterrupt

signal.signal(signal.SIGALRM, interrupt)
for program in endless, with_a_library_step, counted:
    compiled = tracejit.compile(program, strict=True)
    compiled(np.ones(3), -1.0)
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    try:
        compiled(np.ones(3), 5.0)
    except KeyboardInterrupt:
        print(compiled(np.ones(3), -1.0).sum())

# A plain loop is one long table. The handler waits until it is called from there.
def marching(x, progress):
    for _ in range(3000):
        x[1:] = np.sin(x[:-1])
        progress[0] += 1

progress = np.zeros(1)
signal.signal(signal.SIGALRM, lambda _, frame: "walk" in frame.f_code.co_names and interrupt())
signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
try:
    tracejit.compile(marching, strict=True)(np.ones(1 << 23), progress)
except KeyboardInterrupt:
    print(progress[0] < 3000)
"""


def test_a_signal_ends_a_long_program_and_leaves_it_usable():
    assert run_python(PROGRAMS, TRACEJIT_NUM_THREADS=2).stdout.split() == ["3.0", "3.0", "3.0", "True"]


def test_a_handler_that_returns_lets_the_program_go_on():
    code = """
import signal, numpy as np, tracejit

stop, double = np.zeros(2), tracejit.compile(lambda x: x * 2, strict=True)

def release(*_):
    stop[:] = double(np.ones(1))

@tracejit.compile(strict=True)
def waiting(stop):
    return tracejit.while_loop(lambda n: stop[n & 0] == 0, lambda n: n + 1, np.int64(0))

waiting(np.ones(2))
signal.signal(signal.SIGALRM, release)
signal.setitimer(signal.ITIMER_REAL, 0.05)
print(waiting(stop) > 0, stop[0])
"""
    assert run_python(code).stdout.split() == ["True", "2.0"]


KERNELS = """
import signal, sys, numpy as np, tracejit
from tracejit import nn

def huge(*shape):
    return np.broadcast_to(np.float32(1), shape)

v = np.linspace(0, 1, 1 << 20, dtype=np.float32)
calls = {
    "sum": (lambda a: np.sin(a[:, None, None] * a[:, None] + a[:1000]).sum(), v),
    "rows": (lambda a: np.sin(a[:64, None, None] * a[:, None] + a).max((1, 2)), v),
    "matmul": (np.matmul, huge(256, 1 << 34), huge(1 << 34, 256)),
    "tasks": (np.matmul, huge(6000, 1 << 26), huge(1 << 26, 6000)),
    "filters": (
        lambda x, w, g: tracejit.vjp(lambda w: nn.conv(x, w), w)[1](g),
        huge(1 << 26, 96, 34, 34), huge(96, 96, 3, 3), huge(1 << 26, 96, 32, 32),
    ),
}
square, matrix = tracejit.compile(lambda a: a @ a, strict=True), np.ones((300, 300))
square(matrix)

def handler(_, frame):
    # The first call that reaches it in the kernel returns, and the second raises.
    if "walk" in frame.f_code.co_names + frame.f_code.co_varnames and not busy:
        busy.append(True)
        seen.append((square(matrix) == 300).all())
        busy.clear()
        if len(seen) == 2:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

signal.signal(signal.SIGALRM, handler)
for name in sys.argv[1:]:
    (function, *arguments), seen, busy = calls[name.removeprefix("generic_")], [], []
    compiled = tracejit.compile(function, strict=True)
    if name.startswith("generic_"):
        compiled(v[:70])
    signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
    try:
        compiled(*arguments)
    except KeyboardInterrupt:
        print(name, all(seen) and (square(matrix) == 300).all())
"""


@pytest.mark.parametrize(
    ("threads", "names"), [(1, ["sum", "generic_rows", "matmul"]), (3, ["rows", "generic_sum", "tasks", "filters"])]
)
def test_a_signal_ends_one_long_kernel(threads, names):
    lines = run_python(KERNELS, *names, TRACEJIT_NUM_THREADS=threads).stdout.splitlines()
    assert lines == [f"{name} True" for name in names]
