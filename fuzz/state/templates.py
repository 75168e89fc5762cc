"""What state is kept in, how code gets to it, and what code does with it. A program composes these at random.

`$n` is a number that makes a template's names its own.
"""

from typing import NamedTuple


class Holder(NamedTuple):
    """An object `$o` that holds a value `$v`, which may be another holder."""

    make: str
    get: str
    put: str | None = "$get = $v"  # None if the object has to be made again
    definition: str = ""
    edit: str = ""  # another change between calls. Only one that `put` may add a new entry to has this.

    def setter(self):
        return self.put.replace("$get", self.get)


def _class(*lines, head="class H$n:", init="self.a$n = v"):
    return "\n    ".join([head, f"def __init__(self, v): {init}", *lines])


def _forwarding(getter, setter):
    """A class that keeps the value under another name than the one that code uses."""
    return _class(
        f"{getter}: return self._a$n", f"{setter}: vars(self)['_a$n'] = v", init="vars(self)['_a$n'] = v"
    )


def _tagged(make):
    return Holder(f"tagged({make}, a$n=$v)", "$o.a$n")


_PROPERTY = _forwarding("@property\n    def a$n(self)", "@a$n.setter\n    def a$n(self, v)")
_GETATTR = _forwarding("def __getattr__(self, name)", "def __setattr__(self, name, v)")
_GETITEM = _forwarding("def __getitem__(self, key)", "def __setitem__(self, key, v)")
_DESCRIPTOR = """class D$n:
    def __get__(self, o, owner): return o._a$n
    def __set__(self, o, v): o._a$n = v
""" + _class("a$n = D$n()")
_WITH_CLASS_ATTRIBUTE = "type('H$n', (), {'a$n': staticmethod($v)})"
_COMPUTED = "'a' + str($n)"

HOLDERS = [
    # Attributes
    *[Holder("H$n($v)", "$o.a$n", definition=_class())] * 2,
    Holder("types.SimpleNamespace(value=$v)", "$o.value"),
    Holder("H$n($v)", "$o.a$n", definition=_class("__slots__ = ('a$n',)")),
    *(Holder("H$n($v)", "$o.a$n", definition=text) for text in (_PROPERTY, _GETATTR, _DESCRIPTOR)),
    Holder("H$n($v)", "$o.a$n", definition="@dataclasses.dataclass\nclass H$n:\n    a$n: object"),
    Holder("H$n($v)", "$o.a$n", None, "@dataclasses.dataclass(frozen=True)\nclass H$n:\n    a$n: object"),
    Holder("H$n($v)", f"getattr($o, {_COMPUTED})", f"setattr($o, {_COMPUTED}, $v)", _class()),
    Holder("H$n($v)", "operator.attrgetter('a$n')($o)", "$o.a$n = $v", _class()),
    Holder("H$n($v)", "vars($o)['a$n']", definition=_class()),
    Holder("H$n($v)", "$o.__dict__['a$n']", "$o.a$n = $v", _class()),
    Holder(
        "H$n($v)", "$o.get()", "$o.put($v)", _class("def get(s): return s.a$n", "def put(s, v): s.a$n = v")
    ),
    Holder("weakref.proxy(kept(H$n($v)))", "$o.a$n", definition=_class()),
    Holder("weakref.ref(kept(H$n($v)))", "$o().a$n", definition=_class()),
    *map(_tagged, ("torch.ones(1)", "nn.Parameter(torch.ones(1))", "nn.Module()", "nn.Identity()")),
    *map(_tagged, ("(lambda: 0)", "types.ModuleType('m')", "threading.local()", "argparse.Namespace()")),
    # Class attributes, which one of the instance may come to hide
    Holder(_WITH_CLASS_ATTRIBUTE, "$o.a$n"),
    Holder(f"{_WITH_CLASS_ATTRIBUTE}()", "$o.a$n", edit="vars($o).clear()"),
    Holder(f"{_WITH_CLASS_ATTRIBUTE}()", "$o.a$n", "type($o).a$n = staticmethod($v)"),
    Holder(
        f"type('Sub', ({_WITH_CLASS_ATTRIBUTE},), {{}})()",
        "$o.a$n",
        "type($o).a$n = staticmethod($v)",
        edit="with contextlib.suppress(AttributeError): del type($o).a$n",
    ),
    # Items
    *[Holder("{'k': $v}", "$o['k']"), Holder("[0, $v]", "$o[1]")] * 2,
    Holder("{'k$n': $v}", "$o['k' + str($n)]"),
    Holder("{'k': $v}", "$o.get('k')", "$o.update(k=$v)"),
    Holder("{'k': $v}", "[*$o.values()][0]", "$o['k'] = $v"),
    Holder("{'k': $v}", "dict(**$o)['k']", "$o['k'] = $v"),
    Holder("[$v]", "$o[-1]", "$o.append($v)"),
    Holder("[$v]", "next(iter($o))", "$o.insert(0, $v)"),
    Holder("[$v]", "$o[:][0]", "$o[:] = [$v]"),
    Holder("collections.deque([$v], 1)", "$o[0]", "$o.append($v)"),
    Holder("collections.UserList([$v])", "$o[0]"),
    *(Holder(f"collections.{name}(k=$v)", "$o['k']") for name in ("UserDict", "OrderedDict", "defaultdict")),
    Holder("collections.ChainMap({}, {'k': $v})", "$o['k']", edit="$o.maps[0].clear()"),
    Holder("H$n($v)", "$o[0]", definition=_GETITEM),
    Holder("($v,)", "$o[0]", None),
    Holder("H$n($v)", "$o.a$n", None, "H$n = collections.namedtuple('H$n', 'a$n')"),
    Holder("types.MappingProxyType({'k': $v})", "$o['k']", None),
    # Functions
    Holder("(lambda v=$v: v)", "$o()", "$o.__defaults__ = ($v,)"),
    Holder("(lambda *, v=$v: v)", "$o()", "$o.__kwdefaults__['v'] = $v"),
    Holder("(lambda v: lambda: v)($v)", "$o()", "$o.__closure__[0].cell_contents = $v"),
    Holder("functools.partial(lambda v: v, v=$v)", "$o()", "$o.keywords['v'] = $v"),
    Holder("functools.partial(lambda v: v, $v)", "$o()", None),
    Holder("H$n($v).get", "$o()", "$o.__self__.a$n = $v", _class("def get(self): return self.a$n")),
]
# These hold only a number, or only a tensor. The first ones start with no entry at all.
NUMBER_HOLDERS = [
    Holder("types.SimpleNamespace()", "getattr($o, 'a$n', 1)", "$o.a$n = $v", edit="vars($o).clear()"),
    Holder("nn.Module()", "getattr($o, 'a$n', 1)", "$o.a$n = $v", edit="vars($o).pop('a$n', 0)"),
    Holder("torch.ones(1)", "getattr($o, 'a$n', 1)", "$o.a$n = $v", edit="vars($o).clear()"),
    Holder("{}", "$o.get('k', 1)", "$o['k'] = $v", edit="$o.clear()"),
    Holder("collections.defaultdict(lambda: 1)", "$o['k']", edit="$o.clear()"),
    Holder("collections.Counter(k=$v)", "$o['k']"),
    Holder("{$v}", "max($o)", "$o.add($v)", edit="$o.add(1)"),
    Holder("np.array([0, $v])", "$o[1].item()", "$o[1] = $v"),
    Holder("np.full(5000, $v)", "int($o[-1])", "$o[-1] = $v"),
    Holder("array.array('d', [$v])", "$o[0]"),
]
TENSOR_HOLDERS = [Holder("with_buffer($v)", "$o.buffer"), Holder("tagged(nn.Module(), a$n=$v)", "$o.a$n")]


class Route(NamedTuple):
    """An expression for the value of `$body`, in which `o` is the value of `$a`."""

    use: str
    definition: str = ""
    edit: str = ""  # a change to it between calls


_FUNCTION = "def r$n(o): return $body"


def _method(use, signature, result="return $body", *others):
    """`$r` is an instance, which is made on the spot if it has something to hold."""
    lines = ["class R$n:", "def __init__(self, o): self.o = o", f"{signature}: o = self.o; {result}", *others]
    return Route(use, "\n    ".join(lines))


ROUTES = [
    *[Route("r$n($a)", _FUNCTION)] * 2,
    Route("r$n(o=$a)", _FUNCTION),
    Route("r$n(*[$a])", "def r$n(*args): (o,) = args; return $body"),
    Route("(lambda o: $body)($a)"),
    Route("[$body for o in [$a]][0]"),
    Route("{0: $body for o in ($a,)}[0]"),
    Route("next($body for o in [$a])"),
    Route("next(map(r$n, [$a]))", _FUNCTION),
    Route("next(r$n($a))", "def r$n(o): yield $body"),
    Route("functools.partial(r$n, $a)()", _FUNCTION),
    Route("functools.reduce(lambda _, o: $body, [$a], 0)"),
    Route("p$n($a)", f"{_FUNCTION}\np$n = functools.partial(r$n)"),
    Route("p$n['f']($a)", f"{_FUNCTION}\np$n = {{'f': r$n}}"),
    Route("p$n(1, $a)", "p$n = functools.singledispatch(print)\np$n.register(int, lambda _, o: $body)"),
    Route("r$n($a)", f"@contextlib.contextmanager\ndef c$n(): yield\n@c$n()\n{_FUNCTION}"),
    Route(
        "r$n($a)",
        "def r$n(o):\n    try: raise KeyError(o)\n    except KeyError as e: o = e.args[0]\n    return $body",
    ),
    Route("r$n($a)", "def r$n(o):\n    box = {}\n    box['k'] = $body\n    return box['k']"),
    Route("r$n($a)", "def r$n(o):\n    box = []\n    box.append($body)\n    return box.pop()"),
    Route("R$n($a).value", "class R$n:\n    def __init__(self, o): self.value = $body"),
    Route("R$n($a)[0]", "class R$n:\n    def __new__(cls, o): return [$body]"),
    Route("R$n.get($a)", "class R$n:\n    @classmethod\n    def get(cls, o): return $body"),
    Route("m$n($a)", "class R$n(nn.Module):\n    def forward(self, o): return $body\nm$n = R$n()"),
    Route(
        "m$n($a)[0]", f"{_FUNCTION}\nm$n = nn.Identity()\nm$n.register_forward_hook(lambda *a: [r$n(a[2])])"
    ),
    _method("$r.get()", "def get(self)"),
    _method("$r.value", "@property\n    def value(self)"),
    _method("$r.anything", "def __getattr__(self, name)"),
    _method("$r()", "def __call__(self)"),
    _method("$r[0]", "def __getitem__(self, key)"),
    _method("($r * 2)", "def __mul__(self, other)"),
    _method("(2 + $r)", "def __radd__(self, other)"),
    _method("(-$r)", "def __neg__(self)"),
    _method("($r < 0)", "def __lt__(self, other)"),
    _method("[*$r][0]", "def __iter__(self)", "yield $body"),
    _method("next($r)", "def __next__(self)"),
    _method("entered($r)", "def __enter__(self)", "return $body", "def __exit__(self, *error): pass"),
]
NUMBER_ROUTES = [
    _method("len($r)", "def __len__(self)", "return int($body)"),
    _method("float($r)", "def __float__(self)", "return float($body)"),
    _method("operator.index($r)", "def __index__(self)", "return int($body)"),
    _method("(1 + bool($r))", "def __bool__(self)", "return bool($body % 2)"),
    _method("float(str($r))", "def __str__(self)", "return str(float($body))"),
]
# They read once, and then not until they are cleared.
CACHED_ROUTES = [
    Route("r$n()", "@functools.lru_cache\ndef r$n(): return $body", "r$n.cache_clear()"),
    Route(
        "p$n.value",
        "class R$n:\n    @functools.cached_property\n    def value(self): return $body\np$n = R$n()",
        "vars(p$n).clear()",
    ),
]


class Use(NamedTuple):
    """A variable, and the lines of the function that use it.

    In `lines`, each `READ` is its value by some route, `PLACE` is the variable as a target, and `OTHER` is the
    value of some numeric one. `y` is the tensor that becomes the result. `$k` is a small number.
    """

    value: str
    lines: str
    edits: tuple = ()  # changes to the value `$o` between calls, besides replacing it
    observed: str = (
        "$o"  # empty for a pure counter or a log of plain values, which jit updates only in a trace
    )
    changes: bool = True  # whether the lines change Python state


NUMBER, TENSOR = "$k", "torch.full((2,), $k.0)"


def _reading(value, *lines, edits=(), observed="$o"):
    return [Use(value, line, edits, observed, changes=False) for line in lines]


def _stream(value, draw, *edits):
    return Use(value, f"y = y + {draw.replace('$o', 'READ')}", edits, draw)


_TRAINABLE = "type('M', (nn.Module,), {'forward': lambda self, y: y + $k * self.training})()"
_HOOKS = (
    "kept($o.register_forward_hook(lambda m, i, y: y + $k))",
    "kept($o.register_forward_pre_hook(lambda m, i: i[0] * $k))",
    "$o._forward_hooks.clear()",
    "$o.train(not $o.training)",
)
_ITEMS = ("$o.append($k)", "$o.reverse()", "$o[0] = $k")

SETTINGS = _reading(
    NUMBER, "y = y * READ", "y = y + READ", "if READ > 2: y = y + 1", "y = y + 2 ** (READ % 3)"
)
READS = [
    *_reading("$k.5", "y = y * READ"),
    *_reading(TENSOR, "y = y + READ", "y = y * READ[0]", edits=("$o.add_($k)",)),
    *_reading("torch.ones($k)", "y = y * len(READ)", "y = y + READ.sum()"),
    *_reading(TENSOR, "y = y + READ.requires_grad", edits=("$o.requires_grad_(not $o.requires_grad)",)),
    *_reading(
        "np.full(2, $k, 'f')", "y = y + torch.tensor(READ)", "y = y * READ.sum()", edits=("$o[1] = $k",)
    ),
    *_reading("[$k, 7]", "y = y * len(READ)", "for v in READ: y = y * 2 + v", edits=_ITEMS),
    *_reading("[$k, 7]", "y = y + torch.tensor(READ)[0]", "y = y + (2 in READ)", edits=_ITEMS),
    *_reading("{$k}", "y = y + sum(READ)", "y = y + (2 in READ)", edits=("$o.add($k)", "$o.discard($k)")),
    *_reading("'a' * $k", "y = y + (READ == 'aa')"),
    *_reading("(lambda y: y + $k)", "y = READ(y)", observed="$o(0)"),
    *_reading(_TRAINABLE, "y = READ(y)", edits=_HOOKS, observed="$o.training") * 2,
]
WRITES = [
    # Counters
    Use(NUMBER, "PLACE += 1\ny = y * READ"),
    Use(NUMBER, "y = y + READ\nPLACE = READ + OTHER"),
    Use(NUMBER, "PLACE += 1\nout = {}\nout['y'] = y * READ\ny = out['y']"),
    Use(NUMBER, "old, PLACE = READ, READ + 1\ny = y + old"),
    Use(NUMBER, "PLACE += 1\nif READ % 3 == 0: y = y + 1"),
    Use(NUMBER, "PLACE += 1", observed=""),
    Use(NUMBER, "PLACE = READ + OTHER", observed=""),
    # Flags, swaps and stores of plain values
    Use("$k > 2", "if not READ:\n    PLACE = True\n    y = y + 1"),
    Use("$k > 2", "PLACE = not READ\ny = y + READ"),
    Use(NUMBER, "old = READ\nPLACE = 5\ny = y * READ\nPLACE = old\ny = y + READ"),
    Use("[$k, 7]", "READ[0], READ[1] = READ[1], READ[0]\ny = y * READ[0]", _ITEMS),
    Use("collections.deque([$k, 7, 8])", "READ.rotate()\ny = y * READ[0]", _ITEMS),
    Use(NUMBER, "PLACE = 2"),
    Use(NUMBER, "PLACE = OTHER"),
    Use("np.full(2, $k)", "READ[0] += 1\ny = y * int(READ[0])", ("$o[0] = $k",)),
    # Logs
    Use("[$k]", "READ.append(1)", observed=""),
    Use("[$k]", "READ.append(1)\ny = y * len(READ)", ("del $o[1:]",)),
    Use("[$k]", "y = y + READ[-1]\nREAD.append(OTHER)", ("del $o[1:]",)),
    Use("[$k, $k]", "READ.append(OTHER)\ny = y + READ[-2]", ("del $o[2:]",)),
    Use("[$k]", "READ.append(1)\ny = y * sum(READ)", ("del $o[1:]",)),
    Use("{'a': $k}", "READ['a'] += 1\ny = y * sum(READ.values())"),
    Use("{'a': $k}", "READ[len(READ)] = 1\ny = y * len(READ)", ("$o.clear()",)),
    Use("{'a': $k}", "READ.update(a=OTHER)\ny = y * READ['a']"),
    Use("[1, $k]", "READ[1] += 1\ny = y * READ[-1]", ("$o.reverse()",)),
    Use("{$k}", "READ.add(OTHER)\ny = y * len(READ)", ("$o.clear()",)),
    Use("[$k]", "READ.append(y)", ("$o.clear()",)),
    Use(f"[{TENSOR}]", "READ.append(y * 2)\ny = y + READ[-2]", ("del $o[1:]",)),
    Use("{$k: 0}", "READ['y'] = y + 1", ("$o.clear()",)),
    # Tensors
    Use(TENSOR, "PLACE = y * 2"),
    Use(TENSOR, "PLACE = READ * 0.5 + y\ny = y + READ", ("$o.zero_()",)),
    Use(TENSOR, "old, PLACE = READ, y + 1\ny = y - old"),
    Use(TENSOR, "READ.add_(y)\ny = y + READ", ("$o.zero_()",)),
    Use("None", "if READ is None:\n    PLACE = torch.ones(2) * OTHER\ny = y + READ"),
    # Iterators and generators
    _stream("itertools.count($k)", "next($o)", "next($o)"),
    _stream("itertools.cycle([$k, 7])", "next($o)", "next($o)"),
    _stream("iter([*range($k, 500)])", "sum(itertools.islice($o, 2))"),
    _stream("(i * $k for i in range(500))", "next($o)"),
    _stream("random.Random($k)", "$o.random()", "$o.seed($k)"),
    _stream("random", "$o.randrange(100)", "$o.seed($k)"),
    _stream("np.random.default_rng($k)", "$o.random()"),
    _stream("np.random.RandomState($k)", "$o.rand()", "$o.seed($k)"),
    _stream("np.random", "$o.rand()", "$o.seed($k)"),
]

# Ways to run `$h`, a function from `y` to `y`. Those of the second list trace it once, however often it is to run.
CALLS = ["$h(y)", "$h($h(y))", "$h(y) if OTHER % 2 else y", "jit($h)(y)", "remat($h)(y)", "vjp($h, y)[0]"]
COND = "cond(x[0] > 0, $h, lambda y: y - 1, y)"
BODIES = [
    "scan(lambda y, _: ($h(y), y), y, torch.zeros(2))[0]",
    "fori_loop(0, 2, lambda _, y: $h(y), y)",
    "while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, $h(c[1])), (torch.tensor(0), y))[1]",
    COND,
]
NETS = ["class Net(nn.Module): pass", "class Net:\n    def __call__(self, x): return self.forward(x)"]
# What is called, given `net`, whose class has the function as `forward`.
ENTRIES = [
    *["jit(net)", "jit(net.forward)", "jit(lambda x: net.forward(x))"] * 2,
    "jit(functools.partial(Net.forward, net))",
    "functools.partial(jit(Net.forward), net)",
]
