"""Train a classifier on several processes, with batch normalization over all of their examples.

torchrun --standalone --nproc-per-node 2 examples/data_parallel.py
"""

import argparse
import math
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F

import functrace as ft
from functrace.distributed import pmean

WIDTH, CLASSES, BATCH_PER_RANK, RATE = 64, 3, 128, 0.3


def spirals(count):
    labels, radius = torch.randint(CLASSES, (count,)), 0.1 + torch.rand(count)
    angle = 4 * radius + 2 * math.pi * labels / CLASSES + 0.15 * torch.randn(count)
    return radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), labels


def initial_params():
    shapes = [(2, WIDTH), (WIDTH, WIDTH), (WIDTH, CLASSES)]
    return [
        (torch.randn(rows, columns) / math.sqrt(rows), torch.randn(columns) / 2) for rows, columns in shapes
    ]


def loss_of(params, x, labels, over_ranks):
    """The mean loss of the examples given. `over_ranks` averages their statistics with everyone else's."""
    for weight, bias in params[:-1]:
        x = x @ weight
        mean, mean_square = over_ranks((x.mean(0), x.square().mean(0)))
        x = F.relu((x - mean) * torch.rsqrt(mean_square - mean.square() + 1e-5) + bias)
    weight, bias = params[-1]
    return F.cross_entropy(x @ weight + bias, labels)


def loss_and_grads(params, x, labels):
    """Those of the whole batch. The inner pmean is differentiated, and the outer one averages the results."""
    return pmean(ft.value_and_grad(loss_of)(params, x, labels, pmean))


@ft.jit
def step(params, x, labels):
    loss, grads = loss_and_grads(params, x, labels)
    return loss, [(w - RATE * dw, b - RATE * db) for (w, b), (dw, db) in zip(params, grads, strict=True)]


def check_against_one_process(params, whole, share):
    leaves = [tuple(x.clone().requires_grad_() for x in layer) for layer in params]
    loss = loss_of(leaves, *whole, over_ranks=lambda statistics: statistics)
    loss.backward()
    expected = loss.detach(), [(w.grad, b.grad) for w, b in leaves]
    torch.testing.assert_close(loss_and_grads(params, *share), expected)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    steps = parser.parse_args().steps
    if "RANK" not in os.environ:
        parser.error("start it with torchrun --standalone --nproc-per-node 2")
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    say = print if rank == 0 else lambda line: None

    torch.manual_seed(
        0
    )  # every rank makes the same parameters and batches, and takes its share of each batch
    params = initial_params()
    for number in range(1, steps + 1):
        whole = spirals(BATCH_PER_RANK * size)
        share = [x.chunk(size)[rank] for x in whole]
        if number == 1:
            check_against_one_process(params, whole, share)
            say(f"The gradients of {size} ranks match one process's torch.autograd on the whole batch.")
        loss, params = step(params, *share)
        if number in (1, steps) or number % 50 == 0:
            say(f"step {number:4}  loss {loss:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
