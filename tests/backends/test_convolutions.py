"""Convolutions on the cpu backend: the routines, and the layouts and padding around them."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import functrace as ft
from functrace.backends.cpu import host
from functrace.backends.cpu.driver import CpuDriver
from functrace.compiler.plan import Call, equations_of
from functrace.ir.strides import same_strides
from tests.support.eager import assert_same


@pytest.fixture(autouse=True)
def plans(monkeypatch):
    """Those that the test compiles. No direct convolution in them may be left to torch."""
    found, build = [], CpuDriver.build

    def recording(driver):
        found.append(driver.plan)
        executable = build(driver)
        calls = [step for step in driver.plan.steps if isinstance(step, Call)]
        assert all(driver.runs_natively(x) for x in calls if x.equation.primitive.name.startswith("direct"))
        return executable

    monkeypatch.setattr(CpuDriver, "build", recording)
    monkeypatch.setenv("FUNCTRACE_BACKEND", "cpu")
    ft.clear_caches()
    return found


needs_routines = pytest.mark.skipif("x86" not in host.simd().tags, reason="torch convolves without AVX2")


def whole(*shape, dtype=torch.float32):
    """Small whole numbers, so that every order of summation gives the same result."""
    return torch.randint(-3, 4, shape).to(dtype)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def with_gradients(f, args, cotangent=None):
    args = [x.detach().requires_grad_() for x in args]
    y = f(*args)
    torch.manual_seed(0)
    ct = channels_last(whole(*y.shape, dtype=y.dtype))
    return y, *torch.autograd.grad(y, args, cotangent(ct) if cotangent else ct)


def assert_exact(f, *args, cotangent=None, jitted=None):
    ours, eager = (with_gradients(g, args, cotangent) for g in (jitted or ft.jit(f), f))
    assert_same(ours, eager, rtol=0, atol=0)
    if args[0].ndim > 3 and args[0].numel():
        assert ours[0].stride() == eager[0].stride()
        assert same_strides(args[0].shape, ours[1].stride(), eager[1].stride())


def names(plan):
    return [equation.primitive.name for step in plan.steps for equation in equations_of(step)]


def padded(convolve, pad, value=0.0):
    return lambda x, w: convolve(F.pad(x, pad, value=value), w)


# The function, and the shapes of its input, its weight and any bias.
CASES = {
    "stem": (partial(F.conv2d, stride=2, padding=3), (2, 3, 49, 47), (33, 3, 7, 7)),
    "slices of the inputs": (partial(F.conv2d, padding=1), (3, 470, 3, 3), (70, 470, 3, 3), (70,)),
    "one pixel": (partial(F.conv2d, padding=2), (2, 17, 1, 1), (7, 17, 5, 3)),
    "windows of only padding": (partial(F.conv2d, padding=3, stride=(1, 2)), (2, 8, 4, 5), (24, 8, 1, 2)),
    "gaps between windows": (partial(F.conv2d, stride=3), (2, 9, 8, 10), (48, 9, 1, 2)),
    "pointwise": (F.conv2d, (3, 20, 19, 19), (130, 20, 1, 1)),
    "patches": (partial(F.conv2d, stride=4), (2, 3, 9, 12), (16, 3, 4, 4)),
    "dilated": (partial(F.conv2d, stride=2, padding=(1, 4), dilation=(3, 2)), (1, 7, 11, 9), (8, 7, 2, 3)),
    "groups": (partial(F.conv2d, padding=1, groups=3), (2, 51, 5, 6), (60, 17, 3, 3), (60,)),
    "thin groups": (partial(F.conv2d, padding=1, groups=6), (2, 6, 5, 6), (12, 1, 3, 3)),
    "depthwise": (partial(F.conv2d, padding=3, groups=19), (3, 19, 21, 18), (19, 1, 7, 7), (19,)),
    "depthwise, strided": (partial(F.conv2d, stride=2, padding=1, groups=40), (2, 40, 3, 4), (40, 1, 3, 3)),
    "1-D": (partial(F.conv1d, stride=2, padding=4, dilation=2), (2, 1, 1500), (10, 1, 5)),
    "3-D": (partial(F.conv3d, stride=(2, 1, 1), padding=1), (2, 6, 5, 2, 4), (9, 6, 3, 2, 3)),
    "transposed": (
        partial(F.conv_transpose2d, stride=2, padding=1, output_padding=1),
        (2, 9, 4, 3),
        (9, 8, 3, 3),
        (8,),
    ),
    "padded with a number": (
        padded(partial(F.conv2d, stride=2), (0, 1, 2, 1), 2.0),
        (2, 6, 6, 6),
        (11, 6, 3, 3),
    ),
    "padded, depthwise": (
        padded(partial(F.conv2d, groups=20), (1, 2, 1, 0), -1.0),
        (2, 20, 5, 6),
        (20, 1, 3, 3),
    ),
    "padded twice": (padded(partial(F.conv2d, padding=1), (1, 0), 1.0), (2, 4, 3, 3), (8, 4, 3, 3)),
    "no examples": (partial(F.conv2d, padding=1), (0, 8, 4, 4), (8, 8, 3, 3)),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_are_exact(name):
    f, *shapes = CASES[name]
    assert_exact(f, *(channels_last(whole(*shape)) if shape[1:] else whole(*shape) for shape in shapes))


@pytest.mark.parametrize("name", ["slices of the inputs", "groups", "depthwise", "padded with a number"])
@pytest.mark.parametrize("threads", [1, 3])
def test_contiguous_operands_on_any_number_of_threads(name, threads):
    f, *shapes = CASES[name]
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert_exact(f, *(whole(*shape) for shape in shapes))
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("groups", [1, 16])
@pytest.mark.parametrize("place", ["input", "weight", "cotangent"])
@pytest.mark.parametrize("explicit", [False, True], ids=["in float64", "with F.pad"])
def test_infinity_and_nan_beside_padding(groups, place, explicit):
    """These multiply the zeros in eager, whichever library it has."""
    convolve, dtype = partial(F.conv2d, groups=groups), torch.float32 if explicit else torch.float64
    f = padded(convolve, (1, 1, 1, 1)) if explicit else partial(convolve, padding=1)

    def spoiled(x, name="cotangent"):
        x = channels_last(x.abs() + 1)
        if name == place:
            x[0, 0, 0, 0], x[1, -1, -1, -1] = torch.inf, torch.nan
        return x

    x, w = whole(2, 16, 4, 5, dtype=dtype), whole(16, 16 // groups, 3, 3, dtype=dtype)
    assert_exact(f, spoiled(x, "input"), spoiled(w, "weight"), cotangent=spoiled)


@pytest.mark.parametrize("name", ["dilated", "padded, depthwise"])
def test_one_plan_serves_other_batches_and_images(name, plans):
    f, (_, channels, *_), w = CASES[name]
    jitted, counts = ft.jit(f), []
    for examples, height, width in [(2, 9, 11), (3, 13, 17), (5, 40, 31), (4, 8, 12)]:
        assert_exact(f, channels_last(whole(examples, channels, height, width)), whole(*w), jitted=jitted)
        counts.append(len(plans))
    assert counts[1] == counts[-1]


@pytest.mark.parametrize("channels", [3, 70])
@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_the_gradient_of_max_pooling_goes_to_the_first_of_equals(channels, layout):
    assert_exact(lambda x: F.max_pool2d(x, 3, 2, 1), layout(whole(2, channels, 7, 6)))


def test_a_budget_tiles_convolutions_over_the_examples():
    def loss(weights, x):
        for w in weights:
            x = F.conv2d(F.pad(x, (1, 1, 1, 1)), w, w[:, 0, 0, 0]).tanh()
        return x.sum()

    weights, x = (
        [torch.randn(8, 8, 3, 3, dtype=torch.float64) / 8 for _ in range(2)],
        torch.randn(16, 8, 24, 24).double(),
    )
    gradient = ft.grad(ft.remat(loss, budget=x.nbytes * 3 // 2))
    assert_same(ft.jit(gradient)(weights, x), torch.func.grad(loss)(weights, x))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())
        self.down = nn.Sequential(
            nn.MaxPool2d(2), nn.ZeroPad2d((0, 2, 1, 1)), nn.Conv2d(16, 16, 3, groups=16)
        )
        self.out = nn.Conv2d(32, 16, 1)

    def forward(self, x):
        x = self.stem(x)
        return self.out(torch.cat([x, F.interpolate(self.down(x), scale_factor=2)], 1)).relu().mean((2, 3))


@needs_routines
def test_a_network_is_reordered_only_at_its_input_and_is_never_padded(plans):
    model, x = Network().double(), torch.randn(2, 3, 24, 24, dtype=torch.float64)
    ours, eager = (
        torch.autograd.grad(f(x).square().sum(), [*model.parameters()]) for f in (ft.jit(model), model)
    )
    assert_same(ours, eager)
    for plan in plans:
        made = [(step.writes[0].shape, equations_of(step)) for step in plan.steps]
        copied = [
            shape for shape, (*_, last) in made if len(shape) == 4 and last.primitive.name == "materialize"
        ]
        assert copied == [x.shape]
        assert all(shape[2:] != (14, 14) for shape, _ in made)
        assert not any(name.startswith("convolution") for name in names(plan))
