import itertools
import math

import optree
import pytest
import torch

import functrace as ft
from functrace.ir.torch_version import TORCH_VERSION
from tests.support.eager import assert_matches_eager, assert_raises_like_eager, assert_same, eager_vjp

INF, NAN = math.inf, math.nan
ORDERS = (0, 1, 2, 3, 0.5, -1, INF, -INF)


def along(*names):
    return lambda x, dim: [getattr(torch, name)(x, dim) for name in names]


# Each is (x, dim) -> results.
FAMILIES = {
    "sums": along("sum", "nansum", "mean", "nanmean", "logsumexp", "cumsum"),
    "products": along("prod", "cumprod"),
    "extrema": along("amax", "amin", "max", "min", "argmax", "argmin"),
    "overall": lambda x, _: [x.max(), x.min(), x.argmax(), x.argmin(keepdim=True), x.sum(), x.any(), x.all()],
    "truth": along("any", "all", "count_nonzero"),
    "variances": along("var", "std", "var_mean", "std_mean"),
    "norms": lambda x, dim: [torch.linalg.vector_norm(x, order, dim) for order in ORDERS],
    "softmax": along("softmax", "log_softmax", "_safe_softmax"),
    "sorting": lambda x, dim: [x.sort(dim), x.sort(dim=dim, descending=True, stable=True), x.topk(1, dim)],
}
TIES = torch.tensor([[2.0, 2, -2, 1], [0, 0, 0, 0], [0, 3, -1, -1], [0.5, 0, 0, 4], [0.1, 0.1, 0.1, 0.1]])
SPECIAL = torch.tensor(
    [[INF, 1, 2], [1, -INF, 2], [1, NAN, 2], [-INF, -INF, -INF], [INF, 1, INF], [NAN, 0, NAN]]
)


@pytest.mark.parametrize("family", FAMILIES)
def test_values_and_gradients(family, backend):
    def f(x, strided, single):
        return [FAMILIES[family](*pair) for pair in [(x, -1), (strided, 1), (single, 0)]]

    x = torch.randn(3, 19, dtype=torch.float64)
    assert_matches_eager(f, x, torch.randn(2, 5, 3, dtype=torch.float64).permute(2, 1, 0), x[0, :2].clone())


@pytest.mark.parametrize("family", FAMILIES)
def test_ties_zeros_and_constant_rows(family, backend):
    assert_matches_eager(lambda x: FAMILIES[family](x, 1), TIES.double())


@pytest.mark.parametrize("family", ["sums", "extrema", "overall", "truth", "softmax", "sorting"])
def test_infinities_and_nans(family, backend):
    assert_matches_eager(lambda x: FAMILIES[family](x, 1), SPECIAL)


def test_values_of_products_variances_and_norms_at_infinities(backend):
    def f(x):
        return FAMILIES["products"](x, 1), FAMILIES["norms"](x, 1), x.var(1), x.std(1)

    assert_matches_eager(f, SPECIAL, grad=False)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_no_elements(backend):
    def f(x):
        names = ["sums", "products", "truth", "variances", "softmax"]
        results = [FAMILIES[name](x, dim) for name in names for dim in (0, 1)]
        return results, FAMILIES["extrema"](x, 0), x.norm(), x.sort(1), x.trace()

    assert_matches_eager(f, torch.randn(3, 0))


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_zero_dim_tensors(backend):
    assert_matches_eager(lambda x: [f(x, 0) for f in FAMILIES.values()], torch.tensor(-1.5), grad=False)


def test_options(backend):
    def f(x):
        return (
            x.sum((0, -1), keepdim=True),
            x.mean((2, 1), dtype=torch.float64),
            x.prod(1, keepdim=True),
            x.amax((0, 2), keepdim=True),
            x.max(1, keepdim=True),
            torch.max(x, x.flip(0)),
            torch.aminmax(x if TORCH_VERSION > (2, 11) else x.detach(), dim=1, keepdim=True),
            x.var((0, 2), correction=0.5, keepdim=True),
            x.std(unbiased=False),
            x.norm(dim=(0, 1)),
            x.dist(x[0], 3),
            x.logsumexp((0, 1), keepdim=True),
            x.topk(2, 1, largest=False),
            x.argsort(1),
            x[0].trace(),
            x[0].t().trace(),
            (x > 0).any(dim=()),
            (x > -1).all(dim=(0, 2), keepdim=True),
            torch._is_all_true(x > 0),
            torch._is_any_true(x > 0),
        )

    assert_matches_eager(f, torch.randn(2, 3, 4))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32], ids=str)
def test_integers(dtype, backend):
    def f(x):
        names = ("sum", "prod", "cumsum", "cumprod", "amax", "min", "any", "all", "sort", "logsumexp")
        return along(*names)(x, 1), x.sum(dtype=dtype), x.prod(dtype=dtype), x.mean(dtype=torch.float32)

    assert_matches_eager(f, torch.tensor([[200, 100, 3], [0, 7, 7], [0, 0, 0]]).to(dtype))


def test_complex(backend):
    def f(z):
        names = ("sum", "mean", "prod", "cumsum", "cumprod", "var", "std", "logsumexp", "any")
        return along(*names)(z, 1), FAMILIES["norms"](z, 0)

    assert_matches_eager(f, torch.randn(3, 4, dtype=torch.complex128))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_types_accumulate_in_single_precision(dtype, backend):
    def f(x):
        return x.sum(), (x * 100).mean(), x.cumsum(0), x.softmax(0), x.amax(), x.norm()

    x = torch.ones(4096, dtype=dtype)
    assert_matches_eager(f, x, grad=False)
    assert_same(ft.grad(torch.amax)(x), x / 4096, rtol=0, atol=0)


def test_long_mean_does_not_drift(backend):
    assert_matches_eager(torch.mean, 0.3 + 0.001 * torch.randn(2**22), grad=False)


@pytest.mark.not_emulated("the CPU sums the squares in float64, and CUDA in float32")
def test_std_at_extreme_scales_and_far_from_zero(backend):
    x = torch.randn(4, 12) * torch.tensor([[1e25], [1], [1e-25], [1]]) + torch.tensor([[0], [0], [0], [1e6]])
    assert_matches_eager(lambda x: x.std(1), x, grad=False, rtol=1e-6, atol=0)


def test_overflow_beyond_a_zero_stays_out_of_the_gradient(backend):
    x = torch.tensor([2, 0, 0, 1e30, 1e30, 1e30])
    gradients = ft.grad(lambda x, y: x.cumprod(0).sum() + y.prod(), (0, 1))(x, x)
    assert_same(gradients, (torch.tensor([1.0, 2, 0, 0, 0, 0]), torch.zeros(6)))


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_the_gradient_of_cumprod_along_each_axis(backend, dim):
    x = (1 + torch.randn(9, 6, 11) / 3).where(torch.rand(9, 6, 11) > 0.05, 0)
    assert_matches_eager(lambda x: x.cumprod(dim), x.transpose(0, 2))


def test_the_gradient_of_a_product_leaves_out_only_its_own_factor(backend):
    inf, nan = torch.inf, torch.nan
    x = torch.tensor([[1e30, 1e30, 1e-30], [-inf, 2, 3], [inf, -inf, 2], [nan, 2, 3], [0, 2, -3], [0, 0, 2]])
    expected = [[1, 1, inf], [6, -inf, -inf], [-inf, inf, -inf], [6, nan, nan], [-6, 0, 0], [0, 0, 0]]
    assert_same(ft.grad(lambda x: x.prod(1).sum())(x), torch.tensor(expected))


def test_an_infinity_among_zeros_stays_out_of_the_gradient_of_a_product(backend):
    assert_matches_eager(torch.prod, torch.tensor([0, torch.inf, 0, 2]))


def test_gradient_of_amin_finds_computed_ties(backend):
    rise, run = torch.randn(2, 32, 5)
    rise[:, 4], run[:, 4] = rise[:, 0], run[:, 0]
    assert_matches_eager(lambda y, x: torch.atan2(y, x).amin(1), rise.clone(), run.clone())


def test_second_derivative_of_overall_max(backend):
    def slope(x):
        return ft.grad(lambda x: x.sin().max())(x)

    x = torch.tensor([1.0, 0.2, 1.0])
    expected = eager_vjp(lambda x: x.cos() * torch.tensor([0.5, 0, 0.5]), (x,), [torch.ones(3)])[2]
    assert_same([ft.grad(lambda x: slope(x).sum())(x)], expected)


def test_equal_is_guarded(backend):
    f, x = ft.jit(lambda x, y: x + 1 if torch.equal(x, y) else x - 1), torch.ones(3)
    for other, wanted in [(x.clone(), x + 1), (x * 2, x - 1), (x[:2], x - 1), (x.long(), x + 1)]:
        assert_same(f(x, other), wanted)


def test_out_and_in_place_forms(backend):
    def f(x):
        values, positions = torch.empty(0), torch.empty(0, dtype=torch.int64)
        torch.max(x, 1, out=(values, positions))
        return values, positions, torch.cumsum(x, 0, out=torch.empty(0, dtype=torch.float64)), x.cumprod_(1)

    assert_matches_eager(f, torch.randn(3, 4), grad=False)


@pytest.mark.parametrize("family", FAMILIES)
def test_strides(family):
    def strides(x, dim):
        return [y.stride() for y in optree.tree_leaves(FAMILIES[family](x, dim))]

    for order, dim in itertools.product([(0, 1, 2), (2, 0, 1), (2, 1, 0)], range(3)):
        x, seen = torch.randn(2, 3, 4).permute(order), []
        ft.eval_shape(lambda x, dim=dim, seen=seen: seen.extend(strides(x, dim)), x)
        assert seen == strides(x, dim)


ERRORS = {
    "dimension out of range": lambda x: x.sum(2),
    "repeated dimension": lambda x: x.amax((1, -1)),
    "mean of integers": lambda x: x.long().mean(),
    "var of integers": lambda x: x.long().var(),
    "norm of integers": lambda x: torch.linalg.vector_norm(x.long()),
    "narrowing norm": lambda x: torch.linalg.vector_norm(x, dtype=torch.float16),
    "softmax of integers": lambda x: x.long().softmax(0),
    "argmax of bool": lambda x: (x > 0).argmax(),
    "trace of bool": lambda x: (x > 0).trace(),
    "trace of a vector": lambda x: x[0].trace(),
    "max of complex": lambda x: x.cfloat().amax(),
    "sort of complex": lambda x: x.cfloat().sort(),
    "max of nothing": lambda x: x[:0].max(),
    "max along nothing": lambda x: x[:0].max(0),
    "amin along nothing": lambda x: x[:0].amin(0),
    "argmax of nothing": lambda x: x[:0].argmax(),
    "infinity norm of nothing": lambda x: torch.linalg.vector_norm(x[:0], INF),
    "logsumexp without a dimension": lambda x: x.logsumexp(()),
    "too many for topk": lambda x: x.topk(5),
}


@pytest.mark.parametrize("name", ERRORS)
def test_errors(name):
    assert_raises_like_eager(ERRORS[name], torch.randn(3, 4))
