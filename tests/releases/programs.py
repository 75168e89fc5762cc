"""Programs that hold all that a file can name, and the script that writes them.

`python -m tests.releases.programs NAME` saves those with something that no file in `programs/` has yet. Never change
or remove a file that has been released.

NAME.runs.ft takes no arguments. It returns results that it computes, and then what those were when it was written.
NAME.loads.ft has what cannot run everywhere, or gives other numbers elsewhere.
"""

import collections
import dataclasses
import io
import json
import sys
import zipfile
from pathlib import Path

import torch
import torch.nn.functional as F

import functrace as ft
from functrace.ir import TensorType
from functrace.runtime.apply import apply
from functrace.saving.vocabulary import RECORDS, is_portable
from functrace.transforms.jvp import jvp_program
from tests.primitives.test_rules import CASES, directions, inexact, vjp_program
from tests.support.interpreter import saved
from tests.support.programs import normal, program_of

FOLDER = Path(__file__).parent / "programs"
X, W = normal(4, 3), normal(3, 3, seed=1)
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class State:
    h: torch.Tensor
    count: torch.Tensor


def model(state, xs, *, labels, scale):
    """`model.ft` has it for any sizes: trees, a captured tensor, a write, a loop, a check and an opaque operator."""
    state.count.add_(xs.shape[0])
    h, ys = ft.scan(lambda h, x: ((h @ W + x).tanh(), h.sum()), state.h, xs)
    loss = (
        torch.special.i0(xs[labels, :2]).sum() * scale + F.interpolate(xs.t()[None], scale_factor=1.7).sum()
    )
    return {
        "h": h,
        "pair": Pair(ys[::2], loss),
        "tail": ys[-3:],
        "rows": slice(xs.shape[0]),
        "shape": xs.shape,
        "slope": ft.grad(lambda xs: torch.special.i0(xs).sum())(xs.detach()),
    }


def model_arguments(rows):
    return (State(X[0], torch.tensor(0)), normal(rows, 3)), {"labels": torch.tensor([1, -1]), "scale": 0.5}


def with_rules(x):
    first, second, broken = ft.custom_jvp(torch.sin), ft.custom_vjp(torch.cos), ft.custom_jvp(torch.exp)
    first.defjvp(lambda xs, ts: (first(*xs), 2 * ts[0]))
    second.defvjp(lambda x: (x.cos(), x), lambda x, ct: (ct * x,))
    return (ft.vmap(first)(x) * second(x)).sum() + broken(x.detach()).sum()


def doubling(x):
    return ft.while_loop(lambda h: h.abs().sum() < 99, lambda h: 2 * h + x.sin(), x).sum()


def with_root(x):
    return ft.custom_root(
        lambda y: y**3 - x, x, lambda f, y: x.abs() ** (1 / 3) * x.sign(), lambda g, y: y / g(y * 0 + 1)
    )


def with_policies(x):
    policies = ft.policies
    for policy in (
        None,
        policies.dots_saveable,
        policies.everything_saveable,
        policies.save_only_these_names("h"),
    ):
        x = ft.remat(lambda x: ft.checkpoint_name(x @ W, "h").sin(), policy=policy)(x)
    return x.sum()


def with_draws(x):
    rates = x.abs()
    draws = torch.poisson(rates), torch.binomial(rates, x.sigmoid()), torch.bernoulli(x.sigmoid())
    return *draws, torch.multinomial(rates, 1), torch.randperm(3), F.rrelu(x, training=True)


def attending(q):
    return F.scaled_dot_product_attention(F.dropout(q), q, q, dropout_p=0.5).sum()


def recurrent(x):
    weights = [x.new_ones(12, 3), x.new_ones(12, 3)] * 2
    state = x.new_zeros(2, 2, 3)
    return torch.lstm(x, (state, state), weights, False, 2, 0.5, True, False, False)[0].sum()


def on_gpu(*shape, dtype=torch.float32):
    return TensorType(shape, dtype, torch.device("cuda", 0))


# Each is a function and its argument.
RUNNING = [
    (with_rules, X),
    (ft.grad(with_rules), X),
    (with_root, X),
    (ft.grad(with_policies), X),
    (doubling, X),
    (ft.grad(doubling), X),
    (lambda x: ft.vmap(ft.grad(doubling))(x), X),
    (lambda x: ft.jvp(ft.vmap(torch.special.i0), (x,), (x,)), X),
]
LOADING = [
    (with_draws, X),
    (ft.grad(ft.remat(lambda x: F.dropout(x).sin().sum())), TensorType((6000,), torch.float32)),
    (lambda x: ft.debug.print("{:.1f}", x[0, 0]), X),
    (lambda x: ft.jvp(lambda x: torch.linalg.qr(x, "r")[1], (x,), (x,)), X),
    (ft.grad(ft.remat(attending)), on_gpu(2, 2, 16, 8, dtype=torch.half)),
    (attending, on_gpu(2, 2, 16, 8, dtype=torch.half)),
    (ft.grad(recurrent), on_gpu(5, 2, 3)),
    (lambda x: ft.jvp(recurrent, (x,), (x,)), on_gpu(5, 2, 3)),
    (lambda x: torch.mm(x, x, out_dtype=torch.float32), on_gpu(4, 4, dtype=torch.half)),
]


def case_programs():
    """Each primitive's case and its derivatives, with their operands."""
    for case in CASES:
        program, inputs = program_of(case.body, case.inputs), list(case.inputs)
        if not all(is_portable(equation.primitive) for equation in program.equations):
            continue
        yield program, inputs
        yield jvp_program(program, inexact(inputs), inexact(program.outputs)), inputs + directions(inputs, 0)
        yield vjp_program(program), inputs + directions(program.outputs, 0)


def document_in(data):
    return json.loads(zipfile.ZipFile(io.BytesIO(data)).read("program.json"))


def names_in(document):
    """Each primitive with the names of its parameters, each record with those of its fields, and each constant."""
    equations = (equation for program in document["programs"] for equation in program["equations"])
    found = {(name, *sorted(params)) for name, _, params, *_ in equations}
    pending = [document]
    while pending:
        items = pending.pop()
        if type(items) is dict and len(items) == 1:
            ((kind, content),) = items.items()
            if kind in RECORDS:
                found.add((kind, *sorted(content)))
            elif kind == "constant" and "." in content and not content.startswith("torch."):
                found.add((content,))
        pending += (x for x in (items.values() if type(items) is dict else items) if type(x) in (dict, list))
    return found


def released_names():
    """As today's code writes them again, so a name that the reader translates counts as its successor."""
    return set().union(*(names_in(document_in(saved(ft.load(file)))) for file in FOLDER.glob("*.ft")))


def _new(samples, known):
    """Those that each add to the names that are `known`."""
    for f, x in samples:
        names = names_in(document_in(saved(ft.make_ir(f)(x))))
        if not names <= known:
            known |= names
            yield f, x


def write(name):
    if not (FOLDER / "model.ft").exists():
        args, kwargs = model_arguments(5)
        ft.save(ft.make_ir(ft.jit(model, dynamic=True))(*args, **kwargs), FOLDER / "model.ft")
    known = released_names()
    cases = [(lambda xs, program=program: apply(program, xs), xs) for program, xs in case_programs()]
    if running := list(_new([*RUNNING, *cases], known)):
        expected = [f(x) for f, x in running]
        with (FOLDER / f"{name}.runs.ft").open("xb") as file:
            ft.save(ft.make_ir(lambda: ([f(x) for f, x in running], expected))(), file)
    if loading := list(_new(LOADING, known)):
        program = ft.make_ir(lambda xs: [f(x) for (f, _), x in zip(loading, xs, strict=True)])(
            [x for _, x in loading]
        )
        with (FOLDER / f"{name}.loads.ft").open("xb") as file:
            ft.save(program, file)


if __name__ == "__main__":
    write(sys.argv[1])
