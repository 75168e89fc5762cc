"""Functions and arguments that reach every schedule and layout. The emulator and a real GPU both run them."""

import math
from typing import NamedTuple

import optree
import torch
import torch.nn.functional as F

import functrace as ft

SIZES = (0, 1, 30, 31, 33, 1025, 32064)


class Example(NamedTuple):
    """`reference` is `f` in eager torch, if that needs other words."""

    f: object
    make: object
    reference: object = None


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype)


def labels(count, classes):
    return torch.randint(classes, (count,))


def with_gradient(loss, make):
    def eager(params, *data):
        params = [x.detach().requires_grad_() for x in params]
        value = loss(params, *data)
        return value.detach(), list(torch.autograd.grad(value, params))

    return Example(ft.value_and_grad(loss), make, eager)


def every_schedule(rows, columns, vector):
    extremes = (rows.amax(1), columns.amin(0), vector.argmax()) if vector.numel() else ()
    return vector * 2 + 1, vector.sum(), rows.softmax(1), rows.sum(1), columns.sum(0), *extremes


def of_size(size):
    return Example(every_schedule, lambda: (normal(3, size), normal(size, 3), normal(size)))


def cross_entropy(rows, classes, dtype=torch.float32):
    return with_gradient(
        lambda p, y: F.cross_entropy(p[0].float(), y),
        lambda: ([normal(rows, classes, dtype=dtype)], labels(rows, classes)),
    )


def layer_norm(rows, width):
    def loss(params, target):
        x, weight, bias = params
        return (F.gelu(F.layer_norm(x, (width,), weight, bias)) * target).sum()

    return with_gradient(
        loss, lambda: ([normal(rows, width), normal(width), normal(width)], normal(rows, width))
    )


def long_rows_with_special_values(length=33_000):
    x = normal(64, length)
    x[0], x[1, :-3], x[2, 5], x[3, -1], x[4] = (
        -math.inf,
        -math.inf,
        math.inf,
        math.nan,
        torch.arange(length) / 100,
    )
    return (x,)


def integers(dtype):
    info = torch.iinfo(dtype)
    edges = torch.tensor(
        [info.min, info.min + 1, info.max, info.max - 1, 1, 3, 100, info.max // 2 + 7], dtype=dtype
    )
    return edges.repeat(8), edges.repeat_interleave(8)


def wrapping(a, b):
    b = b | 1
    return a + b, a - b, a * b, -a, a.abs(), a**3, a % b, a << 5, (a + 1 > a), a.sum(dtype=a.dtype)


def halves(dtype):
    every = torch.arange(-(2**15), 2**15, 13, dtype=torch.int16).view(dtype)
    return every, every.float() * 1.0004


def embedding_loss(params, tokens):
    return (F.embedding(tokens, params[0]).tanh() * 3).sum()


EXAMPLES = {
    **{f"size {size}": of_size(size) for size in SIZES},
    "no axes": Example(lambda x, y: (x.sum() * y.sum()).exp(), lambda: (normal(1), normal(1, 1))),
    "broadcasts": Example(
        lambda x, row, column: x * row + column, lambda: (normal(5, 7, 36), normal(36), normal(5, 1, 1))
    ),
    "a transposed operand": Example(lambda x, y: x + y.t(), lambda: (normal(68, 45), normal(45, 68))),
    "transposed rows": Example(lambda x: (x.t().softmax(1), x.t().sum(0)), lambda: (normal(33, 132),)),
    "slices and flips": Example(
        lambda x: (x[1:, 3:] * x[:-1, :-3], x.flip(1) + x, x[::2, ::3].sum(1)), lambda: (normal(9, 40),)
    ),
    "padded rows": Example(lambda x: (x[:, :33].softmax(1), x[:, :35].sum(0)), lambda: (normal(37, 36),)),
    "a reshape that divides": Example(lambda x: x.t().reshape(4, 15) * 2, lambda: (normal(6, 10),)),
    "a middle dimension": Example(lambda x: (x.sum(1), x.log_softmax(1)), lambda: (normal(3, 50, 132),)),
    "a long middle dimension": Example(lambda x: x.sum(1), lambda: (normal(2, 700, 36),)),
    "several inner axes": Example(lambda x: (x.var((0, 2)), x.amax((0, 2))), lambda: (normal(6, 5, 44),)),
    "few long rows": Example(lambda x: (x.sum(1), x.softmax(1)), lambda: (normal(2, 40_004),)),
    "a total of long rows": Example(lambda x, y: (x * y).sum(), lambda: (normal(3, 20_000), normal(20_000))),
    "many columns": Example(lambda x: (x.sum(0), x.square().sum()), lambda: (normal(70, 1000),)),
    "row and column sums": Example(lambda x: (x.sum(0), x.sum(1)), lambda: (normal(300, 72),)),
    "row and column sums across memory": Example(
        lambda x: (x.t().softmax(1).sum(0), x.sum(0)), lambda: (normal(20, 1100),)
    ),
    "too many columns for registers": Example(lambda x: x.softmax(1).sum(0), lambda: (normal(9, 20_000),)),
    "online sums": Example(lambda x: x.logsumexp(1), long_rows_with_special_values),
    "cross entropy of long rows": cross_entropy(64, 32_772),
    "cross entropy of narrow rows": cross_entropy(1025, 30),
    "cross entropy in bfloat16": cross_entropy(5, 1000, torch.bfloat16),
    "layer norm": layer_norm(40, 1024),
    "layer norm of odd width": layer_norm(33, 31),
    "embedding": with_gradient(embedding_loss, lambda: ([normal(11, 36)], labels(50, 11))),
    "gathers and scatters": Example(
        lambda x, i: (x[:, i] * 2, x.gather(1, i.expand(9, -1)), x.index_add(1, i, x[:, :7])),
        lambda: (normal(9, 40), labels(7, 40)),
    ),
    "an index from a reduction": Example(
        lambda x, table: (table[x.argmax(1)], table[x[:, :33].argmin(0)], x.max(1).values),
        lambda: (normal(37, 36), normal(37)),
    ),
    "booleans": Example(
        lambda x: (x > 0, (x > 2).any(1), (x > -3).all(0), (x > 4).any(), (x > 0).sum()),
        lambda: (normal(130, 136),),
    ),
    "float64": Example(
        lambda x: (x.softmax(1), x.amax(0), x.sum()), lambda: (normal(5, 600, dtype=torch.float64),)
    ),
    "denormals": Example(
        lambda x: (x * 0.5 != 0, (x + x).view(torch.int32)), lambda: (torch.full((8,), 1e-40),)
    ),
    **{
        f"{dtype} wraps": Example(wrapping, lambda dtype=dtype: integers(dtype))
        for dtype in (torch.uint8, torch.int16, torch.int32, torch.int64)
    },
    **{
        f"{dtype} rounds": Example(
            lambda x, wide: (x.float(), wide.to(x.dtype).nan_to_num(0).view(torch.int16), x * x + x),
            lambda dtype=dtype: halves(dtype),
        )
        for dtype in (torch.float16, torch.bfloat16)
    },
}


def assert_close(actual, expected):
    """torch's default tolerances, relative to the size of each tensor's values, since sums cancel."""
    for got, wanted in zip(optree.tree_leaves(actual), optree.tree_leaves(expected), strict=True):
        if wanted.dtype == torch.float32 and wanted.numel():
            scale = max(float(wanted.nan_to_num(0, 0, 0).abs().mean()), 1e-30)
            torch.testing.assert_close(got, wanted, equal_nan=True, rtol=1e-5, atol=1e-5 * scale)
        else:
            torch.testing.assert_close(got, wanted, equal_nan=True)
