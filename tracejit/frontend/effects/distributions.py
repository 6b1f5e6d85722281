"""The distributions of `scipy.stats`, whose methods are library steps, and whose `rvs` is a draw."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tracejit.frontend.core.facade import Facade
from tracejit.frontend.core.trace import current_trace, refuse_opaque, run_operation
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.dispatch import attempt, call_library
from tracejit.frontend.effects.draws import CapturedGenerator, captured, draw
from tracejit.frontend.library.generators import global_generator
from tracejit.frontend.numpy_api.stats import densities
from tracejit.frontend.operands import traced_within

_OF_A_POINT = frozenset("pdf logpdf pmf logpmf cdf logcdf sf logsf ppf isf".split())
_METHODS = _OF_A_POINT | frozenset("mean median var std entropy interval moment stats support rvs".split())


def is_distribution(x: Any) -> bool:
    """Return whether x is one of the objects, such as `norm`, that `scipy.stats` itself holds."""
    kind = type(x)
    if not (kind.__module__.startswith("scipy.stats") and kind.__name__.endswith("_gen")):
        return False
    return any(x is member for member in vars(sys.modules["scipy.stats"]).values())


def is_frozen_distribution(x: Any) -> bool:
    """Return whether x is a frozen distribution of one variable, such as `norm(0, 2)`.

    Its `dist` is a private copy of SciPy's own.
    """
    kind = type(x)
    return kind.__module__.startswith("scipy.stats") and kind.__name__ in ("rv_continuous_frozen", "rv_discrete_frozen")


def _frozen_class(distribution: Any) -> type:
    module, kind = sys.modules[type(distribution).__module__], type(distribution)
    if (own := getattr(module, kind.__name__.removesuffix("_gen") + "_frozen", None)) is not None:
        return own
    name = "rv_discrete_frozen" if hasattr(kind, "pmf") else "rv_continuous_frozen"
    return getattr(sys.modules["scipy.stats._distn_infrastructure"], name)


@dataclass(frozen=True)
class _DistributionMethod:
    """A method of a SciPy distribution.

    Called with the arguments that the distribution was frozen with, if it was, and then with the method's own.
    """

    distribution: Any
    name: str

    @property
    def __objclass__(self) -> type:
        """The class that defines the method.

        It marks the method as SciPy's, so that it is watched for draws, which `cdf` may make.
        """
        return type(self.distribution)

    @property
    def __name__(self) -> str:
        """The method's name, such as `gamma.logpdf`, under which its derivative is filed."""
        return f"{type(self.distribution).__name__.removesuffix('_gen')}.{self.name}"

    def __call__(self, frozen: Any, /, *args: Any, **kwargs: Any) -> Any:
        if frozen is not None and self.name in _OF_A_POINT and len(args) == 1 and hasattr(self.distribution, "numargs"):
            # Freezing a distribution takes ten times as long as using it.
            return getattr(self.distribution, self.name)(*args, *frozen[0], **kwargs, **frozen[1])
        distribution = self.distribution if frozen is None else self.distribution(*frozen[0], **frozen[1])
        return getattr(distribution, self.name)(*args, **kwargs)

    def sample(self, generator: Any, frozen: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self(frozen, *args, random_state=generator, **kwargs)


class Distribution(Facade):
    __slots__ = ("_frozen", "_kind", "_real")
    _what = "a distribution"

    def __init__(self, real: Any, frozen: Any = None) -> None:
        self._real, self._frozen, self._kind = real, frozen, type(real) if frozen is None else _frozen_class(real)

    def __call__(self, *args: Any, **kwargs: Any) -> Distribution:
        if self._frozen is not None or "seed" in kwargs:
            refuse_opaque("this distribution cannot be compiled. Pass its parameters to the method instead.")
        return Distribution(self._real, (args, kwargs))

    def _attribute(self, name: str) -> Any:
        if name not in _METHODS:
            self._refuse(f"`.{name}`")
        return partial(run_operation, name, self._call, _DistributionMethod(self._real, name))

    def _call(self, method: _DistributionMethod, /, *args: Any, **kwargs: Any) -> Any:
        has_formula = type(self._real).__name__ == "norm_gen" and method.name in densities.NORMAL
        if has_formula and any(type(x) is Tracer and not x.known for x in traced_within([self._frozen, args, kwargs])):
            return attempt(method.name, partial(densities.normal, method.name), method, (self._frozen, *args), kwargs)
        if method.name != "rvs":
            return call_library(method.__name__, method, self._frozen, *args, **kwargs)
        generator = kwargs.pop("random_state", None)
        if generator is None:
            guard_function, generator = current_trace().guard_function, global_generator()
            if self._real.random_state is not generator:
                refuse_opaque(
                    "a distribution with a generator of its own cannot be compiled. Pass it as `random_state`."
                )
            guard_function.require(
                f"{guard_function.constant(self._real)}.random_state is {guard_function.constant(generator)}"
            )
        elif type(generator) is not CapturedGenerator:
            generator = CapturedGenerator(np.random.RandomState(int(generator)), None)
        return draw("rvs", method.sample, captured(generator), self._frozen, *args, **kwargs)
