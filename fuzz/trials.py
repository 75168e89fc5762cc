"""The Hypothesis strategy for a trial: a program, its arguments, and the property to check."""

import contextlib
import math
import warnings
from typing import NamedTuple

import torch
from hypothesis import assume
from hypothesis import strategies as st

from functrace.testing import strategies
from functrace.testing.comparison import copied
from fuzz import donation, eager, results
from fuzz.fields import SIZES
from fuzz.scope import Rejected, Rules, Scope, Tape
from fuzz.sizes import programs as sizes
from fuzz.sizes.check import VARIANTS
from fuzz.state import programs as state
from fuzz.statements import write_fault, write_statements

_PRECISE = (torch.float32, torch.float64, torch.int64, torch.int32, torch.bool)
_ALL = (*_PRECISE, torch.float16, torch.bfloat16, torch.int16, torch.int8, torch.uint8)
# Each program uses the first families and a random half of the others, so that rare mixes are not so rare.
_ALWAYS = ("arithmetic", "arithmetic", "views", "reductions")
_OTHERS = (
    *("functions", "selections", "views", "reductions", "writes", "indexing", "assembly") * 2,
    *("conversions", "integers", "products", "regions", "spectra", "matrices"),
    *("sparse", "keys", "own", "solvers"),
)
_CONTROL = ("scans", "conds", "whiles", "switches", "prefixes")
_REVERSE = (*_OTHERS, *_CONTROL, "draws", "branches")
# For each property: its share of the trials, and the families that it can take.
PROPERTIES = {
    "values": (6, (*_REVERSE, "conversions", "integers", "reads")),
    "gradient": (4, _REVERSE),
    "backward": (1, _REVERSE),
    "remat": (2, (*_REVERSE, "draws")),
    "adjoint": (2, (*_OTHERS, *_CONTROL)),
    "laplacian": (1, (*_OTHERS, *_CONTROL, "draws")),
    "vmap": (3, (*_OTHERS, *_CONTROL)),
    "vmap_gradient": (1, (*_OTHERS, *_CONTROL)),
    "program": (1, (*_OTHERS, *_CONTROL, "draws")),
    "program_gradient": (1, (*_OTHERS, *_CONTROL, "draws")),
    "vmap_draws": (1, ("dense_draws",) * 4 + ("selections", "functions", "conversions")),
}
SHARES = {name: share for name, (share, _) in PROPERTIES.items()}
_SHORT_STEPS = st.lists(st.binary(min_size=24, max_size=24), min_size=2, max_size=8)
_STEPS = st.lists(st.binary(min_size=64, max_size=64), min_size=3, max_size=30)
_LAYOUTS = {False: st.just("contiguous") | strategies.layouts(), True: strategies.layouts(writable=True)}


class Trial(NamedTuple):
    property: str
    source: str
    arguments: list
    in_dims: tuple  # for the properties of vmap
    option: int  # chooses among a property's variants
    calls: tuple = ()  # for `sizes`, the arguments of each

    def function(self, control=None):
        names = eager.namespace(control)
        exec(compile(self.source, "<program>", "exec"), names)
        return names["f"]

    def __repr__(self):
        def described(x):
            if not isinstance(x, torch.Tensor):
                return repr(x)
            values = f" {x.tolist()}" if x.numel() <= 32 else ""
            return f"{x.dtype} {tuple(x.shape)} strides {x.stride()} + {x.storage_offset()}{values}"

        arguments = "".join(f"# argument: {described(x)}\n" for x in self.arguments)
        for call in self.calls:
            arguments += f"# call: {[(tuple(x.shape), x.stride()) for x in call[:-1]]}, k = {call[-1]}\n"
        return f"\n# {self.property}, option {self.option}, in_dims {self.in_dims}\n{arguments}{self.source}"


def _shapes(tape, count):
    """Shapes that broadcast together. A few are empty, and a few large enough for several threads."""
    shape = [tape.choice(SIZES) for _ in range(tape.choice((2, 1, 2, 3, 2, 3, 4)))]
    while math.prod(shape) > 1500:
        shape[shape.index(max(shape))] = tape.choice(SIZES[:6])
    if tape.chance(0.03):
        shape[tape.below(len(shape))] *= 15_000 // math.prod(shape)
    if tape.chance(0.04):
        shape[tape.below(len(shape))] = 0

    def part():
        return [
            1 if tape.chance(0.2) else size for size in shape[tape.below(len(shape) + 1) * tape.chance(0.5) :]
        ]

    return [shape, *(part() for _ in range(count - 1))]


def _source(rules, arguments, steps, tape, may_fail):
    scope = Scope(rules, {f"a{number}": x for number, x in enumerate(arguments) if not isinstance(x, float)})
    scope.values["rate"] = arguments[-1]
    parameters = ", ".join(scope.names + ["rate"] * rules.has_float)
    scope.names.reverse()
    write_statements(scope, list(steps))
    results = list(dict.fromkeys([*scope.unread[-4:], scope.names[-1], scope.pick(tape)]))
    if may_fail:
        with contextlib.suppress(Rejected):
            results.append(write_fault(scope, tape))
    return "\n    ".join([f"def f({parameters}):", *scope.lines, f"return [{', '.join(results)}]"])


def _state_trial(draw, tape):
    steps = draw(st.lists(st.binary(min_size=128, max_size=128), min_size=1, max_size=4))
    source, may_refuse = state.write_program(tape, steps, draw(_SHORT_STEPS))
    return Trial("state", source, [], (), int(may_refuse))


def _results_trial(draw, tape):
    shape = [tape.choice(SIZES[:5]) for _ in range(1 + tape.below(3))]
    shapes = [shape, *(shape[tape.below(len(shape) + 1) * tape.chance(0.3) :] for _ in range(tape.below(3)))]
    arguments = [draw(strategies.tensors(x, torch.float64, layout=_LAYOUTS[True])) for x in shapes]
    source = results.write_program(tape, arguments, draw(_SHORT_STEPS), draw(_SHORT_STEPS))
    return Trial("results", source, arguments, (), 0)


def _donation_trial(draw, tape):
    dtype, layout = tape.choice(_PRECISE[:2]), tape.choice(("contiguous", "contiguous", "permuted"))
    arguments = [draw(strategies.tensors(shape, dtype, layout=layout)) for shape in donation.shapes(tape)]
    source = donation.write_program(tape, arguments, draw(_SHORT_STEPS))
    return Trial("donation", source, arguments, (), tape.below(16) * tape.chance(0.4))


def _sizes_trial(draw, tape):
    steps = draw(st.lists(st.binary(min_size=96, max_size=96), min_size=3, max_size=10))
    option = tape.below(2 * len(VARIANTS))
    choices = Tape(draw(st.binary(min_size=256, max_size=256)))
    source, calls = sizes.write_program(choices, steps, VARIANTS[option // 2])
    return Trial("sizes", source, [], (), option, tuple(calls))


# These have programs of their own.
_BOUNDARY = {
    "state": _state_trial,
    "results": _results_trial,
    "donation": _donation_trial,
    "sizes": _sizes_trial,
}


@st.composite
def trials(draw, shares):
    """`shares` has the properties to choose from, each with its weight."""
    head = draw(st.binary(min_size=128, max_size=128))
    assume(any(head))  # every search starts from zeros
    tape = Tape(head)
    name = tape.choice([name for name, share in shares.items() for _ in range(share)])
    if name in _BOUNDARY:
        with warnings.catch_warnings(action="ignore"):
            return _BOUNDARY[name](draw, tape)
    is_batched, is_derivative = (
        name.startswith("vmap"),
        name not in ("values", "program", "vmap", "vmap_draws"),
    )
    dtypes = (
        _PRECISE if name in ("adjoint", "laplacian") or tape.chance(0.5 if is_derivative else 0.2) else _ALL
    )
    families = _ALWAYS + tuple(family for family in PROPERTIES[name][1] if tape.chance(0.5))
    if "draws" in families and not {"scans", "whiles", "conds", "switches"}.isdisjoint(families):
        # functrace refuses to read the result of a loop or a branch that draws.
        families = tuple(family for family in families if family not in ("branches", "reads"))
    shapes = _shapes(tape, 1 + tape.below(3))
    in_dims = [tape.below(len(shape) + 1) * tape.chance(0.4) for shape in shapes] if is_batched else []
    in_dims[1:] = [None if tape.chance(0.4) else dim for dim in in_dims[1:]]
    writes = name in ("values", "program", "vmap") and None not in in_dims and tape.chance(0.3)
    rules = Rules(dtypes, families, writes, not is_batched and tape.chance(0.3), is_derivative)
    extremes = name not in ("adjoint", "laplacian") and tape.chance(0.2 if is_derivative else 0.6)
    size, arguments, examples = tape.choice((2, 3, 1, 4)), [], []
    for number, shape in enumerate(shapes):
        dim = in_dims[number] if is_batched else None
        shape = shape if dim is None else [*shape[:dim], size, *shape[dim:]]
        needs_float = tape.chance(0.4) or (is_derivative and not number)
        dtype = tape.choice([dtype for dtype in dtypes if dtype.is_floating_point or not needs_float])
        arguments.append(draw(strategies.tensors(shape, dtype, layout=_LAYOUTS[writes], extremes=extremes)))
        example = copied(arguments[-1])
        examples.append(example if dim is None else example.select(dim, 0))
    rate = [tape.choice((0.5, 0.1, -2.0, 0.0))] * rules.has_float
    option, may_fail = tape.below(12), name in ("values", "program") and tape.chance(0.1)
    eager.seed()
    with warnings.catch_warnings(action="ignore"):
        source = _source(rules, examples + rate, draw(_STEPS), tape, may_fail)
    return Trial(name, source, arguments + rate, tuple(in_dims), option)
