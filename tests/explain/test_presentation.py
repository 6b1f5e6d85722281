"""A report in a terminal, in a notebook and as a page. The HTML is parsed, so no browser is needed."""

import itertools
import pickle
import random
import re
import runpy

import numpy as np
import pytest

import tracejit
from tests.explain.reading import flat, parse
from tests.support import normal, strict
from tracejit import nn
from tracejit.explain.layers import lay_out


def residual(x, weights):
    for first, second in weights:
        x = nn.relu(nn.conv(nn.relu(nn.conv(x, first, padding=1)), second, padding=1) + x)
    return np.sort(x.mean(axis=(2, 3)) / np.sqrt(2))


def residual_report(device=None):
    weights = [(normal(8, 8, 3, 3, dtype=np.float32), normal(8, 8, 3, 3, dtype=np.float32)) for _ in range(2)]
    return tracejit.compile(residual, device=device, strict=True).explain(normal(2, 8, 9, 9, dtype=np.float32), weights)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_page_has_a_box_a_card_and_the_source_of_each_kernel(device):
    report = residual_report(device)
    page = parse(report.html())
    (picture,) = page.all("svg")
    boxes, cards = picture.all("a", "box"), [card for card in page.all("div", "card") if "id" in card.attributes]
    assert len(boxes) == len(cards) == len(report.kernels) + len(report.library_steps) == 6
    assert [box.attributes["href"] for box in boxes] == [f"#{card.attributes['id']}" for card in cards]
    for kernel, box, card in zip(report.kernels, boxes, cards):
        assert set(kernel.operations) <= {text.text for text in box.all("text")}
        assert card.all("pre")[0].text == kernel.source
        assert all(line.text in card.text for line in kernel.lines)
    edges = [edge.all("title")[0].text.partition(":")[0] for edge in picture.all("g", "edge")]
    assert sorted(edges) == ["1 to 2", "2 to 3", "2 to 5", "3 to 4", "4 to 5", "5 to 6"]
    titles = [title.text for title in page.all("h2")]
    assert titles == ["Stray float64", "Steps", "Not fused", "Lines", "Memory", "Guards", "Graph"]
    assert "http" not in report.html().replace("http-equiv", "")


def test_a_notebooks_page_is_left_alone():
    report = residual_report()
    first, second = parse(report._repr_html_()), parse(report._repr_html_())
    (root,) = first.children
    assert not {"html", "head", "body", "meta", "h1", "h2"} & {element.tag for element in first.all()}
    selectors = [
        part.strip() for rule in re.findall(r"([^{}]+)\{", root.all("style")[0].text) for part in rule.split(",")
    ]
    own = f"#{root.attributes['id']}"
    assert len(selectors) > 50
    assert [each for each in selectors if each.split()[0] not in (own, "@container")] == []
    assert all(name.startswith("tj-") for e in root.all() for name in e.attributes.get("class", "").split())
    ids = [{element.attributes.get("id") for element in each.all()} - {None} for each in (first, second)]
    assert len(ids[0]) > 6 and ids[0].isdisjoint(ids[1])


MARKUP = """</title></style></pre><i onclick="x()">&amp;'<!-- {0} {other}"""
PROGRAM = f"""
import numpy as np

def function(table, text):
    x = table[text] * table["wide"]  # {MARKUP} größe \x1b[31m
    if x.sum() > 0:  # {MARKUP}
        x = np.sort(x @ x)  # {MARKUP}
    return x.sum(axis=0)
"""


@pytest.fixture
def awkward(tmp_path):
    """A report on a program whose file, function, lines and keys all have markup in their names."""
    (path := tmp_path / "a&b'{0}.py").write_text(PROGRAM, encoding="utf-8")
    function = runpy.run_path(str(path))["function"]
    function.__qualname__ = f"name {MARKUP}"
    function.__code__ = function.__code__.replace(co_name=f"code {MARKUP}")
    key = f"key {MARKUP} \ud800\n\x07"
    return strict(function).explain({key: np.ones((20, 20), np.float32), "wide": np.ones(20)}, key)


@pytest.mark.parametrize("method", ["html", "_repr_html_"])
def test_the_users_text_stays_text(awkward, method):
    page = parse(getattr(awkward, method)())
    assert (page.all("h1") or page.all("div", "name"))[0].text == f"name {MARKUP}"
    for text in (f"if x.sum() > 0:  # {MARKUP}", f"table[key {MARKUP}", "a&b'{0}.py:5", "größe \\x1b[31m"):
        assert text in page.text
    assert f"in code {MARKUP}" in [element.attributes.get("title") for element in page.all()]
    assert MARKUP in page.all("svg")[0].text


def test_a_terminal_is_sent_no_control_characters_and_no_long_lines(awkward):
    for report in (awkward, residual_report()):
        lines = str(report).split("\n")
        assert all(line.isprintable() and len(line) <= 100 for line in lines)
        assert repr(report) == str(report)


def test_a_line_too_long_for_the_terminal_is_wrapped_and_not_cut():
    def function(x):
        return np.exp(x) + np.sin(x) + np.cos(x) + np.tanh(x) + np.sinh(x) + np.cosh(x) + np.arctan(x) + np.expm1(x)

    report = strict(function).explain(normal(3))
    assert report.kernels[0].lines[0].text in flat(report)


def test_save_writes_the_page_as_utf8(awkward, tmp_path):
    for path in (tmp_path / "page.html", str(tmp_path / "other.html")):
        awkward.save(path)
        with open(path, encoding="utf-8", newline="") as file:
            assert file.read() == awkward.html()
    assert '<meta charset="utf-8">' in awkward.html()[:200]
    with pytest.raises(FileNotFoundError):
        awkward.save(tmp_path / "missing" / "page.html")
    with pytest.raises(TypeError, match="PathLike"):
        awkward.save(1)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_report_comes_through_pickle(device):
    report = residual_report(device)
    copy = pickle.loads(pickle.dumps(report))
    assert (str(copy), copy.html(), copy.graph, copy.summary()) == (
        str(report),
        report.html(),
        report.graph,
        report.summary(),
    )
    assert [kernel.source for kernel in copy.kernels] == [kernel.source for kernel in report.kernels]
    assert parse(copy._repr_html_()).all("svg")[0].text == parse(report._repr_html_()).all("svg")[0].text


def test_reports_with_nothing_to_draw():
    def reads_a_file(x):
        with open(__file__):
            return x

    fallback, idle = tracejit.compile(reads_a_file).explain(normal(2)), strict(lambda: None).explain()
    for report, words in ((fallback, "runs in NumPy"), (idle, "0 kernels")):
        assert words in str(report)
        for page in (parse(report.html()), parse(report._repr_html_())):
            assert words in page.text and not page.all("svg")


def test_code_without_a_file_has_lines_without_text():
    exec("def function(x):\n    return (x @ x).sum()", namespace := {})
    report = strict(namespace["function"]).explain(normal(20, 20))
    assert report.kernels[0].lines == (("<string>", 2, "function", ""),)
    assert "<string>:2" in parse(report.html()).text and "<string>:2" in str(report)


def test_a_long_loop_makes_no_longer_a_report():
    def relax(rows):
        for row in range(1, len(rows)):
            rows[row] += 0.5 * rows[row - 1]

    short, long = (strict(relax).explain(normal(rows, 4)) for rows in (500, 3000))
    assert len(long.html()) < 1.02 * len(short.html()) and len(str(long)) < 1.02 * len(str(short))


def test_a_program_of_many_different_steps_is_cut_short():
    exec("def function(x):\n" + "    x = np.sort(x * x)\n" * 400 + "    return x", namespace := {"np": np})
    report = strict(namespace["function"]).explain(normal(4))
    page, cell = parse(report.html()), parse(report._repr_html_())
    assert (len(page.all("div", "card")), len(page.all("a", "box")), len(cell.all("div", "card"))) == (600, 250, 100)
    assert "first 250 of 800" in page.text and "and 200 more steps" in page.text
    assert "and 740 more" in str(report) and len(str(report).splitlines()) < 250


@pytest.mark.parametrize("seed", range(20))
def test_boxes_never_overlap_and_edges_go_round_them(seed):
    rng = random.Random(seed)
    sizes = [(rng.randint(100, 600), rng.randint(40, 200)) for _ in range(rng.randint(1, 30))]
    edges = [pair for pair in itertools.combinations(range(len(sizes)), 2) if rng.random() < 0.1]
    layout = lay_out(sizes, edges)
    boxes = [(x, y, x + width, y + height) for (x, y), (width, height) in zip(layout.corners, sizes)]

    def meet(a, b):
        return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]

    assert all(min(box) >= 0 and box[2] <= layout.width and box[3] <= layout.height for box in boxes)
    assert not any(meet(*pair) for pair in itertools.combinations(boxes, 2))
    for (upper, lower), route in zip(edges, layout.routes, strict=True):
        for (x, y), box, side in ((route[0], boxes[upper], 3), (route[-1], boxes[lower], 1)):
            assert box[0] < x < box[2] and y == box[side]
        for (x, y), (next_x, next_y) in itertools.pairwise(route):
            assert y <= next_y and not any(meet((min(x, next_x), y, max(x, next_x), next_y), box) for box in boxes)
