"""What `test_pickles.py` loads. Under a release, `python -m tests.releases.pickled FOLDER` writes its files."""

import functools
import pickle
import sys
from pathlib import Path

import torch
from torch import nn

import functrace as ft


def cube(x, scale=1):
    return ft.checkpoint_name(x * x, "square").mul(x).sum() * scale


def doubled_jvp(primals, tangents):
    return cube(*primals), 2 * tangents[0].sum()


def saving_nothing(x, scale=1):
    return cube(x, scale), None


def fivefold(_, cotangent):
    return 5 * cotangent.expand(3), None


def functions():
    with_jvp, with_vjp = ft.custom_jvp(cube), ft.custom_vjp(cube)
    with_jvp.defjvp(doubled_jvp)
    with_vjp.defvjp(saving_nothing, fivefold)
    policies = ft.policies
    chosen = [policies.nothing_saveable, policies.everything_saveable, policies.dots_saveable]
    return {
        "jit": ft.jit(cube, backend="torch", static_argnames="scale"),
        "decorated": ft.jit(static_argnums=1)(cube),
        "grad": ft.grad(cube),
        "value_and_grad": ft.value_and_grad(cube, argnums=(0,)),
        "jacrev": ft.jacrev(torch.sin, chunk_size=2),
        "hessian": ft.jit(ft.hessian(cube)),
        "vmap": ft.vmap(ft.grad(cube), chunk_size=2),
        "budget": ft.grad(ft.remat(cube, budget="1MiB")),
        "named": ft.grad(ft.remat(cube, policy=policies.save_only_these_names("square"))),
        **{policy.__name__: ft.grad(ft.remat(cube, policy=policy)) for policy in chosen},
        "custom_jvp": ft.grad(with_jvp),
        "custom_vjp": ft.grad(with_vjp),
        "print": ft.jit(functools.partial(ft.debug.print, "{}")),
    }


def public_names():
    modules = [ft, ft.cuda, ft.debug, ft.distributed, ft.errors, ft.policies, ft.testing]
    values = {f"{x.__name__}.{name}": getattr(x, name) for x in modules for name in x.__all__}
    return {name: value for name, value in values.items() if callable(value)}


def module():
    net = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2), nn.Tanh())
    for parameter in net.parameters():
        parameter.detach().copy_(torch.arange(1, 1 + parameter.numel()).view_as(parameter) / 8)
    return net


if __name__ == "__main__":
    from tests.releases import pickled  # so that no pickle names __main__

    folder = Path(sys.argv[1])
    folder.mkdir(exist_ok=True)
    (folder / "functions.pickle").write_bytes(pickle.dumps(pickled.functions()))
    (folder / "names.pickle").write_bytes(pickle.dumps(pickled.public_names()))
    (folder / "module.pickle").write_bytes(pickle.dumps(ft.jit(pickled.module(), backend="torch")))
    torch.save({"module": ft.jit(pickled.module()), **pickled.functions()}, folder / "checkpoint.pt")
