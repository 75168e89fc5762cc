"""Where eager on CUDA differs from eager on the CPU."""

import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from tests.cuda import on_gpu_autocast
from tests.support.eager import assert_matches_eager, assert_raises_like_eager


def on_cuda(*shape, dtype=torch.float32):
    return ft.TensorType(shape, dtype, torch.device("cuda", 0))


def traced_strides(f, x):
    seen = []
    ft.eval_shape(lambda x: seen.append(f(x).stride()), x)
    return seen[0]


def test_arithmetic_with_host_scalars(gpu):
    on_gpu_autocast.host_scalars("cuda")


def test_division_by_a_number_multiplies_by_its_reciprocal(gpu):
    f = ft.jit(lambda x, divisor: (x / 13, x / divisor, x / torch.full_like(x, 13)))
    assert [y.item() for y in f(torch.tensor([169.0], device="cuda"), 13.0)] == [13 + 2**-20, 13 + 2**-20, 13]


def test_a_step_size_is_not_rounded_to_a_half_type(gpu):
    gradient = torch.full((2,), 1e4, dtype=torch.float16, device="cuda")
    step = ft.jit(lambda g, rate: torch.zeros_like(g).add_(g, alpha=rate))(gradient, 1e-8)
    assert step.tolist() == [torch.tensor(1e-4).half().item()] * 2


def test_a_threshold_is_rounded_to_a_half_type(gpu):
    x = torch.tensor([0.1], dtype=torch.bfloat16, device="cuda")  # which is a little more than 0.1
    assert ft.jit(lambda x: F.threshold(x, 0.1, 7))(x).item() == 7


def test_dtypes_that_only_cuda_has_kernels_for():
    flags, volume = on_cuda(3, 3, dtype=torch.bool), on_cuda(1, 2, 4, 4, 4, dtype=torch.bfloat16)
    assert ft.eval_shape(lambda x: (x.abs(), x.trace()), flags) == (flags, on_cuda(dtype=torch.int64))
    assert ft.eval_shape(lambda x: F.avg_pool3d(x, 2), volume) == volume.with_shape((1, 2, 2, 2, 2))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: F.group_norm(x, 2),
        lambda x: F.pixel_shuffle(x, 2),
        lambda x: F.pixel_unshuffle(x, 2),
        lambda x: F.pad(x, (1, 1, 1, 1), "reflect"),
        lambda x: F.pad(x, (1, 1, 1, 1), "replicate"),
        lambda x: x.roll(1, 2),
    ],
)
def test_kernels_that_drop_channels_last(f):
    assert traced_strides(lambda x: f(x.permute(0, 3, 1, 2)), on_cuda(2, 4, 4, 8))[-1] == 1


@pytest.mark.parametrize("pool", [F.avg_pool3d, F.adaptive_avg_pool3d, F.adaptive_max_pool3d, F.max_pool3d])
def test_strides_of_pooled_volumes(pool):
    x = torch.randn(2, 3, 4, 4, 4).contiguous(memory_format=torch.channels_last_3d)
    assert traced_strides(lambda x: pool(x, 2), x) == pool(x, 2).stride()


def test_log_sigmoid_keeps_strides_only_on_cuda():
    f, x = lambda x: F.logsigmoid(x.T), torch.randn(2, 3)
    assert traced_strides(f, x) == f(x).stride() and traced_strides(f, on_cuda(2, 3)) == (1, 3)


def test_batch_norm_without_cudnn_keeps_any_order_of_dimensions():
    assert traced_strides(lambda x: F.batch_norm(x.mT, None, None, training=True), on_cuda(2, 5, 3)) == (
        15,
        1,
        3,
    )


def test_batch_norm_takes_half_weights_with_float32_statistics():
    x, weight = on_cuda(4, 3, dtype=torch.bfloat16), on_cuda(3, dtype=torch.bfloat16)
    assert ft.eval_shape(F.batch_norm, x, on_cuda(3), on_cuda(3), weight, weight) == x


@pytest.mark.parametrize(
    ("kernel", "f"),
    [
        ("native_layer_norm", lambda x, w: F.layer_norm(x, (4,), w)),
        ("native_group_norm", lambda x, w: F.group_norm(x, 2, w)),
    ],
)
@pytest.mark.filterwarnings("ignore:Warning only once")
def test_mixed_dtypes_are_refused_if_the_devices_kernel_refuses_them(gpu, kernel, f):
    def refuse(*_):
        raise RuntimeError("expected scalar type Half but found Float")

    x, w = torch.randn(3, 4, device="cuda").half(), torch.randn(4, device="cuda")
    assert ft.eval_shape(f, x, w).dtype == torch.float16
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(kernel, refuse, "CUDA")
        assert_raises_like_eager(f, x, w)


def test_inner_operators_of_norms_and_softmax(gpu):
    def f(x, w):
        return torch._fused_rms_norm(x.float(), (4,), w, 1e-5)[0], torch._softmax(x, 1, True)

    assert_matches_eager(
        f, torch.randn(3, 4, device="cuda").half(), torch.randn(4, device="cuda"), grad=False
    )


TRANSFERS = {
    "there and back": lambda x, host: (host.cuda(non_blocking=True) * x).to("cpu", non_blocking=True),
    "copy": lambda x, host: x.clone().copy_(host, non_blocking=True) * x,
    "legacy type": lambda x, host: host.type("torch.cuda.DoubleTensor") * x,
    "new_tensor": lambda x, host: x.new_tensor([1, 2, 3]) * x,
    "current_device": lambda x, host: host.to(torch.device("cuda", torch.cuda.current_device())) * x,
    "synchronize": lambda x, host: torch.cuda.synchronize() or x * host[0],
    "computed factories": lambda x, host: (
        x * torch.linspace(0, 1, 3, device="cuda") * torch.arange(3.0, device="cuda")
    ),
    "factory in a formula": lambda x, host: torch.mvlgamma(x.abs() + 2, 2),
}


@pytest.mark.parametrize("name", TRANSFERS)
def test_transfers(gpu, name):
    assert_matches_eager(TRANSFERS[name], torch.randn(3, device="cuda"), torch.randn(3))


@pytest.mark.parametrize("name", TRANSFERS)
def test_transfers_with_the_gpu_absent(name):
    def f(x, host):
        y, pullback = ft.vjp(TRANSFERS[name], x, host)
        return y, *pullback(y)

    x, host = on_cuda(3), ft.TensorType((3,), torch.float32)
    expected = {"there and back": host, "legacy type": on_cuda(3, dtype=torch.float64)}.get(name, x)
    assert ft.eval_shape(f, x, host) == (expected, x, host)


def test_pin_memory(gpu):
    f = lambda host: (host + 1).pin_memory().cuda(non_blocking=True) * host.pin_memory().cuda()
    assert_matches_eager(f, torch.randn(3))


def test_a_bare_cuda_is_the_current_device_of_each_call(gpu):
    f = ft.jit(lambda host: (host.cuda(), torch.ones(2, device="cuda")))
    for index in (0, 0, 1, 0):
        with torch.cuda.device(index):
            assert [y.device.index for y in f(torch.ones(2))] == [index, index]


FACTORIES = {
    "zeros": lambda out: torch.zeros(3, out=out),
    "full": lambda out: torch.full((3,), 2.5, out=out),
    "arange": lambda out: torch.arange(3, out=out),
    "linspace": lambda out: torch.linspace(0, 1, 3, out=out),
    "eye": lambda out: torch.eye(3, out=out),
    "randn": lambda out: torch.randn(3, out=out),
    "randint": lambda out: torch.randint(9, (3,), out=out),
    "randperm": lambda out: torch.randperm(3, out=out),
    "normal": lambda out: torch.normal(1.0, 2.0, (3,), out=out),
}


@pytest.mark.parametrize("name", FACTORIES)
def test_a_factory_works_on_the_device_of_out(name, gpu):
    assert_matches_eager(lambda x: FACTORIES[name](x.new_empty(0)), torch.ones(3, device="cuda"), grad=False)


def test_a_tensor_of_traced_elements_is_on_the_default_device(emulated_gpu):
    assert_matches_eager(lambda x: x * torch.tensor([x[1].detach(), 2.0]), torch.randn(2))


@pytest.mark.parametrize("as_lengths", [list, torch.tensor, lambda lengths: torch.tensor(lengths).cuda()])
def test_ctc_loss(as_lengths, gpu):
    labels = torch.tensor([[1, 2], [3, 0]], device="cuda")
    lengths = as_lengths([5, 4]), as_lengths([2, 1])
    x = torch.randn(5, 2, 4, device="cuda")
    assert_matches_eager(lambda x: F.ctc_loss(x.log_softmax(2), labels, *lengths), x)


def test_the_lengths_to_pack_must_be_on_the_host(gpu):
    x, lengths = torch.ones(3, 2, 1, device="cuda"), torch.tensor([3, 2], device="cuda")
    assert_raises_like_eager(torch.nn.utils.rnn.pack_padded_sequence, x, lengths)
