"""Losses and reductions that other tracers are known to have got wrong."""

import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from tests.support.eager import assert_raises_like_eager, assert_same, eager_vjp

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.emulated]
REDUCTIONS = ("sum", "mean", "none")
LABELS = [3, 0, -100, 10, 3, 7]


def plain_loss(logits, labels, reduction):
    return F.cross_entropy(logits, labels, reduction=reduction)


def next_token_loss(logits, labels, reduction):
    return F.cross_entropy(logits.float().squeeze(0), F.pad(labels, (0, 1))[1:], reduction=reduction)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize(
    ("loss", "shape", "dtype"),
    [(plain_loss, (6, 11), torch.float32), (next_token_loss, (1, 6, 11), torch.bfloat16)],
)
def test_cross_entropy_through_grad_and_through_backward(loss, shape, dtype, reduction):
    logits = torch.randn(shape).to(dtype)
    (value,), (cotangent,), (expected,) = eager_vjp(
        lambda x: loss(x, torch.tensor(LABELS), reduction), (logits,)
    )
    assert_same(
        ft.grad(lambda x: (loss(x, torch.tensor(LABELS), reduction) * cotangent).sum())(logits), expected
    )

    result = ft.jit(lambda x, y: loss(x, y, reduction))(logits.requires_grad_(), torch.tensor(LABELS))
    result.backward(cotangent)
    assert_same((result, logits.grad), (value, expected))


def reads_its_argument_again(remat, logits):
    return remat(lambda x: F.cross_entropy(x, torch.tensor(LABELS)) * x.tanh().mean())(logits)


def reads_one_value_twice(remat, logits):
    def region(x):
        hidden = x.tanh()
        return F.cross_entropy(hidden * hidden, torch.tensor(LABELS)) + F.cross_entropy(
            hidden, torch.tensor(LABELS), reduction="sum"
        )

    return remat(region)(logits)


def gets_one_value_twice(remat, logits):
    hidden = logits.sin()
    return remat(lambda x, y, labels: F.cross_entropy(x * y, labels))(hidden, hidden, torch.tensor(LABELS))


def reads_an_earlier_region(remat, logits):
    scores = remat(lambda x: x.log_softmax(1))(logits)
    return remat(lambda scores, x: F.cross_entropy(scores * x, torch.tensor(LABELS)))(scores, logits)


@pytest.mark.parametrize(
    "loss", [reads_its_argument_again, reads_one_value_twice, gets_one_value_twice, reads_an_earlier_region]
)
def test_remat_over_cross_entropy(loss):
    logits = torch.randn(6, 11)
    (value,), _, (gradient,) = eager_vjp(lambda x: loss(lambda f: f, x), (logits,), [torch.ones(())])
    step = ft.value_and_grad(lambda x: loss(ft.remat, x))
    assert_same(step(logits), (value, gradient))
    assert_same(ft.jit(step)(logits), (value, gradient))


def counts():
    return torch.arange(24, dtype=torch.int32).reshape(2, 3, 4) * 2**26


def sum_into(x, out, **options):
    return torch.sum(x, dim=[1, -1], keepdim=True, out=out, **options)


def test_sum_resizes_out_and_takes_its_dtype():
    expected = sum_into(counts(), torch.empty(0, dtype=torch.int32))
    assert (expected.shape, expected.dtype) == ((2, 1, 1), torch.int32)
    assert_same(ft.jit(lambda x: sum_into(x, torch.empty(0, dtype=torch.int32)))(counts()), expected)
    jitted = ft.jit(sum_into)
    for _ in range(2):
        out = torch.empty(0, dtype=torch.int32)
        assert_same((jitted(counts(), out), out), (expected, expected))


def test_sum_of_int32_without_out_is_int64():
    result = ft.jit(sum_into)(counts(), None)
    assert result.dtype == torch.int64
    assert_same(result, sum_into(counts(), None))


def test_sum_refuses_a_dtype_that_differs_from_out():
    out = torch.empty(0, dtype=torch.int32)
    assert_raises_like_eager(lambda x, out: sum_into(x, out, dtype=torch.int64), counts(), out)


WEIGHTS = [0.5, 2.0, 0.0, 1.0, 3.0]


def every_nll_loss(x, target):
    weights = torch.tensor(WEIGHTS)
    options = [{}, {"weight": weights}, {"ignore_index": 1}, {"weight": weights, "ignore_index": 3}]
    return [F.nll_loss(x, target, reduction=name, **option) for option in options for name in REDUCTIONS]


def classes(*shape):
    return (torch.arange(torch.Size(shape).numel()) * 2 + 1).remainder(5).reshape(shape)


NLL_INPUTS = {
    "1-D, 0-D target": lambda: (torch.randn(5), classes()),
    "1-D, 1-D target": lambda: (torch.randn(5), classes(1)),
    "2-D": lambda: (torch.randn(6, 5), classes(6)),
    "3-D": lambda: (torch.randn(2, 5, 3), classes(2, 3)),
    "4-D": lambda: (torch.randn(2, 5, 3, 2), classes(2, 3, 2)),
    "5-D": lambda: (torch.randn(2, 5, 3, 1, 2), classes(2, 3, 1, 2)),
    "1-D uint8": lambda: (torch.randn(5), classes().byte()),
    "2-D uint8": lambda: (torch.randn(6, 5), classes(6).byte()),
    "2-D strided": lambda: (torch.randn(5, 12).t()[::2], classes(12)[::2]),
    "4-D strided": lambda: (torch.randn(2, 3, 2, 5).permute(0, 3, 1, 2), classes(2, 2, 3).transpose(1, 2)),
}


@pytest.mark.parametrize("name", NLL_INPUTS)
def test_nll_loss(name):
    x, target = NLL_INPUTS[name]()
    assert_same(ft.jit(every_nll_loss)(x, target), every_nll_loss(x, target))
    # Eager's backward fails on a strided K-D input and on a 1-D target for 1-D input, so it gets equivalents.
    plain_target = target.reshape(()) if x.ndim == 1 else target
    _, cotangents, expected = eager_vjp(every_nll_loss, (x.contiguous(), plain_target))
    _, pullback = ft.vjp(lambda x: every_nll_loss(x, target), x)
    assert_same(list(pullback(cotangents)), expected)


@pytest.mark.parametrize("loss", [F.nll_loss, F.cross_entropy])
@pytest.mark.parametrize(
    ("labels", "weight"),
    [([], None), ([-100, -100], None), ([-100, -100], WEIGHTS), ([2, -100, 2], WEIGHTS)],
    ids=["empty", "ignored", "ignored with weights", "zero weight"],
)
def test_mean_over_nothing_is_nan_with_eagers_gradient(loss, labels, weight):
    x, target = torch.randn(len(labels), 5), torch.tensor(labels, dtype=torch.int64)
    weight = weight and torch.tensor(weight)
    value, gradient = ft.value_and_grad(lambda x: loss(x, target, weight))(x)
    assert value.isnan()
    assert_same([gradient], eager_vjp(lambda x: loss(x, target, weight), (x,), [torch.ones(())])[2])


BAD_TARGETS = {
    "uint8 for 3-D": ((2, 5, 3), classes(2, 3).byte()),
    "uint8 for 4-D": ((2, 5, 3, 2), classes(2, 3, 2).byte()),
    "2-D for 2-D": ((6, 5), classes(6, 1)),
    "int32": ((6, 5), classes(6).int()),
    "too large": ((3, 5), torch.tensor([0, 5, 1])),
    "negative": ((3, 5), torch.tensor([0, -1, 1])),
    "far too large for 3-D": ((1, 5, 2), torch.tensor([[2**32, 0]])),
    "too few": ((6, 5), classes(5)),
    "too many for 1-D": ((5,), classes(2)),
}


@pytest.mark.parametrize("loss", [F.nll_loss, F.cross_entropy])
@pytest.mark.parametrize("name", BAD_TARGETS)
def test_bad_targets_raise(loss, name):
    shape, target = BAD_TARGETS[name]
    x = torch.randn(shape)
    assert_raises_like_eager(lambda x, y: loss(x, y, torch.tensor(WEIGHTS)), x, target.to(x.device))


def test_a_class_out_of_range_raises_from_the_gradient_and_the_next_call_works():
    step, x = ft.jit(ft.grad(lambda x, y: F.nll_loss(x, y, reduction="sum"))), torch.randn(3, 5)
    with pytest.raises(IndexError, match="Target 7 is out of bounds"):
        step(x, torch.tensor([0, 7, 1]))
    assert_same(step(x, torch.tensor([0, 4, 1])), -torch.eye(5)[[0, 4, 1]])
