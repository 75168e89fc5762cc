import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from tests.support.derivatives import assert_eager_strides, assert_higher_derivatives
from tests.support.eager import assert_matches_eager, assert_raises_like_eager, assert_same
from tests.support.programs import normal


def pools(x, rank):
    def pool(name, *args, **kwargs):
        return getattr(F, f"{name}_pool{rank}d")(x, *args, **kwargs)

    return [
        pool("max", 2),
        pool("max", 3, 2, 1, ceil_mode=True, return_indices=True),
        pool("max", 2, 1, dilation=2),
        pool("adaptive_max", 3, return_indices=True),
        pool("avg", 2),
        pool("avg", 3, 2, 1, ceil_mode=True, count_include_pad=False),
        pool("adaptive_avg", 3),
        pool("adaptive_avg", 1),
    ]


def interpolations(x, rank):
    smooth = {1: ["linear"], 2: ["bilinear", "bicubic"], 3: ["trilinear"]}[rank]
    options = [{"mode": mode} for mode in ("nearest", "nearest-exact", "area", *smooth)]
    options += [{"mode": mode, "align_corners": True} for mode in smooth]
    options += [{"mode": mode, "antialias": True} for mode in smooth if rank == 2]
    return [
        F.interpolate(x, **size, **own) for own in options for size in ({"size": 3}, {"scale_factor": 1.7})
    ]


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_values_and_gradients(rank, backend):
    def f(x):
        return pools(x, rank), pools(x[0], rank), interpolations(x, rank)

    assert_matches_eager(f, normal(2, 3, *(6, 5, 4)[:rank]))


def test_ties_and_nan_pick_the_element_that_eager_picks(backend):
    x = normal(2, 3, 6, 5).round()
    x[0, 0, 1:3, 1], x[1, 1] = math.nan, -math.inf
    assert_matches_eager(lambda x: pools(x, 2)[:4], x)


def test_other_inputs(backend):
    x = normal(2, 3, 6, 5)
    assert_matches_eager(lambda x: pools(x, 2), x[:0])
    assert_matches_eager(lambda x: pools(x, 2), x.bfloat16(), grad=False)
    assert_matches_eager(
        lambda x: [F.max_pool2d(x, 2), F.avg_pool2d(x, 2, divisor_override=3)], (9 * x).long()
    )
    assert_matches_eager(partial(F.interpolate, size=7, mode="bilinear"), (9 * x).abs().byte())


VARIANTS = {
    "max": partial(F.max_pool2d, kernel_size=3, stride=1),
    "average": partial(F.avg_pool2d, kernel_size=2, padding=1),
    "adaptive": partial(F.adaptive_avg_pool2d, output_size=(4, 2)),
    "bicubic": partial(F.interpolate, scale_factor=2, mode="bicubic"),
    "shuffle": lambda x: F.pixel_shuffle(F.pixel_unshuffle(x[..., :4], 2)[:, 1:9], 2),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_higher_derivatives(name, backend):
    assert_higher_derivatives(VARIANTS[name], normal(2, 3, 6, 5))


@pytest.mark.parametrize("name", VARIANTS)
def test_channels_last(name, backend):
    x = normal(2, 3, 6, 5).to(memory_format=torch.channels_last)
    assert_eager_strides(VARIANTS[name], x)
    assert_matches_eager(VARIANTS[name], x)


def test_strides_of_a_1d_pool():
    assert_eager_strides(partial(F.max_pool1d, kernel_size=2), normal(2, 6, 3).transpose(1, 2))


def test_batched_gradients(backend):
    def loss(x):
        return sum(f(x).sin().sum() for f in VARIANTS.values())

    x = normal(4, 2, 3, 6, 5)
    assert_same(ft.vmap(ft.grad(loss))(x), torch.stack([torch.func.grad(loss)(row) for row in x]))


x = normal(2, 3, 6, 5)
REFUSED = {
    "rank": lambda: F.max_pool2d(x[0, 0], 2),
    "large window": lambda: F.max_pool2d(x, 7),
    "large 1-D window": lambda: F.max_pool1d(x[0], 7),
    "1-D integers": lambda: F.max_pool1d(x[0].long(), 2),
    "shuffle": lambda: F.pixel_shuffle(x, 2),
    "unshuffle": lambda: F.pixel_unshuffle(x, 2),
    "padding": lambda: F.avg_pool2d(x, 2, padding=2),
    "stride": lambda: F.avg_pool2d(x, 2, 0),
    "divisor": lambda: F.avg_pool2d(x, 2, divisor_override=0),
    "no channels": lambda: F.max_pool2d(x[:, :0], 2),
    "bools": lambda: F.max_pool2d(x > 0, 2),
    "complex": lambda: F.avg_pool2d(x + 1j, 2),
    "integer mean": lambda: F.adaptive_avg_pool2d(x.long(), 1),
    "negative size": lambda: F.adaptive_avg_pool2d(x, -1),
    "no pixels": lambda: F.interpolate(x, size=0),
    "integer interpolation": lambda: F.interpolate(x.long(), size=2, mode="bilinear"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusals(name):
    assert_raises_like_eager(REFUSED[name])
