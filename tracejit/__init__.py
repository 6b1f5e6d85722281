"""A tracing JIT compiler with automatic differentiation for unmodified NumPy code."""

from tracejit import nn, optim
from tracejit.api import compile, devices, to_device
from tracejit.compiled import RetraceWarning
from tracejit.config import VERSION as __version__
from tracejit.errors import DeviceError, FallbackWarning, TraceError
from tracejit.transforms.gradients import grad, value_and_grad, vjp
from tracejit.tree import freeze

__all__ = [
    "DeviceError",
    "FallbackWarning",
    "RetraceWarning",
    "TraceError",
    "__version__",
    "compile",
    "devices",
    "freeze",
    "grad",
    "nn",
    "optim",
    "to_device",
    "value_and_grad",
    "vjp",
]
