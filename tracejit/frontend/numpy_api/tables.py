"""Every NumPy function that is traced, and every library step that has a derivative."""

from tracejit.frontend.core.registry import Registry
from tracejit.frontend.numpy_api import (
    array_api,
    assembling,
    choosing,
    complex_numbers,
    conversions,
    creation,
    densities,
    determinants,
    einsum,
    joining,
    linear_algebra,
    masked_functions,
    matrices,
    padded_functions,
    products,
    record_arrays,
    reductions,
    sample_derivatives,
    shapes,
    statistics,
    step_derivatives,
    ufuncs,
    windows,
)

FUNCTIONS = Registry(
    array_api.implements,
    assembling.implements,
    choosing.implements,
    complex_numbers.implements,
    conversions.implements,
    creation.implements,
    einsum.implements,
    joining.implements,
    linear_algebra.implements,
    matrices.implements,
    products.implements,
    record_arrays.implements,
    reductions.implements,
    shapes.implements,
    statistics.implements,
    ufuncs.implements,
    windows.implements,
    masked_functions.implements,  # these two come last, since each wraps some of those before it
    padded_functions.implements,
)
DERIVATIVES = Registry(
    array_api.derivative_of,
    densities.derivative_of,
    determinants.derivative_of,
    sample_derivatives.derivative_of,
    step_derivatives.derivative_of,
)
