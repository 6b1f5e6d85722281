"""The fields of record arrays are ordinary views."""

import copy
import threading

import numpy as np
import pytest

import tracejit
from tests.support import assert_same, interpreting, normal, strict
from tracejit import tree

INNER = [("flag", "?"), ("w", "f4")]
FIELDS = [("id", "i1"), ("x", "f8"), ("y", "f8"), ("pos", "f8", 3), ("inner", INNER), ("pair", INNER, 2), ("z", "c16")]
OTHERS = [("name", "U3"), ("when", "M8[s]"), ("big", ">f4")]
DTYPES = {
    "packed": np.dtype(FIELDS),
    "aligned": np.dtype(FIELDS, align=True),
    "mixed": np.dtype(FIELDS + OTHERS),
}


def table(dtype, *shape):
    """Return a record array whose elements all differ."""
    array = np.zeros(shape, dtype)

    def fill(part, seed):
        for number, name in enumerate(part.dtype.names or ()):
            fill(part[name], 10 * seed + number)
        if part.dtype.names is None:
            values = 3 * normal(*part.shape, seed=seed)
            part[...] = values.astype(int) if part.dtype.kind in "bUM" else values

    fill(array, 1)
    return array


def opened(x):
    """Return nested results with each record array as its class, its dtype and its fields."""

    def fields(leaf):
        if getattr(getattr(leaf, "dtype", None), "names", None) is None:
            return leaf
        return [type(leaf).__name__, str(leaf.dtype), *[fields(leaf[name]) for name in leaf.dtype.names]]

    return tree.map_leaves(fields, x)


def sharing(arrays):
    arrays = [x for x in tree.leaves(arrays) if isinstance(x, np.ndarray)]
    return [np.shares_memory(first, second) for first in arrays for second in arrays]


def check(function, make, compiled=None):
    """The results, the arguments afterwards, and which of them share memory, are NumPy's."""
    ours, theirs = make(), make()
    actual, expected = ((compiled or strict(function))(*ours), ours), (function(*theirs), theirs)
    assert_same(opened(actual), opened(expected))
    assert sharing(actual) == sharing(expected)


def reading(p):
    inner, some = p["inner"], p[["x", "y"]]
    sizes = len(p), p.shape, p.ndim, p.size, p.dtype.names, np.shape(p), isinstance(p, np.ndarray)
    return p["x"] * p["y"] + p["id"], p["pos"] @ p["pos"][0], inner["w"][inner["flag"]], some["y"] - p["z"], sizes


def writing(p):
    p["x"] += p["y"]
    p[1:]["y"] = p["x"][:-1]
    p["pos"][::2, 1] *= 2
    p[..., ::-1]["pos"][0] = 5
    p["pair"]["w"][:, 1] = p["inner"]["w"]
    p["z"][p["x"] > 0] = 1j
    np.negative(p["id"], out=p["id"])


def single_records(p):
    first, chosen = p[0], p[p["x"].argmax()]
    before = first["x"]
    first["x"] = 9
    chosen["pos"] += first[2]
    p[-1]["inner"]["w"] = before
    return before, p["x"][0], first, chosen["y"], len(first), sum(row["y"] for row in p)


def views(p):
    p["x"] *= 2
    return p, p[1:], p["x"], p["pos"][1:, 0], p["inner"], p[::2][["x", "id"]], np.asarray(p)[None]


def copies(p):
    order = np.argsort(p["x"])
    sorted_, kept, whole = p[order], p[p["y"] > 0], p.copy()
    order[0] = 0
    p["x"] = 0
    kept["y"] -= kept["x"]
    whole["pos"][0] = 1
    return sorted_, kept, len(kept), whole["pos"][1:], whole, p[[0, 0]]["x"], np.array(p[::2])


def gaps(p):
    """A field is not contiguous, so these make copies of it. One record's subarray is."""
    made = np.zeros_like(p)
    for records in (p, made):
        np.ascontiguousarray(records["x"])[0] = 1
        records["pos"].reshape(-1)[0] = 2
        records["pos"][1].ravel()[0] = 3
    return made, p["x"].flags.c_contiguous


def making(p):
    q = np.zeros(len(p), p.dtype)
    q["x"] = p["y"] * 2
    q[1:]["pos"] = p["pos"][1:]
    q["inner"] = p["inner"]
    q["inner"][0] = True, p["x"][0]
    r = np.rec.fromarrays([p["x"], p["id"]], names="a, b")
    r.a += r.b
    blank = np.recarray(p.shape, [("a", "f4")])
    blank.a = p["y"]
    literal = np.array([(1, 2.0, "a"), (3, 4.0, "b")], [("k", "i2"), ("v", "f8"), ("s", "U1")])
    literal["v"] *= p["x"][:2]
    return q["x"][1:], q, r, r[1], blank, literal


def as_attributes(p):
    p = p.view(np.recarray)
    p.x += p.inner.w
    p[1].y = p[0].x
    p[2:].pos = 0
    return p.x, p[1:], p.inner, p[0], hasattr(p, "y"), hasattr(p, "absent"), type(p) is np.recarray


PROGRAMS = [reading, writing, single_records, views, copies, gaps, making, as_attributes]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("function", PROGRAMS)
def test_agrees_with_numpy_at_changing_lengths(function, dtype):
    compiled = strict(function)
    with interpreting():
        for length in (5, 6, 7):
            check(function, lambda: [table(DTYPES[dtype], length)], compiled)  # noqa: B023


def advance(p):
    p["pos"] += 0.1 * p["x"][..., None]
    p["y"][1:] = p["z"].real[:-1] + p["id"][1:]
    return (p["pos"] ** 2).sum(-1)


@pytest.mark.parametrize("dtype", ["packed", "aligned"])
def test_kernels_serve_every_length(dtype, device):
    compiled = strict(advance, device)
    for length in (5, 6, 9, 7):
        check(advance, lambda: [table(DTYPES[dtype], length)], compiled)  # noqa: B023
    assert compiled.cache_info().misses == 2


@pytest.mark.parametrize("view", [lambda p: p, lambda p: p.T, lambda p: p[::-1, 1::2], lambda p: p.view(np.recarray)])
def test_records_may_have_any_layout(view):
    with interpreting():
        check(advance, lambda: [view(table(DTYPES["mixed"], 3, 4))])


def test_an_array_may_be_viewed_as_records():
    def function(x):
        points, doubled = (y.view([("a", "f8"), ("b", "f8")]) for y in (x, x * 2))
        points["b"] += doubled["a"]
        return points[1:], doubled, doubled["b"]

    with interpreting():
        check(function, lambda: [normal(3, 4)])


def test_a_single_record_may_be_passed_in():
    def function(row, p):
        row["pos"] *= row["x"]
        return row["id"], p["pos"].sum()

    with interpreting():
        check(function, lambda: [(p := table(DTYPES["mixed"], 3))[1], p.copy()])


def test_whole_records_are_assigned():
    def function(p):
        p[0], p[1] = p[1], p[0]
        p[2:] = p[1:-1]
        p[["x", "y"]] = p[["y", "x"]]
        p[p["x"] > 0] = 0

    with interpreting():
        check(function, lambda: [table(DTYPES["packed"], 6)])


def test_other_fields_are_carried_along():
    def function(p):
        return p["name"], p["when"][1:], p["name"][p["x"] > 0], p["big"] * 2, p[::-1].copy()["big"] + 1

    with interpreting():
        check(function, lambda: [table(DTYPES["mixed"], 5)])


def test_a_captured_array_is_never_stale():
    p = table(DTYPES["packed"], 4)

    def function():
        p["x"] += p["y"]
        return p["x"].sum()

    compiled = strict(function)
    with interpreting():
        for dtype in ("packed", "packed", "aligned"):
            p = table(DTYPES[dtype], 4)
            p["y"] = len(dtype)
            expected = p["x"] + p["y"]
            assert_same((compiled(), p["x"]), (expected.sum(), expected))


def test_a_packed_field_is_an_argument_like_any_other():
    def function(x, pos):
        x[1:3] += pos[:2, 0]
        if x[1] > 0:
            pos[0] = 0
        return x[1:], x * 2

    def make():
        p = table(DTYPES["packed"], 5)
        return p["x"], p["pos"]

    check(function, make)


def test_a_write_to_a_packed_field_leaves_its_other_elements_alone():
    p = np.zeros(4, [("tag", "i1"), ("x", "f8")])

    def bump(p, i):
        p["x"][i] += 1

    compiled = strict(bump)
    threads = [threading.Thread(target=lambda i=i: [compiled(p, np.int64(i)) for _ in range(300)]) for i in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert p["x"].tolist() == [300] * 4


def test_a_read_only_array_is_not_written():
    compiled, p = strict(advance), table(DTYPES["packed"], 4)
    with interpreting():
        compiled(p)
        p.flags.writeable = False
        with pytest.raises(ValueError, match="read-only"):
            compiled(p)


ALIASES = {
    "field": lambda p: (p, p["x"]),
    "part": lambda p: (p, p["x"][::-2]),
    "column": lambda p: (p, p["pos"][1:, 2]),
    "of slices": lambda p: (p[1:], p["x"][:-1]),
    "recarray": lambda p: (p.view(np.recarray), p["pos"]),
    "over bytes": lambda p: (q := p.view("u1").copy().view(p.dtype), q["x"]),
}


@pytest.mark.parametrize("dtype", ["packed", "aligned"])
@pytest.mark.parametrize("alias", ALIASES)
def test_a_field_beside_its_array_shows_every_write(alias, dtype):
    def function(p, field):
        p["x"] += 1
        p["pos"][1] = 7
        field *= 2
        return p["x"].sum() + p["pos"].sum(), field.sum()

    def apart():
        return ALIASES[alias](table(DTYPES[dtype], 5))[0], ALIASES[alias](table(DTYPES[dtype], 5))[1]

    compiled = strict(function)
    with interpreting():
        for make in (apart, lambda: ALIASES[alias](table(DTYPES[dtype], 5)), apart):
            check(function, make, compiled)


def test_a_loop_over_records_is_rolled():
    def function(p):
        total = 0.0
        for row in p:
            if row["x"] > 0:
                row["y"] = total
            total = total + row["pos"][1]
        for i in range(1, len(p)):
            p[i]["x"] += p["x"][i - 1]
        return total

    compiled = strict(function)
    for length in (400, 500, 600):
        check(function, lambda: [table(DTYPES["packed"], length)], compiled)  # noqa: B023
    assert compiled.cache_info().misses == 2


def test_python_does_the_rest_between_kernels():
    def function(p):
        x, made = p["x"], np.zeros(len(p), [("name", "U3"), ("twice", "f8")])
        x += 1
        p.sort(order="y")
        made["name"] = p["name"]
        made["twice"] = x * 2
        return made, p[p["name"] != "0"]["y"].sum()

    compiled = strict(function)
    with interpreting():
        for length in (5, 5, 6):
            check(function, lambda: [table(DTYPES["mixed"], length)], compiled)  # noqa: B023


def test_derivatives_pass_through_fields():
    def loss(w, p):
        made = np.zeros(len(p), p.dtype)
        made["x"] = w * p["x"]
        return (made[p["y"] > 0]["x"] ** 2).sum()

    p = table(DTYPES["mixed"], 6)
    with interpreting():
        assert_same(tracejit.grad(loss)(p["y"], p), 2 * p["y"] * p["x"] ** 2 * (p["y"] > 0))
        with pytest.raises(tracejit.TraceError, match="Use its fields"):
            tracejit.grad(loss, 1)(p["y"], p)


def test_a_table_of_constants_may_be_used_in_any_way():
    def function(x):
        masses = np.array([("O", 16.0), ("H", 1.0)], [("name", "U2"), ("mass", "f8")])
        return x * np.sort(masses, order="mass")["mass"][0] * dict(masses.tolist())["O"]

    with interpreting():
        assert tracejit.grad(function)(1.0) == 16


@pytest.mark.parametrize(
    "use",
    [
        lambda p: np.sort(p, order="x"),
        lambda p: p == p,
        lambda p: p.tolist(),
        lambda p: p["name"] == "1",
        lambda p: p[0]["when"],
        lambda p: p.__setitem__(0, p[1]),
        copy.deepcopy,
    ],
)
def test_a_derivative_refuses_any_other_use(use):
    with interpreting(), pytest.raises(tracejit.TraceError, match=r"record array|field of dtype"):
        tracejit.grad(lambda x, p: (use(p), x)[1])(1.0, table(DTYPES["mixed"], 3))


@pytest.mark.parametrize(
    ("use", "error"),
    [(lambda p: p["absent"], ValueError), (lambda p: p[3], IndexError), (lambda p: p.x, AttributeError)],
)
def test_mistakes_are_numpys_errors(use, error):
    with interpreting(), pytest.raises(error):
        tracejit.grad(lambda x, p: (use(p), x)[1])(1.0, table(DTYPES["packed"], 3))


def test_each_subscript_gives_a_new_view():
    table = np.ones(3, [("mass", float), ("speed", float)])
    assert strict(lambda table: table["mass"] is table["mass"])(table) is False
