"""Ctrl-C in a call that the host runs in several steps."""

import math
import signal

import numpy as np
import pytest

from tests.support import strict, without_routines
from tracejit import to_device, while_loop
from tracejit.codegen import polling
from tracejit.runtime.cuda import interrupts, program, words
from tracejit.runtime.cuda.driver import gpu


@pytest.fixture(autouse=True)
def default_handler():
    """A shell starts its background jobs with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def interrupting(monkeypatch, name):
    """Return a list of signals, of which one is raised after each call that the program makes of a function."""
    function, presses = getattr(program, name), []

    def interrupted(*args):
        result = function(*args)
        if presses:
            signal.raise_signal(presses.pop())
        return result

    monkeypatch.setattr(program, name, interrupted)
    return presses


def around_a_library_step(first, second):
    first += 1
    second += np.median(first)


@pytest.mark.parametrize(("where", "during"), [("cuda", "library_step"), ("cpu", "_write_back")])
def test_a_short_call_writes_all_of_its_arguments(cuda, monkeypatch, where, during):
    monkeypatch.setattr(interrupts, "UNBROKEN_SECONDS", math.inf)
    presses, handler = interrupting(monkeypatch, during), signal.getsignal(signal.SIGINT)
    compiled, args = strict(around_a_library_step, cuda), to_device((np.zeros(3), np.zeros(3)), where)
    compiled(*args)
    presses.append(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        compiled(*args)
    assert np.array(to_device(args, "cpu")).tolist() == [[2] * 3, [3] * 3]
    assert signal.getsignal(signal.SIGINT) is handler


@without_routines()
def test_an_early_interruption_ends_an_endless_call(cuda, monkeypatch):
    def halve(x):
        x[...] = while_loop(lambda v: v[0] > 1, lambda v: v / 2, x)

    monkeypatch.setattr(interrupts, "UNBROKEN_SECONDS", 0.05)
    monkeypatch.setattr(program, "_SLICE_SECONDS", 1e-5)
    presses, compiled = interrupting(monkeypatch, "download"), strict(halve)
    compiled(to_device(np.ones(3), cuda))
    presses.append(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        compiled(to_device(np.full(3, np.inf), cuda))


def endless(x):
    v = x[0]
    while v > 1:
        v = v / 2
    return v


def test_a_routine_ends_when_the_host_asks(cuda, monkeypatch):
    monkeypatch.setattr(polling, "POLLED_WORK", 100)
    compiled = strict(endless)
    assert float(compiled(to_device(np.full(3, 1e9), cuda))) == endless(np.full(3, 1e9))
    monkeypatch.setattr(words.stop_word().word, "value", 1)
    assert compiled(to_device(np.full(3, np.inf), cuda)).shape == ()  # it has ended, with no result


def test_an_interruption_asks_a_routine_to_end(cuda, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    compiled, x, seen = strict(endless), to_device(np.full(3, 9.0), cuda), []
    compiled(x)
    call = gpu().call
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(gpu(), "is_done", interrupt)
        patch.setattr(gpu(), "call", lambda *args: seen.append((args[0], words.stop_word().word.value)) or call(*args))
        compiled(x)
    assert ("cuStreamSynchronize", 1) in seen and float(compiled(x)) == 9 / 16
