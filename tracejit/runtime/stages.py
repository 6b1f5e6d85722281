"""Runs a graph's stages in turn, and reads the sizes that come from the data between them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from tracejit.ir.assumptions import conjunction
from tracejit.ir.plan import Boundary
from tracejit.ir.stages import Definition, Stage
from tracejit.runtime.variants import Runner


def run_in_turn(whole: Boundary, stages: Sequence[Stage], programs: Sequence[Runner | None]) -> Runner:
    """Return the program of a whole graph, given that of each stage that computes anything.

    After the graph's results it returns the sizes that it has defined. If a test fails before the last stage, it stops
    with nothing written, and only the count of tests and the culprit are not None.
    """
    names = [length.name for stage in stages for each in stage.definitions for length in each.op.lengths]

    def stopped(passed: Any, culprit: Any = 0) -> list[Any]:
        results: list[Any] = [None] * (len(whole.result_strides) + len(names))
        for position, number in zip(whole.outcome, (passed, culprit)):
            results[position] = number
        return results

    namespace: dict[str, Any] = {"stopped": stopped}
    last_reader = {slot: number for number, stage in enumerate(stages) for slot in stage.inputs}
    for number, stage in enumerate(stages):
        for slot in (slot for each in stage.definitions for slot in each.operands):
            last_reader[slot] = max(number, last_reader.get(slot, 0))
    lines = [f"def run({', '.join([*_variables(range(len(whole.graph.inputs))), *whole.symbols])}):"]
    for number, (stage, program) in enumerate(zip(stages, programs, strict=True)):
        namespace[f"stage{number}"] = program
        call = f"stage{number}({', '.join([*_variables(stage.inputs), *stage.boundary.symbols])})"
        if not stage.definitions:
            lines.append(f"return [*{call}, {', '.join(names)}]")
            break
        if program is not None:
            lines.append(f"[{', '.join(_variables(stage.outputs))}] = {call}")
        for definition in stage.definitions:
            lines += _defining(definition, namespace)
        lines += [f"del x{slot}" for slot in stage.inputs if last_reader[slot] == number]
    exec(compile("\n    ".join(lines), "<tracejit stages>", "exec"), namespace)
    return namespace.pop("run")


def _variables(slots: Sequence[int]) -> list[str]:
    return [f"x{slot}" for slot in slots]


def _defining(definition: Definition, namespace: dict[str, Any]) -> Iterator[str]:
    """Yield the lines that give a definition's symbols their values, or else stop the program."""
    op, (subject, *outcome) = definition.op, _variables(definition.operands)
    if outcome:
        yield f"if int({outcome[0]}) != {op.position}: return stopped({', '.join(outcome)})"
    if definition.step is None:
        (length,) = op.lengths
        yield f"{length.name} = int({subject})"
        yield f"if not ({conjunction(op.guards)}): return stopped({op.position}, {length.name})"
        return
    namespace[f"take{op.position}"] = definition.step.take
    yield f"[{', '.join(_variables(definition.results))}] = take{op.position}()"
    yield from (f"{length.name} = x{definition.results[length.result]}.shape[{length.axis}]" for length in op.lengths)
    yield f"if not ({conjunction([subject, *op.guards])}): return stopped({op.position})"
