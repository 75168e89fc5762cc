import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from tests.support.eager import assert_same


@pytest.mark.parametrize("decorated", [False, True])
def test_cached_casts_of_parameters_neither_enter_nor_leave_a_trace(decorated):
    layer, x = torch.nn.Linear(3, 2), torch.randn(4, 3)
    f = torch.autocast("cpu")(layer.forward) if decorated else layer
    compiled = ft.jit(f)
    with torch.autocast("cpu"):
        before = f(x)
        assert_same(compiled(x), before)
        assert_same(f(x), before)
        assert torch.is_autocast_cache_enabled()
    with torch.no_grad():
        layer.weight.mul_(2)
    with torch.autocast("cpu"):
        assert_same(compiled(x), f(x))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: torch.einsum("ij->i", x),
        lambda x: torch.linalg.vecdot(x, x),
        lambda x: torch.linalg.pinv(x),
        lambda x: F.bilinear(x, x, x.expand(2, 4, 4)),
        lambda x: F.nll_loss(x.bfloat16(), torch.arange(4), x[0].abs()),
    ],
)
def test_it_reaches_as_far_into_an_operator_as_in_eager(f):
    x, f = torch.randn(4, 4), torch.autocast("cpu")(f)
    assert_same(ft.jit(f)(x), f(x))


def test_it_applies_inside_a_custom_operator():
    @torch.library.custom_op("functrace_tests::squared_matrix", mutates_args=())
    def squared(x: torch.Tensor) -> torch.Tensor:
        return (x @ x).float()

    squared.register_fake(torch.empty_like)
    x, f = torch.randn(4, 4), ft.jit(lambda x: squared(x))
    with torch.autocast("cpu"):
        rounded = squared(x)
        assert torch.equal(f(x), rounded)
    assert torch.equal(f(x), x @ x) and not torch.equal(rounded, x @ x)
