import math

import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from tests.support.eager import assert_matches_eager, assert_raises_like_eager, assert_same

REDUCTIONS = ("none", "mean", "sum")
WEIGHTS = torch.tensor([0.5, 2.0, 0.0, 1.0, 3.0], dtype=torch.float64)

# Each takes a real input and a target in [0, 1].
LOSSES = {
    "mse": F.mse_loss,
    "l1": F.l1_loss,
    "smooth_l1": lambda x, y, **options: F.smooth_l1_loss(x, y, beta=0.5, **options),
    "huber": lambda x, y, **options: F.huber_loss(x, y, delta=0.5, **options),
    "bce": lambda x, y, **options: F.binary_cross_entropy(x.sigmoid(), y, WEIGHTS, **options),
    "bce_with_logits": F.binary_cross_entropy_with_logits,
    "weighted_bce_with_logits": lambda x, y, **options: F.binary_cross_entropy_with_logits(
        x, y, WEIGHTS, pos_weight=WEIGHTS.flip(0), **options
    ),
    "kl_div": F.kl_div,
    "kl_div_of_logs": lambda x, y, **options: F.kl_div(x, y, log_target=True, **options),
    "soft_cross_entropy": lambda x, y, **options: F.cross_entropy(
        x, y, WEIGHTS, label_smoothing=0.1, **options
    ),
}


def inputs():
    """The first row lies on the kinks: a logit of 0, no error, and an error of exactly the width."""
    x, target = torch.randn(3, 5, dtype=torch.float64), torch.rand(3, 5, dtype=torch.float64)
    x[0], target[0] = torch.tensor([0, 0.25, 0.75, -0.25, 2]), 0.25
    return x, target


@pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")
@pytest.mark.parametrize("name", LOSSES)
def test_values_and_gradients(name, backend):
    def f(x, y):
        return [LOSSES[name](x[:rows], y[:rows], reduction=how) for how in REDUCTIONS for rows in (3, 0)]

    assert_matches_eager(f, *inputs())


@pytest.mark.parametrize("name", LOSSES)
def test_second_derivatives(name, backend):
    x, target = inputs()

    def loss(x):
        return LOSSES[name](x, target, reduction="sum")

    direction = torch.randn_like(x)
    expected = torch.autograd.functional.vhp(loss, x, direction)[1]
    assert_same(ft.grad(lambda x: (ft.grad(loss)(x) * direction).sum())(x), expected)


def test_infinite_errors(backend):
    def f(x):
        losses = (F.mse_loss, F.smooth_l1_loss, F.huber_loss, F.binary_cross_entropy_with_logits)
        return [loss(x, torch.full((4,), 0.25), reduction="none") for loss in losses]

    assert_matches_eager(f, torch.tensor([math.inf, -math.inf, math.nan, 1e30]))


def test_binary_cross_entropy_at_certainty(backend):
    target = torch.tensor([0.0, 1, 0, 1, 0.5])
    x = torch.tensor([0, 0, 1, 1, 1e-30])
    assert_matches_eager(lambda x: F.binary_cross_entropy(x, target, reduction="none"), x)


def test_confident_logits_keep_their_small_gradient(backend):
    x = torch.tensor([-30.0, -60])
    gradient = ft.grad(lambda x: F.binary_cross_entropy_with_logits(x, torch.zeros(2), reduction="sum"))(x)
    assert_same(gradient, x.sigmoid(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("shape", [(5,), (6, 5), (2, 5, 3)], ids=str)
def test_cross_entropy_options(shape, backend):
    def f(x, labels):
        return [
            F.cross_entropy(x, labels, weight, ignore_index=1, reduction=how, label_smoothing=smoothing)
            for weight, smoothing in [(None, 0.2), (WEIGHTS, 0.0), (WEIGHTS, 0.2)]
            for how in ("none", "mean")
        ]

    x = torch.randn(shape, dtype=torch.float64)
    rows = x.sum(min(x.ndim - 1, 1))
    assert_matches_eager(f, x, torch.arange(rows.numel()).remainder(5).reshape(rows.shape))


def test_cross_entropy_with_masked_and_huge_logits(backend):
    x = torch.tensor([[-math.inf, 1, 2], [-math.inf, 0, 1], [1e30, 1e30, 0], [0, -math.inf, 1]])
    assert_matches_eager(
        lambda x, y: F.cross_entropy(x, y, reduction="none"), x, torch.tensor([1, -100, 0, 1])
    )


def test_uint8_label_is_not_the_ignored_one_wrapped(backend):
    labels = torch.tensor([156, 0, 159], dtype=torch.uint8)
    assert_matches_eager(lambda x, y: F.cross_entropy(x, y, reduction="none"), torch.randn(3, 160), labels)


def test_mixed_dtypes(backend):
    def f(x, y):
        losses = (F.mse_loss, F.smooth_l1_loss, F.huber_loss, F.binary_cross_entropy_with_logits)
        return [loss(*pair, reduction="none") for loss in losses for pair in [(x, y), (y, x)]]

    assert_matches_eager(
        f, torch.rand(4), torch.rand(4, dtype=torch.float64), grad=False, rtol=1e-5, atol=1e-6
    )


@pytest.mark.counts_traces
def test_a_scheduled_delta_is_fresh_and_costs_no_trace(backend):
    def f(x, rate):
        return F.huber_loss(x * rate, x.flip(0), delta=rate / 2, reduction="none")

    traces = []
    jitted, x = ft.jit(lambda *args: traces.append(1) or f(*args)), 3 * torch.randn(8)
    for rate in (0.3, 0.8, 1.7):
        assert_same(jitted(x, rate), f(x, rate))
    assert len(traces) == 1
    with pytest.raises(RuntimeError, match="non-positive"):
        jitted(x, -1.0)


LABELS = torch.tensor([0, 1, 2])
ERRORS = {
    "input above 1": lambda x: F.binary_cross_entropy(x + 1, x),
    "target below 0": lambda x: F.binary_cross_entropy(x, -x),
    "NaN probability": lambda x: F.binary_cross_entropy(x * math.nan, x),
    "bce dtypes": lambda x: F.binary_cross_entropy(x, x.double()),
    "integer bce target": lambda x: F.binary_cross_entropy_with_logits(x, x.long()),
    "integer mse": lambda x: F.mse_loss(x.long(), x.long()),
    "integer huber": lambda x: F.huber_loss(x.long(), x),
    "zero delta": lambda x: F.huber_loss(x, x, delta=0.0),
    "negative beta": lambda x: F.smooth_l1_loss(x, x, beta=-1.0),
    "too much smoothing": lambda x: F.cross_entropy(x, LABELS, label_smoothing=1.5),
    "too few weights": lambda x: F.cross_entropy(x, LABELS, torch.ones(4)),
    "dtype of weights": lambda x: F.nll_loss(x, LABELS, WEIGHTS),
    "integer logits": lambda x: F.cross_entropy(x.long(), LABELS),
    "integer probabilities": lambda x: F.cross_entropy(x, x.long()),
    "no classes": lambda x: F.cross_entropy(x[:, :0], LABELS),
}


@pytest.mark.parametrize("name", ERRORS)
def test_errors(name, backend):
    assert_raises_like_eager(ERRORS[name], torch.rand(3, 5))
