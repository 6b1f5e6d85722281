"""A tracing JIT compiler with automatic differentiation for unmodified NumPy code."""

import importlib as _importlib
import typing as _typing

from tracejit import nn, optim
from tracejit.commands.benchmark import benchmark
from tracejit.config import VERSION as __version__
from tracejit.config import may_have_peers as _may_have_peers
from tracejit.errors import DeviceError, FallbackWarning, RetraceWarning, TraceError
from tracejit.interop.torch import to_torch
from tracejit.jit.api import compile, devices, to_device
from tracejit.transforms.control import cond, scan, while_loop
from tracejit.transforms.custom import custom_vjp, stop_gradient
from tracejit.transforms.gradients import grad, value_and_grad, vjp
from tracejit.transforms.jacobians import hessian, jacobian, jvp
from tracejit.transforms.mapping import vmap
from tracejit.tree import freeze

__all__ = [
    "DeviceError",
    "FallbackWarning",
    "RetraceWarning",
    "TraceError",
    "__version__",
    "benchmark",
    "compile",
    "cond",
    "custom_vjp",
    "devices",
    "freeze",
    "grad",
    "hessian",
    "jacobian",
    "jvp",
    "nn",
    "optim",
    "scan",
    "stop_gradient",
    "to_device",
    "to_torch",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]

if _typing.TYPE_CHECKING:
    from tracejit import distributed as distributed
else:

    def __getattr__(name):
        """`distributed` is imported on first use, which is how a rank knows that its program means to use MPI."""
        if name == "distributed":
            return _importlib.import_module("tracejit.distributed")
        raise AttributeError(f"module 'tracejit' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), "distributed"})

    if _may_have_peers():
        from tracejit import launcher as _launcher

        _launcher.become_rank()
        if _launcher.expects_collectives():
            __getattr__("distributed")
