"""Reverse mode through `while_loop`, against autograd through Python's loop."""

import functools

import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from functrace.compiler import early_tapes
from functrace.compiler.budget import segments
from functrace.errors import BudgetError, DifferentiationError, UnsupportedError
from functrace.transforms import passes
from tests.support import loops
from tests.support.eager import assert_same, eager_vjp, seeded
from tests.support.programs import normal

w, h = normal(3, 3), normal(3, seed=1)


def recurrence(t, w, h, steps):
    step = lambda c: {"n": c["n"] + 1, "h": (c["h"] @ w).sin() * 0.1 + c["h"]}
    return t.while_loop(lambda c: c["n"] < steps, step, {"n": torch.tensor(0), "h": h})["h"]


def indexed(t, w, h, steps):
    """It reads rows of a constant, and writes rows of a carry."""

    def step(i, table):
        table[i % 100] = (table[(i - 1) % 100].clone() * w[i % 3]).cos()
        return table

    return t.fori_loop(0, steps, step, h.repeat(100, 1))


def nested(t, w, h, steps):
    def step(i, h):
        h = recurrence(t, w, h, i % 3)
        h = t.cond(i % 2 == 0, torch.sin, lambda h: h * w[0], h)
        return t.scan(lambda h, row: ((h + row).tanh(), None), h, w)[0]

    return t.fori_loop(0, steps, step, h)


def drawing(t, w, h, steps):
    def step(i, h):
        inner = t.fori_loop(0, i % 2, lambda _, h: h * torch.rand(3, dtype=h.dtype), h)
        return F.dropout(h @ w, 0.3).sin() + inner

    return t.fori_loop(0, steps, step, h), torch.rand(1)


def through_torch(t, w, h, steps):
    """A native loop calls back for `logcumsumexp`, whose operand and result are on the tape."""
    return t.fori_loop(0, steps, lambda _, h: h.logcumsumexp(0).sin() @ w, h)


def complex_values(t, w, h, steps):
    return t.fori_loop(0, steps, lambda _, z: (z * torch.complex(w[0], w[1])).sin() / 3, h * 1j).abs()


def checkpointed(t, w, h, steps):
    step = lambda h: F.dropout(h.repeat(300, 1) @ w, 0.3).sin().mean(0)
    return t.fori_loop(0, steps, lambda _, h: (ft.remat(step) if t is ft else step)(h), h)


def total(program, t):
    def loss(*args):
        result = program(t, *args)
        return (result[0] if isinstance(result, tuple) else result).sin().sum()

    return loss


def eager_gradients(loss, w, h, *rest):
    return tuple(eager_vjp(lambda w, h: loss(w, h, *rest), (w, h), [w.new_ones(())])[2])


PROGRAMS = [recurrence, indexed, nested, drawing, through_torch, complex_values, checkpointed]


@pytest.mark.parametrize("program", PROGRAMS)
def test_one_program_has_the_gradient_for_any_number_of_steps(program, backend):
    gradient = ft.jit(ft.grad(total(program, ft), (0, 1)))
    for steps in map(torch.tensor, (0, 1, 4, 7)):
        expected = eager_gradients(total(program, loops), w, h, steps), torch.rand(1)
        assert_same((seeded(gradient, w, h, steps), torch.rand(1)), expected)


@pytest.mark.emulated
@pytest.mark.parametrize("costly_from", [1, early_tapes.MIN_FLOPS])
def test_a_loop_that_stops_by_its_values(costly_from, backend, monkeypatch):
    monkeypatch.setattr(early_tapes, "MIN_FLOPS", costly_from)
    ft.clear_caches()

    def f(t, w, h):
        return t.while_loop(lambda c: c.norm() < 50, lambda c: 1.5 * c + (c @ w).sin(), h).sum()

    args = [normal(3, 3), normal(3, seed=1)]
    args = [x.to(torch.get_default_device()) for x in args]
    expected = eager_gradients(functools.partial(f, loops), *args)
    assert_same(ft.jit(ft.grad(functools.partial(f, ft), (0, 1)))(*args), expected)


@pytest.mark.parametrize("program", [recurrence, pytest.param(drawing, marks=pytest.mark.sweep)])
def test_backward_through_a_jitted_loop_to_third_order(program):
    def derivatives(loss):
        x, found = w.clone().requires_grad_(), []
        y = seeded(loss, x, h, torch.tensor(3))
        for _ in range(2):
            found += torch.autograd.grad(y, x, create_graph=True)
            y = found[-1].square().sum()
        y.backward()
        return found, x.grad, torch.rand(1)

    assert_same(derivatives(ft.jit(total(program, ft))), derivatives(total(program, loops)))


def test_jacobians_repeat_the_draws():
    f, steps = lambda t: lambda h: drawing(t, w, h, steps)[0], torch.tensor(4)
    expected = seeded(torch.autograd.functional.jacobian, f(loops), h)
    assert_same([seeded(jacobian(f(ft)), h) for jacobian in (ft.jacrev, ft.jacfwd)], [expected] * 2)


def test_each_example_has_its_own_draws():
    def f(h, steps):
        return ft.fori_loop(0, steps, lambda _, h: h * torch.rand(3, dtype=h.dtype), h)

    hs, steps = normal(4, 3), torch.tensor([2, 0, 5, 1])
    values = seeded(ft.vmap(f, randomness="different"), hs, steps)
    inside = ft.vmap(ft.grad(lambda *args: f(*args).sum()), randomness="different")
    outside = ft.grad(lambda *args: ft.vmap(f, randomness="different")(*args).sum())
    assert_same([seeded(inside, hs, steps), seeded(outside, hs, steps)], [values / hs] * 2)


def burn(t, rate, fuel):
    """One step more than an example takes would be the root of a negative number."""
    step = lambda c: (c[0] - 1, c[1] + (rate * c[0]).sqrt())
    return t.while_loop(lambda c: c[0] > 0, step, (fuel, torch.zeros_like(fuel)))[1] + rate * fuel


def test_steps_that_an_example_does_not_take_leave_no_nan(backend):
    rate, fuel = h[0].abs(), torch.tensor([[2.5, -1.0, 0.0], [0.5, 4.0, 1.0]]).double()
    mapped = ft.vmap(ft.vmap(functools.partial(burn, ft), (None, 0)), (None, 0))
    looped = lambda rate, fuel: sum(burn(loops, rate, x) for x in fuel.flatten())
    expected = eager_gradients(looped, rate, fuel)
    assert all(x.isfinite().all() for x in expected)
    assert_same(ft.grad(lambda *args: mapped(*args).sum(), (0, 1))(rate, fuel), expected)
    each = ft.vmap(ft.grad(functools.partial(burn, ft), (0, 1)), (None, 0))
    of_rate, of_fuel = each(rate, fuel.flatten())
    assert_same((of_rate.sum(), of_fuel.view(2, 3)), expected)
    second = torch.autograd.functional.hessian(lambda rate: looped(rate, fuel), rate)
    assert_same(ft.grad(lambda rate: each(rate, fuel.flatten())[0].sum())(rate), second)
    assert_same(each(rate, fuel[0, :0]), (fuel[0, :0],) * 2)


@pytest.mark.parametrize("steps", [0, 1, 3])
def test_an_unused_value_meets_no_infinite_slope(steps):
    def f(t, x, y):
        """The last root is not used. With no steps, nor is the first."""
        root, step = (
            (x * (steps > 0)).sqrt(),
            lambda i, c: (c[0] + c[1] * root, (c[0] * (steps - 1 - i)).sqrt()),
        )
        return t.fori_loop(0, torch.tensor(steps), step, (y, y))[0].sum()

    expected = eager_gradients(functools.partial(f, loops), h.abs(), h.exp())
    assert all(x.isfinite().all() for x in expected)
    assert_same(ft.grad(functools.partial(f, ft), (0, 1))(h.abs(), h.exp()), expected)


def test_a_linear_loop_can_be_transposed():
    f = lambda x: ft.fori_loop(0, torch.tensor(3), lambda i, c: c @ w * (i + 1) + x, x)
    assert_same(ft.linear_transpose(f, h)(h), ft.vjp(f, h)[1](h))
    value, pushforward = ft.linearize(lambda h: recurrence(ft, w, h, 3), h)
    assert_same(
        ft.linear_transpose(pushforward, h)(value), ft.vjp(lambda h: recurrence(loops, w, h, 3), h)[1](value)
    )
    with pytest.raises(DifferentiationError, match="not linear, because of while"):
        ft.linear_transpose(lambda x: ft.while_loop(lambda c: c.norm() < 9, lambda c: 2 * c, x), h)(h)


def test_a_backward_function_need_not_be_linear():
    class Clip(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, ct: ct.tanh())

    def second(t):
        x = h.clone().requires_grad_()
        f = lambda x: t.fori_loop(0, torch.tensor(3), lambda _, c: Clip.apply(c @ w).sin(), x).sum()
        if t is ft:
            return ft.grad(lambda x: ft.grad(f)(x).square().sum())(h)
        return torch.autograd.grad(torch.autograd.grad(f(x), x, create_graph=True)[0].square().sum(), x)[0]

    assert_same(second(ft), second(loops))


def test_prints_and_hooks_run_once_for_each_step(capsys):
    seen = []

    def step(i, c):
        ft.debug.print("{}", i)
        y = c * 2
        y.register_hook(lambda g: seen.append(g.item()))
        return y

    gradient = ft.grad(lambda x: ft.fori_loop(0, torch.tensor(3), step, x))
    assert gradient(h[0]) == 8 and seen == [1, 2, 4]
    assert len(capsys.readouterr().out.splitlines()) == 3


def test_what_cannot_be_repeated_is_refused():
    noisy = ft.custom_vjp(torch.sin)
    noisy.defvjp(lambda x: (x.sin(), None), lambda _, ct: (ct * torch.rand_like(ct),))
    with pytest.raises(UnsupportedError, match="backward function cannot draw"):
        ft.grad(lambda x: ft.fori_loop(0, torch.tensor(2), lambda _, c: noisy(c), x))(h[0])


@pytest.mark.parametrize("program", [recurrence, indexed, nested, through_torch])
def test_the_gradient_is_one_native_call(program, monkeypatch):
    monkeypatch.setenv("FUNCTRACE_BACKEND", "cpu")
    bodies, run = [], passes.nested.stepper
    monkeypatch.setattr(passes.nested, "stepper", lambda *args: bodies.append(args) or run(*args))
    gradient = ft.jit(ft.grad(total(program, ft), (0, 1)))
    assert "passes" in str(ft.explain(gradient, w, h, torch.tensor(5)))
    gradient(w, h, torch.tensor(5))
    assert not bodies


@pytest.mark.sweep
def test_sizes_can_vary(backend):
    loss = total(recurrence, ft)
    gradient = ft.jit(ft.grad(loss, (0, 1)))
    for rows in (2, 5, 9, 20):
        args = w, normal(rows, 3), torch.tensor(rows)
        assert_same(gradient(*args), eager_gradients(total(recurrence, loops), *args))


def under_budget(f, extra, *args):
    """`f(budget)` with `extra` bytes more than the least that it takes."""
    with pytest.raises(BudgetError) as refusal:
        f(1)(*args)
    return f(refusal.value.minimum + extra), refusal.value.minimum + extra


@pytest.mark.parametrize(
    ("program", "extra"),
    [(recurrence, 0), (recurrence, 2000), (drawing, 0), pytest.param(nested, 500, marks=pytest.mark.sweep)],
)
def test_a_budget_holds_for_any_number_of_steps(program, extra, backend, monkeypatch):
    most = 40 if program is recurrence else 11
    args = w, h, torch.tensor(most)
    f = lambda budget: ft.jit(ft.grad(ft.remat(total(program, ft), budget=budget), (0, 1)))
    gradient, budget = under_budget(f, extra, *args)
    assert ft.explain(gradient, *args).peak_bytes <= budget
    tapes, run = [], segments._Schedule._segment

    def recorded(self, steps, number):
        tapes.append(steps * bool(number))
        run(self, steps, number)

    monkeypatch.setattr(segments._Schedule, "_segment", recorded)
    for steps in map(torch.tensor, (0, 1, most)):
        expected = eager_gradients(total(program, loops), w, h, steps), torch.rand(1)
        assert_same((seeded(gradient, w, h, steps), torch.rand(1)), expected)
    assert 1 <= max(tapes) < most and (extra or max(tapes) == 1)


@pytest.mark.sweep
def test_a_budget_holds_for_higher_orders_and_batches():
    def higher(loss, steps):
        second = ft.grad(lambda w: ft.grad(loss)(w, h, steps).square().sum())
        return ft.grad(lambda w: second(w).sin().sum())(w) if steps < 10 else second(w)

    def f(budget):
        loss = ft.remat(total(recurrence, ft), budget=budget)
        return lambda steps: (
            higher(loss, steps)
            if type(steps) is int
            else ft.vmap(ft.grad(loss), (None, None, 0))(w, h, steps)
        )

    for steps in (4, 13):
        assert_same(under_budget(f, 0, steps)[0](steps), higher(total(recurrence, loops), steps))
    steps = torch.tensor([13, 0, 4])
    expected = [eager_gradients(total(recurrence, loops), w, h, own)[0] for own in steps]
    assert_same(under_budget(f, 0, steps)[0](steps), torch.stack(expected))


def test_backward_under_a_budget():
    x, steps = w.clone().requires_grad_(), torch.tensor(200)
    ft.jit(ft.remat(total(recurrence, ft), budget=4000))(x, h, steps).backward()
    assert_same(x.grad, eager_gradients(total(recurrence, loops), w, h, steps)[0])


@pytest.mark.parametrize(("count", "slots", "most_runs"), [(2, 6, 6), (2, 128, 2), (4, 6, 150), (4, 128, 60)])
def test_a_schedule_keeps_to_its_slots_and_is_not_quadratic(count, slots, most_runs):
    """Each value is the position of its pass."""
    length, runs, deepest = 1000, [], []

    def run(number, steps, values):
        start = values[0]
        assert values[: number + 1] == [start + steps * (own % 2) for own in range(number + 1)]
        runs.append(steps)
        return [start + steps * (1 - own % 2) for own in range(number + 1)]

    class Counting(segments._Schedule):
        depth = 0

        def advance(self, *args):
            self.depth += 1
            deepest.append(self.depth)
            super().advance(*args)
            self.depth -= 1

    schedule = Counting(run, [length * (own % 2) for own in range(count)], range(count), 10)
    schedule.advance(length, count - 1, slots)
    assert schedule.values[-1] == 0 and schedule.results[0] == length
    assert sum(runs) <= most_runs * length and max(deepest) <= slots + 2 * count


@pytest.mark.parametrize("budget", [None, 1 << 20])
def test_the_backward_pass_takes_the_same_steps_to_the_last_bit(budget):
    """Or a solver could accept a step in one pass and reject it in the other."""
    report = ft.custom_vjp(lambda y, _: y)
    report.defvjp(lambda y, _: (y, y), lambda y, ct: (ct, y + 0 * ct))

    def loss(probe, w, y):
        step = lambda i, y: report(y + (y @ w).sin() / y.norm(), probe * (i == 9))
        y = ft.fori_loop(0, torch.tensor(10), step, y)
        return y.sum(), y

    w, y = normal(40, 40).float(), normal(40).float()
    gradient = ft.grad(ft.remat(loss, budget=budget) if budget else loss, (0, 1), has_aux=True)
    (seen, _), last = ft.jit(gradient, backend="cpu")(y, w, y)
    assert torch.equal(seen, last)


def adaptive(t, w, h, steps):
    """It rejects some steps. Two carries start alike, and one of them is only for the test."""

    def attempt(c):
        y = (c[0] @ w).sin() + c[1]
        return *t.cond(y.sum() > 0, lambda: (y, c[1] * 0.9), lambda: (c[0] * 0.7, c[1])), c[2] + 1

    one = torch.ones((), dtype=h.dtype)
    return t.while_loop(lambda c: c[2] <= steps, attempt, (h, one, one))[0]


@pytest.mark.parametrize("program", [recurrence, adaptive])
def test_costly_steps_are_not_taken_twice(program, monkeypatch):
    monkeypatch.setattr(early_tapes, "MIN_FLOPS", 1000)
    gradient = ft.jit(ft.value_and_grad(total(program, ft), (0, 1)), backend="cpu")
    args = normal(24, 24) / 5, normal(12, 24, seed=1)
    calls = [x.primitive for x in ft.explain(gradient, *args, torch.tensor(5)).torch_calls]
    assert "write_tape" in calls and sum("matmul" in name for name in calls) == 3
    for steps in map(torch.tensor, (0, 1, 6)):
        loss = total(program, loops)
        assert_same(gradient(*args, steps), (loss(*args, steps), eager_gradients(loss, *args, steps)))
