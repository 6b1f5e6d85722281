"""The character-level GPT. Every test trains the same tiny model, so that it is compiled once."""

import re
import sys

import numpy as np
import pytest

from tests.support import ROOT

sys.path.insert(0, str(ROOT / "examples"))

import train_gpt

LINE = "the café has tea\n"
TINY = train_gpt.Settings(steps=150, batch=8, context=12, layers=1, heads=2, rate=0.01)


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Run the script on a file of these bytes, and return what it printed, less the time that it took."""

    def run(content, *arguments):
        if content is not None:
            (tmp_path / "text").write_bytes(content)
        options = [f"--{name}={value}" for name, value in TINY._asdict().items()]
        monkeypatch.setattr(sys, "argv", ["train_gpt", str(tmp_path / "text"), *options, *map(str, arguments)])
        train_gpt.main()
        return re.sub(r"Trained in .*", "", capsys.readouterr().out)

    return run


def test_it_learns_a_line_and_writes_past_its_context_on_one_trace(run):
    before = train_gpt.all_logits.cache_info().misses, train_gpt.train_step.cache_info().misses
    printed = run((LINE * 30).encode(), "--prompt", "the caf", "--length", 2 * len(LINE) - 7, "--temperature", 0)
    assert printed.endswith(f"\n\n{LINE * 2}\n")
    losses = np.array(re.findall(r"training loss (\S+), held-out loss (\S+)", printed), float)
    assert losses.shape == (10, 2) and (losses[-1] < 0.3).all() and losses[0, 0] > 1
    assert train_gpt.all_logits.cache_info().misses <= before[0] + 1
    assert train_gpt.train_step.cache_info().misses <= before[1] + 2  # the second finds that the rate changes


def test_the_end_of_the_text_is_not_trained_on(run):
    printed = run((LINE * 27 + LINE[::-1] * 3).encode(), "--length", 0)
    training, held_out = map(float, re.findall(r"training loss (\S+), held-out loss (\S+)", printed)[-1])
    assert training < 0.3 and held_out > 2


def test_a_text_gives_the_same_result_however_it_was_saved(run):
    text, options = LINE * 30, ("--steps", 3, "--length", 30)
    clean = run(text.encode(), *options)
    assert run(text.encode(), *options, "--seed", 1) != clean
    for content in text.encode("utf-8-sig"), text.replace("\n", "\r\n").encode(), text.replace("é", "e\u0301").encode():
        assert run(content, *options) == clean
    for encoding in "utf-16", "latin-1":
        assert run(text.encode(encoding), *options, "--encoding", encoding) == clean


@pytest.mark.parametrize(
    ("content", "arguments", "cause"),
    [
        (None, [], "No such file"),
        (b"", [], "is empty"),
        (b"a" * 129, [], "has 129 characters, and --context 12 needs 130"),
        (LINE.encode("latin-1"), [], "is not utf-8 text .* --encoding latin-1"),
        (LINE.encode("utf-16"), [], "is not utf-8 text .* --encoding utf-16"),
        ("tea".encode("utf-16-le"), [], "has NUL characters"),
        (bytes(range(256)), ["--encoding", "latin-1"], "has NUL characters"),
        (b"tea", ["--encoding", "ansi-ish"], "is not a text encoding"),
        ((LINE * 30).encode(), ["--prompt", "The tea?"], r"--prompt has '\?', 'T', which"),
        ((LINE * 30).encode(), ["--rate", 1e30], "lower --rate"),
    ],
    ids=["missing", "empty", "short", "latin-1", "utf-16", "no mark", "binary", "encoding", "prompt", "divergence"],
)
def test_what_cannot_be_learnt_gets_a_cause(run, content, arguments, cause):
    with pytest.raises(SystemExit, match=cause):
        run(content, *arguments)


def test_a_folder_and_a_bad_option_get_a_cause(run, tmp_path, capsys):
    (tmp_path / "text").mkdir()
    with pytest.raises(SystemExit, match="Is a directory"):
        run(None)
    with pytest.raises(SystemExit):
        run(None, "--steps", 0)
    assert "--steps must be a positive number" in capsys.readouterr().err


def test_the_losses_follow_a_twin_in_pytorch():
    pytest.importorskip("torch")
    from benchmarks import gpt_agreement

    text = "".join(np.random.default_rng(0).choice(re.findall(r"\w+\s", LINE), 300))
    ours, theirs = gpt_agreement.losses(text, TINY._replace(steps=30))
    assert ours[-1] < 0.5 * ours[0]
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
