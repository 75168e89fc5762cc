"""The programs that transforms make of loops and branches."""

import pytest
import torch

import functrace as ft
from functrace.ir.evaluate import evaluate
from functrace.transforms import nested
from functrace.transforms.prune import prune_deeply
from tests.support import loops
from tests.support.eager import assert_same, seeded
from tests.support.programs import normal

w, h, xs = normal(5, 5), normal(5, seed=1), normal(7, 5, seed=2)


def size(program):
    return sum(1 + sum(map(size, equation.subprograms)) for equation in program.equations)


def named(program, name):
    return [equation for equation in program.equations if equation.primitive.name == name]


def recurrent_loss(w, h, xs, wrap=lambda f: f):
    def step(h, x):
        return ((w.exp() * 0.5) @ h * x.view(5, 1)[:, 0]).sin().exp(), None

    return ft.scan(wrap(step), h, xs)[0].sum()


def stacked_by_gradient(loss):
    forward = named(ft.make_ir(ft.value_and_grad(loss, (0, 1, 2)))(w, h, xs), "scan")[0]
    return [output.shape for output in forward.outputs[forward.params["carries"] :]]


def test_the_gradient_of_a_scan_does_not_grow_with_its_length():
    assert len({size(ft.make_ir(ft.grad(recurrent_loss))(w, h, normal(n, 5))) for n in (2, 50, 5000)}) == 1


def test_invariants_and_inputs_are_not_stacked():
    stacks = stacked_by_gradient(recurrent_loss)
    assert len(stacks) == 4 and all(torch.Size(shape).numel() == 35 for shape in stacks)
    assert (
        stacked_by_gradient(lambda w, h, xs: ft.scan(lambda h, x: (h + x.sin() + w[0], None), h, xs)[0].sum())
        == []
    )


def test_a_remat_body_stacks_only_its_carry():
    assert stacked_by_gradient(lambda *args: recurrent_loss(*args, wrap=ft.remat)) == [(7, 5)]


def test_forward_mode_is_one_loop():
    program = ft.make_ir(lambda *args: ft.jvp(recurrent_loss, args, args))(w, h, xs)
    assert [len(equation.outputs) for equation in named(program, "scan")] == [2]


def test_a_hundred_thousand_steps(backend):
    rates = torch.full((100_000,), 1 + 1e-5, dtype=torch.float64)
    gradient = ft.grad(lambda x: ft.scan(lambda c, rate: (c * rate, None), x, rates)[0])(h[0])
    assert_same(gradient, rates.prod())


@pytest.mark.parametrize(
    ("interpreter", "transform"),
    [
        ("emit_batched", ft.vmap),
        ("push_forward", lambda f: lambda x: ft.jvp(f, (x,), (x,))),
        ("pull_back", ft.jacrev),
    ],
)
def test_settling_carries_is_not_exponential_in_nesting(interpreter, transform, monkeypatch):
    def nest(depth, x):
        if not depth:
            return x.sin()
        zero = torch.zeros_like(x)
        return ft.scan(lambda c, _: ((nest(depth - 1, x), c[0], c[1]), None), (zero, zero, zero), length=3)[
            0
        ][2]

    calls, original = [], getattr(nested, interpreter)
    monkeypatch.setattr(
        nested, interpreter, lambda *args, **kwargs: calls.append(args) or original(*args, **kwargs)
    )
    ft.make_ir(transform(lambda x: nest(8, x)))(h)
    assert 8 <= len(calls) <= 8 * 8


def test_linear_transpose_of_a_scan_with_a_counter():
    def f(t, xs):
        def step(state, x):
            count, total = state
            return (count + 1, t.cond(count > 2, lambda: total * count, lambda: -total) + x), total

        return t.scan(step, (torch.tensor(0), torch.zeros_like(h)), xs)[1]

    def scaled_by_counter(t, xs):
        return t.scan(lambda c, x: ((c[0] + 1, c[1] * c[0] + x), c[1]), (h, torch.zeros_like(h)), xs)[1]

    for function in (f, scaled_by_counter):
        expected = torch.func.vjp(lambda xs, function=function: function(loops, xs), xs)[1](xs)
        assert_same(ft.linear_transpose(lambda xs, function=function: function(ft, xs), xs)(xs), expected)


def wasteful(w, h, xs):
    def step(state, x):
        used, feeds, dead = state
        value, extra = ft.cond(x[0][0] > 0, lambda: (used + feeds, w.exp()), lambda: (used, w))
        return (value, x[0], (dead * x[1]).exp() + torch.rand(5)), extra

    (result, _, _), _ = ft.scan(step, (h, h, h), (xs, xs))
    return ft.while_loop(
        lambda c: c[0].sum() < c[1], lambda c: (c[0] + c[0].abs(), c[1], c[2].exp()), (result, h.sum(), w)
    )[0]


def test_pruning_drops_dead_carries_operands_and_results_but_no_effect():
    program = ft.make_ir(wasteful)(w, h, xs)
    pruned = prune_deeply(program)
    (scan,), (loop,) = named(pruned, "scan"), named(pruned, "while")
    assert (len(scan.operands), len(scan.outputs), len(loop.operands)) == (4, 2, 2)
    assert "exp" not in str(pruned) and "draw" in str(pruned)
    assert_same(seeded(evaluate, pruned, (w, h, xs)), seeded(evaluate, program, (w, h, xs)))
