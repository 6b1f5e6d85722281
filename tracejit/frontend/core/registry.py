"""Tables of NumPy's functions and what stands for each in a trace."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

SomeImplementation = TypeVar("SomeImplementation", bound=Callable[..., Any])


class Registry(dict[Any, Callable[..., Any]]):
    """A table that is filled by using it as a decorator: `@table(np.sum)` files a function under `np.sum`.

    Each module has a table of its own, and `numpy_api` merges them, so importing a module changes nothing elsewhere.
    """

    def __init__(self, *parts: Registry) -> None:
        """Start with the entries of `parts`. A later part overrides an earlier one."""
        super().__init__(entry for part in parts for entry in part.items())
        self.creators: set[Any] = {key for part in parts for key in part.creators}

    def __call__(self, *keys: Any, creates: bool = False) -> Callable[[SomeImplementation], SomeImplementation]:
        """Return a decorator that files its function under each key.

        A function that `creates` arrays is used even when none of its arguments is traced.
        """

        def register(function: SomeImplementation) -> SomeImplementation:
            self.update(dict.fromkeys(keys, function))
            self.creators.update(keys if creates else ())
            return function

        return register

    def wrapping(
        self, ordinary: Registry, applies: Callable[[tuple], bool], *keys: Any
    ) -> Callable[[Callable[..., Any]], None]:
        """Return a decorator that extends what `ordinary` has under each key, and files the result here.

        The calls for which applies(args) holds go to wrapper(function, *args, **kwargs), and the rest to the function.
        """

        def extended(wrapper: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(function)
            def implementation(*args: Any, **kwargs: Any) -> Any:
                return wrapper(function, *args, **kwargs) if applies(args) else function(*args, **kwargs)

            return implementation

        def register(wrapper: Callable[..., Any]) -> None:
            for key in keys:
                self(key, creates=key in ordinary.creators)(extended(wrapper, ordinary[key]))

        return register
