import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import functrace as ft
from tests.support.eager import assert_matches_eager, assert_raises_like_eager, assert_same

# Each takes x of shape (N, 4, ..., 4), and a weight and a bias of 4 elements or None.
NORMS = {
    "layer": lambda x, w, b: F.layer_norm(x, (4,), w, b),
    "wide layer": lambda x, w, b: F.layer_norm(x, x.shape[1:], eps=0.1),
    "rms": lambda x, w, b: F.rms_norm(x, (4,), w),
    "group": lambda x, w, b: F.group_norm(x, 2, w, b),
    "instance": lambda x, w, b: F.instance_norm(x, weight=w, bias=b),
    "batch": lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
}
each_norm = pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)


def inputs(dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype) for shape in [(2, 4, 3, 4), (4,), (4,)]]


@each_norm
def test_values_and_gradients(norm, backend):
    def f(x, w, b):
        return norm(x, w, b), norm(x.contiguous(memory_format=torch.channels_last), None, None)

    assert_matches_eager(f, *inputs())


@each_norm
def test_second_derivatives_in_every_mode(norm, backend):
    x, w, b = inputs()
    direction = torch.randn_like(x)

    def loss(x):
        return norm(x, w, b).sin().sum()

    def slope(x):
        return ft.jvp(loss, (x,), (direction,))[1]

    expected = torch.autograd.functional.vhp(loss, x, direction)[1]
    assert_same(ft.grad(lambda x: (ft.grad(loss)(x) * direction).sum())(x), expected)
    assert_same(ft.jvp(ft.grad(loss), (x,), (direction,))[1], expected)
    assert_same(ft.grad(slope)(x), expected)
    assert_same(ft.jvp(slope, (x,), (direction,))[1], (expected * direction).sum())


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_half_input_with_float_parameters(backend):
    x, w, b = inputs(torch.float32)
    assert_matches_eager(
        lambda *args: [norm(*args) for norm in NORMS.values()], x.bfloat16(), w, b, grad=False
    )


def test_default_epsilon_of_rms_norm(backend):
    def f(x):
        return [F.rms_norm(x.to(dtype), (4,)) for dtype in (torch.bfloat16, torch.float32, torch.float64)]

    assert_matches_eager(f, torch.randn(2, 4) * 1e-4, grad=False)


def test_a_constant_row_normalises_to_zero(backend):
    x = torch.full((2, 7), 1000.1)
    assert_same(ft.jit(lambda x: F.layer_norm(x, (7,), eps=1e-12))(x), torch.zeros(2, 7), rtol=0, atol=0)


def test_gradient_of_layer_norm_at_a_large_scale(backend):
    x, direction = torch.randn(2, 8), torch.randn(2, 8)
    gradient = ft.grad(lambda x: (F.layer_norm(x, (8,), eps=0.0) * direction).sum())
    assert_same(gradient(x * 2.0**55) * 2.0**55, gradient(x))


def test_empty_batch(backend):
    x, w, b = inputs()
    names = ["layer", "rms", "group", "batch"]
    assert_matches_eager(lambda *args: [NORMS[name](*args) for name in names], x[:0], w, b)


@each_norm
def test_strides(norm):
    x, w, b = inputs()
    last = x.contiguous(memory_format=torch.channels_last)
    for given in (x, last, last[:, :, ::2], x.transpose(1, 3), x.transpose(0, 2), x[:, :, 0].transpose(1, 2)):
        seen = []
        ft.eval_shape(lambda x, seen=seen: seen.append(norm(x, w, b).stride()), given)
        assert seen == [norm(given, w, b).stride()]


LAYERS = {
    "batch": lambda: nn.BatchNorm1d(4, momentum=0.3),
    "cumulative batch": lambda: nn.BatchNorm1d(4, momentum=None, affine=False),
    "instance": lambda: nn.InstanceNorm1d(4, affine=True, track_running_stats=True),
}


@pytest.mark.parametrize("name", LAYERS)
def test_running_statistics_are_written_in_training_and_read_in_evaluation(name, backend):
    ours = LAYERS[name]().double()
    theirs = copy.deepcopy(ours)
    step = ft.jit(ft.value_and_grad(lambda x: ours(x).sin().sum()))
    for training in (True, True, False, True):
        ours.train(training), theirs.train(training)
        x = torch.randn(3, 4, 5, dtype=torch.float64, requires_grad=True)
        loss = theirs(x).sin().sum()
        assert_same(step(x), (loss, *torch.autograd.grad(loss, x)))
        assert_same(ours.state_dict(), theirs.state_dict())
        assert not any(buffer.requires_grad for buffer in ours.buffers())


def test_no_derivative_flows_through_running_statistics(backend):
    def f(x):
        mean, variance = torch.zeros(4), torch.ones(4)
        F.batch_norm(x, mean, variance, training=True)
        return x * variance + mean

    x = torch.randn(3, 4)
    assert_matches_eager(f, x)
    assert_same(ft.jvp(f, (x,), (torch.ones(3, 4),))[1], (0.9 + 0.1 * x.var(0)).expand(3, 4))


ERRORS = {
    "normalized shape": lambda x: F.layer_norm(x, (3,)),
    "no normalized shape": lambda x: F.layer_norm(x, ()),
    "shape of weight": lambda x: F.layer_norm(x, (4,), torch.ones(1)),
    "dtype of weight": lambda x: F.layer_norm(x, (4,), torch.ones(4, dtype=torch.float64)),
    "shape of rms weight": lambda x: F.rms_norm(x, (4,), torch.ones(1)),
    "integers": lambda x: F.layer_norm(x.long(), (4,)),
    "uneven groups": lambda x: F.group_norm(x, 3),
    "no statistics": lambda x: F.batch_norm(x, None, None),
    "half of the statistics": lambda x: F.batch_norm(x, torch.zeros(4), None, training=True),
    "shape of statistics": lambda x: F.batch_norm(x, torch.zeros(3), torch.ones(3)),
}


@pytest.mark.parametrize("name", ERRORS)
def test_errors(name):
    assert_raises_like_eager(ERRORS[name], torch.randn(3, 4))
