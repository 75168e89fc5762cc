import pytest
import torch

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
