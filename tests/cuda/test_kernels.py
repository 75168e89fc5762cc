"""The generated kernels against eager, on the emulator."""

import optree
import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from benchmarks import workloads
from functrace import primitives as p
from functrace.backends import compile_program
from functrace.ir import TensorType, build_program
from tests.cuda.emulator.machine import ORDERS, bytes_read
from tests.cuda.placement import GPU
from tests.cuda.programs import EXAMPLES, assert_close, labels, normal

pytestmark = pytest.mark.usefixtures("emulated_gpu")


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", EXAMPLES)
def test_example_matches_eager_with_the_same_bits_in_every_warp_order(name, emulated_gpu):
    f, make, reference = EXAMPLES[name]
    args, jitted = make(), ft.jit(f)
    is_large = sum(x.numel() for x in optree.tree_leaves(args)) > 1 << 20
    results = []
    for emulated_gpu.order in ORDERS[-1:] if is_large else ORDERS:
        results.append(jitted(*args))
        assert_identical(results[-1], results[0])
    assert_close(results[0], (reference or f)(*args))
    assert emulated_gpu.launched or name == "size 0"


SMALL_WORKLOADS = {
    "cross_entropy": (3, 32064),
    "narrow_nll": (1100, 30),
    "norm_gelu": (24, 1024),
    "mixture": (300,),
    "tiny_mlp": (),
    "gpt": (1, 32, 2, 2, 16, 50),
}


@pytest.mark.parametrize("name", SMALL_WORKLOADS)
def test_workload(name):
    with torch.device("cpu"):
        loss, *tensors = workloads.WORKLOADS[name](*SMALL_WORKLOADS[name])
    params, data = optree.tree_map(torch.Tensor.cuda, tensors)
    gradients, value = torch.func.grad_and_value(loss)(params, *data)
    assert_close(ft.jit(ft.value_and_grad(loss))(params, *data), (value, gradients))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_an_unaligned_view_takes_another_kernel_with_the_same_bits(dtype, emulated_gpu):
    f = ft.jit(lambda x: (x.softmax(1), x.sum(0), x.flatten()[:-3] * 2))
    memory = normal(5 * 136 + 3, dtype=dtype)
    expected, aligned = (
        f(memory[3:].clone().view(5, 136)),
        {kernel.name for kernel in emulated_gpu.launched},
    )
    emulated_gpu.launched.clear()
    assert_identical(f(memory[3:].view(5, 136)), expected)
    assert not any(
        "read<" in kernel.function for kernel in emulated_gpu.launched if kernel.name not in aligned
    )
    assert {kernel.name for kernel in emulated_gpu.launched} - aligned


def test_the_gradient_of_a_maximum_finds_its_ties_in_a_recomputed_value():
    x = normal(4, 300).repeat(1, 2)
    f = lambda x: (x.sin() * 1.1 + x).amax(1).sum()
    assert_close(ft.jit(ft.grad(f))(x), torch.func.grad(f)(x))


def test_scalars_on_the_host_go_by_value(emulated_gpu):
    f = lambda x, rate, half, count, on: torch.where(on, x * (1 - rate) + half, count)
    jitted, x = ft.jit(f), normal(40)
    for rate, on in ((0.25, True), (1e-3, True), (0.5, False)):
        with torch.device("cpu"):
            args = x, rate, torch.tensor(1.5, dtype=torch.float16), torch.tensor(2**40), torch.tensor(on)
        assert_close(jitted(*args), f(*args))
    (kernel,) = {kernel.name: kernel for kernel in emulated_gpu.launched}.values()
    assert sorted(each.kind for each in kernel.parameters) == ["read", *["value"] * 4, "written"]


@pytest.mark.parametrize(
    ("f", "passes"),
    [(lambda x, y: F.cross_entropy(x, y), 1), (lambda x, y: x.softmax(1), 2)],
    ids=["loss", "softmax"],
)
def test_a_row_too_long_for_registers_gets_its_maximum_and_sum_in_one_pass(f, passes, emulated_gpu):
    emulated_gpu.last_blocks = 1
    x, before = torch.zeros(128, 65536), bytes_read()
    ft.jit(f)(x, labels(128, 65536))
    assert passes <= (bytes_read() - before) / x[0].nbytes < passes + 0.1


def test_a_long_sum_in_one_thread_does_not_drift(emulated_gpu):
    emulated_gpu.properties = emulated_gpu.properties._replace(processors=1, threads_per_processor=32)
    x = torch.full((1 << 20,), 0.1)
    torch.testing.assert_close(ft.jit(torch.sum)(x), x.double().sum().float(), rtol=2e-7, atol=0)


def test_an_older_architecture_needs_no_newer_instruction(emulated_gpu):
    emulated_gpu.properties = emulated_gpu.properties._replace(architecture=75)
    f, x = lambda x: (x * x).amax(1), normal(4, 100, dtype=torch.bfloat16)
    x[0, 7] = torch.nan
    assert_identical(ft.jit(f)(x), f(x))


# The large tensors below are never touched but for a few pages, so they take no memory.


def test_strides_past_two_to_the_31():
    x = torch.empty(3, 2**30 + 64, dtype=torch.uint8)[:, -40:]
    x.copy_(torch.randint(200, x.shape))
    f = lambda x, index: (x + 1, x.sum(1), x.amax(0), x[index] * 2)
    assert_identical(ft.jit(f)(x, torch.tensor([2, 0])), f(x, torch.tensor([2, 0])))


@pytest.mark.parametrize("size", [2**31 - 3, 2**32 + 1029])
def test_positions_past_two_to_the_31(size, emulated_gpu):
    emulated_gpu.last_blocks = 2
    x = torch.empty(size, dtype=torch.uint8)
    x[-1000:] = torch.randint(200, (1000,))
    result = ft.jit(lambda x: x + (torch.arange(size) % 251).to(torch.uint8))(x)
    assert_identical(result[-1000:], x[-1000:] + (torch.arange(size - 1000, size) % 251).to(torch.uint8))


def test_indices_are_32_bits_wide_where_that_is_enough():
    (kernel,) = ft.explain(torch.sin, torch.empty(2**30, dtype=torch.float16), backend="cuda").kernels
    assert "i32 i0" in kernel.source


def test_elements_of_a_cpu_vector_go_by_value():
    """As `x * schedule[2] + schedule[0]` is traced, with only `x` on the GPU."""

    def body(x, schedule):
        scale, shift = (p.reshape(p.slice(schedule, 0, i, 1), ()) for i in (2, 0))
        return [x * p.broadcast_to(scale, x.shape, GPU) + p.broadcast_to(shift, x.shape, GPU)]

    x, schedule = normal(40), normal(5).cpu()
    program = build_program([TensorType((40,), x.dtype, GPU), TensorType.of(schedule)], body)
    compiled = compile_program(program, [(1,), (1,)], "cuda")
    assert_close(compiled.run(x, schedule), [x * schedule[2] + schedule[0]])
