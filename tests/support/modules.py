"""Comparing a module under functrace with a copy of it in eager torch."""

import copy

import torch
from torch.func import functional_call

import functrace as ft
from tests.support.eager import assert_same, float_leaves, seeded


def squares(output):
    return sum(x.float().square().mean() for x in float_leaves(output))


def trained(module):
    return {name: x for name, x in module.named_parameters() if x.requires_grad}


def gradients(module):
    return {name: x.grad for name, x in trained(module).items()}


def assert_functional_step(transform, module, args=(), kwargs=None, loss=squares, **tolerances):
    """`transform(value_and_grad(...))` gives eager's loss, gradients and buffers, on two calls in a row."""
    twin = copy.deepcopy(module)
    step = transform(ft.value_and_grad(lambda p, *inputs: loss(functional_call(module, p, *inputs))))
    params = {name: x.detach() for name, x in trained(module).items()}
    for _ in range(2):
        value = loss(seeded(lambda: twin(*args, **kwargs or {})))
        expected = torch.autograd.grad(value, list(trained(twin).values()), materialize_grads=True)
        assert_same(
            seeded(step, params, args, kwargs),
            (value.detach(), dict(zip(params, expected, strict=True))),
            **tolerances,
        )
        assert_same(module.state_dict(), twin.state_dict(), **tolerances)


def assert_trains_alike(ours, theirs, args=(), kwargs=None, loss=squares, steps=2, **tolerances):
    """Steps of SGD through `.backward()` give the same losses, gradients and state."""

    def history(module):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.05, momentum=0.9)
        for _ in range(steps):
            optimizer.zero_grad()
            value = loss(module(*args, **kwargs or {}))
            value.backward()
            optimizer.step()
            yield copy.deepcopy([value.detach(), *gradients(module).values(), *module.state_dict().values()])

    assert_same(seeded(list, history(ours)), seeded(list, history(theirs)), **tolerances)
