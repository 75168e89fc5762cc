"""Random shapes, strides and reductions, for the layouts that no table thought of. `make test-emulated` runs more."""

import math
import random

import torch

import functrace as ft
from functrace.backends.cuda.layout import Properties

SIZES = (1, 2, 3, 4, 8, 12, 30, 31, 33, 64, 70, 132, 256, 1025, 4100, 20_000)
FUNCTIONS = (
    lambda x, y, some, rest: x * y + 1,
    lambda x, y, some, rest: (x * y).sum(some),
    lambda x, y, some, rest: (x.amax(some), (x + y).sum(), x * 3),
    lambda x, y, some, rest: (x * y).logsumexp(some),
    lambda x, y, some, rest: (x - x.amin(some, keepdim=True)) * y,
    lambda x, y, some, rest: ((x - x.amax(some, keepdim=True)) * y).sum(rest),
    lambda x, y, some, rest: (x.sum(some), (x * y).sum(rest), x.amax()),
    lambda x, y, some, rest: (x.argmax(some[0]), (x > y).any(some), (x.sum(some) * 2).amax()),
    lambda x, y, some, rest: y.flatten()[(x.amax(some) + 3).long() // 7] + x.max(some[0]).values.amin(),
    lambda x, y, some, rest: (x.log_softmax(some[0]).amax(rest), x.flip(some) + y),
)


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(400 if metafunc.config.getoption("emulate_all") else 20))


def strided(shape, dtype, choose):
    """Small integers, so that sums are exact in any order."""
    order = choose.sample(range(len(shape)), len(shape)) if choose.random() < 0.5 else list(range(len(shape)))
    start, padding = choose.choice([(0, 0), (0, 0), (0, 3), (1, 3), (4, 0)])
    *leading, last = (shape[dim] for dim in order)
    memory = torch.randint(-3, 4, (*leading, start + last + padding)).to(dtype)
    return memory[..., start : start + last].permute([order.index(dim) for dim in range(len(shape))])


def test_random_layout_on_emulated_cuda(seed, emulated_gpu):
    choose = random.Random(seed)
    emulated_gpu.properties = Properties(processors=choose.choice([1, 4, 132]))
    shape = [10**6]
    while math.prod(shape) > 120_000:
        shape = choose.choices(SIZES, k=choose.choice([2, 2, 3, 4]))
    some = tuple(choose.sample(range(len(shape)), choose.randint(1, len(shape) - 1)))
    rest = tuple(dim for dim in range(len(shape)) if dim not in some)
    dtype = choose.choice([torch.float32, torch.float32, torch.float64, torch.bfloat16])
    x = strided(shape, dtype, choose)
    y = strided([choose.choice([1, size, size]) for size in shape], dtype, choose)

    def f(x, y):
        wide = torch.promote_types(dtype, torch.float32)
        return FUNCTIONS[seed % len(FUNCTIONS)](x.to(wide), y.to(wide), some, rest)

    torch.testing.assert_close(ft.jit(f)(x, y), f(x, y))
