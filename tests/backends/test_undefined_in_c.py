"""What C leaves undefined, or a processor traps on, gives eager's result or an error."""

import math
import platform

import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from tests.support.eager import assert_same

pytestmark = pytest.mark.emulated

SIGNED = [torch.int8, torch.int16, torch.int32, torch.int64]
INTEGERS = [torch.uint8, *SIGNED]
DIVISIONS = [torch.floor_divide, lambda x, y: x.div(y, rounding_mode="trunc"), torch.remainder, torch.fmod]
# Long enough for whole vectors and for a rest.
LENGTH = 19


def test_integer_division_by_zero(backend):
    x = torch.arange(LENGTH)
    for divisor in (x.flip(0), 0):
        for divide in DIVISIONS:
            if x.is_cuda:  # where torch does not check, and gives any number
                assert ft.jit(divide)(x, divisor).shape == x.shape
                continue
            with pytest.raises(RuntimeError, match="ZeroDivisionError"):
                ft.jit(divide)(x, divisor)


def test_the_most_negative_integer_over_minus_one_wraps(backend):
    """Some of these end the process in eager."""

    def f(xs):
        divisors = [(torch.full_like(x, -1), x - x - 1, -1) for x in xs]
        return [
            [divide(x, y) for y in ys for divide in DIVISIONS] for x, ys in zip(xs, divisors, strict=True)
        ]

    lowest = [torch.full(shape, torch.iinfo(t).min, dtype=t) for t in SIGNED for shape in [(), (LENGTH,)]]
    assert_same(ft.jit(f)(lowest), [[x, x, x * 0, x * 0] * 3 for x in lowest])


def test_wide_and_negative_shifts(backend):
    def f(pairs):
        return [(x << by, x >> by, x << 64, x >> 100, x << -1) for x, by in pairs]

    amounts = torch.tensor([0, 1, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, -1, -8, -64, -128])
    pairs = [(torch.tensor([[1], [-1], [-128], [77]]).to(t), amounts.to(t)) for t in INTEGERS]
    assert_same(ft.jit(f)(pairs), f(pairs))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="eager's own results depend on the processor")
def test_floats_that_no_integer_holds(backend):
    def f(xs):
        return [x.to(dtype) for x in xs for dtype in (torch.bool, *INTEGERS)]

    values = [math.nan, math.inf, -math.inf, -0.5, -1.5, 255.9, 256, -129, 40_000, 1e30, -1e30]
    values += [2**31, -(2**31), 2**31 + 5, -(2**31) - 5, 2**32 + 7, 2**53 - 1, 2**63, -(2**63)]
    xs = [
        torch.tensor(values, dtype=torch.float64).to(t) for t in (torch.float64, torch.float32, torch.float16)
    ]
    assert_same(ft.jit(f)(xs), f(xs))


@pytest.mark.parametrize(
    "f",
    [
        lambda x, i: x[i].exp(),
        lambda x, i: x.gather(1, i[:, None]).exp(),
        lambda x, i: x.exp().gather(1, i[:, None]),
        lambda x, i: x.index_put((i,), x),
        lambda x, i: F.cross_entropy(x, i),
    ],
)
def test_indices_far_out_of_range(f, backend):
    """Among them are those that would be in range if they were cut to 32 bits, or scaled by a stride."""
    x, jitted = torch.randn(LENGTH, LENGTH), ft.jit(f)
    for bad in (LENGTH, -LENGTH - 1, 2**32, 2**62, 2**63 - 1, -(2**63)):
        index = torch.arange(LENGTH).index_fill(0, torch.tensor(7), bad)
        with pytest.raises((IndexError, RuntimeError)) as eager:
            f(x, index)
        with pytest.raises(eager.type, match=str(bad)):
            jitted(x, index)
    assert_same(jitted(x, torch.arange(LENGTH)), f(x, torch.arange(LENGTH)))
