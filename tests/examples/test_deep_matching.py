"""The DeepMatching example: its published check values, a path-by-path reference, and its command line."""

import itertools
import sys

import numpy as np
import pytest
from PIL import Image

from tests.support import ROOT

# The examples are scripts that import their neighbours, not a package.
sys.path.insert(0, str(ROOT / "examples"))

import deep_matching
from deep_matching_network import Pyramid, candidates, descriptors, match, reciprocal, responses

SCENE = np.random.RandomState(0).randint(0, 256, (24, 24, 3)).repeat(4, 0).repeat(4, 1).astype(np.float64)
PAIR = np.stack([SCENE[16:80, 16:80], SCENE[20:84, 10:74]])


def test_check_values_of_the_descriptor():
    expected = [0.001845, 0.000141, 0.000096, 0.063613, 0.098681, 0.143280, 0.125829, 0.097163, 0.053938]
    np.testing.assert_allclose(descriptors(PAIR, 2)[0, :, 0, 0], expected, atol=5e-7, rtol=0)


@pytest.mark.parametrize(("radius", "sides"), [(None, [33, 17, 9, 5]), (16, [17, 9, 5, 3])])
def test_check_values_of_the_levels(radius, sides):
    pyramid = Pyramid(64, 64, 1, radius)
    assert pyramid.sides() == [(side, side) for side in sides]
    levels = responses(descriptors(PAIR, 2), pyramid, [pyramid.averaging(level) for level in (1, 2, 3)])
    assert [level.shape for level in levels] == [(1, n, side, side) for n, side in zip([64, 81, 81, 81], sides)]


@pytest.mark.parametrize("radius", [None, 16])
def test_check_values_of_the_matches(radius, device):
    scores = {tuple(row[:4]): row[4] for row in match(PAIR, radius=radius, device=device).tolist()}
    assert len(scores) == 53
    assert sum((x1 - x0, y1 - y0) == (6, -4) for x0, y0, x1, y1 in scores) == 51
    found = [scores[4, 12, 10, 8], scores[28, 28, 34, 24], scores[52, 60, 58, 56]]
    assert found == pytest.approx([3.86521, 4, 3.84407], abs=5e-6)


def test_an_image_matches_itself():
    matches = match(PAIR[[0, 0]]).tolist()
    assert [row[:4] for row in matches] == [(x, y, x, y) for y in range(4, 64, 8) for x in range(4, 64, 8)]
    assert [row[4] for row in matches] == pytest.approx([4] * 64, abs=1e-9)


def follow_every_path(levels, pyramid):
    """Backtracking and the reciprocal filter, one path at a time."""
    step, factor, radius = pyramid.step, pyramid.factor, pyramid.radius
    maps = [level.reshape(*pyramid.grid(n), *level.shape[2:]) for n, level in enumerate(levels)]
    paths = {place: score for place, score in np.ndenumerate(maps[-1]) if score > 0}
    for level in range(len(maps) - 1, 0, -1):
        below, reached = maps[level - 1], {}
        for ((j, i, y, x), score), v, u in itertools.product(paths.items(), (-1, 1), (-1, 1)):
            child = (j + (v - 1) // 2, i + (u - 1) // 2) if level == 1 else (j + (v << level - 2), i + (u << level - 2))
            row, column = (2 * y, 2 * x) if radius else (2 * (y + v), 2 * (x + u))
            window = [(*child, row + a, column + b) for a in (-1, 0, 1) for b in (-1, 0, 1)]
            window = [place for place in window if all(0 <= n < extent for n, extent in zip(place, below.shape))]
            if window and below[best := max(window, key=below.__getitem__)] > 0:
                reached[best] = max(reached.get(best, 0), score + below[best])
        paths = reached
    by_source, by_target = {}, {}
    for (j, i, y, x), score in paths.items():
        x0, y0 = step * i + step // 2, step * j + step // 2
        x1, y1 = (x0 + factor * x - radius, y0 + factor * y - radius) if radius else (factor * x, factor * y)
        if 0 <= x1 < pyramid.width and 0 <= y1 < pyramid.height:
            for table, key in ((by_source, (j, i)), (by_target, (y1 // step, x1 // step))):
                table[key] = max(table.get(key, ()), (score, x0, y0, x1, y1))
    return {(*ends, score) for score, *ends in set(by_source.values()) & set(by_target.values())}


@pytest.mark.parametrize("pyramid", [Pyramid(12, 20, 0), Pyramid(32, 40, 1, 12), Pyramid(16, 12, 0, 3)], ids=repr)
def test_backtracking_follows_every_path_and_breaks_ties(pyramid):
    rng = np.random.default_rng(0)
    shapes = [(1, np.prod(pyramid.grid(level)), *sides) for level, sides in enumerate(pyramid.sides())]
    for density in (0.1, 0.4, 1):
        levels = [rng.integers(1, 6, shape) * (rng.random(shape) < density) / 4 for shape in shapes]
        expected = follow_every_path(levels, pyramid)
        assert expected and set(reciprocal(*candidates(levels, pyramid), pyramid).tolist()) == expected


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder that holds first.png and second.png, and returns the matches that it prints."""
    monkeypatch.chdir(tmp_path)
    for name, image in zip(("first", "second"), PAIR):
        Image.fromarray(image[:35, :50, 0].astype(np.uint8)).convert("RGB").save(f"{name}.png")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["deep_matching.py", *arguments])
        deep_matching.main()
        return np.loadtxt(capsys.readouterr().out.splitlines())

    return run


def test_from_files_to_a_list_and_a_picture(run):
    matches = run("first.png", "second.png")
    assert len(matches) >= 15 and np.median(matches[:, 2:4] - matches[:, :2], axis=0).tolist() == [6, -4]
    with Image.open("matches.png") as picture:
        assert picture.size == (800, 280)
        x0, y0, x1, y1 = (8 * matches[-1, :4]).astype(int).tolist()
        assert picture.getpixel((x0, y0)) == picture.getpixel((400 + x1, y1))
        assert len(set(picture.getpixel((x0, y0)))) > 1

    with Image.open("second.png") as second:
        second.convert("L").save("grey.png")
        second.convert("RGBA").save("alpha.png")
        (exif := Image.Exif())[0x0112] = 6
        second.transpose(Image.Transpose.ROTATE_90).save("turned.png", exif=exif)
    for name in ("grey.png", "alpha.png", "turned.png"):
        np.testing.assert_array_equal(run("first.png", name), matches)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["first.png", "tiny.png"], "50 x 35 and tiny.png is 15 x 40.*Crop or scale"),
        (["tiny.png", "tiny.png"], "at least 16 pixels.*lower --downscale"),
        (["first.png", "missing.png"], "missing.png: cannot be read"),
        (["notes.png", "first.png"], "notes.png: not a picture"),
        (["first.png", "second.png", "--radius", "5"], "multiple of 2"),
        (["first.png", "second.png", "--radius", "0"], "positive"),
        (["large.png", "large.png"], r"takes about [\d,.]+ GB, and there are 8.0 GB.*--downscale \d --radius \d+"),
    ],
)
def test_errors_give_the_way_out(run, arguments, message, tmp_path, monkeypatch):
    monkeypatch.setattr(deep_matching, "memory_limit", lambda: 8 * 10**9)
    Image.new("L", (15, 40)).save("tiny.png")
    Image.new("1", (2000, 1500)).save("large.png")
    (tmp_path / "notes.png").write_text("not a picture")
    with pytest.raises(SystemExit, match=message):
        run(*arguments)
    assert not (tmp_path / "matches.png").exists()


def test_an_input_is_not_overwritten(run, capsys):
    with pytest.raises(SystemExit):
        run("first.png", "second.png", "--output", "./second.png")
    assert "would be overwritten" in capsys.readouterr().err
