"""Each workload as every library runs it. A contender is a function of no arguments that returns results."""

import functools

import optree
import torch

import functrace as ft
from benchmarks import namespaces, workloads

OURS = ("functrace jit", "functrace")
PEERS = ("eager", "torch.func", "torch.compile", "JAX")
NAMES = (*workloads.WORKLOADS, *workloads.COMPOSED)


def by_autograd(loss):
    """`value_and_grad` as eager torch does it."""

    def run(params, *data):
        leaves, tree = optree.tree_flatten(params)
        leaves = [leaf.detach().requires_grad_() for leaf in leaves]
        value = loss(tree.unflatten(leaves), *data)
        return value.detach(), tree.unflatten(torch.autograd.grad(value, leaves))

    return run


def functrace_function(name, **sizes):
    """The function that functrace compiles for a workload, and its arguments."""
    if name in workloads.COMPOSED:
        return workloads.COMPOSED[name](namespaces.FUNCTRACE, **sizes)
    loss, params, data = workloads.WORKLOADS[name](**sizes)
    return ft.value_and_grad(loss), (params, *data)


def _jax(name):
    import jax

    from benchmarks import jax_workloads

    if name in workloads.COMPOSED:
        function, args = workloads.COMPOSED[name](namespaces.for_jax())
    else:
        _, params, data = workloads.WORKLOADS[name]()
        function, args = jax.value_and_grad(getattr(jax_workloads, name)), (params, *data)
    return namespaces.jitted_by_jax(function, args)


def _torch(name, library):
    if name in workloads.COMPOSED:
        # Plain autograd has no vmap or hessian, torch.compile would unroll the 2,000 steps of `ode`,
        # and it raises on the third derivatives of `pinn`.
        if library == "eager" or (library == "torch.compile" and name in ("ode", "pinn")):
            return None
        function, args = workloads.COMPOSED[name](namespaces.TORCH_FUNC)
        return functools.partial(torch.compile(function) if library == "torch.compile" else function, *args)
    loss, params, data = workloads.WORKLOADS[name]()
    if library == "torch.func":
        both = torch.func.grad_and_value(loss)
        return lambda: both(params, *data)[::-1]
    return functools.partial(
        by_autograd(torch.compile(loss) if library == "torch.compile" else loss), params, *data
    )


def contender(name, library):
    """None if the library has no way to run the workload."""
    if library in OURS:
        function, args = functrace_function(name)
        return functools.partial(ft.jit(function) if library == "functrace jit" else function, *args)
    return _jax(name) if library == "JAX" else _torch(name, library)
