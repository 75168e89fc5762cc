"""Which of torch's kernels a plan for a GPU calls, and with what."""

import functools
import math
import re

import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from functrace.backends.cuda import driver
from tests.cuda import on_gpu_libraries as checks
from tests.cuda.emulator.device import waits
from tests.cuda.recording import calls_of
from tests.support.eager import assert_raises_like_eager

normal = functools.partial(checks.normal, "cuda")
HALF = torch.bfloat16


@pytest.mark.parametrize("name", [name for name in checks.CHECKS if " in float16" not in name])
def test_checks(gpu, name):
    checks.CHECKS[name]("cuda")


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        ("embedding", "embedding_dense_backward"),
        ("subscript", "index_put_"),
        ("index_select", "index_add_"),
        ("gather by an expanded index", "index_add_"),
        ("gather", "scatter_add_"),
    ],
)
def test_a_gradient_is_one_call_of_a_kernel_like_eagers(gpu, name, kernel):
    gradient = ft.grad(lambda table, i: checks.LOOKUPS[name](table, i).square().sum())
    calls = calls_of(gradient, normal(6, 4), checks.tokens("cuda", 6, 10))
    assert [call.name for call in calls if call.name not in ("copy_", "arange")] == [kernel]


@pytest.mark.parametrize("size", checks.SIZES)
@pytest.mark.parametrize("name", ["index_add", "scatter_add"])
def test_half_sums_are_in_float32_and_do_not_wait(gpu, name, size, monkeypatch):
    monkeypatch.delenv("FUNCTRACE_CUDA_DEBUG")
    (rows, width, count), f = size, ft.jit(checks.ADDITIONS[name])
    args = (
        normal(rows, width, dtype=HALF),
        checks.tokens("cuda", rows, count),
        normal(count, width, dtype=HALF),
    )
    calls, before = calls_of(f, *args), waits()
    assert all(call.tensors[0].dtype == torch.float32 for call in calls if "_add_" in call.name)
    if not any(call.name == "embedding_dense_backward" for call in calls):  # its stand-in copies to the host
        f(*args)
        assert waits() == before


@pytest.mark.parametrize("name", ["embedding", "subscript", "index_select", "gather by an expanded index"])
def test_the_gradient_of_a_large_table_is_never_in_float32(name):
    table, index = ft.TensorType((128_000, 2048), HALF, "cuda"), ft.TensorType((8192,), torch.int64, "cuda")
    gradient = ft.grad(lambda table, i: checks.LOOKUPS[name](table, i).square().sum())
    report = ft.explain(gradient, table, index, backend="cuda")
    rows = 8192 * 2048 * 2  # eager holds these, their gradient, and the embedding kernel's float32 sums
    assert report.peak_bytes <= 4 * rows


HALF_PRODUCTS = {
    **checks.PRODUCTS,
    "linear": lambda c, a, b: F.linear(a, b[0].T, c),
    "addbmm": lambda c, a, b: torch.addbmm(c, a, b, beta=2, alpha=3),
    "addmv": lambda c, a, b: torch.addmv(c, b[0].T, a[0, 0], alpha=3),
    "out_dtype": lambda c, a, b: torch.addmm(c, a[0], b[0], out_dtype=torch.float32),
    "einsum": lambda c, a, b: torch.einsum("bij,bjk->ik", a, b),
    "convolution": lambda c, a, b: F.conv1d(a[:, :3], b.permute(2, 0, 1)[..., :3], c),
    "transposed convolution": lambda c, a, b: F.conv_transpose1d(a[:, :3], b.mT[..., :3], c),
}


@pytest.mark.parametrize("name", HALF_PRODUCTS)
def test_half_products_and_their_gradients_are_not_widened(name):
    types = [ft.TensorType(x.shape, HALF, "cuda") for x in checks.matrices("cpu", HALF)]
    step = ft.value_and_grad(lambda *args: HALF_PRODUCTS[name](*args).square().sum(), (0, 1, 2))
    products = [e for e in ft.make_ir(step)(*types).equations if e.primitive.flops]
    assert len(products) == 3
    assert {x.dtype for equation in products for x in equation.operands} == {HALF}


@pytest.mark.parametrize("dtype", [HALF, torch.float32])
def test_a_linear_layer_is_one_call_that_takes_its_bias_as_a_vector(gpu, dtype):
    c, a, b = checks.matrices("cuda", dtype)
    (call,) = calls_of(lambda *args: F.linear(*args), a, b[0].T, c)
    assert (call.name, call.tensors[0].shape, gpu.launched) == ("addmm", (8,), [])


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_bad_out_dtype_raises_as_in_eager(gpu, device):
    a = torch.ones(2, 2, dtype=HALF, device=device)
    out_dtype = torch.float32 if device == "cpu" else torch.float64
    assert_raises_like_eager(lambda a: torch.mm(a, a, out_dtype=out_dtype), a)
    assert_raises_like_eager(lambda a: torch.addmm(a, a, a, out_dtype=out_dtype), a)


def test_a_channels_last_step_is_never_copied_to_another_format(gpu):
    def loss(w, x):
        return F.max_pool2d(F.conv2d(x, w).relu(), 3, 2).square().sum()

    w, x = (normal(4, 4, size, size).contiguous(memory_format=torch.channels_last) for size in (3, 9))
    pooling = ["max_pool2d_with_indices", "max_pool2d_with_indices_backward"]
    assert [call.name for call in calls_of(ft.grad(loss), w, x)] == [
        "convolution",
        *pooling,
        "convolution_backward",
    ]


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("shape", [(128, 64, 56, 56), (128, 1024, 14, 14)])
def test_a_batch_norm_fills_the_gpu_and_stores_nothing_in_float32(shape, memory_format, monkeypatch):
    def loss(x, w, gain):
        return F.conv2d(checks.normalized(F.conv2d(x, w), gain), w).square().sum()

    x, w = (
        torch.empty(size, dtype=HALF, device="meta", memory_format=memory_format)
        for size in (shape, (shape[1], shape[1], 3, 3))
    )
    gain = torch.empty(shape[1], device="meta")
    blocks, generate = [], driver.generate

    def noting_blocks(kernel, *args):
        stages = generate(kernel, *args)
        if math.prod(kernel.sizes) > 1 << 23:
            blocks.append(stages.kernels[0].blocks)
        return stages

    monkeypatch.setattr(driver, "generate", noting_blocks)
    report = ft.explain(ft.grad(loss, (1, 2)), x, w, gain, backend="cuda")
    assert all(kernel.source for kernel in report.kernels) and min(blocks) >= 128
    assert not re.search(r"kernel .*f32\[128,", str(report))
