"""Large results reuse the memory of dropped ones, and of no others."""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import functrace as ft
from functrace.backends.cpu import recycling

SIZE = 1 << 20
doubled = ft.jit(lambda x: x * 2, backend="cpu")


@pytest.fixture(autouse=True)
def _empty_pool():
    recycling.release()


def test_a_dropped_result_gives_its_memory_to_the_next():
    first = StorageWeakRef(doubled(torch.ones(SIZE)).untyped_storage())
    second = doubled(torch.full((SIZE,), 3.0))
    assert StorageWeakRef(second.untyped_storage()) == first
    assert (second == 6).all()
    second.resize_(2 * SIZE)


# How each kind of holder refers to a tensor's memory, and how to read that back.
HOLDERS = {
    "view": (lambda y: y[5:9].detach(), torch.clone),
    "numpy": (torch.Tensor.numpy, torch.from_numpy),
    "storage": (torch.Tensor.untyped_storage, lambda storage: torch.empty(0).set_(storage)),
    "dlpack": (torch.Tensor.__dlpack__, torch.from_dlpack),
    "autograd": (lambda y: (y * torch.ones((), requires_grad=True)).grad_fn, lambda node: node._saved_self),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_memory_that_anything_refers_to_is_left_alone(holder):
    hold, read = HOLDERS[holder]
    held = hold(doubled(torch.ones(SIZE)))
    doubled(torch.zeros(SIZE))
    assert (read(held) == 2).all()


@pytest.mark.parametrize("change", [torch.Tensor.share_memory_, lambda y: y.untyped_storage().resize_(8)])
def test_memory_that_was_moved_or_resized_is_not_reused(change):
    y = doubled(torch.ones(SIZE))
    change(y)
    old = StorageWeakRef(y.untyped_storage())
    del y
    assert not doubled(torch.ones(SIZE)).is_shared()
    assert old.expired()


def test_a_result_can_be_resized_after_an_earlier_one_went_to_numpy():
    doubled(torch.ones(SIZE)).numpy()
    assert (doubled(torch.ones(SIZE)).resize_(2 * SIZE)[:SIZE] == 2).all()


def test_what_is_kept_is_bounded_and_can_be_freed(monkeypatch):
    monkeypatch.setattr(recycling, "_CAPACITY", 8 * SIZE)
    results = [doubled(torch.ones(SIZE)) for _ in range(5)]
    memories = [StorageWeakRef(y.untyped_storage()) for y in results]
    del results
    assert [memory.expired() for memory in memories] == [True] * 3 + [False] * 2
    ft.clear_caches()
    assert all(memory.expired() for memory in memories)


def test_nothing_is_kept_under_a_budget():
    f = ft.jit(ft.grad(ft.remat(lambda x: x.sin().sum(), budget="64MiB")), backend="cpu")
    memory = StorageWeakRef(f(torch.ones(SIZE)).untyped_storage())
    assert memory.expired()
