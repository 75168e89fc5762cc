"""What each of four processes runs: FSDP2 along one dimension of a mesh, and tensor parallelism along the other."""

import functools

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import functrace as ft
from tests.distributed.models import (
    assert_trains_like_one_process,
    each_block,
    llama,
    net,
    parallel_llama,
    parallel_net,
    whole,
)
from tests.distributed.ranks import RANK
from tests.support.eager import assert_same

R, S0, S1 = Replicate(), Shard(0), Shard(1)


@pytest.fixture(scope="module")
def mesh():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))


@pytest.fixture(autouse=True)
def _few_kernels(monkeypatch):
    monkeypatch.setenv("FUNCTRACE_BACKEND", "torch")


@pytest.mark.sweep
def test_a_llama(mesh):
    shard = functools.partial(fully_shard, mesh=mesh["data"])

    def distribute(model):
        return ft.jit(shard(each_block(parallel_llama(model, mesh["tensor"]), shard)))

    assert_trains_like_one_process(llama(), distribute, data=mesh["data"])


def test_jit_first_with_sequence_parallelism_and_budgets(mesh):
    shard = functools.partial(fully_shard, mesh=mesh["data"])

    def distribute(model):
        each_block(model, lambda block: ft.jit(ft.remat(block, budget="1MiB")))
        return shard(each_block(parallel_net(model, mesh["tensor"], by_sequence=True), shard))

    assert_trains_like_one_process(net(), distribute, data=mesh["data"])


@pytest.mark.sweep
@pytest.mark.parametrize("flattened", [False, True])
def test_dtensors_on_both_dimensions(mesh, flattened):
    if flattened:  # DTensor then spans both with one collective, which in eager too needs even shards
        mesh._flatten()
    shapes = [(8, 4), (4, 4)] if flattened else [(5, 6), (6, 3)]
    plain = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    for first, second, moved in [
        ([S0, R], [R, S1], [S1, S0]),
        ([S1, S1], [S0, S0], [R, R]),
        ([S0, S0], [R, R], [R, S0]),
        ([S0, S1], [R, S0], [S0, S0]),
    ]:

        def loss(args, moved=moved):
            product = args[0] @ args[1]
            product = product if product.__class__ is torch.Tensor else product.redistribute(placements=moved)
            return whole(product.sin().sum())

        args = [distribute_tensor(x, mesh, at) for x, at in zip(plain, (first, second), strict=True)]
        gradients, value = torch.func.grad_and_value(loss)(plain)
        assert_same(whole(ft.jit(ft.value_and_grad(loss))(args)), [value, gradients])


def test_one_rank_of_four_disagrees():
    for _ in range(3):
        ft.distributed.psum(torch.ones(2))
    with pytest.raises(
        ft.errors.StructureError, match=r"rank 0: a sum of f32\[2\]\n  rank 2: a sum of f32\[3\]"
    ):
        ft.distributed.psum(torch.ones(2 + (RANK == 2)))
