"""Ctrl-C, in programs that would otherwise run for hours."""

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

stop, double = np.zeros(1), tracejit.compile(lambda x: x * 2, strict=True)

def release(*_):
    stop[:] = double(np.ones(1))

@tracejit.compile(strict=True)
def waiting(stop):
    return tracejit.while_loop(lambda n: stop[n & 0] == 0, lambda n: n + 1, np.int64(0))

waiting(np.ones(1))
signal.signal(signal.SIGALRM, release)
signal.setitimer(signal.ITIMER_REAL, 0.05)
print(waiting(stop) > 0, stop[0])
"""
    assert run_python(code).stdout.split() == ["True", "2.0"]
