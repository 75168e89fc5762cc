"""Calling one symbolic trace at several sizes, beside eager."""

import copy

import optree
import torch

import functrace as ft

# Some coincide with each other, or with the constant dimensions of the tests.
SIZES = ((5, 7), (9, 6), (4, 4), (2, 8), (3, 2), (16, 33))


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def outcome(f, arguments):
    """The results, and the gradients of a weighted sum of them."""
    torch.manual_seed(1)
    results = optree.tree_leaves(f(*arguments))
    leaves = [x for x in optree.tree_leaves(arguments) if torch.is_tensor(x) and x.requires_grad]
    total = sum((y * y.detach().cos()).sum() for y in results if torch.is_tensor(y) and y.requires_grad)
    if not torch.is_tensor(total):
        return results
    return results, torch.autograd.grad(total, leaves, materialize_grads=True)


def further_traces(f, make, backend, sizes=SIZES, eager=None, **tolerances):
    """How many traces the calls `f(*make(n, m))` take, each of which must match `eager`, or else `f` itself.

    Calls at two further sizes come first, whose traces are not counted: they show which sizes vary.
    """
    traces = []

    def counted(*arguments):
        traces.append(None)
        return f(*arguments)

    jitted = ft.jit(counted, backend=backend)
    for number, pair in enumerate(((13, 17), (19, 23), *sizes)):
        arguments = make(*pair)
        torch.testing.assert_close(outcome(jitted, arguments), outcome(eager or f, arguments), **tolerances)
        if number == 1:
            traces.clear()
    return len(traces)


def traces_of_steps(model, batches, backend, **tolerances):
    """How many traces `jit(model)` takes for the batches. Its losses, gradients and buffers must be eager's."""

    def step(module, batch):
        torch.manual_seed(1)
        module.zero_grad()
        loss = module(**batch).loss
        loss.backward()
        return loss, [x.grad for x in module.parameters()], list(module.buffers())

    traces, twin, forward = [], copy.deepcopy(model), model.forward
    model.forward = lambda **batch: traces.append(None) or forward(**batch)
    jitted = ft.jit(model, backend=backend)
    for batch in batches:
        torch.testing.assert_close(step(jitted, batch), step(twin, batch), **tolerances)
    return len(traces)
