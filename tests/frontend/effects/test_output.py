"""Printing, logging and warnings are replayed after each call, with that call's values."""

import logging
import sys
import time
import warnings

import numpy as np
import pytest

import tracejit
from tests.support import assert_same, interpreting, strict

LOGGER = logging.getLogger("tracejit.tests")


def described(x):
    return f"<{x[0]:.2f}>"


class Point:
    def __init__(self, x):
        self.x = x

    def __repr__(self):
        return f"Point({self.x!r})"


def report(count, text):
    print("report:", text, len(count))


def talkative(x, step):
    print("before", x, x[0], [x[1], step], Point(x), sep=" | ")
    x += 1
    message = f"step {step:3d}: {x.sum():8.3f} {x!r} {x.argmax()}"
    message += " and " + str(x[1])
    print(message, "%5.1f of %d" % (x[0], step), "{:.1e}".format(x[1]), described(x), end="!\n")  # noqa: UP031, UP032
    print(f"{max(x[0], 0)}" if len(x) else "", (f"{x[1]}", 1), file=sys.stderr, flush=True)
    sys.stdout.write(f"{float(x[0])}\n")
    report(x, ", ".join(f"{v:.1f}" for v in x) + "; ".join([f"{x[0]:.2f}", "end"]))
    return x * 2, f"{x[0]:+.1f}"


def test_text_has_each_calls_values(capsys, device):
    compiled = strict(talkative, device)
    for step, start in enumerate(([1.0, 2.5], [-4.0, -7.0], [0.25, 9.0], [3.0, 1.0])):
        expected = talkative(np.array(start), step), capsys.readouterr()
        assert_same((compiled(np.array(start), step), capsys.readouterr()), expected)
    assert compiled.cache_info().misses == 2


def test_a_failed_guard_prints_nothing(capsys):
    def function(x):
        print("start", x[0])
        if x[0] > 0:
            print("positive")

    compiled = strict(function)
    with interpreting():
        for value in (1.0, -1.0, 2.0):
            compiled(np.array([value]))
    assert capsys.readouterr().out == "start 1.0\npositive\nstart -1.0\nstart 2.0\npositive\n"


def read_later(x):
    text = f"{x[0]:.1f}"
    print(text)
    return len(text)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: len(f"{x[0]}"),
        lambda x: float(str(x[0])),
        lambda x: f"{x[0]!s:>30}",
        lambda x: f"{str(x[0]):>30}",  # noqa: RUF010
        lambda x: "{!r:.4}".format(x[0]),  # noqa: UP032
        lambda x: ("%.1f" % x[0]).split("."),  # noqa: UP031
        lambda x: described(x).upper(),
        lambda x: repr([x[0]])[:9],
        lambda x: (len if len(x) else print)(f"{x[0]}"),
        lambda x: "-".join(str(x[0])),
        lambda x: report(f"{x[0]}", 0),
        lambda x: len([*"ab", f"{x[0]}"][-1]),
        lambda x: len(max([f"{v}" for v in x])),
        read_later,
    ],
)
def test_text_that_is_read_is_the_real_text(function):
    with interpreting():
        assert strict(function)(np.array([1.25])) == function(np.array([1.25]))


class Counting:
    def __add__(self, text):
        return len(text)

    __radd__ = __add__


class Labelled:
    def __init__(self, x):
        self.x = x

    @property
    def label(self):
        return f"{self.x}"


def extending(x):
    letters = alias = []
    letters += f"{x[0]}"
    print(len(alias))


def rebinding(x):
    use, text = print, f"{x[0]}"
    use = len
    print(use(text))


def prefixing_in_turn(x):
    prefix = "first "
    text = f"{x[0]}"
    for _ in range(2):
        print(prefix + text)
        prefix = Counting()


def through_locals(x):
    text = f"{x[0]}"
    print("{text:>9}".format(**locals()))


def in_a_handler(x):
    try:
        text = f"{x[0]}"
        raise KeyError
    except KeyError:
        print(len(text))


def with_prefix(prefix, text):
    print(prefix + text)


@pytest.mark.parametrize(
    "function",
    [
        extending,
        rebinding,
        prefixing_in_turn,
        through_locals,
        in_a_handler,
        lambda x: print(f"{x[0]}" + Counting()),
        lambda x: print((Counting() if len(x) else "") + f"{x[0]}"),
        lambda x: print(f"{x[0]}" + (len(x) and Counting() or "")),  # noqa: RUF021
        lambda x: with_prefix(Counting(), f"{x[0]}"),
        lambda x: print(" ".join(map(str.upper, (f"{v}" for v in x)))),
        lambda x: print([len([*"ab", f"{v}"][-1]) for v in x]),
        lambda x: print([f"{[f'{x[0]}']}"]),
        lambda x: print("{0.label[0]}".format(Labelled(x[0]))),  # noqa: UP030, UP032
        lambda x: print("{:{}}".format(0.5, x[0])),
        lambda x: print(sys.stdout.write(f"{x[0]}")),
    ],
)
def test_no_placeholder_is_ever_seen(function, capsys):
    expected = function(np.array([1.25])), capsys.readouterr()
    with interpreting(), warnings.catch_warnings(action="ignore"):  # a function that uses `locals` falls back
        assert (tracejit.compile(function)(np.array([1.25])), capsys.readouterr()) == expected


PREFIX = "> "


def test_text_may_be_joined_to_any_string(capsys):
    def function(x, names, width):
        form = "%.1f%%"
        for name in names:
            line = f"{x[0]:.1f}"
            line += " " + name.upper() + ("!" if width else "")
            print(PREFIX + name + line + "-" * width + described(x) + form % x[1])
            with_prefix(name, line)
        parts = [f"{x[0]}", f"{x[1]}"]
        print(", ".join(parts), type("%d") is str, np.arange(2) / 3)  # noqa: UP003
        try:
            print(f"{x[0]:d}")
        except ValueError as error:
            print(error)

    compiled = strict(function)
    for digits in 2, 4:
        with interpreting(), np.printoptions(precision=digits):
            expected = function(x := np.array([1.25, digits]), ("a", "b"), 3), capsys.readouterr()
            assert (compiled(x, ("a", "b"), 3), capsys.readouterr()) == expected
    assert compiled.cache_info().misses == 1


def test_an_errors_message_has_real_values():
    def function(x):
        if x[0] < 0:
            raise ValueError(f"negative: {x[0]:.1f}")
        return x.sum()

    for compiled in (strict(function), tracejit.grad(function)):
        with interpreting(), pytest.raises(ValueError, match=r"^negative: -2\.0$"):
            compiled(np.array([-2.0]))


def test_logging_and_warnings(caplog):
    def function(x):
        LOGGER.info("sum %.1f of %s", x.sum(), x)
        logging.getLogger("tracejit.tests").debug("unseen")
        x += 1
        logging.warning(f"first {x[0]}")
        if x[0] > 2:
            warnings.warn(f"large: {x[0]}", RuntimeWarning, stacklevel=1)

    def records(function):
        caplog.clear()
        with caplog.at_level(logging.INFO), interpreting(), warnings.catch_warnings(record=True) as caught:
            for value in (0.0, 1.0, 5.0):
                function(np.array([value]))
        logged = [(record.name, record.levelno, record.lineno, record.message) for record in caplog.records]
        return logged, [(warning.category, warning.lineno, str(warning.message)) for warning in caught]

    assert records(strict(function)) == records(function)


def test_text_may_be_appended_to_a_log():
    compiled, log = strict(lambda x, log: log.append(f"{x[0]:.1f}")), []
    with interpreting():
        for value in (1.0, 2.0, 3.0):
            compiled(np.array([value]), log)
        assert (log, compiled.cache_info().misses) == (["1.0", "2.0", "3.0"], 1)
        read_back = strict(lambda x, log: log.append(f"{x[0]:.1f}") or len(log[-1]))
        nested = strict(lambda x, log: log.append((0, f"{x[0]:.1f}")) or len(log[-1][1]))
        lengths = read_back(np.ones(1), log), nested(np.full(1, 10.0), log)
    assert lengths == (3, 4)


def test_clocks_are_read_around_the_program():
    def function(x):
        start = time.perf_counter()
        y = x * 2
        return y, start, (time.perf_counter() - start) * 1.0

    def partly_timed(x):
        x = x + 1
        return function(x)

    compiled = strict(function)
    with interpreting():
        for _ in range(2):
            before, (_, start, elapsed), after = time.perf_counter(), compiled(np.ones(2)), time.perf_counter()
            assert before <= start
            assert 0 <= elapsed <= after - before
        with pytest.raises(tracejit.TraceError, match="cannot be timed"):
            strict(partly_timed)(np.ones(2))


def test_a_progress_bar_is_drawn_afterwards(capsys):
    tqdm = pytest.importorskip("tqdm")

    def function(x):
        for _ in (bar := tqdm.tqdm(range(3), desc="halving")):
            x = x / 2
            bar.set_postfix(first=x[0])
        for _ in tqdm.trange(2, disable=True):
            x = x + 1
        return x

    compiled = strict(function)
    for value in (8.0, 16.0):
        with interpreting():
            assert_same(compiled(np.array([value])), np.array([value / 8 + 2]))
        last = capsys.readouterr().err.split("\r")[-1]
        assert "3/3" in last
        assert f"first={value / 8:.0f}" in last
