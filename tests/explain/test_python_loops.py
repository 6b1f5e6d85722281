"""A report says which Python loops are rolled, and why each other long one is not."""

import contextlib
import linecache
from unittest import mock

import numpy as np
import pytest

import tracejit
from tests.explain.reading import flat, parse
from tests.support import normal, strict
from tracejit.frontend.core import trace

X = normal(14)


def at(function, offset):
    return f"test_python_loops.py:{function.__code__.co_firstlineno + offset}"


def outcomes(function):
    return [(str(line), outcome) for line, outcome in strict(function).explain(X.copy())._findings.loops]


def test_text_and_page_list_the_unrolled_loops_and_then_the_rolled():
    def mixed(x):
        for i in range(1, len(x)):
            x[i] += x[i - 1]
        for i in range(len(x)):
            x = np.concatenate([x, x[i : i + 1]])
        return x

    report = strict(mixed).explain(X.copy())
    rows = [
        [at(mixed, 3), "for i in range(len(x)):", "Unrolled: `x` is sometimes float64[16] and sometimes float64[17]."],
        [at(mixed, 1), "for i in range(1, len(x)):", "Rolled: its body is traced once."],
    ]
    assert f"Python loops {' '.join(rows[0] + rows[1])} Steps" in flat(report)
    for html in report.html(), report._repr_html_():
        (section,) = [x for x in parse(html).all() if x.attributes.get("id", "").endswith("python-loops")]
        cells = [[cell.text for cell in row.all("td")] for row in section.all("tbody")[0].all("tr")]
        assert cells == [[text.replace("`", "") for text in row] for row in rows]


def test_short_loops_are_not_listed():
    def short(x):
        for i in range(len(x)):
            x[i] += 1
        for _ in range(3):
            x *= 2
        count = 0
        while count < 3:
            count += 1

    assert outcomes(short) == [(at(short, 1), "Rolled: its body is traced once.")]
    assert "\nPython loops" not in str(strict(np.exp).explain(X))


def needs_a_value(x):
    for i in range(len(x)):
        x[i] += len(str(i))


def changes_an_object(x):
    seen = set()
    for i in range(len(x)):
        seen.add(len(seen))
        x[i] += len(seen)


def prints(x):
    for i in range(len(x)):
        print(x[i])


def changes_a_string(x):
    side = "left"
    for i in range(len(x)):
        x[i] += side == "left"
        side = "right" if side == "left" else "left"


def changes_a_function(x):
    f, g = np.sin, np.cos
    for _ in range(len(x)):
        x = f(x)
        f, g = g, f
    return x


def transposes(x):
    y = x[:, None] * x
    for _ in range(len(x)):
        y = y.T
    return y + 1


def rotates(x):
    a, b, c = x[:4], x[4:8], x[8:12]
    for _ in range(len(x)):
        a += b
        a, b, c = b, c, a


def catches(x):
    with contextlib.suppress(KeyError):
        for i in range(len(x)):
            x[i] += {}[0]


def over_a_list(x):
    for name in [*map(str, range(600))]:
        x = x * len(name) + 1
    return x


def over_a_call(x):
    for name in sorted(map(str, range(12))):
        for i in range(len(x)):
            x[i] += len(name)


def inspects(x):
    for i in range(len(x)):
        x[i] += "x" in locals()


def halves(x):
    for i in range(len(x)):
        yield x[i] / 2


def jumps_out(x):
    for i in range(len(x)):
        try:
            with np.errstate(over="ignore"):
                if i == 13:
                    break
                x[i] += 1
        except KeyError:
            pass


def asserts(x):
    for i in range(len(x)):
        assert x.ndim == 1  # which pytest rewrites
        x[i] += 1


NO_RANGE = "it goes over neither a `range(...)` nor a long array"
NO_SOURCE = "the source of its function is missing, or is not the code that was loaded"
REASONS = [
    (needs_a_value, 1, f"at {at(needs_a_value, 2)}, Python needs a value that varies inside a rolled loop"),
    (changes_an_object, 2, "a change to a Python object cannot be compiled inside a rolled loop"),
    (prints, 1, f"at {at(prints, 2)}, printing cannot be compiled inside a rolled loop"),
    (changes_a_string, 2, "`side` is sometimes 'left' and sometimes 'right'"),
    (changes_a_function, 2, "`f` is an object of type `ufunc`, and not always the same one"),
    (transposes, 2, "`y` holds arrays that are laid out differently in memory"),
    (rotates, 2, "it writes to an array that has several names, which change from one iteration to the next"),
    (catches, 2, "its body raises an exception when it is traced for all iterations at once"),
    (over_a_list, 1, NO_RANGE),
    (over_a_call, 1, NO_RANGE),
    (inspects, 1, "its function uses `locals`"),
    (jumps_out, 1, "its function jumps out of a `with` or `finally` in the statement at line"),
    (asserts, 1, NO_SOURCE),
]


@pytest.mark.parametrize(("function", "offset", "reason"), REASONS, ids=[row[0].__name__ for row in REASONS])
def test_the_reason_that_a_loop_is_unrolled(function, offset, reason):
    line, outcome = outcomes(function)[0]
    assert line == at(function, offset) and outcome.startswith(f"Unrolled: {reason}")


def test_a_generator_is_unrolled():
    assert outcomes(lambda x: sum(halves(x))) == [(at(halves, 1), "Unrolled: its function is a generator.")]


TEXT = "def f(x):\n    x = x + 1\n    {}\n        x = x / 2\n    return x\n"


@pytest.mark.parametrize("head", ["for _ in range(20):", "while x.max() > 0.5:"])
@pytest.mark.parametrize("source", ["", "x = 1\n" * 9, TEXT.replace("/ 2", "/ 3")], ids=["missing", "other", "edited"])
def test_a_function_without_its_source_is_unrolled(head, source, tmp_path):
    (path := tmp_path / "user.py").write_text(source.format(head))
    exec(compile(TEXT.format(head), str(path), "exec"), variables := {})
    assert outcomes(variables["f"]) == [("user.py:3", f"Unrolled: {NO_SOURCE}.")]
    linecache.cache.pop(str(path), None)


def test_the_refusal_of_a_long_program_says_why_its_loop_is_unrolled():
    with mock.patch.object(trace, "MOST_OPERATIONS", 20), pytest.raises(tracejit.TraceError) as caught:
        strict(inspects)(X.copy())
    assert f"The loop at {at(inspects, 1)} is unrolled: its function uses `locals`. " in str(caught.value)
