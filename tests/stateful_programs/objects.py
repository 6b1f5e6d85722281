"""Classes and their instances, and the functions and modules that serve as namespaces."""

from tests.stateful_programs.kind import COMMON, OCCASIONAL, RARE, Kind

_GETS = """
    $it.value
    ? <<getattr($it, "value")|operator.attrgetter("value")($it)>>
"""
_SETS = """
    $it.value = $item
    ? setattr($it, "value", $item)
"""
_GETS_BY_DICT = _GETS + '? <<vars($it)|$it.__dict__>>["value"]'
_SETS_BY_DICT = _SETS + '? <<vars($it)["value"] = $item|$it.__dict__.update(value=$item)>>'

KINDS = [
    Kind(
        "instance",
        3 * COMMON,
        define="""
            class Layer$id:
                rate, made = $n, 0

                def __init__(self, value):
                    self.value, self.steps = value, 0
                    Layer$id.made += 1

                def advance(self, by=1):
                    self.steps += by
                    return self.steps * self.rate

                @classmethod
                def slow_down(cls):
                    cls.rate /= 2

                @staticmethod
                def unit():
                    return $n

            class Fast$id(Layer$id):
                def advance(self, by=1):
                    return 2 * super().advance(by)
        """,
        makes="<<Layer|Fast>>$id($item)",
        gets=_GETS_BY_DICT + "\n? copy.copy($it).value",
        sets=_SETS_BY_DICT + '\n? $it.__dict__ = {**vars($it), "value": $item}',
        reads="""
            $it.<<rate|steps|made|unit()>>
            $it.advance(<<|$v>>)
            <<getattr($it, "extra", 0)|hasattr($it, "extra")|isinstance($it, Fast$id)>>
            ? <<(type($it) is Layer$id)|$it.__class__.rate|len(Layer$id.__subclasses__())|len(vars($it))>>
        """,
        facts="""
            type($it).__name__
            ? <<copy.deepcopy($it)|type($it)|$it.advance|[name for name in dir($it) if name[0] != "_"]>>
        """,
        writes="""
            $it.<<advance()|advance($v)|slow_down()>>
            $it.<<rate|extra>> = $v
            <<Layer|Fast>>$id.rate = $v
            ? <<vars($it).pop("rate", None)|$it.extra = 1; del $it.extra>>
            ? $it.__class__ = <<Layer|Fast>>$id
        """,
        changes="""
            <<Layer|Fast>>$id.advance = lambda self, by=1: by * $n
            $it.unit = lambda: $n
            $it.__class__ = <<Layer|Fast>>$id
            ? Layer$id.extra = property(lambda self: self.steps + $n, lambda self, value: None)
            ? Later$id = type("Later", (Layer$id,), {})
        """,
        around='mock.patch.object(Layer$id, "<<rate|made>>", $n)',
    ),
    Kind(
        "namespace",
        COMMON,
        makes="<<types.SimpleNamespace|argparse.Namespace>>(value=$item)",
        gets=_GETS_BY_DICT,
        sets=_SETS_BY_DICT,
        reads='getattr($it, "extra", $n)',
        writes="$it.extra = $v",
    ),
    Kind(
        "slots",
        COMMON,
        define="""
            class Slotted$id:
                __slots__ = ("value", "__last")

                def __init__(self, value):
                    self.value = value

                def swap(self, new):
                    try:
                        return self.__last
                    except AttributeError:
                        return 0
                    finally:
                        self.__last = new

            class Open$id(Slotted$id):
                pass
        """,
        makes="<<Slotted|Open>>$id($item)",
        gets=_GETS,
        sets=_SETS,
        reads='<<$it.swap($v)|hasattr($it, "__dict__")>>',
        writes="$it.swap($v)",
    ),
    Kind(
        "property",
        COMMON,
        define="""
            class Watched$id:
                def __init__(self, value):
                    self._value, self.version = value, 0

                @property
                def value(self):
                    return self._value

                @value.setter
                def value(self, value):
                    self._value = value
                    self.version += 1

                @functools.cached_property
                def first_seen(self):
                    return self.version + $n
        """,
        makes="Watched$id($item)",
        gets=_GETS,
        sets=_SETS,
        reads="$it.<<version|first_seen>>",
        writes='? vars($it).pop("first_seen", None)',
        changes='vars($it).pop("first_seen", None)',
    ),
    Kind(
        "descriptor",
        OCCASIONAL,
        define="""
            class Field$id:
                def __set_name__(self, owner, name):
                    self.name, self.uses = "_" + name, 0

                def __get__(self, instance, owner):
                    self.uses += 1
                    return self if instance is None else getattr(instance, self.name)

                def __set__(self, instance, value):
                    setattr(instance, self.name, value)

            class Record$id:
                value = Field$id()

                def __init__(self, value):
                    self.value = value
        """,
        makes="Record$id($item)",
        gets=_GETS,
        sets=_SETS,
        reads="Record$id.value.uses",
    ),
    Kind(
        "dataclass",
        2 * COMMON,
        define="""
            @dataclasses.dataclass(<<|slots=True|eq=False>>)
            class State$id:
                value: object
                time: float = dataclasses.field(default=$n, metadata={"unit": [$n]})
                notes: list = dataclasses.field(default_factory=list)
        """,
        makes="State$id($item<<|, $v>>)",
        gets=_GETS,
        sets=_SETS,
        reads="""
            <<$it.time|len($it.notes)>>
            ? <<dataclasses.fields($it)[1].metadata["unit"][0]|len(type($it).__annotations__)>>
        """,
        facts="dataclasses.replace($it, time=$v)",
        writes="<<$it.time += $v|$it.notes.append($v)>>",
        changes='? dataclasses.fields($it)[1].metadata["unit"][0] = $n',
    ),
    Kind(
        "frozen dataclass",
        OCCASIONAL,
        define="""
            @dataclasses.dataclass(frozen=True)
            class Config$id:
                value: object
                size: int = 2
        """,
        makes="Config$id($item, <<1|2>>)",
        gets=_GETS,
        reads="$it.size",
        writes='? <<object.__setattr__($it, "size", 3)|$it.size = 3>>',
    ),
    Kind(
        "namedtuple",
        COMMON,
        define="""
            class Pair$id(typing.NamedTuple):
                value: object
                weight: float = $n

            Point$id = collections.namedtuple("Point$id", "value weight")
        """,
        makes="<<Pair|Point>>$id($item, $v)",
        gets='<<$it.value|$it[0]|$it._asdict()["value"]>>',
        reads="$it.weight",
        facts="$it._replace(weight=$v)",
    ),
    Kind(
        "enum",
        2 * OCCASIONAL,
        define="""
            class Mode$id(enum.<<Enum|IntEnum|Flag>>):
                SLOW, FAST = 1, 2

                def cost(self):
                    return self.value * self.price

            Mode$id.SLOW.price, Mode$id.FAST.price = $n, $n
        """,
        makes="Mode$id<<.SLOW|.FAST|(1)|['FAST']>>",
        reads="""
            <<$it.value|($it is Mode$id.FAST)|{Mode$id.SLOW: $n}.get($it, 0)>>
            $it.<<price|cost()>>
        """,
        facts="<<$it.name|list(Mode$id)>>",
        writes="? $it.price = $v",
        changes="$it.price = $n",
    ),
    Kind(
        "proxy",
        OCCASIONAL,
        define="""
            class Proxy$id:
                def __init__(self, **items):
                    object.__setattr__(self, "items", items)

                def __getattr__(self, name):
                    if name not in self.__dict__.get("items", ()):
                        raise AttributeError(name)
                    return self.items[name]

                def __setattr__(self, name, value):
                    self.items[name] = value
        """,
        makes="Proxy$id(value=$item)",
        gets=_GETS + '$it.items["value"]',
        sets=_SETS,
        reads='getattr($it, "extra", $n)',
        writes="$it.extra = $v",
    ),
    Kind(
        "AttrDict",
        OCCASIONAL,
        define="""
            class AttrDict$id(dict):
                def __init__(self, **items):
                    super().__init__(**items)
                    self.__dict__ = self

            class DotDict$id(dict):
                __setattr__ = dict.__setitem__

                def __getattr__(self, name):
                    if name not in self:
                        raise AttributeError(name)
                    return self[name]
        """,
        makes="<<Attr|Dot>>Dict$id(value=$item)",
        gets='$it<<.value|["value"]>>',
        sets='$it<<.value|["value"]>> = $item',
        reads="len($it)",
        writes="$it.extra = $v",
    ),
    Kind(
        "Borg",
        RARE,
        define="""
            class Borg$id:
                shared = {}

                def __init__(self, value):
                    self.__dict__ = self.shared
                    self.value = value
        """,
        makes="Borg$id($item)",
        gets='<<$it.value|Borg$id.shared["value"]>>',
        sets=_SETS_BY_DICT,
    ),
    Kind(
        "object with operators",
        2 * OCCASIONAL,
        define="""
            class Store$id(<<|collections.abc.Sequence|list>>):
                def __init__(self, value):
                    self.rows, self.total = [value], 0

                def __getitem__(self, index):
                    return self.rows[index]

                def __setitem__(self, index, value):
                    self.rows[index] = value

                def __len__(self):
                    return len(self.rows)

                def __call__(self, amount):
                    self.total = self.total + amount
                    return self.total

                def __rmul__(self, factor):
                    return factor * self.total
        """,
        makes="Store$id($item)",
        gets="$it[0]",
        sets="$it[0] = $item",
        reads="<<$it($v)|len($it)|($n * $it)|callable($it)>>",
        writes="$it($v)",
        changes="Store$id.__len__ = lambda self: <<1|4>>",
    ),
    Kind(
        "class",
        COMMON,
        is_data=False,
        define="""
            def settings$id(item):
                class Settings(<<|object|Exception|abc.ABC>>):
                    value, __version__ = item, 1

                return <<Settings|type("Derived", (Settings,), {})>>
        """,
        makes="settings$id($item)",
        gets=_GETS + "$it().value",
        sets=_SETS,
        reads='? <<$it.__version__|("value" in vars($it))|len($it.__mro__)>>',
        changes="$it.__version__ += 1",
    ),
    Kind(
        "registry",
        RARE,
        is_data=False,
        define="""
            def plugin_base$id():
                class Plugin:
                    known = []

                    def __init_subclass__(cls):
                        cls.known.append(cls.__name__)

                return Plugin
        """,
        makes="plugin_base$id()",
        reads="len($it.known)",
        writes='type("Extra", ($it,), {})',
    ),
    Kind(
        "metaclass",
        RARE,
        is_data=False,
        define="""
            class Single$id(type):
                def __call__(cls):
                    if "only" not in vars(cls):
                        cls.only = super().__call__()
                    return cls.only
        """,
        makes='Single$id("Service", (), {"value": $item})',
        gets="$it().value",
        sets="$it().value = $item",
    ),
    Kind(
        "finaliser",
        RARE,
        is_data=False,
        define="""
            class Handle$id:
                def __init__(self, size):
                    self.size = size

                def __del__(self):
                    log.append("closed")
        """,
        makes="Handle$id",
        reads="$it($v).size",
    ),
    Kind(
        "weak reference",
        RARE,
        is_data=False,
        define="""
            class Node$id:
                def __init__(self, value):
                    self.value, self.me, self.weak = value, self, weakref.<<ref(self)|WeakMethod(self.itself)>>

                def itself(self):
                    return self

                __call__ = itself
        """,
        makes="Node$id($item)",
        gets="$it.<<me|weak()()>>.value",
        sets="$it.<<me|weak()()>>.value = $item",
    ),
    Kind(
        "cell",
        COMMON,
        is_data=False,
        define="""
            def cell$id(value):
                def get():
                    return value

                def put(new):
                    nonlocal value
                    value = new

                return get, put
        """,
        makes="cell$id($item)",
        gets="$it[0]()",
        sets="$it[1]($item)",
    ),
    Kind(
        "function attribute",
        OCCASIONAL,
        is_data=False,
        define="""
            def tagged$id(value):
                def function():
                    return function.value

                function.value = value
                return function
        """,
        makes="tagged$id($item)",
        gets=_GETS + "$it()",
        sets=_SETS_BY_DICT,
    ),
    Kind(
        "default argument",
        OCCASIONAL,
        is_data=False,
        makes="(lambda value=$item: value)",
        gets="$it()",
        changes="$it.__defaults__ = ($item,)",
    ),
    Kind(
        "partial",
        OCCASIONAL,
        is_data=False,
        makes="functools.partial(lambda value: value, value=$item)",
        gets='<<$it()|$it()|$it.keywords["value"]>>',
        sets='$it.keywords["value"] = $item',
    ),
    Kind(
        "bound method",
        OCCASIONAL,
        is_data=False,
        makes='{"value": $item}.<<get|__getitem__>>',
        gets='$it("value")',
        changes='$it.__self__["value"] = $item',
    ),
    Kind(
        "module",
        COMMON,
        is_data=False,
        makes='module("options", $item)',
        gets=_GETS_BY_DICT + "\n$it.get()",
        sets=_SETS_BY_DICT + "\n$it.put($item)",
        reads="""
            getattr($it, "extra", $n)
            ? ("extra" in <<dir|vars>>($it))
        """,
        writes="$it.extra = $v",
    ),
]
