"""`flex_attention` under `jit` beside eager's, with a causal mask and a bias that falls with distance."""

import functools
import warnings
from unittest import mock

import torch
from torch.nn.attention import flex_attention as flex

import functrace as ft
from benchmarks.timing import check_results, interleaved, machine, print_table

HEADS, WIDTH = 8, 64


def attention(length):
    slopes = 2.0 ** -torch.arange(1, HEADS + 1)
    mask = flex.create_block_mask(lambda b, h, i, j: i >= j, None, None, length, length, device="cpu")

    def with_distance(score, b, h, i, j):
        return score + slopes[h] * (j - i)

    return lambda q, k, v: flex.flex_attention(q, k, v, with_distance, mask)


def gradients(f, *args):
    args = [x.detach().requires_grad_() for x in args]
    return torch.autograd.grad(f(*args).square().sum(), args)


def main():
    warnings.filterwarnings("ignore", "flex_attention called without")
    rows = []
    for length in (128, 512, 1024):
        f, args = attention(length), torch.randn(3, 2, HEADS, length, WIDTH).unbind()
        for name, call in ("forward", lambda f, *args: f(*args)), ("with gradients", gradients):
            runs = {
                "eager": functools.partial(call, f, *args),
                "jit": functools.partial(call, ft.jit(f), *args),
            }
            # torch refuses gradients on a CPU, although its eager formula for them runs there.
            with mock.patch.object(flex, "_validate_device", lambda *_: None):
                check_results(name, *(run() for run in reversed(runs.values())))
                eager, ours = interleaved(runs, rounds=3).values()
            rows.append([length, name, f"{eager * 1e3:.1f}", f"{ours * 1e3:.1f}", f"{eager / ours:.2f}"])
    print(f"{machine()}; a batch of 2 with {HEADS} heads of {WIDTH}.\n")
    print_table(["length", "call", "eager ms", "jit ms", "speed-up"], rows)


if __name__ == "__main__":
    main()
