"""A tracing JIT compiler with automatic differentiation for unmodified NumPy code.

Each public name is imported when it is first used, so a program pays only for what it needs.
"""

import contextvars as _contextvars
import importlib as _importlib
import typing as _typing

from tracejit import config as _config
from tracejit import migrations as _migrations
from tracejit.config import VERSION as __version__
from tracejit.errors import DeviceError, FallbackWarning, RetraceWarning, TraceError

__all__ = [
    "DeviceError",
    "FallbackWarning",
    "RetraceWarning",
    "TraceError",
    "__version__",
    "benchmark",
    "checkpoint",
    "compile",
    "cond",
    "custom_vjp",
    "devices",
    "empty_cache",
    "freeze",
    "from_onnx",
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

_migrations.install()

if _typing.TYPE_CHECKING:
    from tracejit import distributed as distributed
    from tracejit import nn, optim
    from tracejit.commands.benchmark import benchmark
    from tracejit.interop.onnx.model import from_onnx
    from tracejit.interop.torch import to_torch
    from tracejit.jit.api import compile, devices, empty_cache, to_device
    from tracejit.transforms.checkpointing import checkpoint
    from tracejit.transforms.control import cond, scan, while_loop
    from tracejit.transforms.custom import custom_vjp, stop_gradient
    from tracejit.transforms.gradients import grad, value_and_grad, vjp
    from tracejit.transforms.jacobians import hessian, jacobian, jvp
    from tracejit.transforms.mapping import vmap
    from tracejit.tree import freeze
else:
    # The first use of `distributed` is also how a rank knows that its program means to use MPI.
    _SUBMODULES = ("distributed", "nn", "optim")
    _HOMES = {
        "commands.benchmark": ("benchmark",),
        "interop.onnx.model": ("from_onnx",),
        "interop.torch": ("to_torch",),
        "jit.api": ("compile", "devices", "empty_cache", "to_device"),
        "transforms.checkpointing": ("checkpoint",),
        "transforms.control": ("cond", "scan", "while_loop"),
        "transforms.custom": ("custom_vjp", "stop_gradient"),
        "transforms.gradients": ("grad", "value_and_grad", "vjp"),
        "transforms.jacobians": ("hessian", "jacobian", "jvp"),
        "transforms.mapping": ("vmap",),
        "tree": ("freeze",),
    }

    def __getattr__(name):
        home = name if name in _SUBMODULES else next((home for home in _HOMES if name in _HOMES[home]), None)
        if home is None:
            raise AttributeError(f"module 'tracejit' has no attribute {name!r}")
        with _config.few_collections():  # in an empty context, since traced code may be what asks
            module = _contextvars.Context().run(_importlib.import_module, f"tracejit.{home}")
        globals()[name] = found = module if home == name else getattr(module, name)
        return found

    def __dir__():
        return sorted({*globals(), *__all__, *_SUBMODULES})

    if _config.may_have_peers():
        from tracejit import launcher as _launcher

        _launcher.become_rank()
        if _launcher.expects_collectives():
            __getattr__("distributed")
