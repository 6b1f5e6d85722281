"""The built-in containers, and those of `collections`."""

from tests.stateful_programs.kind import COMMON, OCCASIONAL, RARE, Kind

KINDS = [
    Kind(
        "list",
        2 * COMMON,
        makes="""
            [$item, $item]
            [$item] * 2
            ? collections.UserList([$item, $item])
        """,
        gets="""
            $it[<<0|1|-1>>]
            ? <<$it[::-1][0]|next(iter($it))|list($it)[1]|next(reversed($it))>>
        """,
        sets="$it[<<0|1|-1>>] = $item",
        reads="<<len($it)|bool($it)>>",
        facts="<<$it[:1]|$it.copy()|[*enumerate($it)]>>",
        writes="""
            $it.append($item)
            <<$it.reverse()|$it.insert(0, $item)|$it.extend([$item])|$it.append($it.pop(0))>>
            ? <<$it[:] = $item, $item|del $it[2:]|$it.pop()|$it[0], $it[1] = $it[1], $it[0]>>
        """,
    ),
    Kind(
        "tuple",
        COMMON,
        makes="($item, $item)",
        gets="$it[<<0|1>>]",
        reads="len($it)",
        facts="($it + $it[:1])",
    ),
    Kind(
        "dict",
        3 * COMMON,
        makes="""
            {"a": $item, "b": $item}
            dict(b=$item, a=$item)
            ? collections.<<OrderedDict|UserDict>>(a=$item, b=$item)
            ? collections.ChainMap({"a": $item}, {"b": $item})
        """,
        gets="""
            $it["<<a|b>>"]
            <<$it.get("a")|$it.get("c", $it["b"])|$it.setdefault("c", $it["a"])>>
            ? <<next(iter($it.values()))|dict($it)["a"]|{**$it}["b"]|types.MappingProxyType($it)["a"]>>
        """,
        sets="""
            $it["<<a|b>>"] = $item
            $it.update(a=$item)
        """,
        reads='<<len($it)|("c" in $it)|isinstance($it, dict)>>',
        facts="<<list($it)|sorted($it)|[*$it.items()]|$it.copy()>>",
        writes="""
            $it[<<"c"|$i|("c", 1)>>] = $item
            <<$it.pop("c", None)|$it["a"] = $it.pop("a")>>
            ? del $it["c"]
        """,
    ),
    Kind(
        "defaultdict",
        OCCASIONAL,
        is_data=False,
        makes="collections.defaultdict(lambda item=$item: item)",
        gets='$it[<<"a"|"b"|$i>>]',
        sets='$it["a"] = $item',
        reads='<<len($it)|("b" in $it)>>',
        writes="$it.clear()",
        changes="? $it.default_factory = lambda item=$item: item",
    ),
    Kind(
        "tally",
        OCCASIONAL,
        makes="collections.defaultdict(<<int|float>>)",
        reads='<<$it["a"]|$it[$i]|sum($it.values())>>',
        writes='$it[<<"a"|$i>>] += $v',
    ),
    Kind(
        "groups",
        OCCASIONAL,
        makes="collections.defaultdict(list)",
        reads='<<len($it["a"])|sum($it[$i][-1:])>>',
        writes='$it[<<"a"|$i>>].append($v)',
    ),
    Kind(
        "OrderedDict",
        OCCASIONAL,
        makes="collections.OrderedDict(a=$item, b=$item)",
        gets='<<$it["a"]|$it[next(iter($it))]|$it[next(reversed($it))]>>',
        sets='$it["<<a|b>>"] = $item',
        facts="list($it)",
        writes='$it.move_to_end("<<a|b>>"<<|, last=False>>)',
    ),
    Kind(
        "deque",
        2 * OCCASIONAL,
        makes="collections.deque([$item, $item]<<|, maxlen=2|, maxlen=3>>)",
        gets="$it[<<0|-1>>]",
        sets="$it[<<0|-1>>] = $item",
        reads="<<len($it)|($it.maxlen or 0)>>",
        writes="""
            $it.<<append|appendleft>>($item)
            <<$it.rotate()|$it.append($it.popleft())|$it.extendleft([$item])>>
        """,
    ),
    Kind(
        "history",
        COMMON,
        makes="[$n, $n]",
        reads="""
            <<$it[-1]|len($it)|sum($it[-2:])>>
            <<sum|max|np.mean>>($it)
            ? <<sorted($it)[0]|bisect.bisect($it, $n)|statistics.fmean($it)|$it.count(1.0)>>
        """,
        facts="<<np.array($it)|$it[-2:]>>",
        writes="""
            $it.append($v)
            $it[<<0|-1>>] += $v
            ? <<$it.sort()|heapq.heappush($it, $n)|del $it[:-2]|$it.extend($y)>>
        """,
    ),
    Kind(
        "Counter",
        OCCASIONAL,
        makes='collections.Counter("<<aab|abb|c>>")',
        reads='<<$it["a"]|$it[$i]|$it.total()|len($it)>>',
        facts="$it.most_common(1)",
        writes="""
            $it[<<"a"|"z"|$i>>] += 1
            $it.<<update|subtract>>("ab")
        """,
    ),
    Kind(
        "set",
        OCCASIONAL,
        makes="set(<<[0, 8]|[8, 0]|[1, 2]|[1.0, 2]>>)",  # 0 and 8 collide, so these equal sets differ in order
        reads="<<len($it)|($i in $it)|next(iter($it), 5)|sum($it)>>",
        facts="<<list($it)|sorted($it)|$it & {0, 1}|frozenset($it)>>",
        writes="? $it.<<add|discard>>($i)",
        changes="$it.<<add|discard>>($i)",
    ),
    Kind(
        "buffer",
        RARE,
        makes='<<bytearray([1, 2, 3])|array.array("B", [3, 2, 1])|memoryview(bytearray(3))>>',
        reads="<<$it[$i]|np.frombuffer($it, np.uint8).sum()>>",
        writes="$it[$i] = <<4|5>>",
    ),
    Kind(
        "array of objects",
        RARE,
        define="""
            def boxed$id(item):
                box = np.empty(1, object)
                box[0] = item
                return box
        """,
        makes="boxed$id($item)",
        gets="$it[0]",
        sets="$it[0] = $item",
    ),
]
