"""The emulator notices what would go wrong on a GPU: each test breaks a generated kernel on purpose."""

import pytest
import torch

import functrace as ft
from functrace.backends.cuda import driver
from functrace.backends.cuda.device import _SCALARS
from functrace.backends.cuda.source import joined_source
from tests.cuda import emulator
from tests.cuda.emulator.machine import ORDERS, Fault, Module


@pytest.fixture
def break_source(emulated_gpu, monkeypatch):
    def replace(old, new):
        def load(kernels):
            kernels = list(kernels)
            source = joined_source(kernels)
            assert old in source
            modules.update(
                dict.fromkeys((kernel.name for kernel in kernels), Module(source.replace(old, new)))
            )

        modules = {}
        monkeypatch.setattr(emulator, "_MODULES", modules)
        monkeypatch.setattr(emulated_gpu, "load", load)

    return replace


@pytest.mark.parametrize("barrier", ["before reading", "before writing again"])
def test_a_removed_barrier_gives_wrong_results(barrier, break_source, emulated_gpu):
    break_source(f"__syncthreads();  // {barrier}", "")
    f, x = ft.jit(lambda x: x.softmax(1)), torch.randn(2, 2048)
    for emulated_gpu.order in ORDERS:
        assert not torch.allclose(f(x), x.softmax(1))


FAULTS = {
    "overread": (
        "from[e < left ? e : 0]",
        "from[e <= left ? e : 0]",
        torch.sin,
        (1027,),
        "a read out of bounds",
    ),
    "overwrite": ("if (e < left) to[e]", "if (e <= left) to[e]", torch.sin, (1027,), "a write out of bounds"),
    "shared overflow": (
        "shared[threadIdx.x] =",
        "shared[threadIdx.x + 1] =",
        torch.sum,
        (2048,),
        "array index",
    ),
    "divergent barrier": (
        "__syncthreads();  // before w",
        "if (threadIdx.x < 32) __syncthreads();  //",
        torch.sum,
        (2048,),
        "same barrier",
    ),
    "signed overflow": (
        "(i32)((u32)a + (u32)b)",
        "a + b",
        lambda x: x.int() + (2**31 - 1),
        (64,),
        "overflow",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_caught(name, break_source):
    old, new, f, shape, message = FAULTS[name]
    break_source(old, new)
    with pytest.raises(Fault, match=message):
        ft.jit(f)(torch.ones(shape))


def test_a_misaligned_vector_load_is_caught(emulated_gpu, monkeypatch):
    def without_alignments(launch, device, aligned=True):
        stages = stages_of(launch, device)
        (kernel,) = stages.kernels
        parameters = tuple(each._replace(alignment=1) for each in kernel.parameters)
        return stages._replace(kernels=(kernel._replace(parameters=parameters),))

    stages_of = driver.stages_of
    monkeypatch.setattr(driver, "stages_of", without_alignments)
    with pytest.raises(Fault, match="misaligned"):
        ft.jit(torch.sin)(torch.ones(65)[1:])


def test_an_argument_of_the_wrong_width_is_caught(emulated_gpu, monkeypatch):
    monkeypatch.setitem(_SCALARS, "f32", "d")
    with pytest.raises(Fault, match="signature"):
        ft.jit(torch.mul)(torch.ones(64), torch.tensor(2.0, device="cpu"))


def test_a_capture_executes_nothing_and_a_replay_uses_the_addresses_and_numbers_of_then(emulated_gpu):
    f, graph = ft.jit(torch.mul), torch.cuda.CUDAGraph()
    x, rate = torch.ones(4), torch.tensor(2.0, device="cpu")
    f(x, rate)
    with torch.cuda.graph(graph):
        y = f(x.add_(1), rate) * rate + torch.rand(4)
    assert x.eq(1).all() and y.gt(1e38).all()
    rate.fill_(100)
    for value in (2, 3):
        state = torch.cuda.get_rng_state()
        graph.replay()
        after = torch.cuda.get_rng_state()
        torch.cuda.set_rng_state(state)
        assert y.equal(value * 4 + torch.rand(4)) and after.equal(torch.cuda.get_rng_state())


@pytest.mark.parametrize(
    "wait",
    [torch.Tensor.item, torch.Tensor.cpu, torch.nonzero, torch.cuda.synchronize, torch.ones(1).to],
)
def test_a_wait_spoils_a_capture(wait, emulated_gpu):
    x = torch.ones(1)
    with pytest.raises(RuntimeError, match="previous error"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        wait(x.device if wait is torch.cuda.synchronize else x)
