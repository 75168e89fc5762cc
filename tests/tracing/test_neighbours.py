"""Inputs that lie in one block of memory are found without comparing every pair."""

import random

import pytest
import torch

import functrace as ft
from functrace.tracing.aliasing.neighbours import Neighbours
from functrace.tracing.aliasing.overlap import Footprint, footprint
from tests.support.eager import assert_same


def random_view(buffer, rng):
    def some(size):
        start = rng.randrange(size)
        return slice(start, rng.randint(start + 1, size), rng.choice((1, 1, 2, 3)))

    base = buffer.view(rng.choice((torch.float32, torch.int16)))[rng.randrange(3) :][:48]
    base = base.view(rng.choice(((6, 8), (6, 8), (2, 3, 8), (4, 12), (48,))))
    view = base[tuple(map(some, base.shape))]
    return view.transpose(0, -1) if rng.random() < 0.3 else view


def test_no_view_that_shares_a_byte_is_missed():
    rng, buffer, index = random.Random(0), torch.zeros(50), Neighbours()
    places = [footprint(random_view(buffer, rng)) for _ in range(200)]
    held = [{int(x) + i for x in place.addresses() for i in range(place.dtype.itemsize)} for place in places]
    for number, place in enumerate(places):
        index.add(number, place.band)
    for place, own in zip(places, held, strict=True):
        assert {number for number, other in enumerate(held) if own & other} <= set(index.near(place.band))


def bump(views):
    for view in views:
        view.add_(1)
    return views[-1].sum()


VIEWS = {
    "rows": lambda buffer: list(buffer),
    "columns": lambda buffer: list(buffer.t()),
    "blocks of columns": lambda buffer: list(buffer.split(2, 1)),
    "rows and the whole": lambda buffer: [*buffer, buffer],
}


@pytest.mark.parametrize("name", VIEWS)
def test_writes_to_many_views_take_linear_work(name, monkeypatch):
    ends, end = [], Footprint.end.fget
    monkeypatch.setattr(Footprint, "end", property(lambda self: ends.append(1) or end(self)))

    def work(size):
        ends.clear()
        f, ours, theirs = ft.jit(bump, backend="torch"), torch.zeros(size, size), torch.zeros(size, size)
        for _ in range(2):
            assert_same([f(VIEWS[name](ours)), ours], [bump(VIEWS[name](theirs)), theirs])
        return len(ends)

    assert work(100) <= 4.5 * work(25)


def test_a_trace_is_reused_only_for_views_that_overlap_in_the_same_way():
    f, ours, theirs = ft.jit(bump, backend="torch"), torch.arange(20.0), torch.arange(20.0)
    for starts in [(0, 4, 8), (0, 3, 8), (0, 3, 6), (1, 4, 7), (6, 3, 0), (0, 8, 2), (0, 0, 0), (0, 4, 8)]:
        views = [[x[start : start + 4] for start in starts] for x in (ours, theirs)]
        assert_same([f(views[0]), ours], [bump(views[1]), theirs])
