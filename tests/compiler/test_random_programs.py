"""Fused kernels against the reference evaluator, on seeded random programs of views, maps and reductions."""

import math
import os
import random

import pytest
import torch

from functrace import primitives as p
from functrace.ir.evaluate import evaluate
from tests.support.eager import assert_same
from tests.support.programs import program_of, run

SIZES = [1, 2, 3, 4, 5, 6, 8, 12, 16, 17, 30, 33, 70]
SEEDS = range(int(os.environ.get("FUNCTRACE_RANDOM_PROGRAMS", "60")))


def random_input(rng, shape):
    """Transposed, sliced with gaps, offset or expanded."""
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.4 else list(range(len(shape)))
    steps = [rng.choice([1, 1, 1, 2]) for _ in shape]
    whole = torch.randn([shape[dim] * steps[dim] + 1 for dim in order], dtype=torch.float64)
    x = whole.permute(p.inverse_order(order))[tuple(slice(1, None, step) for step in steps)]
    choice = rng.random()
    return x.contiguous() if choice < 0.5 else x[:1].expand(shape) if choice < 0.6 else x


def factored(rng, count):
    shape = []
    while count > 1 and len(shape) < 3:
        shape.append(rng.choice([size for size in range(1, count + 1) if count % size == 0]))
        count //= shape[-1]
    return (*shape, count)


def step(rng, values):
    x = rng.choice(values[-4:] if rng.random() < 0.7 else values)
    axes = sorted(rng.sample(range(x.ndim), rng.randint(1, x.ndim))) if x.ndim else []
    reduce = rng.choice([p.sum, p.sum, p.max, p.min])
    kind = rng.choice(
        [
            "map",
            "map",
            "pair",
            "pair",
            "pair",
            "reduce",
            "center",
            "center",
            "reshape",
            "permute",
            "slice",
            "flip",
            "spread",
            "index",
            "pick",
        ]
    )
    if kind == "pair":
        y = rng.choice([y for y in values if y.type.numel == x.type.numel])
        y = p.reshape(y, x.shape)
        return rng.choice([lambda: x + y, lambda: p.tanh(x * y), lambda: p.maximum(x, -y)])()
    if kind == "spread" and x.type.numel < 500:
        axis = rng.randint(0, x.ndim)
        return p.spread(x, (*x.shape[:axis], rng.choice(SIZES), *x.shape[axis:]), [axis])
    if kind == "reshape":
        return p.reshape(x, factored(rng, x.type.numel))
    if kind in ("map", "spread") or not axes:
        return rng.choice([p.sin, p.tanh, p.neg, lambda x: x * 0.5 + 1, lambda x: p.fence(x, level=(0,))])(x)
    axis, size = axes[0], x.shape[axes[0]]
    if kind == "reduce":
        return reduce(x, axes)
    if kind == "center":
        return x - p.spread(reduce(x, axes), x.shape, axes) / math.prod(x.shape[axis] for axis in axes)
    if kind == "permute":
        return p.permute(x, rng.sample(range(x.ndim), x.ndim))
    if kind == "flip":
        return p.flip(x, axes)
    if kind == "slice":
        positions = range(size)[rng.randrange(size) :: rng.choice([1, 1, 2])]
        if rng.random() < 0.5:
            return p.slice(x, axis, positions.start, len(positions), positions.step)
        block = p.sin(p.slice(x, axis, 0, len(positions)))
        return rng.choice(
            [
                lambda: p.update_slice(x, block, axis, positions.start, positions.step),
                lambda: p.concat([block, x], axis),
            ]
        )()
    if kind == "index":
        return p.gather(x, p.remainder(p.iota((rng.choice(SIZES[:8]),), 0, x.device) * 7, x.shape[0]))
    rest = (*x.shape[:axis], *x.shape[axis + 1 :])
    index = p.remainder(p.reshape(p.iota((math.prod(rest),), 0, x.device), rest) * 5, size)
    picked = p.pick(x, index, axis=axis)
    return picked if rng.random() < 0.5 else x + p.place(picked, index, axis=axis, size=size)


@pytest.mark.parametrize("seed", SEEDS)
def test_kernels_agree_with_the_reference(seed):
    check_random_program(seed, "cpu")


@pytest.mark.parametrize("seed", SEEDS[::2])
@pytest.mark.usefixtures("emulated_gpu")
def test_emulated_cuda_kernels_agree_with_the_reference(seed):
    check_random_program(seed, "cuda")


def check_random_program(seed, backend):
    rng = random.Random(seed)
    shape = tuple(rng.choice(SIZES) for _ in range(rng.randint(1, 3)))
    inputs = [random_input(rng, shape) for _ in range(2)]

    def body(*atoms):
        values = list(atoms)
        for _ in range(rng.randint(8, 30)):
            values.append(step(rng, values))
        return values[-2:] + rng.sample(values, 4)

    program = program_of(body, inputs)
    results = run(program, inputs, backend)
    assert_same(results, evaluate(program, inputs))
    assert all(result.is_contiguous() for result in results)
    storages = [x.untyped_storage().data_ptr() for x in (*results, *inputs)]
    assert len(set(storages)) == len(storages)
