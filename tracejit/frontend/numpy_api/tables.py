"""Every NumPy function that is traced, and every library step that has a derivative."""

from tracejit.frontend.core.registry import Registry
from tracejit.frontend.numpy_api import (
    array_api,
    assembling,
    choosing,
    complex_numbers,
    conversions,
    creation,
    einsum,
    joining,
    linear_algebra,
    masked_functions,
    matrices,
    padded_functions,
    polynomials,
    products,
    quadrature,
    record_arrays,
    reductions,
    rosenbrock,
    sample_derivatives,
    shapes,
    special,
    statistics,
    step_derivatives,
    ufuncs,
    windows,
)
from tracejit.frontend.numpy_api.linalg import (
    banded,
    determinants,
    exponential,
    factorizations,
    pseudoinverses,
    solves,
    spectra,
)
from tracejit.frontend.numpy_api.signals import cosine_transforms, image_filters, interpolation, resampling, time_series
from tracejit.frontend.numpy_api.stats import densities, summaries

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
    polynomials.implements,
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
# SciPy is never imported, so its functions are filed by name until traced code reaches them.
SCIPY_FUNCTIONS = Registry(quadrature.implements, rosenbrock.implements, special.implements)
DERIVATIVES = Registry(
    array_api.derivative_of,
    cosine_transforms.derivative_of,
    image_filters.derivative_of,
    interpolation.derivative_of,
    polynomials.derivative_of,
    quadrature.derivative_of,
    resampling.derivative_of,
    time_series.derivative_of,
    special.derivative_of,
    summaries.derivative_of,
    densities.derivative_of,
    determinants.derivative_of,
    banded.derivative_of,
    exponential.derivative_of,
    factorizations.derivative_of,
    pseudoinverses.derivative_of,
    solves.derivative_of,
    spectra.derivative_of,
    sample_derivatives.derivative_of,
    step_derivatives.derivative_of,
)
