import math

import optree
import pytest
import torch
from torch import linalg

import functrace as ft
from tests.support.eager import assert_matches_eager, assert_raises_like_eager, assert_same
from tests.support.programs import normal

SINGULAR = torch.tensor([[1.0, 2.0], [2.0, 4.0]], dtype=torch.float64)


@pytest.fixture
def torch_ops(monkeypatch):
    monkeypatch.setenv("FUNCTRACE_BACKEND", "torch")


def definite(a):
    return a @ a.mH + torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)


def solves(a, b):
    lu, pivots = linalg.lu_factor(a)
    return [
        *(linalg.cholesky(a + 9 * torch.eye(a.shape[-1]), upper=upper) for upper in (False, True)),
        *(linalg.solve(a, b), linalg.solve(a, b.mT, left=False), linalg.solve(a, a[..., 0].cos())),
        *(linalg.inv(a), linalg.det(a.mT), *linalg.slogdet(a * 2), lu, pivots),
        *(linalg.lu_solve(lu, pivots, b, adjoint=True), linalg.lu_solve(lu, pivots, b.mT, left=False)),
        linalg.solve_triangular(a, b, upper=False, unitriangular=True),
        linalg.solve_triangular(a, b.mT, upper=False, left=False),
        torch.cholesky_solve(b, a, upper=True),
    ]


def decompositions(a, b):
    vectors = [linalg.eigh(a, "U").eigenvectors, *linalg.svd(b), *linalg.svd(b.mT, full_matrices=False)]
    return [
        *(x.abs() if x.is_complex() else x for x in vectors),
        *(linalg.eigvalsh(a), linalg.svdvals(a), *linalg.qr(b), *linalg.qr(b.mT), linalg.matrix_exp(a)),
    ]


def operands(a_stack, b_stack, order=3, dtype=torch.float64):
    a = normal(*a_stack, order, order, dtype=dtype)
    return a - 1j * a.imag.diagonal(0, -2, -1).diag_embed() if a.is_complex() else a, normal(
        *b_stack, order, 2, seed=1, dtype=dtype
    )


@pytest.mark.parametrize("f", [solves, decompositions])
@pytest.mark.parametrize(
    "args",
    [operands((), (4,)), operands((2, 1), (4,), dtype=torch.complex128), operands((0,), ())],
    ids=["shared", "complex", "empty"],
)
def test_values_strides_and_derivatives_are_eagers(f, args, torch_ops):
    """Neither the operands nor the tangents are symmetric, so that eager's conventions show."""
    assert_matches_eager(f, *args)
    for ours, eagers in zip(ft.jit(f)(*args), f(*args), strict=True):
        assert ours.stride() == eagers.stride() or not ours.numel()
    floats = lambda *args: [y for y in f(*args) if y.dtype != torch.int32]
    tangents = tuple(x.sin() for x in args)
    assert_same(ft.jvp(floats, args, tangents)[1], torch.func.jvp(floats, args, tangents)[1])


@pytest.mark.parametrize(("stack", "order", "dtype"), [((19,), 5, torch.float32), ((), 6, torch.float64)])
def test_small_matrices_need_no_torch_call(stack, order, dtype):
    def f(a, b):
        factor = linalg.cholesky(definite(a))
        results = linalg.solve(definite(a), b), torch.cholesky_solve(b, factor), linalg.lu_factor(a.mT)
        return results, linalg.qr(b, "complete"), linalg.eigh(a), linalg.svd(b), linalg.matrix_exp(a)

    args = operands(stack, stack, order, dtype)
    jitted, tolerance = ft.jit(f, backend="cpu"), 1000 * torch.finfo(dtype).eps
    assert_same(jitted(*args), f(*args), rtol=tolerance, atol=tolerance)
    with torch.profiler.profile() as profile:
        jitted(*args)
    assert not [event.name for event in profile.events() if "aten::linalg" in event.name]


def test_where_rounding_decides_the_result_is_eagers():
    """Equal rows, ties between pivots, columns that are already zero, and numbers out of range."""

    def f(a):
        return linalg.lu_factor_ex(a), linalg.cholesky_ex(a), linalg.qr(a)

    integers = normal(400, 5, 5).mul(0.8).round()
    repeated = normal(20, 5, 5)[:, [0, 1, 2, 1, 3]]
    extreme = torch.stack([normal(5, 5) * x for x in (1e-30, 1e30, math.inf, math.nan)])
    a = torch.cat([integers, integers @ integers.mT, repeated, repeated @ repeated.mT, extreme]).float()
    assert_same(ft.jit(f, backend="cpu")(a), f(a), rtol=1e-2, atol=1e-3)


FAILING = [linalg.cholesky, linalg.inv, linalg.lu_factor, lambda a: linalg.solve(a, a)]


@pytest.mark.parametrize("f", [*FAILING, lambda a: linalg.svdvals(a.sub(2).rsqrt())])
def test_a_failure_is_eagers_error_in_a_loop_and_under_vmap(f, backend):
    a = 3 + torch.eye(2, dtype=torch.float64).repeat(3, 5, 1, 1)
    a[1, 3:] = SINGULAR
    with pytest.raises(RuntimeError) as eager:
        f(a[1])
    called = lambda x: optree.tree_leaves(f(x))[0]
    with pytest.raises(eager.type, match=r"test_linalg.py:\d+ in ") as ours:
        ft.jit(lambda a: ft.scan(lambda _, row: (None, ft.vmap(called)(row)), None, a)[1])(a)
    assert str(ours.value).startswith(str(eager.value))


def test_a_branch_that_is_not_taken_does_not_fail(torch_ops):
    a = torch.stack([SINGULAR, SINGULAR + 1])
    f = ft.vmap(lambda x: ft.cond(linalg.det(x) != 0, linalg.inv, torch.zeros_like, x))
    assert_same(f(a), torch.stack([0 * SINGULAR, a[1].inverse()]))


@pytest.mark.parametrize(
    "f",
    [
        lambda a: linalg.solve_ex(a, a, check_errors=True),
        lambda a: linalg.solve(a, a[:1]),
        lambda a: linalg.solve(a, a.float()),
        lambda a: linalg.det(a[0]),
        lambda a: linalg.eigh(a, "X"),
        lambda a: linalg.lu_solve(a, torch.tensor([3, 1], dtype=torch.int32), a),
        lambda a: linalg.cross(a, a),
        lambda a: torch.searchsorted(a, a[0]),
    ],
)
def test_bad_calls_raise(f, torch_ops):
    assert_raises_like_eager(f, SINGULAR)


def test_derivatives_that_eager_lacks_raise(torch_ops):
    a = normal(3, 2)
    with pytest.raises(ft.errors.DifferentiationError, match="reduced"):
        ft.grad(lambda a: linalg.qr(a, "complete").Q.sum())(a)
    with pytest.raises(RuntimeError, match="phase"):
        ft.grad(lambda a: torch.view_as_real(linalg.svd(a * 1j).U).sum())(a)


@pytest.mark.parametrize("rank", [0, 1, 2, 3])
def test_a_determinant_has_its_polynomials_derivatives_at_any_rank(rank, torch_ops):
    a = normal(3, rank).round() @ normal(rank, 3, seed=1).mul(2).round()
    ours, polynomial = linalg.det, lambda a: linalg.cross(a[0], a[1]) @ a[2]
    for transform in (ft.jacrev, ft.jacfwd, ft.jacrev):
        ours, polynomial = transform(ours), transform(polynomial)
        assert_same(ours(a), polynomial(a))


def test_one_factorization_serves_solves_determinants_and_their_derivatives():
    def cost(s, a):
        return (
            linalg.slogdet(s)[1] + linalg.solve(s, a).sum() + linalg.solve(s, a[0]).sum() + s.inverse().sum()
        )

    program = ft.make_ir(ft.hessian(cost))(normal(3, 3), normal(3, 3, seed=1))
    assert str(program).count("factorize") == 1


def test_matrices_of_any_size_share_a_trace(backend):
    f = lambda a: linalg.solve(a, linalg.cholesky(definite(a))).sum(-1) * linalg.det(a)[:, None]
    jitted = ft.jit(f, dynamic=True)
    for count, order in [(3, 5), (11, 7), (2, 33)]:
        a = normal(count, order, order) / 3
        assert_same(jitted(a), f(a))


@pytest.mark.emulated
def test_searchsorted_and_cross(backend):
    def f(table, x):
        rows = torch.searchsorted(table.view(2, 3), x, side="right", out_int32=True)
        return rows, torch.bucketize(x, table), torch.searchsorted(table, 1), x.cross(table[None, :3], 1)

    table = torch.tensor([0, 1, 1, 4, 2, math.nan])
    assert_matches_eager(f, table, torch.tensor([[-1, 1, math.nan], [3, 9, 2]]), grad=False)


def test_searchsorted_under_vmap(torch_ops):
    tables, x = normal(4, 6).sort().values, normal(4, 2, 3, seed=1)
    for dims in [(0, 0), (0, None), (None, 0)]:
        args = [y if dim == 0 else y[0] for y, dim in zip((tables, x), dims, strict=True)]
        pairs = zip(*(y if dim == 0 else [y] * 4 for y, dim in zip(args, dims, strict=True)), strict=True)
        assert_same(
            ft.vmap(torch.searchsorted, dims)(*args), torch.stack([torch.searchsorted(*y) for y in pairs])
        )


@pytest.mark.parametrize("spectrum", [linalg.svdvals, linalg.eigvalsh])
def test_vectors_are_computed_only_for_a_derivative(spectrum):
    x = normal(5, 4, 4)
    assert_matches_eager(lambda x: spectrum(x + x.mT), x)
    (call,) = ft.explain(spectrum, x).torch_calls
    assert [type.shape for type in call.types] == [(5, 4)]
