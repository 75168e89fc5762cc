import torch

from functrace import primitives as p
from functrace.ir import Literal, TensorType, full_like
from functrace.transforms.bodies import build_body, types_of
from functrace.transforms.cond import emit_cond
from functrace.transforms.scan import rows_of, scan
from functrace.transforms.sweep import Sweep
from functrace.transforms.while_loop import while_loop
from tests.support.programs import case, normal

w, h, xs = normal(3), normal(3, seed=1), normal(4, 3, seed=2)


def scanned(step, consts, carries, stacks, reverse=False):
    body = build_body(
        [types_of(consts), types_of(carries), rows_of(stacks)], lambda a, b, c: step(*a, *b, *c)
    )
    return scan(body, consts, carries, stacks, stacks[0].shape[0], reverse)


def recurrence(w, h, xs, reverse=False):
    return scanned(lambda w, h, x: [p.tanh(h * p.exp(w) + x), p.sin(h) * x], [w], [h], [xs], reverse)


def shift_register(h, xs):
    """The inputs take three steps to reach the last carry."""
    ones = full_like(h, 1)
    return scanned(lambda a, b, c, x: [x, p.sin(a), b * c, c], [], [ones, ones, h], [xs])


def counted(h, xs):
    def step(i, h, x):
        return [i + 1, h * x + p.broadcast_to(p.convert(i, h.dtype), h.shape)]

    return scanned(step, [], [Literal(0, TensorType((), torch.int64)), h], [xs])


def nested_scans(w, h, blocks):
    return scanned(lambda w, h, xs: recurrence(w, h, xs), [w], [h], [blocks])


def branches(x, y):
    def branch(which, inputs):
        x, y = inputs
        return [p.sin(x) * y, full_like(y, 2)] if which else [x, p.exp(p.flip(y, (0,)))]

    return emit_cond(p.sum(p.slice(x, 0, 0, 1), (0,)) > 0, branch, [x, y])


def loop(w, h):
    """Each row of `w` takes another number of steps."""
    types = [types_of([w]), [TensorType((), torch.int64), h.type]]

    def test(consts, state):
        return [p.convert(state[0], h.dtype) < p.sum(p.slice(consts[0], 0, 0, 1), (0,))]

    body = build_body(types, lambda consts, state: [state[0] + 1, p.sin(state[1] * consts[0])])
    return while_loop(build_body(types, test), body, [w, Literal(0, types[1][0]), h], ["i", "h"])


def both_ways(w, h, g):
    """`g` goes from the last step to the first, and the last carry then forwards again."""

    def step(inputs):
        w, h, g, total = inputs
        return [p.sin(h * w), p.cos(g * h), total + g * g]

    loop = Sweep(build_body([types_of([w, h, g, h])], step), (False, True, False), ())
    return loop.emit([Literal(3, TensorType((), torch.int64))], [w, h, g, h])


CASES = [
    case("scan", recurrence, w, h, xs),
    case("scan_reversed", lambda *x: recurrence(*x, reverse=True), w, h, xs),
    case("scan_of_no_steps", recurrence, w, h, xs[:0]),
    case("scan_shift_register", shift_register, h, xs),
    case("scan_with_counter", counted, h, xs),
    case("scan_in_scan", nested_scans, w, h, xs.view(2, 2, 3)),
    case("while", loop, torch.tensor([2.5, 1.0, -0.5]).double(), h),
    case("sweep", both_ways, w, h, xs[0]),
    case("cond_true", branches, torch.tensor([0.5, 1.0, -2.0]).double(), h),
    case("cond_false", branches, torch.tensor([-0.5, 1.0, 2.0]).double(), h),
    case("cond_in_scan", lambda h, xs: scanned(lambda h, x: branches(x, h)[::-1], [], [h], [xs]), h, xs),
]
