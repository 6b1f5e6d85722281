"""The GPU tables, with each target beside the figure that it applies to."""

from typing import Any

import numpy as np

from benchmarks import report
from benchmarks.engines import OURS
from benchmarks.gpu.engines import TORCH_COMPILE
from benchmarks.gpu.programs import GpuProgram
from benchmarks.gpu.workloads import TARGETS
from benchmarks.timing import Comparison

LEGEND = """\
Times are median microseconds per call, for calls queued back to back on inputs that rotate through device memory.
reduce-overhead is torch.compile with CUDA graphs; its time includes copying each input into the graph's own buffer.
Every engine may use TF32 (for tracejit, precision="fast") in the tf32 row, the demo network and the convolutions not
marked f32. The other rows are float32 on all sides.
"compile" is the time of torch.compile's faster mode over tracejit's, and "best" that of the fastest peer: above 1,
tracejit is ahead. Spread is the widest gap between one engine's rounds, over its median. Rate (a share of the copy
bandwidth, or TFLOP/s) and error (against float64, over the largest value) are tracejit's. Targets are for an H100."""


def compile_ratio(comparison: Comparison) -> float | None:
    times = comparison.times
    modes = [times[engine] for engine in TORCH_COMPILE if engine in times]
    return min(modes) / times[OURS] if modes and OURS in times else None


def copy_share(comparison: Comparison, bandwidth: float | None) -> float | None:
    program, seconds = comparison.workload.program, comparison.times.get(OURS)
    moved = program.bytes_moved() if isinstance(program, GpuProgram) else None
    return moved / seconds / bandwidth if moved and seconds and bandwidth else None


def verdicts(comparison: Comparison, bandwidth: float | None) -> dict[str, str]:
    """Return each target of the workload, with "met", "missed" or "unknown"."""
    target = TARGETS[comparison.workload.suite]
    goals = [
        (target.ratio, compile_ratio(comparison), "{:.1f}x"),
        (target.copy_share, copy_share(comparison, bandwidth), "{:.0%}"),
    ]
    return {
        form.format(goal): "unknown" if figure is None else "met" if figure >= goal else "missed"
        for goal, figure, form in goals
        if goal
    }


def heading(suite: str, engines: list[str]) -> str:
    return _line(suite, engines, ["compile", "best", "spread", "rate", "error"], "targets")


def row(comparison: Comparison, bandwidth: float | None) -> str:
    measurements, times = comparison.measurements, comparison.times
    share, count = copy_share(comparison, bandwidth), comparison.workload.program.operation_count()
    spreads = [float(np.ptp(measurements[engine].round_seconds)) / times[engine] for engine in times]
    figures = [
        *(f"{ratio:.2f}x" if ratio else "-" for ratio in (compile_ratio(comparison), comparison.ratio)),
        f"{max(spreads):.0%}" if spreads else "-",
        f"{share:.0%}" if share else f"{count / times[OURS] / 1e12:.1f}" if count and OURS in times else "-",
        f"{measurements[OURS].error:.0e}" if OURS in times else "-",
    ]
    cells = [f"{1e6 * times[engine]:.1f}" if engine in times else "failed" for engine in measurements]
    targets = ", ".join(f"{goal} {verdict}" for goal, verdict in verdicts(comparison, bandwidth).items())
    failures = [f"    {engine}: {each.failure}" for engine, each in measurements.items() if each.failure]
    return "\n".join([_line(f"  {comparison.workload.name}", cells, figures, targets or "-"), *failures])


def to_json(comparison: Comparison, bandwidth: float | None) -> dict[str, Any]:
    return report.to_json(comparison) | {
        "compile_ratio": compile_ratio(comparison),
        "copy_share": copy_share(comparison, bandwidth),
        "targets": verdicts(comparison, bandwidth),
    }


def _line(label: str, times: list[str], figures: list[str], targets: str) -> str:
    cells = [cell.rjust(16) for cell in times] + [cell.rjust(8) for cell in figures]
    return f"{label:28}{''.join(cells)}  {targets}"
