"""Writing a program in terms of its arguments' sizes, and the arguments for a series of calls."""

import contextlib
import math

import torch

from functrace.testing.comparison import copied
from fuzz import eager
from fuzz.scope import Rejected, Rules, Scope, Tape
from fuzz.sizes import templates

_SHAPES = ("n", "n4", "nm", "nm", "mn", "nn", "m", "3n", "n8", "2nm", "nm3", "n1", "1m", "pm", "np", "m2n")
_LENGTHS = (
    *range(10),
    2,
    2,
    3,
    10,
    11,
    13,
    14,
    18,
    20,
    24,
    4,
    5,
    6,
    7,
    8,
    12,
    15,
    16,
    17,
    31,
    32,
    33,
    64,
    65,
)
_LONG = (257, 1000, 4100, 33_000)
_MAX_ELEMENTS = 70_000
_LAYOUTS = ("contiguous", "transposed", "sliced", "strided", "expanded")
# A statement stays only if it is well typed at both, so that most calls of the program have a result.
_EXAMPLES = ({"n": 12, "m": 6, "p": 10, "k": 2}, {"n": 8, "m": 14, "p": 4, "k": 3})


def _tensor(shape, dtype, layout, generator):
    def values(*sizes):
        return torch.randn(sizes, generator=generator, dtype=dtype)

    if layout == "transposed":
        return values(*shape[::-1]).permute(*reversed(range(len(shape))))
    if layout == "sliced":
        return values(*shape[:-1], shape[-1] + 3)[..., 1:-2]
    if layout == "strided":
        return values(2 * shape[0], *shape[1:])[::2]
    return values(1, *shape[1:]).expand(shape) if layout == "expanded" else values(*shape)


def _shape(letters, sizes):
    return [sizes[letter] if letter.isalpha() else int(letter) for letter in letters]


class _Fields(dict):
    """Fills in a template. A field has one value throughout."""

    def __init__(self, scope, tape):
        super().__init__()
        self._scope, self._tape = scope, tape

    def __missing__(self, field):
        scope, tape = self._scope, self._tape
        if field in ("x", "y", "z"):
            value = scope.pick(tape)
        elif field == "w":
            writable = [name for name in scope.names if scope.memory(name) not in scope.frozen]
            value = tape.choice([x for x in writable if 0 not in scope[x].stride()][::-1])
        elif field in ("d", "e"):
            value = tape.below(scope[self["x"]].ndim)
        elif field in ("s", "t"):
            name = tape.choice(scope.names)
            value = f"{name}.shape[{tape.below(scope[name].ndim)}]"
        elif field == "c":
            value = 1 + tape.below(4)
        else:
            options = {"n": templates.SIZES, "m": templates.SIZES, "test": templates.CONDITIONS}
            value = _Fields(scope, tape).fill(options.get(field, templates.BOUNDS))
        return self.setdefault(field, value)

    def fill(self, options):
        return self._tape.choice(options).format_map(self)


def _write_statement(scope, twin, tape, families):
    family = tape.choice(families)
    text = _Fields(scope, tape).fill(family)
    if family is templates.WRITES:
        twin.run(text)
        scope.run(text)
    elif (value := twin.evaluate(text)).numel() <= 5000 and scope.evaluate(text).numel() <= 5000:
        twin.values[scope.let(text)] = value
    else:
        raise Rejected


def write_program(tape, steps, variant):
    """The source, and the arguments of each call. The last argument is the int `k`."""
    shapes = [tape.choice(_SHAPES) for _ in range(1 + tape.below(3))]
    dtype, generator = tape.choice((torch.float32, torch.float64)), torch.Generator().manual_seed(0)
    writes = variant in ("values", "vmap") and tape.chance(0.5)
    families = [*templates.EXPRESSIONS, *[templates.WRITES] * tape.below(3)]
    # What is a copy of an argument at one size may be a view at another, so any write may reach one.
    allowed = _LAYOUTS[:-1] if templates.WRITES in families or variant == "donation" else _LAYOUTS
    usual = [tape.choice(allowed) if tape.chance(0.3) else "contiguous" for _ in shapes]

    def arguments(sizes, layouts, batch=()):
        pairs = zip(shapes, layouts, strict=True)
        return [_tensor([*batch, *_shape(x, sizes)], dtype, layout, generator) for x, layout in pairs]

    scopes = []
    for sizes in _EXAMPLES:
        tensors = {f"a{number}": copied(x) for number, x in enumerate(arguments(sizes, usual))}
        scopes.append(Scope(Rules((dtype,), (), writes), tensors))
        scopes[-1].values["k"] = sizes["k"]
    scope, parameters = scopes[0], [*scopes[0].names, "k"]
    families += [templates.DRAWS] * (variant != "vmap" and tape.chance(0.2))
    eager.seed()
    for step in steps:
        statement = Tape(step)
        for _ in range(4):
            with contextlib.suppress(Rejected, ZeroDivisionError):
                _write_statement(*scopes, statement, families)
                break
    results = list(dict.fromkeys([*scope.unread[-3:], scope.names[-1], scope.pick(tape)]))
    if variant == "values":
        results += [f"{scope.names[-1]}.numel() + k"] * tape.chance(0.3)
    lines = [f"def f({', '.join(parameters)}):", *scope.lines, f"return [{', '.join(results)}]"]

    def largest(sizes):
        values = eager.namespace() | dict(zip(parameters, [*arguments(sizes, usual), 2], strict=True))
        for line in scope.lines:
            with contextlib.suppress(Exception):
                exec(line, values)
        return max(x.numel() for x in values.values() if isinstance(x, torch.Tensor))

    base = dict.fromkeys("nmp", 12)
    probes = largest(base), {letter: largest(base | {letter: 24}) for letter in base}
    calls, sizes = [], {}
    for _ in range(12):
        for letter in "nmp":
            if letter not in sizes or tape.chance(0.9 if letter == "n" else 0.5):
                sizes[letter] = tape.choice([*sizes.values(), *_LENGTHS, *sizes.values()])
        given = sizes | ({tape.choice("nnm"): tape.choice(_LONG)} if tape.chance(0.1) else {})
        while _elements(probes, given) > _MAX_ELEMENTS:
            longest = max(given, key=given.get)
            given[longest] //= 3
        layouts = [tape.choice(allowed) if tape.chance(0.03) else layout for layout in usual]
        batch = [tape.choice((2, 3, 1, 5, 4, 3, 3))] * (variant == "vmap")
        k = tape.choice((2, 1, 3, 0, -1, -2, 2, 1, 5, -7, given["n"] % 70))
        calls.append([*arguments(given, layouts, batch), k])
    return "\n    ".join(lines), calls


def _elements(probes, sizes):
    """A guess at the size of the largest value, from how that has grown when each size went from 12 to 24."""
    base, doubled = probes
    powers = {letter: max(1, math.ceil(math.log2(count / base))) for letter, count in doubled.items()}
    return base * math.prod(max(1 / 3, sizes[letter] / 12) ** power for letter, power in powers.items())
