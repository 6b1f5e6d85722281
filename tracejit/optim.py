"""Optimisers. They update nested arrays in place, and inside `compile` they fuse into the training step.

Their state is plain nested arrays, so it can be saved, copied and moved with `to_device` like the parameters.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tracejit import tree
from tracejit.frontend.operands import as_array
from tracejit.nn.arguments import operator_function, updatable

__all__ = ["adam", "adam_state", "sgd", "sgd_state"]


def _zeros(params: Any) -> Any:
    """Return zeros for each parameter.

    Narrow floats would round a small squared gradient to zero, so their state is float32.
    """

    def zeros(leaf: Any) -> Any:
        if leaf is None or isinstance(leaf, str | bool) or callable(leaf):
            return None
        array = updatable("each parameter", leaf)
        return np.zeros_like(array, np.float64 if array.dtype == np.float64 else np.float32)

    return tree.map_leaves(zeros, params)


@operator_function
def sgd_state(params: Any) -> dict[str, Any]:
    """Return the state that `sgd` needs for momentum."""
    return {"velocity": _zeros(params)}


@operator_function
def adam_state(params: Any) -> dict[str, Any]:
    """Return the state that `adam` needs."""
    return {"step": np.zeros_like(as_array(0)), "mean": _zeros(params), "square": _zeros(params)}


@operator_function
def sgd(params: Any, grads: Any, state: Any = None, *, rate: Any, momentum: Any = 0, weight_decay: Any = 0) -> None:
    """Take one step of SGD in place: velocity = momentum * velocity + gradient; parameter -= rate * velocity.

    Momentum needs `sgd_state(params)`.
    """
    _require_within(momentum=momentum)
    if state is None and momentum != 0:
        raise TypeError("momentum needs a state. Make it once with sgd_state(params), and pass it on every step.")
    slots = {} if state is None else _slots(state, "sgd_state", "velocity")
    for parameter, gradient, *velocities in _rows("params", params, {"grads": grads, **slots}):
        change = _decayed(gradient, parameter, weight_decay)
        for velocity in velocities:
            velocity[...] = change = momentum * velocity + change
        parameter[...] = parameter - rate * change


@operator_function
def adam(
    params: Any,
    grads: Any,
    state: Any,
    *,
    rate: Any = 1e-3,
    beta1: Any = 0.9,
    beta2: Any = 0.999,
    eps: Any = 1e-8,
    weight_decay: Any = 0,
) -> None:
    """Take one step of Adam, with bias correction. `state` comes from `adam_state(params)`."""
    _require_within(beta1=beta1, beta2=beta2)
    slots = _slots(state, "adam_state", "mean", "square", "step")
    step = slots.pop("state['step']")
    step += 1
    # The corrections are scalars, computed once and in float64, where 1 - beta ** step keeps its digits.
    stride, gain = rate / (1 - beta1**step), 1 / np.sqrt(1 - beta2**step)
    for parameter, gradient, mean, square in _rows("params", params, {"grads": grads, **slots}):
        gradient = _decayed(gradient.astype(mean.dtype), parameter, weight_decay)
        mean[...] = beta1 * mean + (1 - beta1) * gradient
        square[...] = beta2 * square + (1 - beta2) * np.square(gradient)
        spread = np.sqrt(square) * as_array(gain, mean.dtype) + eps
        parameter[...] = parameter - as_array(stride, mean.dtype) * mean / spread


def _decayed(gradient: Any, parameter: Any, weight_decay: Any) -> Any:
    return gradient if weight_decay == 0 else gradient + weight_decay * parameter


def _require_within(**factors: Any) -> None:
    for name, factor in factors.items():
        if not 0 <= factor < 1:
            raise ValueError(f"{name} must be at least 0 and less than 1, but is {factor}.")


def _slots(state: Any, maker: str, *keys: str) -> dict[str, Any]:
    if not isinstance(state, dict) or set(state) != set(keys):
        raise TypeError(f"state must be the dict that {maker}(params) returns, with the keys {keys}.")
    return {f"state[{key!r}]": state[key] for key in keys}


def _rows(path: str, params: Any, others: dict[str, Any]) -> list[list[Any]]:
    """Return each parameter with its counterparts, matched by key. One whose gradient is None is left alone."""
    if others["grads"] is None:
        return []
    branches = tree.branches(params)
    found = {name: tree.branches(other) for name, other in others.items()}
    for name, theirs in found.items():
        if set(theirs or ()) != set(branches or ()):
            wanted, given = ("no entries" if b is None else f"the entries {list(b)}" for b in (branches, theirs))
            raise ValueError(f"{name} must be nested like params: {path} has {wanted}, where {name} has {given}.")
    if branches is not None:
        below = {key: {name: theirs[key] for name, theirs in found.items() if theirs} for key in branches}
        return [row for key in branches for row in _rows(f"{path}[{key!r}]", branches[key], below[key])]
    row = [updatable(path, params)]
    for name, other in others.items():
        row.append(as_array(other) if name == "grads" else updatable(name, other))
        if row[-1].shape != params.shape:
            raise ValueError(f"{path} has shape {params.shape}, but its entry in {name} has shape {row[-1].shape}.")
    return [row]
