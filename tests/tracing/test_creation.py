import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from tests.support.eager import assert_matches_eager, assert_raises_like_eager, assert_same
from tests.support.layouts import assert_layouts_match_eager
from tests.support.programs import normal

image = normal(2, 3, 4, 5)

GROUPS = {
    "uniform": lambda x: [
        torch.zeros(2, 3),
        torch.ones(2, dtype=torch.int8),
        torch.empty(2, 3, 2, 2, memory_format=torch.channels_last).fill_(2),
        torch.empty_strided((2, 3), (1, 2)).zero_(),
        [torch.full((2,), value) for value in (True, 3, 2.5, 1j)],
        torch.full((2,), -1, dtype=torch.uint8),
        torch.full((2,), 2.9, dtype=torch.int32),
        torch.scalar_tensor(3),
        torch.Tensor([1, 2]),
        torch.ones(2, out=torch.empty(0, dtype=torch.int16)),
    ],
    "like": lambda x: [
        torch.zeros_like(x.mT),
        torch.ones_like(x[:, ::2], dtype=torch.bool),
        torch.full_like(x, -torch.inf, memory_format=torch.channels_last),
        x.new_zeros(3),
        x.new_ones(2, 0),
        x.new_full((2,), 7, dtype=torch.int64),
        x.new_empty_strided((2, 2), (1, 2)).fill_(x[0, 0, 0, 0]),
        torch.fill(x, 3),
    ],
    "ranges": lambda x: [
        torch.arange(5),
        torch.arange(7, -3, -3, dtype=torch.int32),
        torch.arange(2, 2),
        torch.arange(1, 9, 2, dtype=torch.bfloat16),
        torch.arange(0, 1, 0.1),
        torch.arange(2**53, 2**53 + 3),
        torch.linspace(-1, 2, 7),
        torch.logspace(0, 2, 3, dtype=torch.float64),
        torch.eye(3),
        torch.eye(2, 4, dtype=torch.bool),
        torch.tril_indices(3, 3),
    ],
    "joins": lambda x: [
        torch.cat([x, x[:, :1].float(), torch.empty(0)], 1),
        torch.cat([x.contiguous(memory_format=torch.channels_last)] * 2, -1),
        [torch.stack([y, -y], dim) for y in (x, x[0]) for dim in (0, 1, -2, -1)],
        torch.stack([x.sum(), torch.tensor(2)]),
        x.flip(0, -1),
        x.mT.flip(1),
        x.roll((1, -7), (1, 3)),
        x.roll(4),
        x.rot90(3, (3, 2)),
        x[0, 0].repeat(2, 1, 3),
        x.repeat_interleave(2, 1),
    ],
    "pads": lambda x: [
        F.pad(x, (1, 2, 0, 1), value=-3.5),
        F.pad(x, (-1, 2, 1, -2)),
        F.pad(x.mT, (-1, 0)),
        F.pad(x.contiguous(memory_format=torch.channels_last), (1, 1)),
        [F.pad(x, (3, 1, -1, 2), mode) for mode in ("reflect", "replicate")],
        F.pad(x, (2, 1, 0, 2), "circular"),
    ],
    "blocks": lambda x: [
        x.tril(),
        x.triu(2),
        x.mT.tril(-9),
        x[0].diag_embed(1, 0, 2),
        x[0, 0, 0].diag(-2),
        x[0, 0].diag(1),
        torch.block_diag(x[0, 0], x[1, 1, 1], x.sum()),
        x.slice_scatter(x[..., :2] * 2, 3, 1, None, 2),
        x.select_scatter(x[:, 0] * 2, 1, -1),
        x.diagonal_scatter(x[..., 0] * 2, 1, 2, 3),
    ],
}


@pytest.mark.parametrize("f", GROUPS.values(), ids=GROUPS)
def test_matches_eager(f, backend):
    assert_matches_eager(f, image)


@pytest.mark.parametrize("f", GROUPS.values(), ids=GROUPS)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_layouts_match_eager(f, memory_format):
    assert_layouts_match_eager(f, image.contiguous(memory_format=memory_format))


REFUSED = [
    lambda x: torch.zeros(-1),
    lambda x: torch.full((2,), 300, dtype=torch.uint8),
    lambda x: torch.full((2,), 1e6, dtype=torch.float16),
    lambda x: x.long().fill_(torch.nan),
    lambda x: x.fill_(x[0]),
    lambda x: torch.arange(0, 5, -1),
    lambda x: torch.arange(0, 5, 0),
    lambda x: torch.eye(-1),
    lambda x: torch.cat([]),
    lambda x: torch.cat([x, x.mT]),
    lambda x: torch.cat([x.sum(), x.sum()]),
    lambda x: torch.cat([x, x], 4),
    lambda x: torch.stack([x, x[:1]]),
    lambda x: F.pad(x, (-3, -3)),
    lambda x: F.pad(x, (1, 2, 3)),
    lambda x: F.pad(x, (5, 0, 0, 0), "reflect"),
    lambda x: x.flip(0, -4),
    lambda x: x.roll((1, 2), 0),
    lambda x: x.repeat(2, 2),
    lambda x: x[0, 0, 0].tril(),
    lambda x: x.slice_scatter(x, 1, 1),
]


@pytest.mark.parametrize("f", REFUSED)
def test_refuses_what_eager_refuses(f):
    assert_raises_like_eager(f, image)


@pytest.mark.counts_traces
def test_a_float_fill_value_needs_no_retrace():
    calls = []

    def f(x, value):
        calls.append(None)
        y = x.clone()
        y[0] = value
        return y, torch.full((2,), value), torch.full_like(x, value), x.clone().fill_(value)

    jitted = ft.jit(f)
    results = [jitted(image, value) for value in (0.5, -2.0)]
    assert len(calls) == 1
    assert_same(results, [f(image, value) for value in (0.5, -2.0)])


def test_results_are_fresh_on_every_call(backend):
    f = ft.jit(lambda: [torch.zeros(3), torch.linspace(0, 1, 3), torch.tensor([1.0, 2.0])])
    for result in f():
        result.add_(1)
    assert_same(f(), [torch.zeros(3), torch.linspace(0, 1, 3), torch.tensor([1.0, 2.0])])
