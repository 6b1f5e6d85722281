"""The forms of single statements. `Blanks` says what may stand in each pair of braces.

A form that begins with ! is left out of differentiated programs: it has no derivative, or a singular one.
"""

import math

import numpy as np

DTYPES = "bool int8 uint8 int16 int32 uint32 int64 uint64 float16 float32 float64 complex64 complex128".split()


def _forms(text):
    return [form.strip() for line in text.strip().splitlines() for form in line.split(";")]


ARITHMETIC = _forms("""
    {x} + {y}; {x} - {y}; {x} * {y}; {x} / {y}; {x} + {y} * {z}; {x} * {c} - {y}; {c} - {x}; -{x}; {x} // {y}; {x} % {y}
    {x} ** 2; {x} % 3; {x} // 2; {x} / {c}; !abs({x}); abs({x} + 0.3); np.square({x})
    {x} > {y}; {x} == {y}; {x} <= {c}; {x} != {x}; !{x} & {y}; !{x} | {y}; !{x} ^ {y}; !~{x}; !{x} << {y}; !{x} >> 2
    np.where({mask}, {x}, {y}); np.where({mask}, {c}, {x}); np.where({x} > 0, np.sqrt({x}), {y}); !np.sqrt({x})
    np.maximum({x}, {y}); np.minimum({x}, {c}); np.fmax({x}, {y}); np.clip({x}, -1, 2); np.clip({x}, {y}, None)
    np.sign({x}); np.floor({x}); np.ceil({x}); np.rint({x}); np.trunc({x}); np.round({x}); np.fmod({x}, {y})
    !np.isnan({x}); !np.isfinite({x}); !np.signbit({x}); np.copysign({x}, {y}); !np.nan_to_num({x}, posinf=9, neginf=-9)
    np.logical_and({x}, {y}); np.logical_not({x}); {mask} & {other_mask}; {x} * {mask}; !np.heaviside({x}, {y})
    {x}.astype("{dtype}"); {x}.astype("{dtype}") + {y}; np.asarray({x}, dtype="{dtype}")
    np.add({x}, {y}, dtype="{dtype}"); np.reciprocal({x} + 0.3)
    {x}.real; {x}.imag; np.conj({x}); {x} + 1j * {y}; {x} * (1 - 2j); np.select([{mask}, {other_mask}], [{x}, {y}], 1)
    np.round({x}, 1); np.divmod({x}, {y})[1]; !np.modf({x})[0]; !np.frexp({x})[1]; !np.ldexp({x}, 2)
    np.isclose({x}, {y}); np.allclose({x}, {y}); np.isposinf({x}); np.fix({x})
    !np.nextafter({x}, {y}); np.fmin({x}, {y}); np.logical_xor({x}, {y}); np.choose({mask} * 1, [{x}, {y}])
    np.polyval([1, -2, 3], {x}); {x} * float({scalar}); {x} + int({scalar}); {x} - {scalar}.item(); {c} / {x}
    {x} * math.floor({scalar}); {x} + {mask}.sum(); {x} * len({x}[{mask}]); np.array([{scalar}, {c}, {x}.size])
""")
# SciPy's erfc is no reference above 0.5: it loses digits there, and flushes its far tail to zero.
MATH = _forms("""
    np.exp({x}); np.tanh({x}); np.sin({x}); np.cos({x}); !np.log({x}); np.log1p({x} * {x}); np.expm1({x}); np.exp2({x})
    !np.tan({x}); np.sinh({x}); np.arctan({x}); !np.arcsin({x}); np.arcsinh({x}); !np.log2({x}); !np.cbrt({x}); {x} ** 3
    !{x} ** {y}; !{x} ** 0.5; 2.0 ** {x}; np.sqrt({x} * {x} + 1); !np.arctan2({x}, {y}); np.hypot({x}, 1.5)
    np.logaddexp({x}, {y}); np.exp(1j * {x}); !np.angle({x}); special.erf({x}); special.expit({x})
    special.logsumexp({x}, axis={axis}); special.softmax({x}, axis={axis})
    np.cosh({x}); !np.arccos({x}); !np.arctanh({x}); !np.log10({x}); !{x} ** -1.5; {x} ** s
    {x} * math.exp({scalar}); {x} / math.sqrt(abs({scalar}) + 1); np.float_power({x}, 3)
    special.erfc(np.minimum({x}, 0.5))
""")
REDUCTIONS = _forms("""
    {x}.sum(); {x}.sum({over}); np.sum({x}, {over}); {x} - {x}.sum(axis={axes}, keepdims=True); {x}.mean({over})
    {x}.max({over}); np.min({x}, {over}); {x} - {x}.max(axis={axis}, keepdims=True); np.prod({x}, {over})
    {x}.var({over}); np.average({x}); !np.nanmean({x})
    !np.std({x}, {over}); {x}.argmax(); np.argmin({x}, axis={axis}); {x}.any({over}); np.all({mask}, {over})
    np.count_nonzero({x}, {over}); np.cumsum({x}, axis={axis}); {x}.cumsum(); np.cumprod({x}, axis={axis}); np.ptp({x})
    np.add.reduce({x}, axis={axis}); np.maximum.reduce({x}, axis={axis}); np.maximum.accumulate({x}, axis={axis})
    np.linalg.norm({x} + 0.3); !np.linalg.norm({x}, axis={axis}); np.trace({matrix}); !np.nansum({x}, {over})
    np.sum({x}, where={mask}); {x}.max(initial=0); np.diff({x}, axis={axis}); {x}.sum(dtype="{dtype}")
    !np.nanmax({x}, {over}); np.trapezoid({x}, axis={axis}); np.gradient({x}, axis={axis}); np.array_equal({x}, {y})
    np.logical_or.accumulate({mask}, axis={axis}); {x}.mean(axis={axis}, where={mask}); sum({vector}[:5])
    np.linalg.norm({x}.ravel() + 0.3, np.inf); {x}.var(ddof=1); np.unravel_index({x}.argmax(), {x}.shape)[0]
""")
PRODUCTS = _forms("""
    {x} @ {right}; {x} @ {row}; np.dot({x}, {right}); {matrix} @ {matrix}.T; np.inner({x}, {row}); np.vdot({x}, {whole})
    np.outer({vector}, {row}); np.tensordot({x}, {right}, 1); np.subtract.outer({vector}, {row})
    np.einsum("...i,ij->j...", {x}, {right}); np.einsum("...i,...i->...", {x}, {whole}); np.einsum("ii->i", {square})
    np.einsum("ij,kj,k->i", {matrix}, {matrix}, {matrix}[:, 0]); np.convolve({vector}, {row}, "{mode}")
    sliding_window_view({x}, {width}, axis={axis}).sum(-1); np.kron({vector}, {row}[:3])
    np.correlate({vector}, {row}, "{mode}"); np.linalg.vecdot({x}, {whole}); {matrix}.T @ {matrix}; {row} @ {right}
    np.einsum("ijkl,mkl->mij", sliding_window_view({matrix}, (2, 2)), np.stack([{matrix}[:2, :2], {matrix}[-2:, -2:]]))
""")
VIEWS = _forms("""
    {x}[{section}]; {x}[{section}]; {x}[{section}]; {x}.T; {x}.transpose({order}); {x}.reshape({regrouped}); {x}.ravel()
    {x}.T.reshape({regrouped}); np.flip({x}, {axis}); np.swapaxes({x}, 0, -1); np.moveaxis({x}, {axis}, 0)
    np.expand_dims({x}, {axis}); np.broadcast_to({x}, (2, *{x}.shape)); np.atleast_2d({x}); np.diagonal({matrix})
    np.array_split({x}, 2, axis={axis})[1]; sliding_window_view({x}, {width}, axis={axis})
    np.rot90({matrix}); {x}.squeeze()
""")
COPIES = _forms("""
    {x}.copy(); {x}.flatten(); np.array({x}); np.zeros_like({x}); np.full({x}.shape, {c}); np.ones({x}.shape, "{dtype}")
    np.concatenate([{x}, {whole}], axis={axis}); np.stack([{x}, {whole}], axis={axis}); np.hstack([{x}, {x}])
    np.array([{x}, {whole}]); np.roll({x}, {shift}, axis={axis}); np.roll({x}, {shift}); np.tile({x}, 2)
    np.repeat({x}, 2, axis={axis}); np.pad({x}, (1, 2)); np.pad({x}, 2, mode="{padding}"); np.triu({matrix}, {shift})
    np.tril({matrix}); np.diag({vector}[:9]); np.diag({matrix}); np.append({x}, {y}); np.delete({x}, 0, axis={axis})
    {x} * np.arange({x}.shape[-1]); {square} + np.eye(len({square})); np.meshgrid({vector}[:9], {row})[1]
    np.insert({x}, 1, {c}, axis={axis}); np.block([{x}, {whole}]); np.resize({x}, (3, 5)); np.asfortranarray({x})
    np.r_[{vector}, {scalar}]; np.column_stack([{vector}, {vector} * 2]); np.fft.fftshift({x}); {x}.flatten("F")
""")
GATHERS = _forms("""
    {x}[{before}{indices}]; {x}[{before}{computed}]; np.take({x}, {computed}, axis={axis})
    np.take_along_axis({x}, {x}.argmax(axis={axis}, keepdims=True), {axis}); {x}.ravel()[{x}.argmin()]
    {matrix}[np.arange(len({matrix})), {matrix}.argmax(axis=1)]; {matrix}[np.ix_([0, -1], [-1, 0, 0])]
    {x}[{mask}].sum(); {x}[{mask}].mean(); ({x}[{mask}] * {whole}[{mask}]).sum(); {x}[{row_mask}].sum(axis=0)
    {x}[np.arange(len({x})) % 3 > 0]; {x}[{before}{computed}.max()]
    {x}[{mask}].max(initial=-9); {x}[{mask}].var(); {x}[{mask}]; np.flatnonzero({x}); {x}[np.where({mask})].sum()
    {x}.flat[::3]; np.take({x}, {computed} + 5, mode="wrap"); {x}[{before}int({computed}[0]):]; {x}[{row_mask}].mean(0)
    {matrix}[np.triu_indices_from({matrix})]; {x}[{mask}].argmax(); np.argwhere({mask}).sum(axis=0)
""")
LIBRARY = _forms("""
    np.sort({x}, axis={axis}); np.argsort({x}, axis={axis}, kind="stable"); np.median({x}, axis={axis})
    np.fft.fft({x}, axis={axis}); np.fft.irfft(np.fft.rfft({x}) * 2); np.fft.ifft({x}).real
    np.linalg.solve({regular}, {square}[0]); np.linalg.inv({regular}); np.linalg.det({regular})
    np.linalg.cholesky({regular} @ {regular}.conj().T); !np.histogram({x}, 4, (-3, 3))[0]
    np.searchsorted([-1, 0, 2], {x}); !np.bincount({computed}.ravel(), minlength={length})
    {x} + {draw}; {x} * ({draw} > 0.5)
    !np.unique({x}); np.linalg.eigvalsh({square} + {square}.conj().T + np.diag(9.0 * np.arange(len({square}))))
    !rng.permutation({x}); np.interp({x}, [-2, 0, 3], [1.0, -1.0, 2.0]); np.isin({x}, [0, 1]); np.digitize({x}, [0, 1])
""")
# These use sizes as numbers. {n} is any size, {length} is that of {x} on {axis}, and {k} is a position.
SIZED = _forms("""
    {x} / {n}; {x}.sum({over}) / {n}; {x} * {n}; {x} - {n} // 2; {x} * {n} ** -0.5; {x} / np.sqrt({n}); {x} + {n} % 3
    {x} / math.sqrt({n} + 1); {x} * (1 / {n}); {x} + min({n}, {limit}); {x} - max({n}, {k}); {x} * float({n}); {x} + {k}
    {x} + 1 if {test} else {x} * 2; {x}[1:] if {test} else {x}; {x} * ({test}); np.array({x}.shape) * {n}
    {x}.reshape(-1); {x}.reshape(len({x}), -1); {x}.reshape(-1, {x}.shape[-1]); {x}.reshape({x}.shape[::-1])
    {x}.T.reshape(1, {x}.size); {vector}[: len({vector}) // 2 * 2].reshape(-1, 2); {x}.ravel().reshape({x}.shape)
    np.stack([{x}, {whole}], -1).reshape(*{x}.shape[:-1], -1); np.repeat({x}, 3, -1).reshape(*{x}.shape, 3).sum(-1)
    np.concatenate([{x}, {x}[{before}:{k}]], {axis}); np.concatenate([{x}.ravel(), {vector}]); np.tile({row}, ({n}, 1))
    np.concatenate([{x}[{before}{k}:], {whole}, {x}[{before}-1:]], {axis}); np.pad({vector}, (0, -len({vector}) % 8))
    np.arange({n}); np.arange({k}, {k} + {n}); np.arange({n}, 0, -2); np.arange({n}) < {k}; np.linspace(0, 1, {n})
    np.tri({n}); np.tri({n}, {other_n}, {k}, dtype=bool); np.where(np.tri(*{matrix}.shape, dtype=bool), {matrix}, -1)
    np.triu({matrix}, {k}); np.eye({n}, {other_n}); np.zeros(({n}, 3)); np.ones({n} + 1, "{dtype}"); np.full({k}, {n})
    {x} + np.zeros({x}.shape); np.broadcast_to({row}, ({n}, len({row}))); np.roll({x}, {k}, {axis})
    {x} * np.exp(np.linspace(-1, 1, {x}.shape[-1])); {x} / np.hanning({n} + 2).sum(); {x} * np.full({n}, 0.1).mean()
    {x}[{before}:{k}]; {x}[{before}{k}:]; {x}[{before}{k} : {k} + 2]; {x}[{before}-{k}:]; {x}[{before}: {k} + {n}]
    {x}[{before}{k}::-1]; {x}[{before}{k}::3]; {x}[{before}{k}]; {x}[{before}{length} - 1]; {x}[{before}{length} // 2]
    {x}[{before}: {length} // 2]; {x}[{before}{k} : {k} + {n}].sum({over}); np.split({x}, [{k}], {axis})[1]
    {x}[{before}np.arange({length})[::-1]]; {x}[{before}{k} + np.arange(2)]; {matrix}[:{k}] @ {matrix}[{k}:].T
    np.array([{x}[i].sum() for i in range(len({x}))]); sum({x}[{before}i] for i in range({length}))
    {x} * len(range({n})); {x} + {{0: 3, 1: 4, 16: 5}}.get({n}, 1); {x} * len([0] * ({n} % 4)); {x} + len(str({n}))
    vmap(lambda row: row * row.sum())({matrix}); vmap(lambda row: row[:{k}] / len(row))({matrix})
    vmap(lambda u, w: np.concatenate([u, w[1:]]))({matrix}, {matrix} * 2); vmap(lambda row: {matrix} @ row)({matrix})
""")
LAYERS = _forms("""
    nn.conv({signals}, {filters}, {window}); nn.conv({maps}, {filters}[..., None] * {filters}[:, :, None], {window})
    nn.max_pool({signals}, 3, {window}); nn.max_pool({maps}, 2, {window}); nn.avg_pool({signals}, 2, {window})
    nn.avg_pool({maps}, 2, {window})
""")
# The lengths of these come from the data.
SELECTIONS = _forms("""
    {x}[{mask}]; {x}[{row_mask}]; np.sort({x}[{mask}]); !np.unique({x}); np.nonzero({mask})[-1]; np.argwhere({mask})
    np.concatenate([{x}[{mask}], {vector}]); np.concatenate([{x}[{mask}], {whole}[{other_mask}]]); {x}[{mask}][::-1]
    !np.concatenate([np.unique({x}), np.sort({x}[{mask}])]); !np.unique({x}[{mask}], return_counts=True)[1]
    {x}[{mask}][:{k}]; np.cumsum({x}[{mask}]); np.arange(len({x}[{mask}])); np.diff(np.flatnonzero({mask}))
    {x}.ravel()[np.flatnonzero({mask})]; {x}[{mask}].sum() / ({x}[{mask}].size + 1); np.zeros({mask}.sum())
""")
# Those that give a value, with the weight of each group.
EXPRESSIONS = [
    (ARITHMETIC, 7),
    (MATH, 2),
    (REDUCTIONS, 3),
    (PRODUCTS, 2),
    (VIEWS, 4),
    (COPIES, 2),
    (GATHERS, 2),
    (LIBRARY, 1),
    (SIZED, 14),
    (LAYERS, 2),
    (SELECTIONS, 2),
]
# These keep every variable's shape and dtype, so they can stand in branches and loops.
WRITES = _forms("""
    {x} += {y}; {x} -= {y} * {c}; {x} *= {y}; {x} /= 2; {x} //= 2; {x}[...] = {y}; {x}[{section}] = {c}; !{x} ^= {y}
    {x}[{section}] = {fitting}; {x}[{section}] = {fitting}; {x}[{section}] += {fitting}; {x}[{section}] *= {fitting}
    {x}[{before}1:] += {x}[{before}:-1]; {x}[{before}:-1] = {x}[{before}1:]; {x}[...] = np.flip({x}); {x}.fill({c})
    {x}[{mask}] = {c}; {x}[{mask}] = {x}[{mask}] * 2 - {whole}[{mask}]; {x}[{mask}] += 1; {x}[{row_mask}] *= -1
    {x}[{before}{indices}] = {c}; {x}[{before}{computed}] += 1; {x}[[0, -1]] = {x}[[-1, 0]]
    {x}[0], {x}[-1] = {x}[-1], {x}[0]; {x}[{section}] -= {scalar}
    np.add.at({x}, {first_indices}, {x}[{first_indices}]); np.maximum.at({x}, {first_indices}, 1)
    np.add({x}, {y}, out={x}); np.negative({whole}, out={x}, where={mask}); np.clip({x}, -2, 1, out={x})
    np.copyto({x}, {y}, where={mask}); np.fill_diagonal({matrix}, {c}); !{x}.sort(); {x}.T[0] = {c}
    {x}.reshape(-1)[::2] = {c}; {x}[{before}{computed}.max()] = {c}; {x}.imag[...] = {y}
    np.putmask({x}, {mask}, {y}); np.put({x}[...], [0, -1], {c}); {x}.flat[1::2] = {c}; {x}[np.nonzero({mask})] -= 1
    np.subtract.at({x}, {first_indices}, 1); {x}[{mask}] = {whole}[{mask}]; np.cumsum({x}, axis={axis}, out={x})
    np.put_along_axis({x}, {whole}.argmin(axis={axis}, keepdims=True), {c}, {axis}); {x}[{mask}] -= {x}[{mask}].mean()
    {x}[{before}:{k}] = {c}; {x}[{before}{k}:] += {whole}[{before}{k}:]; {x}[{before}{k}] = {c}; {x} /= {n}
    {x}[{before}{k} : {k} + 2] = {whole}[{before}:2]; {x}[{before}{k} : {k} + 1] = {whole}[{before}-1:] * 2
    {x}[{before}{length} // 2 :] *= 2; {x}[{before}{length} - 1] -= {n}
""")
CONDITIONS = _forms("""
    {x}.sum() > {c}; {mask}.any(); {mask}.all(); {x}.max() < {x}.size; {scalar} > {c}; not {scalar} < 0; {scalar}
    {scalar} > 0 and {mask}.any(); np.isfinite({x}).all(); max({scalar}, 0) > 1
    {test}; {test}; {test}; {test} and {mask}.any()
""")


def pick(rng, options):
    return options[rng.integers(len(options))]


class Blanks(dict):
    """For `format_map`. Each is chosen when it is first asked for, so that a name means one thing in a form."""

    def __init__(self, scope, given):
        super().__init__(given)
        self.scope, self.rng = scope, scope.rng

    def __missing__(self, name):
        self[name] = getattr(self, "_" + name)()
        return self[name]

    @property
    def shape(self):
        return self.scope.variables[self["x"]].shape

    def _x(self):
        return self.scope.recent()

    def _y(self):
        return self.scope.operand(self.shape)

    _z = _y

    def _whole(self):
        return self.scope.view(self.shape) or self["x"]

    def _c(self):
        return self.scope.constant()

    def _n(self):
        name = self.scope.recent(lambda value: value.ndim)
        axis = self.rng.integers(self.scope.variables[name].ndim)
        return pick(self.rng, [f"len({name})", f"{name}.shape[{axis}]", f"{name}.shape[-1]", f"{name}.size"])

    _other_n = _n

    def _length(self):
        return f"{self['x']}.shape[{self['axis']}]"

    def _k(self):
        """A Python integer, a NumPy integer or a 0-d array."""
        return pick(self.rng, "kpq")

    def _limit(self):
        return pick(self.rng, [0, 1, 2, 5, 12, 16, 30, 100])

    def _test(self):
        n, relation = self[pick(self.rng, "nnnk")], pick(self.rng, [">", ">", "<", "==", ">=", "!="])
        return pick(self.rng, [f"{n} {relation} {self['limit']}"] * 3 + [f"{n} {relation} {self._n()}", f"{n} % 2"])

    def _signals(self):
        return f"np.stack([{self['matrix']}, -{self['matrix']}], 1)"

    def _maps(self):
        return f"np.stack([{self['matrix']}, {self['matrix']} * 2])[None]"

    def _filters(self):
        features, width = pick(self.rng, [1, 3, 8]), pick(self.rng, [1, 2, 3, 3])
        return f"np.resize({self['matrix']}[-1, :3], ({features}, 2, {width}))"

    def _window(self):
        return f"stride={pick(self.rng, [1, 1, 2, 3])}, padding={self.rng.integers(2)}"

    def _mask(self):
        return f"({self.scope.view(self.shape) or self['x']} {pick(self.rng, ['>', '<', '!='])} {pick(self.rng, '01')})"

    _other_mask = _mask

    def _row_mask(self):
        return f"({self.scope.view(self.shape[:1])} > 0)"

    def _scalar(self):
        return self.scope.view(())

    def _row(self):
        return self.scope.view(self.shape[-1:])

    def _right(self):
        return self.scope.view((self.shape[-1], pick(self.rng, [1, 2, 3, 8, self.shape[-1]]))) or self["x"] + ".T"

    def _of_rank(self, rank):
        """Most of a variable of this rank or more."""
        name = self.scope.recent(lambda value: value.ndim >= rank)
        shape = self.scope.variables[name].shape
        return name + "[0]" * (len(shape) - rank), shape[len(shape) - rank :]

    def _vector(self):
        return self._of_rank(1)[0]

    def _matrix(self):
        return self._of_rank(2)[0]

    def _square(self):
        text, shape = self._of_rank(2)
        return f"{text}[:{min(*shape, 8)}, :{min(*shape, 8)}]"

    def _regular(self):
        return f"({self['square']} + 40 * np.eye(len({self['square']})))"

    def _dtype(self):
        return pick(self.rng, ["bool", "int64", "float64", "complex128"] if self.scope.smooth else DTYPES)

    def _axis(self):
        return int(self.rng.integers(-len(self.shape), len(self.shape)))

    def _extent(self):
        return self.shape[self["axis"]]

    def _before(self):
        return ":, " * (self["axis"] % len(self.shape))

    def _axes(self):
        return tuple(axis for axis in range(len(self.shape)) if self.rng.random() < 0.5)

    def _over(self):
        return f"axis={self[pick(self.rng, ['axis', 'axis', 'axes'])]}" + pick(self.rng, ["", ", keepdims=True"])

    def _order(self):
        return self.rng.permutation(len(self.shape)).tolist()

    def _regrouped(self):
        size = math.prod(extent for extent in self.shape if extent not in self.scope.changing)
        divisor = pick(self.rng, [each for each in range(1, 20) if size % each == 0])
        return pick(self.rng, [(-1, divisor), (divisor, 1, -1), (f"{self['x']}.size")])

    def _section(self):
        def one(extent):
            extent = min(extent, 5) if extent in self.scope.changing else extent
            start, stop = sorted(self.rng.integers(0, extent + 1, 2).tolist())
            element = str(self.rng.integers(-extent, extent)) if extent else ":"
            return pick(
                self.rng, [":", "::-1", f"{start}:{stop + 1}", f"{start}::2", "1:-1", f"{stop}:{start}:-1", element]
            )

        entries = [one(extent) for extent in self.shape]
        if self.rng.random() < 0.25 or not entries:
            entries.insert(self.rng.integers(len(entries) + 1), pick(self.rng, ["None", "..."]))
        return ", ".join(entries)

    def _fitting(self):
        if self.rng.random() < 0.3:
            return f"{self['whole']}[{self['section']}]"
        return self.scope.operand(eval(f"x[{self['section']}]", {"x": np.broadcast_to(0, self.shape)}).shape)

    def _indices(self):
        extent = min(self["extent"], 3) if self["extent"] in self.scope.changing else self["extent"]
        return self.rng.integers(-extent, extent, pick(self.rng, [3, 5, (2, 2)])).tolist()

    def _computed(self, extent=None):
        return f"({self.scope.view((pick(self.rng, [1, 2, 5]),))}.real.astype(int) % {extent or self['length']})"

    def _first_indices(self):
        return pick(self.rng, ["[0, -1, 0]", self._computed(f"len({self['x']})")])

    def _shift(self):
        return pick(self.rng, [1, -1, 2, 5, *self.scope.counters])

    def _width(self):
        return min(self["extent"], pick(self.rng, [1, 2, 3]))

    def _mode(self):
        return pick(self.rng, ["full", "same", "valid"])

    def _padding(self):
        return pick(self.rng, ["edge", "wrap", "reflect", "symmetric"])

    def _draw(self):
        return pick(self.rng, ["rng.random({})", "rng.standard_normal({})", "rng.integers(-2, 3, {})"]).format(
            self["x"] + ".shape"
        )


def fill(scope, form, **given):
    """None if nothing in scope fits one of its blanks."""
    try:
        text = form.lstrip("!").format_map(blanks := Blanks(scope, given))
    except (IndexError, ValueError):
        return None
    return None if None in blanks.values() else text


def choose(scope, forms):
    return pick(scope.rng, [form for form in forms if not (scope.smooth and form.startswith("!"))])
