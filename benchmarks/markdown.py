"""Markdown tables and their cells."""

from collections.abc import Iterable, Sequence

from benchmarks.engines import OURS
from benchmarks.programs import JAX, NUMBA, NUMBA_PARALLEL, NUMPY, ONNX_RUNTIME, OPENVINO, TORCH, TORCH_COMPILE

ENGINE_TITLES = {
    OURS: "tracejit",
    NUMPY: "NumPy",
    NUMBA: "numba",
    NUMBA_PARALLEL: "numba, parallel",
    TORCH: "PyTorch",
    TORCH_COMPILE: "torch.compile",
    JAX: "JAX",
    ONNX_RUNTIME: "ONNX Runtime",
    OPENVINO: "OpenVINO",
}


def markdown(titles: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> str:
    """Return a table whose first `labels` columns are text and whose others are numbers. Empty columns are dropped."""
    rows = list(rows)
    kept = [column for column in range(len(titles)) if any(row[column] for row in rows)]
    header, *body = [f"| {' | '.join(row[column] for column in kept)} |" for row in [titles, *rows]]
    rule = "|" + "".join("---|" if column < labels else "--:|" for column in kept)
    return "\n".join([header, rule, *body])


def number(value: float | None, scale: float = 1) -> str:
    """Return `value * scale` with three significant digits and no exponent, or nothing if it was not measured."""
    if value is None:
        return ""
    rounded = f"{value * scale:.2e}"
    decimals = max(0, 2 - int(rounded.partition("e")[2]))
    return f"{float(rounded):,.{decimals}f}"


def ratio_cell(ratio: float | None, starred: bool = False) -> str:
    """Return a ratio, in bold if it is a loss."""
    if ratio is None:
        return ""
    text = f"**{ratio:.2f}**" if round(ratio, 2) < 1 else f"{ratio:.2f}"
    return f"{text} (a peer did not run)" if starred else text
