"""`switch`, `associative_scan`, and `while_loop` in the ways that its reverse mode must survive."""

import torch
import torch.nn.functional as F


def switch(t, x):
    branches = [lambda y: y * (-x[0]).sqrt(), lambda y: x.exp(), lambda y: (y * x[0].log()).cos()]
    return t.switch((x[0] > 0).long() + (x[0] > 0.5).long(), branches, x.sin())


def associative_scan(t, x):
    def compose(first, second):
        return first[0] * second[0], first[1] * second[0] + second[1]

    return t.associative_scan(compose, (x.cos(), x.sin()), reverse=True)[1]


def nested_while_loops(t, x):
    """The examples of a vmap take different numbers of steps, and one more would take the root of a negative."""

    def outer(carry):
        fuel, h = carry
        h = t.while_loop(lambda g: g.abs().sum() < 2, lambda g: 1.7 * g + 0.1 * x, h)
        return fuel - 0.5, (h * fuel.sqrt()).sin() + x

    return t.while_loop(lambda carry: carry[0] > 0, outer, (x[0] + 0.7, x))[1]


def while_loop_that_draws(t, x):
    def step(carry):
        return carry[0] + 1, F.dropout(carry[1] * x, 0.3).cos() + carry[1]

    return t.while_loop(lambda c: c[0] + torch.rand(()) < 2.5, step, (torch.zeros(()), x))[1]


FUNCTIONS = [switch, associative_scan, nested_while_loops, while_loop_that_draws]
