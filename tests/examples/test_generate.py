"""The GPT-2 example, with tiny random weights."""

import json
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace

from tests.support import ROOT, normal

sys.path.insert(0, str(ROOT / "examples"))

import generate
import pretrained
from models import gpt2

WORDS = "abcdefghijklmnopqrstuvw"
SETTINGS = generate.Settings(vocab_size=len(WORDS), n_positions=16, n_embd=8, n_layer=1, n_head=2)
WEIGHTS = {
    name: normal(*shape, dtype=np.float32, seed=seed)
    for seed, (name, shape) in enumerate(gpt2.shapes(*SETTINGS[:4]).items())
}


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    def offline(*_):
        raise ConnectionError

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["generate", "--model", str(tmp_path), *map(str, arguments)])
        generate.main()
        return capsys.readouterr()

    monkeypatch.setattr(pretrained, "hf_hub_download", offline)
    tokenizer = Tokenizer(WordLevel({word: number for number, word in enumerate(WORDS)}, "a"))
    tokenizer.pre_tokenizer = Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text(json.dumps(SETTINGS._asdict()))
    save_file({f"transformer.{name}": array for name, array in WEIGHTS.items()}, tmp_path / "model.safetensors")
    return run


@pytest.mark.parametrize("kind", gpt2.STEPS)
def test_the_text_is_what_numpy_writes_without_a_cache(run, kind):
    tokens, rng = [2, 0, 1], np.random.default_rng(0)
    for _ in range(10):
        logits, _ = gpt2.concatenating_step(WEIGHTS, gpt2.new_cache(WEIGHTS, SETTINGS.n_head, 0), np.array(tokens))
        tokens.append(generate.draw(logits, 3, rng))
    printed = run("c a b", "--tokens", 10, "--temperature", 3, "--cache", kind)
    assert printed.out.split() == [WORDS[token] for token in tokens]
    assert len(set(tokens[3:])) > 2


def test_bad_models_and_options_get_a_cause(run, tmp_path, capsys):
    for arguments, cause in [([""], "PROMPT is empty"), (["a b", "--tokens", 15], "may have 16")]:
        with pytest.raises(SystemExit):
            run(*arguments)
        assert cause in capsys.readouterr().err
    with pytest.raises(SystemExit, match=r"cannot download config\.json"):
        run("--model", generate.DEFAULT_MODEL)
    for change, cause in [
        ({"n_layer": 2}, "has no array h.1.ln_1.weight"),
        ({"activation_function": "relu"}, "activation_function is 'relu'"),
        ({"n_head": 3}, "do not fit together"),
    ]:
        (tmp_path / "config.json").write_text(json.dumps(SETTINGS._asdict() | change))
        with pytest.raises(SystemExit, match=cause):
            run("a", "--tokens", 1)
