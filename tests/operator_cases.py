"""The table's rows for filters, interpolation, transforms, quadrature, series, distributions and special functions."""

import numpy as np
from numpy import polynomial
from scipy import fft, fftpack, integrate, ndimage, signal, special, stats

from tests.cases import Case, Data, positive, real, unit
from tests.linalg_cases import in_parts
from tracejit.frontend.numpy_api.special_derivatives import SLOPES
from tracejit.frontend.numpy_api.stats.families import CONTINUOUS
from tracejit.frontend.numpy_api.stats.moments import MOMENTS

SECTIONS = signal.butter(3, 0.3, output="sos")
COUNTS = np.array([1, 2, 4])
BASES = {"polynomial": "poly", "chebyshev": "cheb", "legendre": "leg", "laguerre": "lag"}
BASES |= {"hermite": "herm", "hermite_e": "herme"}


def row(name, function, *args):
    return Case(name, in_parts(function), *args)


def stable(a):
    return a / 4 + (np.arange(a.shape[-1]) == 0)


def sections(change):
    return SECTIONS + change * [0.1, 0.1, 0.1, 0, 0.1, 0.1]


def with_holes(x):
    return np.where(np.arange(x.size).reshape(x.shape) % 7 == 3, np.nan, x)


SIGNALS = [
    row("lfilter", lambda b, a, x: signal.lfilter(b, stable(a), x, 0), real(4), unit(3), real(9, 2)),
    row(
        "lfilter zi", lambda b, a, x, z: signal.lfilter(b, stable(a), x, zi=z), real(2), unit(4), real(2, 2), real(1, 3)
    ),
    row("lfilter complex", lambda a, x: signal.lfilter([1j, 2], stable(a * 1j), x), unit(2), real(6)),
    row("sosfilt", lambda s, x, z: signal.sosfilt(sections(s), x, zi=z), unit(2, 6), real(7), real(2, 2)),
    row("steady states", lambda s: (signal.sosfilt_zi(sections(s)), signal.lfilter_zi(s[0], [3, 1])), unit(2, 6)),
    row("filtfilt", lambda b, a, x: signal.filtfilt(b, stable(a), x), real(2), unit(3), real(12)),
    row("sosfiltfilt", lambda x: signal.sosfiltfilt(SECTIONS, x, 0, "even"), real(13, 2)),
    row("savgol_filter", lambda x, step: signal.savgol_filter(x, 5, 2, 1, step), real(2, 8), positive()),
    row("detrend", lambda x: (signal.detrend(x, bp=[3]), signal.detrend(x, 0, "constant")), real(2, 7)),
    row("convolve2d symm", lambda x, w: signal.convolve2d(x, w, "same", "symm"), real(4, 3), real(2, 3)),
    row("fftconvolve axes", lambda x, w: signal.fftconvolve(x, w, "same", -1), real(2, 5), real(1, 4)),
    row("long correlate", lambda x, w: signal.correlate(x * 0.1j, w, "valid"), real(260), real(263)),
    row("hilbert", lambda x: (signal.hilbert(x), signal.hilbert(x, 5, 0)), real(3, 6)),
    row("resample", lambda x: (signal.resample(x, 9), signal.resample(x * (1 + 2j), 4, x[0], 1)), real(4, 7)),
    row("upfirdn", lambda h, x: signal.upfirdn(h, x, 3, 2), real(5), real(2, 4)),
    row("resample_poly", lambda x: signal.resample_poly(x, 4, 6), real(7, 2)),
    row("decimate", lambda x: (signal.decimate(x, 3, 2), signal.decimate(x, 2, ftype="fir")), real(11)),
    row("fftpack and fftshift", lambda x: fft.fftshift(fftpack.ifftn(fft.fft(x=x), shape=(2, 5))), real(3, 4)),
    row("fftfreq", lambda d: (np.fft.fftfreq(5, d), fft.rfftfreq(4, d=d)), positive()),
    row("ndimage.correlate", lambda x, w: ndimage.correlate(x, w, origin=(-1, 1)), real(4, 5), real(2, 3)),
    row(
        "ndimage.convolve",
        lambda x, w, c: ndimage.convolve(x, w, None, "constant", c, axes=0),
        real(4, 2),
        real(4),
        real(),
    ),
    row("ndimage 1-d", lambda x, w: (ndimage.convolve1d(x, w, 0), ndimage.correlate1d(x, w * 1j)), real(4, 5), real(2)),
    row("stencils", lambda x: (ndimage.laplace(x), ndimage.sobel(x, 0), ndimage.prewitt(x, mode="wrap")), real(4, 5)),
    row("gaussian_filter", lambda x, s: ndimage.gaussian_filter(x, s, (0, 1)), real(4, 9), positive(2)),
    row("gaussian_laplace", lambda x, s: ndimage.gaussian_laplace(x, s, mode="nearest"), real(4, 5), positive()),
    row("gaussian_gradient_magnitude", lambda x: ndimage.gaussian_gradient_magnitude(x, 1), real(4, 5)),
    row("uniform_filter", lambda x, c: ndimage.uniform_filter(x, (2, 5), None, "constant", c, -1), real(4, 5), real()),
    row(
        "spline_filter",
        lambda x: (ndimage.spline_filter(x), ndimage.spline_filter1d(x, 5, 0, mode="reflect")),
        real(70, 3),
    ),
    row("map_coordinates", lambda x, p, c: ndimage.map_coordinates(x, p + 1, cval=c), real(4, 5), real(2, 9), real()),
    row("shift", lambda x, by: ndimage.shift(x, by, order=2, mode="nearest"), real(6), real()),
    row("zoom", lambda x: ndimage.zoom(x, (1.5, 0.7), order=1, mode="reflect", grid_mode=True), real(4, 5)),
    row("rotate", lambda x, angle: ndimage.rotate(x, 20 * angle, (2, 0), False, order=1), real(4, 2, 5), positive()),
    row(
        "affine_transform",
        lambda x, m: ndimage.affine_transform(x, m, order=1, mode="grid-wrap"),
        real(4, 5),
        real(2, 3),
    ),
    row("dct", lambda x: (fft.dct(x), fft.idst(x, 3, 6, 0), fft.dctn(x, 1, norm="ortho"), fftpack.idct(x)), real(3, 4)),
    row("hfft", lambda x: (np.fft.hfft(x + 1j * x**2, 5), np.fft.ihfft(x), fft.hfft2(x, norm="forward")), real(3, 4)),
    row("logaddexp.accumulate", lambda x: (np.logaddexp.accumulate(x), np.logaddexp2.accumulate(x, 1)), real(3, 7)),
]


def over_samples(name, count):
    rule = getattr(integrate, name)
    return row(name, lambda y, x: (rule(y, x=np.cumsum(x), axis=0), rule(y, dx=x[0])), real(count, 3), positive(count))


def in_basis(module, prefix):
    val, vander, der = (getattr(getattr(polynomial, module), prefix + name) for name in ("val", "vander", "der"))
    return row(f"{prefix}val", lambda x, c: (val(x, c), vander(x, 2), der(c)), unit(3), real(4))


TRACED = [
    *[over_samples(name, 4) for name in ("trapezoid", "cumulative_trapezoid", "simpson", "cumulative_simpson")],
    row("romb", lambda y, dx: integrate.romb(y, dx), real(2, 9), positive()),
    row("chebval2d", lambda x, c: polynomial.chebyshev.chebval2d(*x, c), unit(2, 4), real(3, 2)),
    row("leggrid3d", lambda x, c: polynomial.legendre.leggrid3d(*x, c), unit(3, 2), real(3, 2, 2)),
    row("hermvander2d", lambda x: polynomial.hermite.hermvander2d(*x, [1, 2]), unit(2, 4)),
]
SERIES = [
    *[in_basis(module, prefix) for module, prefix in BASES.items()],
    row("lagint", lambda c: polynomial.laguerre.lagint(c, 2, lbnd=1, axis=1), real(2, 3)),
    row("polyder and polyint", lambda p: (np.polyder(p, 2), np.polyint(p, 2, p[:2])), real(4)),
    row("polyvalfromroots", polynomial.polynomial.polyvalfromroots, real(4), real(3)),
]

SHAPES = {"genextreme": [0.3], "genpareto": [-0.2], "reciprocal": [0.5, 3], "truncnorm": [-0.5, 1.7]}
SHAPES |= {"triang": [0.4], "wrapcauchy": [0.4]}


def continuous(name, methods):
    """Return a row that varies the point, the shapes, the location and the scale of a family."""
    family = getattr(stats, name)
    given = np.array([*SHAPES.get(name, [2.3, 1.7][: family.numargs]), 0.2, 1.3])
    chances = np.array([0.15, 0.55, 0.85])
    points = family.ppf(chances, *given)

    def evaluated(change):
        x, (*shapes, loc, scale) = change[:3], given + change[3:]
        frozen = family(*shapes, loc, scale=scale)
        return [getattr(frozen, method)(x + (chances if method in ("ppf", "isf") else points)) for method in methods]

    return row(f"{name} {' '.join(methods)}", evaluated, Data((3 + len(given),), -0.01, 0.01))


def discrete(name, *shapes):
    family = getattr(stats, name)
    methods = family.pmf, family.logpmf, family.sf, family.logcdf
    points = COUNTS // 4 if name == "bernoulli" else COUNTS
    return row(name, lambda p: [method(points, *shapes, p) for method in methods], Data((), 0.2, 0.8))


def summaries(name, given):
    """Return a row for those of a family's mean, deviation and entropy that have a derivative in its shapes."""
    family = getattr(stats, name)
    given = np.array(given.get(name) or [4.3, 5.7][: family.numargs])
    methods = [method for method, formula in zip(("mean", "std", "entropy"), MOMENTS[name]) if formula]
    counts = [6] if name.endswith("binom") and name != "nbinom" else []

    def evaluated(change):
        return [getattr(family, method)(*counts, *(given + change)) for method in methods]

    return row(f"{name} {' '.join(methods)}", evaluated, Data(given.shape, -0.01, 0.01))


CHANCES = {"bernoulli": [0.3], "betabinom": [2, 3], "binom": [0.3], "geom": [0.3], "nbinom": [2.5, 0.3]}

# A quantile's derivative needs both the density and the distribution function, so it checks all of a family.
DISTRIBUTIONS = [
    *[continuous(name, ["ppf"]) for name in CONTINUOUS if name not in ("erlang", "vonmises")],
    *[continuous(name, ["logcdf", "logsf"]) for name in ("gumbel_r", "invgauss", "lognorm", "truncnorm")],
    continuous("gamma", ["pdf", "logpdf", "cdf", "sf", "logsf", "isf"]),
    *[summaries(name, SHAPES | CHANCES | {"lognorm": [0.6]}) for name in MOMENTS if name != "erlang"],
    row("frozen summaries", lambda t: [getattr(stats.gamma(*t), m)() for m in ("mean", "var", "entropy")], positive(3)),
    row("median and interval", lambda t: (stats.t.median(*t), stats.t(*t).interval(t[0] / 9)), positive(3)),
    row("stats", lambda t: (stats.gamma.stats(*t), stats.gamma(2, *t[1:]).stats("sv")), positive(3)),
    row("multivariate entropy", lambda a: stats.multivariate_normal(a[0], a @ a.T + np.eye(3)).entropy(), real(3, 3)),
    row("discrete loc", lambda t: stats.poisson.ppf(0.3, 2, t) + stats.poisson.mean(2, t), real()),
    continuous("vonmises", ["logpdf"]),
    *[discrete(*given) for given in (["bernoulli"], ["binom", 6], ["geom"], ["poisson"], ["nbinom", 3])],
    row("nbinom n", lambda n: stats.nbinom.cdf(COUNTS, n, 0.4), positive()),
    row("betabinom", lambda s: stats.betabinom.logpmf(COUNTS, 6, *s), positive(2)),
    row("dirichlet", lambda x, a: stats.dirichlet.logpdf(x / 5, a), positive(2, 4), positive(3)),
    row("multinomial", lambda p: stats.multinomial(7, p / p.sum()).pmf(COUNTS), positive(3)),
]


def summary(name, *args, **options):
    function = getattr(stats, name)
    return row(name, lambda x: function(x, *args, **options), positive(5, 3))


SUMMARIES = [
    *[summary(name) for name in "zscore gzscore sem variation gmean hmean entropy median_abs_deviation".split()],
    *[summary(name, axis=None, bias=False) for name in ("skew", "kurtosis")],
    summary("moment", [2, 3], keepdims=True),
    summary("trim_mean", 0.2),
    row("entropy with zeros", lambda x: stats.entropy([x[0], 0, x[1]], [x[2], 0, 1]), positive(3)),
    row("pearsonr", lambda x: [*(r := stats.pearsonr(*x, axis=1)), r.correlation], real(2, 3, 5)),
    row("linregress", lambda x: [*(fit := stats.linregress(*x, "less")), fit.intercept_stderr], real(2, 6)),
    row("zmap", lambda x, y: stats.zmap(x, with_holes(y), ddof=1, nan_policy="omit"), real(2, 3), real(5, 3)),
    row("pmean", lambda x, w: stats.pmean(x, 2.5, axis=1, weights=w), positive(2, 3), positive(3)),
    row("nanmedian", lambda x: np.nanmedian(with_holes(x), 0), real(5, 3)),
    row("nanquantile", lambda x, q: np.nanquantile(with_holes(x), q, method="hazen"), real(5, 3), Data((2,), 0, 1)),
    row("nanpercentile", lambda x: np.nanpercentile(with_holes(x), [0, 30, 100], 1), real(3, 5)),
]


def special_function(name):
    """Return a row that varies each operand that has a slope. The others are orders and degrees."""
    slopes, function = SLOPES[name], getattr(special, name)
    offsets = [1.0] * (len(slopes) - 1) + [0.0]

    def evaluated(x):
        fixed = {"n": np.arange(3), "m": 0.4}
        return function(*[fixed.get(s, 1.5) if type(s) is str else x[n] + offsets[n] for n, s in enumerate(slopes)])

    return row(name, evaluated, Data((len(slopes), 3), 0.5, 0.9))


SPECIAL_FUNCTIONS = [
    *[special_function(name) for name in SLOPES if name not in ("gammasgn", "round")],
    row("gammasgn and round", lambda x: special.gammasgn(x) * special.round(x) * x, real(3)),
    row("np.i0", np.i0, Data((5,), -4, 4)),
    row("riemann zeta", lambda x: special.zeta(x + [-4, -0.5, 3]), Data((3,), 0, 0.5)),
    row("multigammaln", lambda a: special.multigammaln(a + 1, 3), positive(3)),
    row("factorial and comb", lambda x: (special.factorial(x), special.comb(x + 3, x**2)), positive(3)),
    row("polygamma", lambda x: special.polygamma([[0], [1]], x), positive(3)),
    row("sph_harm_y", lambda x: special.sph_harm_y(2, np.arange(-3, 4), *x), real(2, 7)),
    row("lambertw", special.lambertw, positive(3)),
    row("complex erf and wofz", lambda x: (special.erf(x * (1 + 0.5j)), special.wofz(x + 1j)), real(3)),
]

OPERATORS = SIGNALS + TRACED + SERIES + DISTRIBUTIONS + SUMMARIES + SPECIAL_FUNCTIONS
