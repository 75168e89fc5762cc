import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import randn

import functrace as ft
from tests.support.eager import assert_matches_eager, assert_raises_like_eager

RANKS = [(4,), (4, 4), (2, 4, 4), (1, 4, 4), (3, 1, 4, 4)]


def test_matmul_of_every_pair_of_ranks(backend):
    left, right = [randn(shape).double() for shape in RANKS], [randn(shape).double() for shape in RANKS]
    assert_matches_eager(lambda left, right: [a @ b for a in left for b in right], left, right)


def products(c, a, b, stack_a, stack_b, v):
    return [
        a.mm(b),
        stack_a.bmm(stack_b),
        a.mv(v),
        v.dot(a[0]),
        v.vdot(a[0]),
        torch.addmm(c, a, b),
        torch.addmm(c[0], a, b, beta=2, alpha=3),
        torch.baddbmm(c, stack_a, stack_b, alpha=-2),
        torch.addbmm(c, stack_a, stack_b),
        torch.addmv(c[:, 0], a, v, beta=3),
        torch.addr(b, v, c[0], alpha=2),
        c.clone().addmm_(a, b),
        torch.einsum("bij,bjk,j->ki", stack_a, stack_b, v),
        torch.tensordot(stack_a, stack_b, ([0, 2], [0, 1])),
        torch.outer(v, c[0]),
        torch.inner(a, v),
    ]


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128, torch.int64])
def test_products(dtype, backend):
    shapes = [(3, 5), (3, 4), (4, 5), (2, 3, 4), (2, 4, 5), (4,)]
    make = partial(torch.randint, -9, 9) if dtype == torch.int64 else randn
    assert_matches_eager(products, *[make(shape, dtype=dtype) for shape in shapes])


def test_linear_layers(backend):
    def layers(x, w, b, cube):
        plain = [F.linear(x, w, b), F.linear(x[0, 0], w, b), F.linear(x.transpose(0, 1), w)]
        unusual = [F.linear(x, w[0]), F.linear(x[0], w, b[:1])]
        return plain, unusual, F.bilinear(x, x[..., :2], cube, b)

    assert_matches_eager(layers, randn(2, 3, 4), randn(5, 4), randn(5), randn(5, 4, 2))


def test_empty_products(backend):
    assert_matches_eager(
        lambda a, b, c: [a @ b, b @ c, F.linear(a, b.T, c[:, 0])], randn(2, 3, 0), randn(0, 4), randn(4, 5)
    )


def test_a_zero_beta_ignores_nan():
    c = torch.full((2, 2), math.nan)
    assert_matches_eager(lambda c, a: torch.addmm(c, a, a, beta=0, alpha=2), c, randn(2, 2))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_add_the_bias_before_they_round(dtype, backend):
    x, w, b = (torch.tensor(data, dtype=dtype) for data in ([[4096, 1]], [[1, 1]], [-4096]))
    assert ft.jit(F.linear)(x, w, b).item() == 1
    assert ft.jit(torch.baddbmm)(b, x[None], w.T[None]).item() == 1
    assert ft.jit(lambda: torch.addmm(b, x, w.T, beta=2, alpha=2))().item() == 2
    assert ft.vmap(lambda x: F.linear(x, w, b))(x).item() == 1


def test_autocast(backend):
    def f(x, w, b):
        with torch.autocast("cpu"):
            return F.linear(x, w, b), x @ w.T

    assert_matches_eager(f, randn(2, 3, 4), randn(5, 4), randn(5), rtol=2e-2, atol=2e-2)


def test_a_stack_against_one_matrix_is_a_single_tall_product():
    program = ft.make_ir(lambda x, w: (x @ w, F.linear(x, w)))(randn(2, 3, 4), randn(4, 4))
    assert [e.outputs[0].shape for e in program.equations if e.primitive.name == "matmul"] == [(6, 4), (6, 4)]


m, v, stack = randn(3, 3), randn(3), randn(2, 3, 3)
REFUSED = {
    "inner sizes": lambda: m @ randn(4, 3),
    "stack sizes": lambda: stack @ randn(3, 3, 3),
    "no dimensions": lambda: m @ randn(()),
    "mixed dtypes": lambda: m @ m.double(),
    "bools": lambda: m.bool() @ m.bool(),
    "mm of stacks": lambda: stack.mm(stack),
    "bmm broadcasting": lambda: stack.bmm(stack[:1]),
    "mv of matrices": lambda: m.mv(m),
    "dot broadcasting": lambda: v.dot(v[:1]),
    "addend too large": lambda: torch.addmm(stack, m, m),
    "addend dtype": lambda: torch.addmm(m.double(), m, m),
    "complex factor": lambda: torch.addmm(m, m, m, alpha=1j),
    "addr of matrices": lambda: torch.addr(m, m, v),
    "bias size": lambda: F.linear(m, m, randn(2)),
    "bilinear sizes": lambda: F.bilinear(m, m, randn(2, 3, 4)),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusals(name):
    assert_raises_like_eager(REFUSED[name])
