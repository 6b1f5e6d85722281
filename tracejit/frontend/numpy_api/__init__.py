"""NumPy's functions on tracers. Importing a module registers its functions."""

from tracejit.frontend.numpy_api import (  # noqa: F401
    assembling,
    choosing,
    complex_numbers,
    creation,
    einsum,
    indexing,
    joining,
    linear_algebra,
    masked_functions,
    matrices,
    products,
    protocols,
    reductions,
    shapes,
    special,
    statistics,
    step_derivatives,
    ufuncs,
    windows,
)
