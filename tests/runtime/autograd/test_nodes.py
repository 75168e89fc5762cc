"""Results that carry a grad_fn."""

import pytest
import torch

import functrace as ft
from tests.support.eager import assert_same


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("wrap", [ft.jit, ft.remat, lambda f: ft.jit(ft.remat(f))])
def test_backward_and_double_backward(wrap, backend):
    f = wrap(lambda x, w: (torch.tanh(x @ w).softmax(1), x.argmax()))
    inputs = leaves((2, 3), (3, 2))
    assert torch.autograd.gradcheck(lambda *args: f(*args)[0], inputs)
    assert torch.autograd.gradgradcheck(lambda *args: f(*args)[0], inputs)


def test_a_gradient_is_differentiable_and_saves_only_its_inputs(backend):
    (x,) = leaves((50,))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        gradient = ft.grad(lambda x: x.sin().exp().sum())(x)
    assert [t.data_ptr() for t in saved] == [x.data_ptr()]
    gradient.sum().backward()
    assert_same(x.grad, (x.sin().exp() * (x.cos() ** 2 - x.sin())).detach())


def test_captured_parameters_get_gradients_and_unreached_ones_keep_none(backend):
    used, other, unused, detached = leaves((3,), (3,), (3,), (3,))
    f = ft.jit(lambda x, unused: ((x * used * detached.detach()).sum(), other.sum(), x * 2))
    loss, _, constant = f(torch.ones(3), unused)
    loss.backward()
    assert_same(used.grad, detached.detach())
    assert other.grad is None and unused.grad is None and detached.grad is None
    assert not constant.requires_grad


def test_no_history_under_no_grad_or_inference_mode(backend):
    (x,) = leaves((3,))
    f = ft.jit(lambda x: torch.tanh(x[None].T @ x[None]).sum())
    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            assert f(x).grad_fn is None
    assert f(x).grad_fn is not None


def test_a_result_may_be_written_before_backward_but_a_saved_input_may_not():
    (x,) = leaves((3,))
    f = ft.jit(torch.exp)
    f(x).mul_(2).sum().backward()
    assert_same(x.grad, 2 * x.exp().detach())
    inner = x * 1
    y = ft.jit(torch.sin)(inner)
    inner.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_zero_gradient_that_has_no_memory(backend):
    (x,) = leaves((3,))
    assert_same(torch.autograd.grad(ft.jit(torch.exp)(x).sgn().sum(), x)[0], torch.zeros_like(x))
