"""Optimisers. They update nested arrays in place, and inside `compile` they fuse into the training step.

Their state is plain nested arrays, so it can be saved, copied and moved with `to_device` like the parameters.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tracejit import tree
from tracejit.frontend.operands import as_array
from tracejit.nn.arguments import floating, operator_function, updatable, widened

__all__ = ["adam", "adam_state", "adamw", "clip_by_norm", "sgd", "sgd_state"]

_MASTER = "state['master']"


def _is_setting(leaf: Any) -> bool:
    return leaf is None or isinstance(leaf, str | bool) or callable(leaf)


def _is_narrow(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.dtype.itemsize == 2


def _zeros(params: Any) -> Any:
    """Return zeros for each parameter.

    Narrow floats would round a small squared gradient to zero, so their state is float32.
    """

    def zeros(leaf: Any) -> Any:
        if _is_setting(leaf):
            return None
        array = updatable("each parameter", leaf)
        return np.zeros_like(array, np.float64 if array.dtype == np.float64 else np.float32)

    return tree.map_leaves(zeros, params)


def _masters(params: Any) -> dict[str, Any]:
    """Return the entry of a state that holds a float32 copy of each 16-bit parameter, if there are any.

    Most steps are too small to change a 16-bit float, so they add up in the copy.
    """
    if not any(map(_is_narrow, tree.leaves(params))):
        return {}
    return {"master": tree.map_leaves(lambda leaf: leaf.astype(np.float32) if _is_narrow(leaf) else None, params)}


@operator_function
def sgd_state(params: Any) -> dict[str, Any]:
    """Return the state that `sgd` needs for momentum, and for 16-bit parameters."""
    return {"velocity": _zeros(params), **_masters(params)}


@operator_function
def adam_state(params: Any) -> dict[str, Any]:
    """Return the state that `adam` and `adamw` need."""
    return {"step": np.zeros_like(as_array(0)), "mean": _zeros(params), "square": _zeros(params), **_masters(params)}


@operator_function
def sgd(params: Any, grads: Any, state: Any = None, *, rate: Any, momentum: Any = 0, weight_decay: Any = 0) -> None:
    """Take one step of SGD in place: velocity = momentum * velocity + gradient; parameter -= rate * velocity.

    Momentum and 16-bit parameters need `sgd_state(params)`.
    """
    _require_within(momentum=momentum)
    advice = "Make it once with sgd_state(params), and pass it on every step."
    if state is None and momentum != 0:
        raise TypeError(f"momentum needs a state. {advice}")
    slots = {} if state is None else _slots(state, params, "sgd_state", "velocity")
    rows = _rows("params", params, {"grads": grads, **slots})
    for weight, *_ in rows:
        if state is None and _is_narrow(weight.parameter):
            raise TypeError(f"a {weight.parameter.dtype} parameter needs a state, or small steps are lost. {advice}")
    for weight, gradient, *velocities in rows:
        change = _decayed(widened(gradient), weight.value, weight_decay)
        for velocity in velocities:
            velocity[...] = change = momentum * velocity + change
        weight.store(weight.value - rate * change)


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
    for weight, step in _adam_steps(params, grads, state, rate, beta1, beta2, eps, weight_decay):
        weight.store(weight.value - step)


@operator_function
def adamw(
    params: Any,
    grads: Any,
    state: Any,
    *,
    rate: Any = 1e-3,
    beta1: Any = 0.9,
    beta2: Any = 0.999,
    eps: Any = 1e-8,
    weight_decay: Any = 1e-2,
) -> None:
    """Take one step of Adam whose weight decay shrinks the parameters directly, and leaves the gradients alone."""
    for weight, step in _adam_steps(params, grads, state, rate, beta1, beta2, eps, 0):
        weight.store(weight.value - (step + as_array(rate * weight_decay, step.dtype) * weight.value))


@operator_function
def clip_by_norm(grads: Any, limit: Any) -> tuple[Any, Any]:
    """Return the gradients, scaled so that their joint Euclidean norm is at most `limit`, and their norm before.

    The norm is a float64, in which the squares of exploding float32 gradients do not overflow.
    """
    if not limit > 0:
        raise ValueError(f"limit must be positive, but is {limit}.")
    arrays = [floating("each gradient", leaf) for leaf in tree.leaves(grads) if not _is_setting(leaf)]
    norm = np.sqrt(sum((np.square(x.astype(np.float64)).sum() for x in arrays), as_array(0.0)))
    factor = np.where(is_within := norm <= limit, 1.0, limit / np.where(is_within, 1.0, norm))

    def clipped(leaf: Any) -> Any:
        if _is_setting(leaf):
            return leaf
        wide = widened(array := as_array(leaf))
        return (wide * as_array(factor, wide.dtype)).astype(array.dtype, copy=False)

    return tree.map_leaves(clipped, grads), norm


class _Weight(NamedTuple):
    """A parameter, and its float32 copy if it has 16 bits."""

    parameter: Any
    master: Any

    @property
    def value(self) -> Any:
        """The copy, except where the parameter has been assigned since the last step."""
        parameter, master = self
        if master is None:
            return parameter
        return np.where(master.astype(parameter.dtype) == parameter, master, widened(parameter))

    def store(self, value: Any) -> None:
        if self.master is not None:
            self.master[...] = value
        self.parameter[...] = value if self.master is None else self.master


def _adam_steps(
    params: Any, grads: Any, state: Any, rate: Any, beta1: Any, beta2: Any, eps: Any, weight_decay: Any
) -> Iterator[tuple[_Weight, Any]]:
    """Advance Adam's state, and yield each parameter with what is to be taken off it."""
    _require_within(beta1=beta1, beta2=beta2)
    slots = _slots(state, params, "adam_state", "mean", "square", "step")
    step = slots.pop("state['step']")
    rows = _rows("params", params, {"grads": grads, **slots})
    step += 1
    # The corrections are scalars, computed once and in float64, where 1 - beta ** step keeps its digits.
    stride, gain = rate / (1 - beta1**step), 1 / np.sqrt(1 - beta2**step)
    for weight, gradient, mean, square in rows:
        gradient = _decayed(gradient.astype(mean.dtype), weight.value, weight_decay)
        mean[...] = beta1 * mean + (1 - beta1) * gradient
        square[...] = beta2 * square + (1 - beta2) * np.square(gradient)
        spread = np.sqrt(square) * as_array(gain, mean.dtype) + eps
        yield weight, as_array(stride, mean.dtype) * mean / spread


def _decayed(gradient: Any, parameter: Any, weight_decay: Any) -> Any:
    return gradient if weight_decay == 0 else gradient + weight_decay * parameter


def _require_within(**factors: Any) -> None:
    for name, factor in factors.items():
        if not 0 <= factor < 1:
            raise ValueError(f"{name} must be at least 0 and less than 1, but is {factor}.")


def _slots(state: Any, params: Any, maker: str, *keys: str) -> dict[str, Any]:
    """Return a state's entries by name. One that was saved without the float32 copies gains them."""
    if not isinstance(state, dict) or set(state) - {"master"} != set(keys):
        raise TypeError(f"state must be the dict that {maker}(params) returns, with the keys {keys}.")
    if "master" not in state:
        for key, entry in _masters(params).items():
            state[key] = entry
    return {f"state[{key!r}]": state[key] for key in (*keys, "master") if key in state}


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
    parameter, row = updatable(path, params), {}
    for name, other in others.items():
        if name != _MASTER or _is_narrow(parameter):
            row[name] = as_array(other) if name == "grads" else updatable(name, other)
            if (shape := row[name].shape) != parameter.shape:
                raise ValueError(f"{path} has shape {parameter.shape}, but its entry in {name} has shape {shape}.")
    return [[_Weight(parameter, row.pop(_MASTER, None)), *row.values()]]
