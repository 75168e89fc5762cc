"""Calls of a loaded program and of a user's primitive beside eager, and files beside torch's own."""

import io
import timeit

import torch
import torch.nn.functional as F

import functrace as ft


def seconds(f):
    f(), f(), f()
    return min(timeit.repeat(f, number=5, repeat=7)) / 5


def report(name, ours, theirs):
    ours, theirs = seconds(ours), seconds(theirs)
    print(f"{name:<44}{ours * 1e6:9.0f} us {theirs * 1e6:9.0f} us {theirs / ours:6.2f}x")


def written(save, value):
    save(value, file := io.BytesIO())
    return file


def huber_of(x):
    return torch.where(x.abs() < 1, x * x / 2, x.abs() - 0.5)


huber = ft.extend.Primitive(
    "huber", lambda x: x, huber_of, lambda dx, x, y: dx[0] * x[0].clamp(-1, 1), scalar=huber_of
)


def measure(rows, layers):
    def network(x):
        for layer in layers:
            x = x + F.gelu(layer(x))
        return x

    x = torch.randn(rows, 256)
    loaded = ft.load(written(ft.save, ft.make_ir(network)(x)))
    jitted, gradient = ft.jit(loaded), ft.jit(ft.grad(lambda x: huber(x).sum()))
    leaf = x.clone().requires_grad_()
    report(f"{rows} rows: a loaded program", lambda: loaded(x), lambda: network(x))
    report(f"{rows} rows: the same under jit", lambda: jitted(x), lambda: network(x))
    report(f"{rows} rows: a primitive, called", lambda: huber(x), lambda: huber_of(x))
    report(
        f"{rows} rows: its gradient under jit",
        lambda: gradient(x),
        lambda: torch.autograd.grad(huber_of(leaf).sum(), leaf),
    )
    return ft.make_ir(network)(x)


def main():
    layers = torch.nn.ModuleList(torch.nn.Linear(256, 256) for _ in range(8)).requires_grad_(False)
    print(f"{'':<44}{'functrace':>12}{'torch':>13}")
    for rows in (64, 640):
        program = measure(rows, layers)
    ours, theirs = written(ft.save, program), written(torch.save, layers.state_dict())
    report(
        "save, beside torch.save of the weights",
        lambda: written(ft.save, program),
        lambda: written(torch.save, layers.state_dict()),
    )
    report(
        "load, beside torch.load", lambda: ft.load(ours), lambda: torch.load(io.BytesIO(theirs.getvalue()))
    )


if __name__ == "__main__":
    main()
