"""The table of streams."""

from typing import NamedTuple

from benchmarks.streams.functions import CASES, ColdCalls, Lookup, ManyShapes
from benchmarks.streams.language import Embedding, Generation
from benchmarks.streams.learning import Pictures, RaggedTraining
from benchmarks.streams.stream import Stream


class Workload(NamedTuple):
    name: str
    suite: str
    stream: Stream


def _table(small: bool) -> list[Workload]:
    tokens, sentences, pictures, calls, traces = (6, 60, 4, 12, 3) if small else (200, 2000, 50, 1000, 200)
    shapes, epochs = ((2, 3), (3, 20, 8)) if small else ((25, 40), (20, 5000, 128))
    return [
        *(Workload(f"gpt2-{kind}", "models", Generation(kind, tokens)) for kind in ("concatenated", "preallocated")),
        Workload("minilm", "models", Embedding(sentences)),
        Workload("ragged-training", "models", RaggedTraining(*epochs)),
        Workload("resnet18-pictures", "models", Pictures(pictures, range(40, 60) if small else range(160, 321))),
        *(Workload(name, "cold", ColdCalls(name, calls)) for name in CASES),
        Workload("shapes", "memory", ManyShapes(*shapes, is_frozen=False)),
        Workload("shapes-frozen", "memory", ManyShapes(*shapes, is_frozen=True)),
        Workload("one-trace", "lookup", Lookup(1, by_size=False)),
        Workload(f"{traces}-traces-by-string", "lookup", Lookup(traces, by_size=False)),
        Workload(f"{traces}-traces-by-size", "lookup", Lookup(traces, by_size=True)),
    ]


WORKLOADS, SMALL = _table(small=False), _table(small=True)
