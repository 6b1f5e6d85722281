"""ONNX's recurrent layers, each as a `scan` for each direction."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tracejit.interop.onnx.arithmetic import ACTIVATIONS
from tracejit.interop.onnx.table import OnnxTable
from tracejit.interop.operators.values import Operator, array, counting, full, require
from tracejit.nn.arguments import widened
from tracejit.transforms.control import scan

implements = OnnxTable()

_ACTIVATIONS: dict[str, Any] = {
    **{name.lower(): function for name, function in ACTIVATIONS.items()},
    "tanh": lambda x: np.tanh(x),
    "affine": lambda x, alpha=1.0, beta=0.0: alpha * x + beta,
    "scaledtanh": lambda x, alpha=1.0, beta=1.0: alpha * np.tanh(beta * x),
}

# cell(direction, activations, the input's part of the gates, states, recurrent weights, their bias) gives new states.
Cell = Callable[[int, Sequence[Operator], Any, Sequence[Any], Any, Any], Sequence[Any]]


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> Iterator[Operator]:
    """Yield each function with its own parameters, which it takes from the front of their lists."""
    given = {"alpha": [*alphas], "beta": [*betas]}
    for function in (_ACTIVATIONS[name.lower()] for name in names):
        own = [key for key in given if given[key] and key in inspect.signature(function).parameters]
        yield functools.partial(function, **{key: given[key].pop(0) for key in own})


def _layer(
    cell: Cell,
    usual: Sequence[str],
    inputs: Sequence[Any],
    states: Sequence[Any],
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> tuple[Any, ...]:
    """Return every step's output, and the last states. The first of the states is the output."""
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    dtype, (x, w, r) = inputs[0].dtype, map(widened, inputs[:3])
    biases, lengths = (None if each is None else widened(each) for each in inputs[3:])
    x = x.swapaxes(0, 1) if layout else x
    functions = [*_activations(activations or [*usual] * 2, activation_alpha, activation_beta)]
    steps, zeros = x.shape[0], full([len(backwards), x.shape[1], r.shape[-1]], 0, x.dtype)
    states = [zeros if each is None else widened(each.swapaxes(0, 1) if layout else each) for each in states]
    biases = full([len(backwards), 2 * w.shape[1]], 0, x.dtype) if biases is None else biases
    if lengths is not None:
        require((lengths < 0) | (lengths > array(steps)), lengths, ValueError, "no sequence has the length {}")

    def run(side: int) -> tuple[Any, Any]:
        own, (before, after) = functions[side * len(usual) :], np.split(biases[side], 2)

        def step(carry: Sequence[Any], row: Sequence[Any]) -> tuple[Any, Any]:
            new = [*cell(side, own, row[0], carry, r[side], after)]
            if lengths is None:
                return new, new[0]
            is_running = (row[1] < lengths)[:, None]
            return [np.where(is_running, a, b) for a, b in zip(new, carry)], np.where(is_running, new[0], 0)

        rows = x @ w[side].T + before, counting(steps)
        return scan(step, [each[side] for each in states], rows, reverse=backwards[side])

    lasts, outputs = zip(*map(run, range(len(backwards))))
    y, finals = np.stack(outputs, 1), [np.stack(each, layout) for each in zip(*lasts)]
    return tuple(array(each, dtype) for each in (y.transpose(2, 0, 1, 3) if layout else y, *finals))


def _bounded(x: Any, clip: float | None) -> Any:
    return x if clip is None else np.clip(x, -clip, clip)


@implements("RNN")
def rnn(
    x: Any, w: Any, r: Any, b: Any = None, lengths: Any = None, h: Any = None, clip: Any = None, **attributes: Any
) -> Any:
    def cell(_: int, functions: Any, gates: Any, states: Any, r: Any, bias: Any) -> list[Any]:
        return [functions[0](_bounded(gates + states[0] @ r.T + bias, clip))]

    return _layer(cell, ["Tanh"], [x, w, r, b, lengths], [h], **attributes)


@implements("GRU")
def gru(
    x: Any,
    w: Any,
    r: Any,
    b: Any = None,
    lengths: Any = None,
    h: Any = None,
    clip: Any = None,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> Any:
    def cell(_: int, functions: Any, gates: Any, states: Any, r: Any, bias: Any) -> list[Any]:
        (h,), end = states, 2 * r.shape[1]
        update, reset = np.split(functions[0](_bounded(gates[:, :end] + h @ r[:end].T + bias[:end], clip)), 2, 1)
        kept = reset * (h @ r[end:].T + bias[end:]) if linear_before_reset else (reset * h) @ r[end:].T + bias[end:]
        return [(1 - update) * functions[1](_bounded(gates[:, end:] + kept, clip)) + update * h]

    return _layer(cell, ["Sigmoid", "Tanh"], [x, w, r, b, lengths], [h], **attributes)


@implements("LSTM")
def lstm(
    x: Any,
    w: Any,
    r: Any,
    b: Any = None,
    lengths: Any = None,
    h: Any = None,
    c: Any = None,
    peepholes: Any = None,
    clip: Any = None,
    input_forget: int = 0,
    **attributes: Any,
) -> Any:
    def cell(side: int, functions: Any, gates: Any, states: Any, r: Any, bias: Any) -> list[Any]:
        (h, c), (squash, of_input, of_output, *_) = states, functions
        *parts, new = np.split(gates + h @ r.T + bias, 4, 1)

        def gate(number: int, c: Any) -> Any:
            seen = 0 if peepholes is None else np.split(widened(peepholes)[side], 3)[number] * c
            return squash(_bounded(parts[number] + seen, clip))

        taken = gate(0, c)
        c = (1 - taken if input_forget else gate(2, c)) * c + taken * of_input(_bounded(new, clip))
        return [gate(1, c) * of_output(c), c]

    return _layer(cell, ["Sigmoid", "Tanh", "Tanh"], [x, w, r, b, lengths], [h, c], **attributes)
