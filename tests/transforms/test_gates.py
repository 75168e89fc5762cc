"""A derivative that a step of a loop or a branch lacks meets no slope, as with Python's own loops and branches."""

import functools

import pytest
import torch

import functrace as ft
from functrace.testing import check_grads
from tests.support import loops
from tests.support.eager import assert_same, eager_vjp

ending_in_zero = torch.tensor([[1.0, 2.0], [3.0, 0.5], [0.0, 0.0]], dtype=torch.float64)


def last_carry_unused(t, w, xs):
    return t.scan(lambda c, x: ((c * x * w).sqrt(), c * w), w, xs)[1]


def unused_in_reverse(t, w, xs):
    return t.scan(lambda c, x: ((c * x).sqrt(), c.sin()), w, xs.flip(0), reverse=True)[1]


def unused_for_two_steps(t, w, xs):
    return t.scan(lambda c, x: ((c[1], (x * w).sqrt()), c[0] * w), (w, w), torch.cat([xs, xs[-1:]]))[1]


def only_last_carry_used(t, w, xs):
    return t.scan(lambda c, x: ((x * w).sqrt(), None), w, xs.flip(0))[0]


def one_step(t, w, xs):
    return t.scan(lambda c, x: (x * c, c), w, xs[-1:].sqrt())[1]


def nested(t, w, xs):
    def step(c, x):
        return t.fori_loop(0, 2, lambda _, inner: (inner * x).sqrt(), c), c * w

    return t.scan(step, w, xs)[1]


def read_by_the_other_branch(t, w, xs):
    return t.cond(w.sum() > 0, lambda y: w * xs, lambda y: y * w, xs.sqrt())


def read_by_an_inner_branch(t, w, xs):
    inner = lambda y: t.cond(w.sum() < 0, lambda: y * w, lambda: w * xs)
    return t.cond(w.sum() > 0, inner, torch.sin, xs.sqrt())


def read_by_no_step(t, w, xs):
    fixed = xs.sqrt().sum(0)
    step = lambda c, x: (t.cond(c.sum() < 0, lambda: c * x * fixed, lambda: c * w), None)
    return t.scan(step, w, xs.sqrt())[0] * xs


def made_by_a_loop_for_the_other_branch(t, w, xs):
    roots, last = t.scan(lambda c, x: ((c[0].sqrt() * x, c[1] * x), None), (xs[-1], w), xs)[0]
    return t.cond(w.sum() > 0, lambda: last, lambda: roots)


REVERSE = [last_carry_unused, unused_in_reverse, unused_for_two_steps, only_last_carry_used, one_step, nested]
REVERSE += [
    read_by_the_other_branch,
    read_by_an_inner_branch,
    read_by_no_step,
    made_by_a_loop_for_the_other_branch,
]


@pytest.mark.parametrize("program", REVERSE)
def test_an_unused_carry_gives_no_nan_gradient(program, backend):
    arguments = ending_in_zero[0], ending_in_zero
    _, (cotangent,), expected = eager_vjp(functools.partial(program, loops), arguments)
    assert all(gradient.isfinite().all() for gradient in expected)
    assert_same(list(ft.vjp(functools.partial(program, ft), *arguments)[1](cotangent)), expected)


def constant_first_carry(t, w):
    return t.scan(lambda c, x: (c.sqrt() + w * x, c.sqrt()), torch.zeros_like(w), ending_in_zero)


def constant_for_two_steps(t, w):
    zero = torch.zeros_like(w)
    return t.fori_loop(0, 4, lambda _, c: (c[1], c[0].sqrt() + w), (zero, zero))


def constant_in_a_while_loop(t, w):
    step = lambda c: (c[0] + 1, c[1].sqrt() + w)
    return t.while_loop(lambda c: c[0] < 3, step, (torch.tensor(0), torch.zeros_like(w)))[1]


def constant_in_an_inner_loop(t, w):
    inner = lambda c: t.fori_loop(0, 2, lambda _, x: x.sqrt(), c)
    return t.scan(lambda c, x: (inner(c) + w * x, inner(c)), torch.zeros_like(w), ending_in_zero)


def constant_in_a_branch(t, w):
    step = lambda _, c: t.cond(w.sum() > 0, torch.sqrt, torch.sin, c) + w
    return t.fori_loop(0, 2, step, torch.zeros_like(w)), w


def constant_from_a_branch(t, w):
    return t.cond(w.sum() > 0, torch.zeros_like, torch.sin, w).sqrt() + w, w


def constant_from_a_branch_in_each_step(t, w):
    step = lambda c, x: (c + w, t.cond(c.sum() > 0, torch.zeros_like, torch.sin, c))
    return t.scan(step, w, ending_in_zero)[1].sqrt() + w, w


FORWARD = [constant_first_carry, constant_for_two_steps, constant_in_an_inner_loop, constant_in_a_branch]
FORWARD += [constant_from_a_branch, constant_from_a_branch_in_each_step]


@pytest.mark.parametrize("program", [*FORWARD, constant_in_a_while_loop])
def test_a_constant_first_carry_gives_no_nan_tangent(program, backend):
    w, tangent = ending_in_zero[:2]
    expected = ft.jvp(functools.partial(program, loops), (w,), (tangent,))
    assert all(x.isfinite().all() for x in expected[1])
    assert_same(ft.jvp(functools.partial(program, ft), (w,), (tangent,)), expected)
    assert_same(ft.linearize(functools.partial(program, ft), w)[1](tangent), expected[1])


@pytest.mark.parametrize("program", FORWARD)
def test_gated_tangents_can_be_transposed(program):
    w, f = ending_in_zero[0], functools.partial(program, ft)
    cotangents, pullback = ft.vjp(f, w)
    assert_same(ft.linear_transpose(ft.linearize(f, w)[1], w)(cotangents), pullback(cotangents))


def test_each_example_has_its_own_gate(backend):
    f = lambda x: ft.cond(x > 0, lambda y: 2 * y, lambda y: x, x.sqrt())
    assert_same(ft.vmap(ft.grad(f))(torch.tensor([0.0, 4.0, -1.0])), torch.tensor([1.0, 0.5, 1.0]))


@pytest.mark.parametrize("program", [last_carry_unused, unused_for_two_steps, nested, read_by_no_step])
def test_higher_derivatives_pass_through_the_gates(program):
    check_grads(functools.partial(program, ft), (ending_in_zero[0], ending_in_zero + 1))


def test_a_zero_that_meets_no_slope_needs_no_gate():
    def loss(h, xs):
        return ft.scan(lambda c, x: ((c * x).tanh(),) * 2, h, xs)[1].sum()

    assert "bool" not in str(ft.make_ir(ft.grad(loss))(ending_in_zero[0], ending_in_zero))
