"""Where a program keeps a value: a root, such as a global, and a chain of holders, such as a dict in a slot.

In these texts HOLDER stands for the holder, VALUE for what it holds, and `$` for the feature's number.
"""

from typing import NamedTuple


class Holder(NamedTuple):
    make: str
    get: str
    set: str | None = "GET = VALUE"
    delete: str | None = "del GET"
    definition: str = ""
    changes: tuple = ()
    forces_python: bool = False


def _fixed(make, get, **options):
    return Holder(make, get, None, None, **options)


_BOX = "class Box:\n    def __init__(self, a):\n        self.a = a"
_HAVING = "def having(holder, a):\n    holder.a = a\n    return holder"
_KEPT = f"{_BOX}\nstrong = []\ndef kept(a):\n    strong.append(Box(a))\n    return strong[-1]"
_CLASS = "def new_class(a):\n    class Base:\n        pass\n    Base.a = a\n    return Base"
_PROPERTY = """\
class Guarded:
    def __init__(self, a):
        self._a = a
    @property
    def a(self):
        return self._a
    @a.setter
    def a(self, a):
        self._a = a"""
_DYNAMIC = """\
class Dynamic:
    def __init__(self, a):
        self.entries = {'a': a}
    def __getattr__(self, name):
        if name in self.__dict__.get('entries', ()):
            return self.entries[name]
        raise AttributeError(name)"""
_LAZY = """\
class Lazy:
    def __init__(self, make):
        self.make = make
    @functools.cached_property
    def a(self):
        return self.make()"""
_CLOSURE = """\
def closure(a):
    def put(value):
        nonlocal a
        a = value
    return (lambda: a), put"""
_OBJECTS = "def objects(a):\n    cells = np.empty(1, object)\n    cells[0] = a\n    return cells"
_DISPATCH = "def constant(a):\n    return lambda _: a"
_CACHE_CLEAR = ("HOLDER.cache_clear()",)

HOLDERS = (
    Holder("{'a': VALUE}", "HOLDER['a']", changes=("HOLDER['b'] = 1", "HOLDER.update(a=VALUE)")),
    Holder("{'a': VALUE}", "HOLDER.get('a', 0)", "HOLDER.update(a=VALUE)", "HOLDER.clear()"),
    Holder("{'a': VALUE}", "next(iter(HOLDER.values()))", "HOLDER['a'] = VALUE", None),
    Holder("{(1, 'a'): VALUE}", "HOLDER[1, 'a']"),
    Holder("collections.OrderedDict(a=VALUE, b=0)", "HOLDER['a']", changes=("HOLDER.move_to_end('a')",)),
    Holder("collections.defaultdict(int, a=VALUE)", "HOLDER['a']"),
    Holder("collections.Counter(a=VALUE)", "HOLDER['a']"),
    Holder("collections.ChainMap({}, {'a': VALUE})", "HOLDER['a']", changes=("HOLDER.maps[1]['a'] = VALUE",)),
    Holder("[VALUE]", "HOLDER[0]", changes=("HOLDER.insert(0, VALUE)",)),
    Holder("[0, VALUE]", "HOLDER[-1]", changes=("HOLDER.append(VALUE)",)),
    Holder("collections.deque([VALUE], 2)", "HOLDER[0]", changes=("HOLDER.appendleft(VALUE)",)),
    _fixed("(0, VALUE)", "HOLDER[1]"),
    _fixed("types.MappingProxyType({'a': VALUE})", "HOLDER['a']"),
    _fixed("Pair(VALUE, 0)", "HOLDER.a", definition="Pair = collections.namedtuple('Pair', 'a b')"),
    Holder("types.SimpleNamespace(a=VALUE)", "HOLDER.a", changes=("HOLDER.b = 1",)),
    Holder("Box(VALUE)", "HOLDER.a", definition=_BOX, changes=("HOLDER.__dict__ = {'a': VALUE}",)),
    Holder("Box(VALUE)", "HOLDER.a", definition=_BOX, changes=("HOLDER.__class__ = type('Other', (Box,), {})",)),
    Holder("Box(VALUE)", "getattr(HOLDER, 'A'.lower())", "setattr(HOLDER, 'A'.lower(), VALUE)", "del HOLDER.a", _BOX),
    Holder("Box(VALUE)", "getattr(HOLDER, 'a', 0)", "HOLDER.a = VALUE", "del HOLDER.a", _BOX),
    Holder("Box(VALUE)", "vars(HOLDER)['A'.lower()]", definition=_BOX),
    Holder("Box(VALUE)", "operator.attrgetter('a')(HOLDER)", "HOLDER.a = VALUE", "del HOLDER.a", _BOX),
    Holder("Slots(VALUE)", "HOLDER.a", definition=_BOX.replace("Box:", "Slots:\n    __slots__ = ('a',)")),
    Holder("Guarded(VALUE)", "HOLDER.a", delete="del HOLDER._a", definition=_PROPERTY),
    Holder("Dynamic(VALUE)", "HOLDER.a", "HOLDER.entries['a'] = VALUE", None, _DYNAMIC, ("HOLDER.a = VALUE",)),
    Holder("Record(VALUE)", "HOLDER.a", definition="@dataclasses.dataclass\nclass Record:\n    a: object"),
    _fixed("Frozen(VALUE)", "HOLDER.a", definition="@dataclasses.dataclass(frozen=True)\nclass Frozen:\n    a: object"),
    Holder("new_class(VALUE)", "HOLDER.a", definition=_CLASS),
    Holder("new_class(VALUE)()", "HOLDER.a", definition=_CLASS, changes=("type(HOLDER).a = VALUE",)),
    Holder("new_class(VALUE)()", "HOLDER.a", "type(HOLDER).a = VALUE", "del GET", _CLASS, ("HOLDER.a = VALUE",)),
    Holder(
        "type('Child', (new_class(VALUE),), {})", "HOLDER.a", definition=_CLASS, changes=("HOLDER.__base__.a = VALUE",)
    ),
    Holder("having(lambda: 0, VALUE)", "HOLDER.a", definition=_HAVING),
    Holder("having(enum.Enum('Kind', 'ONE TWO').ONE, VALUE)", "HOLDER.a", definition=_HAVING),
    Holder("having(types.ModuleType('settings'), VALUE)", "HOLDER.a", definition=_HAVING),
    Holder("having(nn.Module(), VALUE)", "HOLDER.a", definition=_HAVING),
    Holder("having(threading.local(), VALUE)", "HOLDER.a", definition=_HAVING, forces_python=True),
    Holder("(lambda a=VALUE: a)", "HOLDER()", "HOLDER.__defaults__ = (VALUE,)", None, forces_python=True),
    Holder("closure(VALUE)", "HOLDER[0]()", "HOLDER[1](VALUE)", None, _CLOSURE),
    Holder("functools.partial(lambda a: a, a=VALUE)", "HOLDER()", "HOLDER.keywords['a'] = VALUE", None),
    _fixed("functools.cache(lambda: VALUE)", "HOLDER()", changes=_CACHE_CLEAR),
    _fixed("functools.lru_cache(2)(lambda: VALUE)", "HOLDER()", changes=_CACHE_CLEAR),
    Holder("Lazy(lambda: VALUE)", "HOLDER.a", definition=_LAZY, changes=("HOLDER.make = lambda: VALUE",)),
    _fixed(
        "functools.singledispatch(constant(VALUE))",
        "HOLDER(0)",
        definition=_DISPATCH,
        changes=("HOLDER.register(int, constant(VALUE))",),
    ),
    Holder("contextvars.ContextVar('a', default=VALUE)", "HOLDER.get()", "HOLDER.set(VALUE)", None, forces_python=True),
    Holder("weakref.ref(kept(VALUE))", "HOLDER().a", definition=_KEPT),
    Holder("weakref.proxy(kept(VALUE))", "HOLDER.a", definition=_KEPT, forces_python=True),
    Holder("weakref.WeakValueDictionary(a=kept(VALUE))", "HOLDER['a'].a", definition=_KEPT),
    Holder("objects(VALUE)", "HOLDER[0]", delete=None, definition=_OBJECTS, forces_python=True),
)

# These hold only a small whole number, so they end a chain.
NUMBER_HOLDERS = (
    Holder("bytearray([VALUE])", "HOLDER[0]", forces_python=True),
    Holder("array.array('q', [VALUE])", "HOLDER[0]", forces_python=True),
    Holder("np.array([VALUE])", "int(HOLDER[0])", "HOLDER[0] = VALUE", None, forces_python=True),
    Holder("memoryview(bytearray([VALUE]))", "HOLDER[0]", delete=None, forces_python=True),
    Holder("io.StringIO('.' * VALUE)", "len(HOLDER.getvalue())", "HOLDER.write('.' * VALUE)", None, forces_python=True),
    Holder("set(range(VALUE))", "len(HOLDER)", "HOLDER.add(VALUE)", "HOLDER.clear()"),
    Holder("[0] * VALUE", "len(HOLDER)", "HOLDER[:] = [0] * VALUE", "HOLDER.clear()"),
    Holder(
        "(os.environ.update(FUZZ_$=str(VALUE)) or os.environ)",
        "int(HOLDER.get('FUZZ_$', 0))",
        "HOLDER['FUZZ_$'] = str(VALUE)",
        "del HOLDER['FUZZ_$']",
    ),
)


class Root(NamedTuple):
    inside: str  # The compiled code names it so.
    outside: str
    declaration: str = ""
    parameters: tuple = ()


CELL = Root("v$", "cell$.cell_contents", "nonlocal v$")
ARGUMENT = Root("v$", "v$", parameters=("v$",))
ROOTS = (
    Root("v$", "v$", "global v$"),
    Root("v$", "v$", "global v$"),
    Root("globals()['v' + str($)]", "v$"),
    Root("self.v$", "model.v$", parameters=("self",)),
    Root("self.v$", "model.v$", parameters=("self",)),
    Root("Model.v$", "Model.v$"),
    CELL,
    ARGUMENT,
)


def _filled(text, holder, name, value=""):
    return text.replace("GET", holder.get).replace("HOLDER", name).replace("VALUE", value)


class Place(NamedTuple):
    root: Root
    holders: tuple

    def _build(self, value, depth):
        for holder in reversed(self.holders[depth:]):
            value = holder.make.replace("VALUE", value)
        return value

    def _get(self, name, depth):
        for holder in self.holders[:depth]:
            name = _filled(holder.get, holder, name)
        return name

    def _set(self, name, value, depth):
        """Replaces what lies at this depth, or its nearest holder that can be replaced."""
        while depth and not self.holders[depth - 1].set:
            depth -= 1
        if not depth:
            return f"{name} = {self._build(value, 0)}"
        holder = self.holders[depth - 1]
        return _filled(holder.set, holder, self._get(name, depth - 1), self._build(value, depth))

    def get(self, outside=False):
        return self._get(self.root.outside if outside else self.root.inside, len(self.holders))

    def set(self, value):
        return self._set(self.root.inside, value, len(self.holders))

    def start(self, value):
        """Returns the fields of a feature that keeps this value here."""
        made = f"{self.root.inside if self.root is CELL else self.root.outside} = {self._build(value, 0)}"
        return {
            "setup": "" if self.root is CELL else made,
            "enclosed": f"global cell$\n{made}\ncell$ = (lambda: v$).__closure__[0]" if self.root is CELL else "",
            "declaration": self.root.declaration,
            "parameters": self.root.parameters,
            "definitions": tuple(holder.definition for holder in self.holders if holder.definition),
        }

    def changes(self, values):
        """Each value is also set twice or set back, since a change is drawn with replacement."""
        name, last = self.root.outside, len(self.holders)
        found = [self._set(name, value, depth) for value in values for depth in (*range(last + 1), last)]
        if self.root is not ARGUMENT:
            found.append(f"del {name}")
        for depth, holder in enumerate(self.holders):
            own, held = self._get(name, depth), [self._build(value, depth + 1) for value in values]
            found += [_filled(text, holder, own, value) for text in holder.changes for value in held]
            found += [_filled(holder.delete, holder, own)] if holder.delete else []
        return tuple(found)


def draw_place(random, is_number, may_force_python):
    root = random.choice(ROOTS)
    pools = [HOLDERS] * max(random.choice((0, 1, 1, 1, 2, 2, 3)), root is ARGUMENT)
    if is_number and random.random() < 0.2:
        pools.append(NUMBER_HOLDERS)
    return Place(
        root, tuple(random.choice([h for h in pool if may_force_python or not h.forces_python]) for pool in pools)
    )
