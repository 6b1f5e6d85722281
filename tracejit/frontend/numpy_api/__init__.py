"""NumPy's functions on tracers. Importing a module registers its functions."""

from tracejit.frontend.numpy_api import (  # noqa: F401
    complex_numbers,
    creation,
    indexing,
    joining,
    products,
    protocols,
    reductions,
    shapes,
    special,
    ufuncs,
)
