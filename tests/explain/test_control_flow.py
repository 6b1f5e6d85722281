"""The body of a loop or a branch is shown once, nested, with how often it runs."""

import re

import numpy as np
import pytest

import tracejit
from tests.explain.reading import flat, parse
from tests.support import normal, strict

F4 = np.float32


def track(state, matrix, readings):
    def advance(state, reading):
        guess = np.tanh(matrix @ state) + reading
        guess = tracejit.while_loop(lambda v: np.abs(v).max() > 1, lambda v: v / 2, guess)
        state = np.linalg.solve(matrix, guess)
        return state, state.sum()

    state, sums = tracejit.scan(advance, np.exp(state), readings)
    return state, tracejit.cond(sums.max() > 0, lambda v: np.fft.irfft(v, len(v)), np.square, sums)


def report_of(iterations, device=None):
    compiled = tracejit.compile(track, device=device, strict=True)
    return compiled.explain(normal(80, dtype=F4), np.eye(80, dtype=F4), normal(iterations, 80, dtype=F4))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_body_is_listed_once_inside_its_loop(device):
    report = report_of(10_000, device)
    assert len(report.kernels) == len(report_of(50, device).kernels)
    assert [step.operation for step in report.library_steps] == ["solve", "irfft"]
    for pattern in (
        r"^ +\d+\. loop +scan  \(10,000 iterations\)",
        r"^ +\| \d+\. loop +while_loop  \(while its test holds\)",
        r"^ +\| \| \d+\. \w+ +divide",
        r"^ +\| \d+\. library solve",
        r"^ +\d+\. branch +cond  \(if true\)\n(?: {8}.*\n)+ +\| \d+\. library irfft",
        r"^ +\d+\. branch +cond  \(if false\)",
    ):
        assert len(re.findall(pattern, str(report), re.MULTILINE)) == 1, pattern


def test_what_goes_into_round_and_out_of_a_loop_has_a_reason():
    text = flat(report_of(1000))
    assert "the body of `scan` has kernels of its own, which take its operands from memory" in text
    assert "the body of `scan` has kernels of its own, which leave its results in memory" in text
    assert "each iteration of `scan` starts from what the iteration before has left in memory" in text
    assert re.search(r"320(\.0)? kB `\w+` at \S+ into `solve`", text)  # 80 floats on each of 1,000 iterations


def test_a_loop_over_elements_is_one_routine():
    def smooth(x):
        return np.exp(tracejit.scan(lambda level, x: (np.sin(level) + x, level), x[0], x * 2)[1])

    report = strict(smooth, "cpu").explain(normal(100))
    assert (
        re.search(r"^ +\d+\. routine sin \+ add \+ scan ->", str(report), re.MULTILINE) and "routine" in report.html()
    )
    assert "`scan` is one kernel, which takes its operands from memory" in flat(report)
    assert "`scan` is one kernel, which leaves its results in memory" in flat(report)


def test_the_page_nests_cards_and_boxes():
    page = parse(report_of(10_000).html())
    scan, inner = page.all("div", "loop")
    assert "10,000 iterations" in scan.all("div", "heading")[0].text
    assert inner in scan.all("div", "card") and len(inner.all("pre")) == 1
    (picture,) = page.all("svg")
    frames = [g for g in picture.all("g") if "tj-loop" in getattr(g.children[0], "attributes", {}).get("class", "")]
    assert [[box.attributes["href"] for box in frame.all("a", "box")] for frame in frames] == [
        [f"#{card.attributes['id']}" for card in [loop, *loop.all("div", "card")]] for loop in (scan, inner)
    ]


def test_a_stray_float64_is_followed_into_a_loop_and_charged_for_every_turn():
    def total(rows):
        def step(total, row):
            total = total + row
            return total, None

        start = np.zeros(100)
        return tracejit.scan(step, start, rows)[0]

    section = flat(strict(total).explain(normal(1000, 100, dtype=F4))).partition("Stray float64")[2]
    assert "total = total + row" in section and "`zeros` at" in section
    assert "moves 1.6 MB" in section  # the total is read and written 1,000 times
