"""The manual is true: its code runs, its links lead somewhere, and its reference is complete."""

import importlib.util
import inspect
import re

import pytest

import tracejit
from tests import pages
from tests.support import ROOT

REFERENCE = (ROOT / "docs/reference/api.md").read_text()
MODULES = [
    tracejit,
    tracejit.distributed,
    *filter(inspect.ismodule, (getattr(tracejit, name) for name in tracejit.__all__)),
]


def each_of(paths):
    return pytest.mark.parametrize("page", paths, ids=lambda path: str(path.relative_to(ROOT)))


@each_of([page for page in pages.PAGES if pages.blocks_of(page.read_text())])
def test_code_runs_and_prints_what_the_page_shows(page, tmp_path):
    blocks = pages.blocks_of(page.read_text())
    with_torch = [block for block in blocks if re.search(r"^(import|from) torch\b", block.code, re.MULTILINE)]
    if with_torch and not importlib.util.find_spec("torch"):
        pages.run(page.stem, blocks[: blocks.index(with_torch[0])], tmp_path)
        pytest.skip(f"from line {with_torch[0].line} on, the page needs PyTorch, which .ci/run installs")
    pages.run(page.stem, blocks, tmp_path)


@each_of(pages.PAGES)
def test_no_block_is_left_out(page):
    assert not list(pages.unchecked(page.read_text()))


@pytest.mark.parametrize(
    "text",
    [
        "```pycon\n>>> 1\n```",
        "```\nplain\n```",
        "```text\na picture\n```",
        "```python file=unused.py\npass\n```\n```sh\ntrue\n```",
        "Indented:\n\n    code",
        "```python\nunclosed",
    ],
)
def test_a_block_that_nothing_runs_is_noticed(text):
    assert list(pages.unchecked(text))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("```python\nprint(1, 2)\n```\n```text\n1 ... 3\n```", "should be:\n *1 2"),
        ("```python\npass\n```\n```sh\nfalse\ntrue\n```", "line 4 failed"),
        ("```python\nraise SystemExit\n```", "line 1 failed"),
        ("```python\nimport tracejit\ntracejit.compile(lambda: open(__file__).close())()\n```", "FallbackWarning"),
    ],
)
def test_a_wrong_block_is_noticed(text, complaint, tmp_path):
    with pytest.raises(AssertionError, match=complaint):
        pages.run("wrong", pages.blocks_of(text), tmp_path)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", pages.prose_of(page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_of(pages.PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", pages.prose_of(page.read_text()))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@each_of(pages.PAGES)
def test_the_modules_that_a_page_names_exist(page):
    text = page.read_text()
    modules = [path.as_posix() for folder in ("tracejit", *pages.LINKED) for path in (ROOT / folder).rglob("*.py")]
    for name in set(re.findall(r"`([\w/]+\.py)`", text)) - {block.file for block in pages.blocks_of(text)}:
        assert any(module.endswith(f"/{name}") for module in modules), name


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\((docs/[\w/-]+\.md)\)", (ROOT / "README.md").read_text()))
    assert listed == {path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/**/*.md")}


def test_the_reference_lists_every_public_name_with_its_parameters():
    for module in MODULES:
        for name in module.__all__:
            value = getattr(module, name)
            if callable(value) and not inspect.isclass(value):
                listed = re.search(rf"`{name}\(([^`]*)\)`", REFERENCE.partition(f"## `{module.__name__}`")[2])
                assert listed, name
                parameters = re.findall(r"(?:^|, )\**(\w+)", listed[1])
                assert parameters == list(inspect.signature(value).parameters), name
            else:
                assert re.search(rf"`(tracejit\.)?{name}\b", REFERENCE), name


def test_the_reference_lists_every_environment_variable():
    source = "".join(path.read_text() for path in ROOT.glob("tracejit/**/*.py"))
    assert set(re.findall(r"\| `(TRACEJIT_\w+)`", REFERENCE)) == set(re.findall(r'"(TRACEJIT_\w+)"', source))
