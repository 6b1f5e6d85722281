"""`to_torch`: a NumPy function as one operation of PyTorch's autograd.

The forward program runs before autograd is told of it, in the caller's own grad mode. So a tensor that requires grad
and is not among the arguments is an error, where inside a `Function` it would silently get no gradient.
"""

from __future__ import annotations

import functools
import types
from typing import Any

import numpy as np

from tracejit import foreign, tree
from tracejit.errors import TraceError
from tracejit.frontend.core.wrapper import WrappedAnnotations
from tracejit.frontend.operands import as_array
from tracejit.interop.tensors import as_tensor, pytorch
from tracejit.jit import pickling
from tracejit.jit.api import Function, require_callable, wrapping
from tracejit.jit.compiled import Compiled
from tracejit.jit.options import ALWAYS_TRACED, Options
from tracejit.runtime.cuda.arrays import DeviceArray
from tracejit.transforms.gradients import vjp

_ARRAYS = (np.ndarray, np.generic, float, complex, DeviceArray)


def to_torch(fn: Function) -> Function:
    """Return `fn`, compiled, as a function of PyTorch tensors that autograd can differentiate once.

    `fn` sees NumPy arrays in place of the tensors in its nested arguments. The arrays and floats that it returns
    become tensors. If it is compiled already, its options stand.
    """
    require_callable("to_torch", fn)
    return TorchFunction(fn)


class TorchFunction:
    __annotations__ = WrappedAnnotations()

    def __init__(self, function: Function) -> None:
        pytorch()
        functools.update_wrapper(self, function, updated=())
        self._function = function

        def compiled(body: Function, options: Options) -> Compiled:
            body = functools.update_wrapper(functools.partial(body), function, updated=())
            return wrapping(function, body, options)

        strict = isinstance(function, Compiled) and function.options.strict
        self._plain = compiled(functools.partial(_without_gradients, function), Options(strict=strict))
        self._forward = compiled(functools.partial(_forward, function), ALWAYS_TRACED)
        self._backward = compiled(_backward, ALWAYS_TRACED)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        torch = pytorch()
        # torch.compile would follow the call into our own code. Asking it not to imports it, which takes seconds.
        call = torch.compiler.disable(self._call) if torch.compiler.is_compiling() else self._call
        return call(args, kwargs)

    def _call(self, args: tuple, kwargs: dict) -> Any:
        torch = pytorch()
        if torch._C._are_functorch_transforms_active():
            raise NotImplementedError(
                "torch.func cannot transform a function from to_torch. Apply tracejit's transform of the same name to "
                "the function, and wrap the result."
            )
        tensors = {id(leaf): leaf for leaf in tree.leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)}
        if any(torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors.values()):
            raise NotImplementedError("to_torch has no forward mode. Use tracejit.jvp on the function that it wraps.")
        inputs = [tensor for tensor in tensors.values() if tensor.requires_grad and torch.is_grad_enabled()]
        if not inputs:
            return _tensors_of(self._plain(*args, **kwargs))

        versions = [(tensor, tensor._version) for tensor in tensors.values() if not tensor.is_inference()]
        detached = {id(tensor): tensor.detach() for tensor in inputs}
        result, pullback = self._forward(list(detached.values()), *_replaced(detached, args, kwargs))
        result = _tensors_of(result)
        outputs = [leaf for leaf in tree.leaves(result) if _is_differentiable(leaf)]
        # What the function itself updates, such as running statistics, may be updated again before the backward pass.
        watched = [tensor for tensor, version in versions if tensor._version == version]
        step = _TorchCall(self._backward, pullback, result, outputs, watched)
        attached = iter(_operation().apply(step, *inputs) if outputs else ())
        return tree.map_leaves(lambda leaf: next(attached) if _is_differentiable(leaf) else leaf, result)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple:
        return pickling.reduced(self, self._function)

    def __repr__(self) -> str:
        return f"<to_torch of {self._function!r}>"


def _replaced(replacements: dict[int, Any], args: Any, kwargs: dict) -> tuple[list, dict]:
    """Return the arguments with some objects replaced, by id.

    An argument that holds none of them stays the same object, so that changes to it reach the caller.
    """

    def argument(nested: Any) -> Any:
        if not any(id(leaf) in replacements for leaf in tree.leaves(nested)):
            return nested
        return tree.map_leaves(lambda leaf: replacements.get(id(leaf), leaf), nested)

    return [*map(argument, args)], {key: argument(item) for key, item in kwargs.items()}


def _without_gradients(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Run the function for a call that needs no gradients.

    A result may be an argument or a captured array, which a write to the tensor must not reach.
    """
    result = function(*args, **kwargs)
    return tree.map_leaves(lambda leaf: leaf.copy("K") if isinstance(leaf, np.ndarray) else leaf, result)


def _forward(function: Function, inputs: list[Any], args: list[Any], kwargs: dict) -> tuple[Any, Function]:
    def of_inputs(copies: list[Any]) -> Any:
        given, keywords = _replaced({id(x): copy for x, copy in zip(inputs, copies)}, args, kwargs)
        result = function(*given, **keywords)
        for copy in copies:
            if (line := copy.storage.written_at) is not None:
                raise TraceError("this writes to a tensor that requires grad. Write to a copy of it.", line)
        # Autograd has to know which tensors share memory, so results share none.
        return tree.map_leaves(lambda leaf: as_array(leaf).copy() if isinstance(leaf, _ARRAYS) else leaf, result)

    return vjp(of_inputs, inputs)


def _backward(pullback: Function, cotangents: Any) -> list[Any]:
    """Run the backward pass.

    PyTorch's gradients in complex numbers are the conjugates of ours.
    """

    def conjugate(x: Any) -> Any:
        return as_array(np.conj(x)) if x is not None and x.dtype.kind == "c" else x

    return tree.map_leaves(conjugate, pullback(tree.map_leaves(conjugate, cotangents))[0])


def _is_differentiable(leaf: Any) -> bool:
    return foreign.is_tensor(leaf) and (leaf.is_floating_point() or leaf.is_complex())


def _tensors_of(result: Any) -> Any:
    def converted(leaf: Any) -> Any:
        if not isinstance(leaf, _ARRAYS):
            return leaf
        if type(leaf) is DeviceArray:
            return as_tensor(leaf)
        array = np.asarray(leaf)
        return as_tensor(array if array.dtype.isnative else array.astype(array.dtype.newbyteorder()))

    return tree.map_leaves(converted, result)


class _TorchCall:
    """One call, as an operation of PyTorch's autograd.

    Autograd keeps the residuals, so that it frees them after the backward pass, and hooks see them.
    """

    def __init__(self, backward: Function, pullback: Any, result: Any, outputs: list, watched: list) -> None:
        *fixed, saved = pullback.args
        residuals = [x for x in saved if type(x) is not int]
        self._sizes = saved[len(residuals) :]  # the values of symbolic sizes, which come last
        self._backward, self._pullback = backward, functools.partial(pullback.func, *fixed)
        self._layout, self.residual_count = tree.map_leaves(_is_differentiable, result), len(residuals)
        self.handed_over: tuple[list, list] | None = outputs, [*map(as_tensor, residuals), *watched]

    def gradients(self, residuals: Any, cotangents: Any) -> list[Any]:
        given = iter(cotangents)
        nested = tree.map_leaves(lambda is_given: _resolved(next(given)) if is_given else None, self._layout)
        return _tensors_of(self._backward(functools.partial(self._pullback, [*residuals, *self._sizes]), nested))


def _resolved(tensor: Any) -> Any:
    return tensor.detach().resolve_conj().resolve_neg()


@functools.cache
def _operation() -> Any:
    torch = pytorch()
    base: Any = torch.autograd.Function

    class Tracejit(base):
        @staticmethod
        def forward(context: Any, step: Any, *inputs: Any) -> tuple:
            (outputs, saved), step.handed_over = step.handed_over, None
            context.step, context.devices = step, [tensor.device for tensor in inputs]
            context.save_for_backward(*saved)
            return tuple(outputs)

        @staticmethod
        def backward(context: Any, *cotangents: Any) -> tuple:
            saved, count = context.saved_tensors, context.step.residual_count
            gradients = context.step.gradients(saved[:count], cotangents)
            gradients = [gradient.to(device) for gradient, device in zip(gradients, context.devices)]
            if torch.is_grad_enabled():  # left as constants, they would give second derivatives of zero
                gradients = TracejitGradient.apply(gradients, *saved[count:], *cotangents)
            return None, *gradients

    class TracejitGradient(base):
        @staticmethod
        def forward(context: Any, gradients: list[Any], *sources: Any) -> tuple:
            return tuple(gradients)

        @staticmethod
        def backward(context: Any, *cotangents: Any) -> tuple:
            raise RuntimeError(
                "a function from to_torch can be differentiated only once. For a second derivative, take the first "
                "with tracejit and wrap that: to_torch(tracejit.grad(f))."
            )

    return Tracejit
