"""`grouped_mm`, as a mixture of experts calls it."""

import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from tests.support.eager import assert_matches_eager, assert_raises_like_eager, assert_same

pytestmark = pytest.mark.skipif(not hasattr(F, "grouped_mm"), reason="this torch has no grouped_mm")
TOLERANCES = {"rtol": 1e-4, "atol": 1e-4}


def offsets(*ends):
    return torch.tensor(ends, dtype=torch.int32)


def grouped(a, b, offs):
    return F.grouped_mm(a, b, offs=offs)


def experts(x, w, offs):
    return grouped(x, w.mT, offs)


@pytest.mark.not_emulated("a GPU has its own kernel")
@pytest.mark.parametrize(
    ("f", "left", "right"),
    [(experts, (40, 12), (4, 20, 12)), (grouped, (4, 8, 12), (12, 40)), (grouped, (12, 40), (40, 20))],
    ids=["rows", "columns", "inner"],
)
def test_each_form(backend, f, left, right):
    args = torch.randn(left), torch.randn(right), offsets(4, 4, 32, 40)
    assert_matches_eager(f, *args, **TOLERANCES)
    assert not ft.explain(f, *args).fallbacks


@pytest.mark.parametrize("threads", [1, 3])
def test_any_routing(threads):
    x, w, ct = torch.randn(400, 24), torch.randn(4, 36, 24), torch.randn(400, 36)

    def both_ways(x, w, offs):
        y, pullback = ft.vjp(lambda x, w: experts(x, w, offs), x, w)
        return y, *pullback(ct)

    jitted, before = ft.jit(both_ways, backend="cpu"), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        for ends in [
            (1, 2, 399, 400),
            (0, 0, 0, 400),
            (0, 0, 0, 0),
            (100, 200, 250, 301),
            (7, 390, 500, 600),
        ]:
            group = torch.bucketize(torch.arange(400), torch.tensor(ends), right=True)
            member = F.one_hot(group, 5)[:, :4].float()  # the rows after the last group give zeros
            y, pullback = torch.func.vjp(lambda x, w, m=member: torch.einsum("rg,rk,gnk->rn", m, x, w), x, w)
            assert_same(jitted(x, w, offsets(*ends)), (y, *pullback(ct)), **TOLERANCES)
    finally:
        torch.set_num_threads(before)


def test_the_gradient_of_transposed_weights_is_not_copied():
    x, w = torch.randn(40, 12), torch.randn(4, 20, 12)
    report = ft.explain(ft.grad(lambda w: experts(x, w, offsets(4, 4, 32, 40)).sin().sum()), w)
    assert report.steps[-1] in report.torch_calls


def test_offsets_that_descend_are_refused():
    with pytest.raises(RuntimeError, match="must ascend from zero, but one is 2"):
        ft.jit(experts, backend="cpu")(torch.randn(40, 12), torch.randn(4, 20, 12), offsets(4, 2, 32, 40))


def test_what_eager_refuses():
    assert_raises_like_eager(experts, torch.randn(40, 12), torch.randn(3, 20, 12), offsets(4, 4, 32, 40))
    assert_raises_like_eager(experts, torch.randn(40, 5), torch.randn(2, 20, 5), offsets(4, 40))
