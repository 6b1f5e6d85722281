"""The workloads of transformers and checkpoints, at tiny sizes, against their twins in PyTorch."""

import importlib.util

import numpy as np
import pytest

import tracejit
from benchmarks import transformers, workloads
from benchmarks.programs import named
from benchmarks.timing import largest_error
from benchmarks.worker import EngineError
from tests.support import interpreting

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="the reference needs PyTorch")
PROGRAMS = {each.name: each.program for each in workloads.SMALL if each.suite in ("transformers", "checkpoint")}


def error_of(program, reference):
    state = program.state()
    with interpreting():
        result = tracejit.compile(program.in_tracejit(), strict=True)(program.weights() | state, *program.inputs())
    return largest_error(program.observed(named(result) | state), reference, program)


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_plain_numpy_agrees_with_its_twin(name):
    assert error_of(PROGRAMS[name], PROGRAMS[name].reference().outcome) > 0


def test_a_long_sequence_is_checked_on_its_first_and_last_heads(monkeypatch):
    monkeypatch.setattr(transformers.Attention, "fully_checked_length", 4)
    program = transformers.AttentionGradient(5, causal=True, heads=3)
    reference = program.reference().outcome
    assert {array.shape for array in reference.values()} == {(1, 5, 2 * transformers.HEAD_WIDTH)}
    assert error_of(program, reference) > 0


def test_a_step_without_weight_decay_is_refused(monkeypatch):
    program = PROGRAMS["train-gpt-11-n3"]
    reference = program.reference().outcome
    monkeypatch.setattr(transformers.GptStep, "decay", 0)
    with pytest.raises(EngineError, match="updates"):
        error_of(program, reference)


def test_every_sentence_is_padded_and_the_padding_is_not_seen():
    program = PROGRAMS["bert-11-n3"]
    (tokens, mask), encode, weights = program.inputs(), program.in_tracejit(), program.weights()
    assert not mask[:, -1].any()
    states, others = encode(weights, tokens, mask), encode(weights, np.where(mask, tokens, 7), mask)
    assert np.array_equal(states[mask > 0], others[mask > 0]) and not np.array_equal(states, others)
