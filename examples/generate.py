"""Continue a text with a pretrained GPT-2.

Usage: python examples/generate.py [PROMPT] [--model NAME_OR_FOLDER] [--tokens N] [--temperature T] [--seed N]
                                   [--cache concatenated|preallocated] [--device cpu|cuda]
"""

import argparse
import itertools
import json
import math
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from models import gpt2
from models.layers import Arrays
from pretrained import ModelError, download
from safetensors import SafetensorError
from safetensors.numpy import load_file
from tokenizers import CompiledTokenizer, Tokenizer
from tokenizers.decoders import DecodeStream
from writing import draw, show

import tracejit

DEFAULT_MODEL = "openai-community/gpt2"
DEFAULT_PROMPT = "The old lighthouse keeper opened the door and"
WAY_OUT = f"Give a name such as {DEFAULT_MODEL}, or a folder with config.json, model.safetensors and tokenizer.json."
# Other values of these settings give a network with the same arrays and other arithmetic.
USUAL_SETTINGS = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


class Settings(NamedTuple):
    """The sizes of a model, under their names in config.json."""

    vocab_size: int
    n_positions: int
    n_embd: int
    n_layer: int
    n_head: int


def file_of(source: str, filename: str) -> Path:
    return Path(source, filename) if Path(source).is_dir() else download(source, filename)


def read_settings(source: str) -> Settings:
    try:
        stored = json.loads(file_of(source, "config.json").read_bytes())
        for name, usual in USUAL_SETTINGS.items():
            if stored.get(name, usual) != usual:
                raise ModelError(f"{source}: its {name} is {stored[name]!r}, and GPT-2's is {usual!r}. {WAY_OUT}")
        settings = Settings(*(int(stored[name]) for name in Settings._fields))
        if min(settings) < 1 or settings.n_embd % settings.n_head:
            raise ValueError("its sizes do not fit together")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"{source}: cannot read config.json ({type(error).__name__}: {error}). {WAY_OUT}") from error
    return settings


def read_weights(source: str, settings: Settings) -> Arrays:
    try:
        stored = load_file(file_of(source, "model.safetensors"))
    except (OSError, SafetensorError, TypeError) as error:
        raise ModelError(f"{source}: cannot read model.safetensors ({error}). {WAY_OUT}") from error
    stored = {name.removeprefix("transformer."): array for name, array in stored.items()}
    needed = gpt2.shapes(settings.vocab_size, settings.n_positions, settings.n_embd, settings.n_layer)
    for name, shape in needed.items():
        if name not in stored or stored[name].shape != shape:
            raise ModelError(f"{source}: has no array {name} of shape {shape}. {WAY_OUT}")
    return {name: stored[name].astype(np.float32, copy=False) for name in needed}


def read_tokenizer(source: str) -> CompiledTokenizer:
    path = file_of(source, "tokenizer.json")
    try:
        return Tokenizer.from_file(str(path)).compile()
    except Exception as error:  # the package has no narrower class
        raise ModelError(f"{source}: cannot read tokenizer.json ({error}). {WAY_OUT}") from error


def parse_arguments() -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = argparse.ArgumentParser(description="Continue a text with a pretrained GPT-2.")
    add = parser.add_argument
    add("prompt", nargs="?", default=DEFAULT_PROMPT, metavar="PROMPT")
    add("--model", default=DEFAULT_MODEL, help="a Hugging Face name or a folder (default: %(default)s)")
    add("--tokens", type=int, default=100, metavar="N", help="tokens to write (default: %(default)s)")
    add("--temperature", type=float, default=0.8, metavar="T", help="0 takes the likeliest (default: %(default)s)")
    add("--seed", type=int, default=0, metavar="N", help="default: %(default)s")
    add("--cache", choices=list(gpt2.STEPS), default="preallocated", help="default: %(default)s")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="default: %(default)s")
    options = parser.parse_args()
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")
    if not 0 <= options.temperature < math.inf or options.seed < 0:
        parser.error("--temperature and --seed must be 0 or more")
    return parser, options


def main() -> None:
    parser, options = parse_arguments()
    rng = np.random.default_rng(options.seed)
    try:
        settings, tokenizer = read_settings(options.model), read_tokenizer(options.model)
        prompt = tokenizer.encode(options.prompt).ids
        if not prompt:
            parser.error("PROMPT is empty")
        if len(prompt) + options.tokens > settings.n_positions:
            parser.error(f"PROMPT has {len(prompt)} tokens, and with --tokens it may have {settings.n_positions}")
        weights = tracejit.freeze(read_weights(options.model, settings))
        step = tracejit.compile(gpt2.STEPS[options.cache], device=options.device, strict=True)
        tokens = gpt2.continuation(
            step,
            options.cache,
            weights,
            settings.n_head,
            prompt,
            options.tokens,
            lambda logits: draw(logits, options.temperature, rng),
        )
        # A character may span several tokens, so the decoder holds some back.
        decoder, times = DecodeStream(tokenizer, skip_special_tokens=False), [time.perf_counter()]
        for token in itertools.chain(prompt, tokens):
            show(decoder.step(token) or "")
            times.append(time.perf_counter())
    except (ModelError, tracejit.DeviceError) as error:
        sys.exit(f"error: {error}")
    print()
    usual = statistics.median(np.diff(times)[len(prompt) :])
    summary = f"{options.tokens} tokens in {times[-1] - times[0]:.1f} s, with {step.cache_info().misses} traces"
    print(f"{summary}. The median token took {usual * 1e3:.1f} ms.", file=sys.stderr)


if __name__ == "__main__":
    main()
