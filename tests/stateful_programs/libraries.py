"""Objects of the standard library, NumPy and SciPy, many of which have state that Python cannot see."""

from functools import partial

from tests.stateful_programs.kind import COMMON, OCCASIONAL, RARE, Kind

LibraryKind = partial(Kind, is_data=False)

KINDS = [
    LibraryKind(
        "NumPy generator",
        COMMON,
        makes="np.random.<<default_rng|default_rng|RandomState>>(<<1|2>>)",
        reads="""
            $it.<<random()|normal()|uniform(0, 2)|standard_normal(3).sum()>>
            ? <<$it.choice([1.0, 2.0])|$it.permutation(3)[0]|copy.deepcopy($it).random()>>
        """,
        writes="$it.random(2)",
    ),
    LibraryKind(
        "Python generator",
        OCCASIONAL,
        makes="<<random|random.Random(1)|random.Random(2)|np.random>>",
        reads="$it.<<random()|uniform(0, 2)|choice([1, 2, 3])>>",
        writes="? $it.seed(<<3|4>>)",
        changes="$it.<<seed(3)|random()>>",
    ),
    LibraryKind(
        "iterator",
        OCCASIONAL,
        makes="""
            itertools.count(<<|5|0.5, 0.25>>)
            ? <<itertools.cycle([$n, $n])|iter(range(99))|map(float, itertools.count())>>
        """,
        reads="next($it)",
        writes="next($it)",
    ),
    LibraryKind(
        "Decimal",
        OCCASIONAL,
        makes='decimal.Decimal("<<1|2.5|2.50|7>>")',
        reads="""
            float(<<$it / 3|$it.sqrt()|decimal.Decimal(2) / 3|round($it)>>)
            ? decimal.getcontext().prec
        """,
        facts="<<str($it)|$it / 7>>",
        writes="? decimal.getcontext().prec = <<2|3>>",
        changes="decimal.getcontext().prec = <<2|3|9>>",
        around="decimal.localcontext(<<prec=2|prec=1, rounding=decimal.ROUND_UP>>)",
    ),
    LibraryKind(
        "Fraction",
        OCCASIONAL,
        makes="fractions.Fraction(<<1|2|5>>, <<3|4>>)",
        reads="<<float($it + 1)|$it.numerator|float($it.limit_denominator(2))>>",
        facts="$it * $i",
    ),
    LibraryKind(
        "StringIO",
        RARE,
        makes='io.StringIO("<<1 2 3|45>>")',
        reads="<<$it.tell()|len($it.getvalue())|len($it.read(1))>>",
        writes='<<$it.write("ab")|print("at", $v, file=$it)|$it.seek(0)>>',
    ),
    LibraryKind(
        "pattern",
        RARE,
        makes='re.compile("<<a+|[ab]|b>>"<<|, re.I>>)',
        reads='<<len($it.findall("aAbab"))|$it.search("cab").start()>>',
        facts='<<$it.sub("-", "aAb")|$it.pattern>>',
    ),
    LibraryKind(
        "date",
        RARE,
        makes="datetime.<<date|datetime>>(2020, <<1|2>>, <<3|28>>)",
        reads="<<$it.day|$it.weekday()|($it + datetime.timedelta(days=$i)).month>>",
        facts="$it.isoformat()",
    ),
    LibraryKind(
        "getter",
        RARE,
        makes='operator.<<itemgetter(0)|itemgetter(2)|attrgetter("size")|methodcaller("sum")>>',
        reads="$it($y)",
    ),
    LibraryKind(
        "context variable",
        RARE,
        makes='contextvars.ContextVar("rate", default=$n)',
        reads="$it.get()",
        writes="$it.set($v)",
    ),
    LibraryKind(
        "thread-local",
        RARE,
        makes="threading.local()",
        reads='getattr($it, "depth", 0)',
        writes="$it.depth = $v",
    ),
    LibraryKind(
        "queue",
        RARE,
        makes="queue.<<Queue|LifoQueue>>()",
        reads="<<$it.qsize()|(0 if $it.empty() else $it.get())>>",
        writes="$it.put($v)",
    ),
    LibraryKind(
        "process setting",
        RARE,
        makes='"STATEFUL_<<A|B>>"',
        reads="""
            <<len(os.environ.get($it, ""))|($it in sys.argv)|($it in sys.modules)>>
            len(str(np.array([1 / 3])))
        """,
        around="""
            mock.patch.dict(<<os.environ, {$it: "abc"}|sys.modules, {$it: math}>>)
            mock.patch.object(sys, "argv", [$it])
            np.printoptions(precision=2)
        """,
    ),
    LibraryKind(
        "polynomial",
        RARE,
        makes="np.<<poly1d|polynomial.Polynomial>>([1.0, $n])",
        reads="<<$it($v)|$it.deriv()(1.0)|$it.coef[0]>>",
        writes="$it.coef[1] = $v",
    ),
    LibraryKind(
        "Rotation",
        OCCASIONAL,
        makes="Rotation.from_rotvec([$n, 0, $n])",
        reads="""
            <<$it.magnitude()|($it.as_matrix() @ $y)[0]|$it.inv().apply($y)[1]>>
            Rotation.random().as_matrix()[0, 0]
            Rotation.from_euler("z", $n).as_matrix()[0, 1]
        """,
        changes="np.random.seed(<<3|4>>)",
    ),
    LibraryKind(
        "frozen distribution",
        OCCASIONAL,
        makes="stats.<<norm|expon|uniform>>($n, scale=2.0)",
        reads="""
            $it.<<pdf($v)|cdf($y)[0]|mean()>>
            <<$it.rvs()|stats.norm.rvs()|$it.rvs(random_state=1)>>
        """,
        changes='<<$it.kwds["scale"] = 3.0|$it.args = ($n,)|$it.random_state = 5>>',
    ),
    LibraryKind(
        "spline",
        OCCASIONAL,
        makes="interpolate.<<CubicSpline|PchipInterpolator>>([0, 1, 2], [$n, $n, $n])",
        reads="<<$it($v)[()]|$it($y).sum()|$it.derivative()(0.5)[()]|$it.c[0, 0]>>",
        writes="? $it.c[-1] += $n",
        changes="<<$it.c[-1] += $n|$it.c = $it.c * 2>>",
    ),
    LibraryKind(
        "data frame",
        OCCASIONAL,
        makes='pd.DataFrame({"a": $y, "b": [$n, $n, $n]}<<|, copy=False>>)',
        reads="""
            <<$it["a"].to_numpy()[$i]|$it.b.sum()|len($it.columns)|($it["b"] * $y).max()>>
            ($it.to_numpy().T @ $y)[0]
        """,
        writes="""
            $it["<<a|c>>"] = $y * $v
            $it.iloc[$i, 1] += $v
        """,
    ),
    LibraryKind(
        "estimator",
        OCCASIONAL,
        makes="Ridge().fit(np.eye(3), $y)",
        reads="<<$it.predict($y[None])[0]|$it.coef_[$i]|($it.coef_ * $y).sum()>>",
        writes="<<$it.fit(np.eye(3), $y)|$it.coef_[0] += $v|$it.alpha += 1>>",
    ),
    LibraryKind(
        "masked array",
        OCCASIONAL,
        makes="np.ma.masked_array($y, [<<0|1>>, 0, 0])",
        reads="<<$it.sum()|$it.filled($v)[$i]|$it.data[1]|($it * $y).max()|$it.count()>>",
        writes="$it[<<0|1>>] = $v",
    ),
    LibraryKind(
        "dates and strings",
        OCCASIONAL,
        makes='np.array(["2020-01-0<<1|2>>", "2021-03-04", "2019-05-06"]<<|, "M8[D]">>)',
        reads='<<($it.astype("M8[D]") - np.datetime64("2020")).astype(float)[$i]|($it == $it[0]) @ $y|$it.argmax()>>',
        writes="$it[$i] = $it[1]",
    ),
    LibraryKind(
        "compiled by numba",
        OCCASIONAL,
        makes="<<halve|rotate>>",
        reads="$it($y)",
        writes="$it($y)",
    ),
    LibraryKind(
        "sparse matrix",
        2 * OCCASIONAL,
        makes="sparse.<<csr_array|csr_matrix|csc_array|coo_array>>(np.<<diag|diag|vander>>([1.0, 2.0, $n]))",
        reads="""
            ($it<<|.T>> @ $y)[$i]
            <<$it.nnz|$it.sum()|$it.data[0]|$it.diagonal()[1]|$it.toarray()[0, 0]>>
        """,
        writes="""
            $it.data[<<0|:>>] *= $v
            ? <<(lambda m: setattr(m, 'data', m.data + 1))($it)|$it.setdiag($n)|$it.eliminate_zeros()>>
        """,
        changes="<<$it.setdiag($n, 1)|(lambda m: setattr(m, 'data', m.data + 1))($it)>>",
    ),
]
