"""Numbers, arrays, text and functions."""

from tests.stateful_programs.kind import COMMON, OCCASIONAL, RARE, Kind

NUMBER = Kind(
    "number",
    6 * COMMON,
    makes="""
        $v
        $n
        <<0|1|2|3>>
        ? <<np.float64|np.float32>>($n)
        ? <<True|np.int64(2)|-0.0|np.inf|np.nan>>
    """,
    reads="""
        $it
        ($it * $n + 1)
        <<abs|float>>($it)
        <<max|min>>($it, $n)
        ? math.<<tanh|atan>>($it)
        ? isinstance($it, <<int|float|numbers.Integral|np.generic>>)
        ? ($it is <<None|np.inf|np.nan|True>>)
        ? ($it in (1, 2.0, np.nan))
    """,
    facts="""
        $it
        ? type($it).__name__
        ? [*map(type, [$it])]
    """,
)

ARRAY = Kind(
    "array",
    6 * COMMON,
    makes="""
        np.array([$n, $n, $n])
        ($y * $n)
        np.<<zeros|ones>>(3)
        ? np.array([$n, $n, $n], <<np.float32|int>>)
        ? np.arange(6.0)[<<::2|3:|4:1:-1>>]
    """,
    reads="""
        $it[$i]
        $it.<<sum|max|mean>>()
        ($it @ $y)
        ? <<len($it)|$it.ndim|$it.itemsize|$it.strides[0]|$it.flags.writeable|$it.flags.c_contiguous>>
        ? <<$it.tolist()[1]|$it.item(0)|float($it[0])|sum($it)>>
    """,
    facts="""
        $it * $y
        $it.copy()
        $it[<<1:|:2|::-1|None>>]
        ? $it[<<[0, 2]|$y != 1>>]
        ? <<$it.dtype|$it.shape|$it.tolist()|$it.astype(float, copy=False)|$it.view(np.uint8)>>
    """,
    writes="""
        $it[$i] <<=|+=|*=>> $v
        $it[<<:|...>>] <<=|+=|-=>> $y
        $it[1:] <<=|+=>> $it[:-1]
        np.<<add|multiply|maximum>>($it, $v, out=$it)
        ? <<$it.fill($v)|$it.sort()|np.copyto($it, $y)|np.add.at($it, [0, 0, 2], $v)>>
        ? $it[<<[2, 0]|$y != 1>>] = $v
    """,
    changes="? $it.flags.writeable = <<True|False>>",
)

KINDS = [
    NUMBER,
    ARRAY,
    Kind(
        "matrix",
        2 * COMMON,
        holds="array",
        makes="""
            np.array([$item, $item, $item])
            np.arange(9.0).reshape(3, 3)<<|.T>>
        """,
        gets="""
            $it[$i]
            <<$it[:, $i]|$it.T[$i]|$it[$i, ::-1]>>
            ? <<$it.reshape(-1)[3:6]|$it.diagonal()|next(iter($it))|np.split($it, 3)[1][0]>>
        """,
        sets="$it[<<$i|:, $i>>] = $item",
        reads="<<$it[$i, $i]|np.trace($it)>>",
        writes="$it[$i<<|, $i>>] += $v",
    ),
    Kind(
        "view",
        COMMON,
        holds="array",
        makes="$item",
        gets="""
            $it[<<:|::-1|...>>]
            <<$it.view()|$it.T|$it.reshape(3, 1)[:, 0]|$it.ravel()|$it.real>>
            np.<<asarray|ascontiguousarray|atleast_1d|squeeze|flip>>($it)
        """,
    ),
    Kind(
        "array of no axes",
        OCCASIONAL,
        makes="np.array($n)",
        reads="<<$it[()]|$it.item()|($it + 1)>>",
        writes="$it[<<()|...>>] += $v",
    ),
    Kind(
        "records",
        RARE,
        holds="array",
        makes='np.ones(3, [("mass", float), ("speed", float)])',
        gets='$it["mass"]',
        sets='$it["mass"] = $item',
    ),
    Kind(
        "option",
        COMMON,
        makes='<<None|True|False|"mean"|"sum"|"">>',
        reads="""
            ($v if $it else $v)
            ($it <<is None|is not True|== "sum">>)
            {"mean": 2.0, None: 3.0}.get($it, 0.5)
        """,
        facts='<<$it|"mode {}".format($it)|str($it).upper()>>',
    ),
    Kind(
        "range",
        OCCASIONAL,
        makes="<<range(2)|range(0, 3, 2)|range(0, 4, 2)|range(1, 3)>>",
        reads="<<len($it)|$it.stop|$it[-1]|sum($v * j for j in $it)>>",
    ),
    Kind("slice", RARE, makes="slice(<<2|1, 3|0, None, 2>>)", reads="$y[$it].sum()", facts="$it.stop"),
    Kind("dtype", RARE, makes='<<float|np.float32|np.dtype("f4")|"f8">>', facts="<<$y.astype($it)|np.ones(2, $it)>>"),
    Kind(
        "exponent",
        OCCASIONAL,
        makes="<<1.0|0.0|900.0|-900.0>>",
        reads="""
            np.exp(np.abs($y) * $it).clip(0, 9).sum()
            np.isfinite($y / $it).sum()
            np.isnan(np.sqrt($y * $it)).sum()
        """,
        changes='? np.seterr(all=<<"raise"|"ignore">>)',
        around="""
            np.errstate(<<all|over|divide|invalid>>="raise")
            ? np.errstate(all="call", call=lambda problem, flag: log.append(problem))
        """,
    ),
    Kind(
        "function",
        COMMON,
        is_data=False,
        define="""
            def scaler$id(factor):
                def scale(value: float, shift=$n, *, power=1):
                    scale.calls += 1
                    return value**power * factor + shift

                scale.calls, scale.__name__ = 0, f"times_{factor}"
                return scale
        """,
        makes="scaler$id($n)",
        reads="""
            $it($v<<|, $v|, power=2>>)
            $it($y).sum()
            ? <<$it.calls|$it.__defaults__[0]|len($it.__annotations__)|$it.__closure__[0].cell_contents>>
            ? ("log" in $it.__globals__)
        """,
        facts="? $it.<<__name__|__qualname__|__doc__|__module__>>",
        writes="$it.calls = 0",
        changes="""
            $it.__defaults__ = ($n,)
            $it.__kwdefaults__["power"] = <<1|2>>
            ? $it.__closure__[0].cell_contents = $n
            ? $it.__doc__ = "$n"
        """,
    ),
    Kind(
        "activation",
        COMMON,
        is_data=False,
        define="""
            GAIN$id = $n

            def gained$id(value):
                return value * GAIN$id

            def shifted$id(value):
                return value + $n
        """,
        makes="""
            <<np.tanh|np.abs|abs|operator.neg|gained$id|shifted$id>>
            (lambda value: np.cos(gained$id(value)))
            functools.partial(<<np.multiply|operator.add>>, $n)
            ? entry(gained$id)
            ? np.<<vectorize(gained$id)|frompyfunc(gained$id, 1, 1)>>
        """,
        reads="""
            $it($v)
            $it($y)[0]
        """,
        changes="""
            GAIN$id = $n
            gained$id = lambda value: value - $n
            ? shifted$id.__code__ = (lambda value: value * $n).__code__
        """,
        around='mock.patch.object(np, "cos", np.sin)',
    ),
    Kind(
        "counter closure",
        COMMON,
        is_data=False,
        define="""
            def accumulator$id(total):
                def add(amount=1):
                    nonlocal total
                    total += amount
                    return total

                return add
        """,
        makes="accumulator$id(<<0|$n>>)",
        reads="$it(<<|$v>>)",
        writes="$it(<<|$v>>)",
    ),
    Kind(
        "memoised function",
        OCCASIONAL,
        is_data=False,
        define="""
            def memoised$id(base):
                @functools.<<cache|lru_cache(maxsize=2)>>
                def weights(n):
                    return np.arange(3.0) * n + settings["base"]

                weights.settings = settings = {"base": base}
                return weights
        """,
        makes="memoised$id($n)",
        reads="$it($i).sum()",
        facts="$it($i)",
        writes="""
            $it.settings["base"] = $n
            ? $it($i)[0] += 1
            ? $it.cache_clear()
        """,
    ),
    Kind(
        "generic function",
        OCCASIONAL,
        is_data=False,
        define="""
            class Shape$id:
                side = $n

            def generic$id():
                size = functools.singledispatch(lambda thing: -1.0)
                size.register(np.ndarray, lambda thing: thing.sum() * Shape$id.side)
                size.register(Shape$id, lambda thing: thing.side**2)
                return size
        """,
        makes="generic$id()",
        reads="$it(<<$v|$y|Shape$id()>>)",
        changes="""
            Shape$id.side = $n
            $it.register(<<float|int|Shape$id>>, lambda thing: $n)
        """,
    ),
    Kind(
        "running generator",
        RARE,
        is_data=False,
        define="""
            def decaying$id(rate):
                while True:
                    rate = (yield rate) or rate / 2
        """,
        makes="decaying$id($n)",
        reads="next($it)",
        writes="<<next($it)|next($it); $it.send($n)>>",
    ),
]
