"""A training step through `jit(module)` beside eager's, with a backward hook that logs on each linear layer."""

import copy
import functools

import torch
from torch import nn

import functrace as ft
from benchmarks.timing import check_results, interleaved, machine, print_table


def network(width=256, depth=4):
    layers = (x for _ in range(depth) for x in (nn.LayerNorm(width), nn.Linear(width, width), nn.GELU()))
    model, norms = nn.Sequential(*layers), {}
    for layer in model[1::3]:
        layer.register_full_backward_hook(lambda module, _, grads: norms.update({module: grads[0].norm()}))
    return model


def step(model, x):
    return torch.autograd.grad(model(x).square().mean(), list(model.parameters()))


def main():
    rows, model = [], network()
    for batch in (64, 640, 6400):
        x = torch.randn(batch, 256)
        runs = {
            "eager": functools.partial(step, model, x),
            "jit": functools.partial(step, ft.jit(copy.deepcopy(model)), x),
        }
        check_results("jit", runs["jit"](), runs["eager"]())
        eager, ours = interleaved(runs).values()
        rows.append([batch, f"{eager * 1e3:.2f}", f"{ours * 1e3:.2f}", f"{eager / ours:.2f}"])
    print(f"{machine()}.\n")
    print_table(["batch", "eager ms", "jit ms", "speed-up"], rows)


if __name__ == "__main__":
    main()
