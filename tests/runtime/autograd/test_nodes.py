"""Results that carry a grad_fn."""

import weakref

import pytest
import torch
from torch.autograd import grad

import functrace as ft
from tests.support.eager import assert_same
from tests.support.uses import assert_use_matches_eager, leaves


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


def test_an_activation_between_products_is_not_saved_beside_its_operand():
    x, first, second = leaves((128, 4), (4, 128), (128, 4))
    f = lambda x, first, second: (torch.nn.functional.gelu(x @ first) @ second).sum()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
        loss = ft.jit(f, backend="torch")(x, first, second)
    assert saved.count((128, 128)) == 1
    assert_same(torch.autograd.grad(loss, second), torch.autograd.grad(f(x, first, second), second))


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


BLOCKS = {
    "tanh": lambda x, w: (x + w).tanh(),
    "relu first": lambda x, w: x.relu() * w,
    "clone": lambda x, w: x.clone().sin() * w,
    "norm of a sum": lambda x, w: (x + w).softmax(-1),
    "widened": lambda x, w: (x.double() * w).float(),
}


@pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)
@pytest.mark.parametrize("rows", [2, 512])
def test_an_input_that_eager_does_not_save_may_be_written(block, rows, backend):
    def run(wrap):
        start, w = torch.randn(rows, 64, requires_grad=True), torch.randn(64, requires_grad=True)
        x = start * 1
        x += wrap(block)(x, w)
        return grad(x.square().mean(), [start, w])

    assert_use_matches_eager(run)


def test_a_second_derivative_that_needs_an_overwritten_input_says_so():
    start, w = leaves((3,), (3,))
    x = start * 1
    x += ft.jit(lambda x: (x + w).sin())(x)
    with pytest.raises(RuntimeError, match="create_graph=True needs an input of shape"):
        grad(x.sum(), w, create_graph=True)


def test_an_input_that_no_derivative_needs_is_let_go():
    start, w = leaves((3,), (3,))
    x = start * 1
    memory = weakref.ref(x.untyped_storage())
    y = ft.jit(lambda x: x + w.exp())(x)
    del x
    assert memory() is None and y.requires_grad


def enables_grad(x):
    with torch.enable_grad():
        return x.sin(), x[1:], x.sin().detach()


def makes_a_leaf(x):
    with torch.enable_grad():
        h = x.detach().requires_grad_().sin()
        return h.square().sum(), h


@pytest.mark.parametrize("wrap", [ft.jit, ft.remat])
@pytest.mark.parametrize("records", [False, True])
def test_requires_grad_is_eagers(wrap, records):
    def f(x):
        return x * 3, x[:1], (x.detach() * 2).requires_grad_(), enables_grad(x), makes_a_leaf(x)

    def run(wrap):
        fast, (x,), seen = wrap(f), leaves((3,)), []
        for _ in range(3):
            with torch.set_grad_enabled(records):
                *plain, enabled, (y, h) = fast(x)
            seen.append([(z.requires_grad, z.is_leaf) for z in (*plain[::2], *enabled, y, h)])
            seen += [plain[1].requires_grad, grad(enabled[0].sum() + enabled[1].sum(), x), grad(y, h)]
        return seen

    assert_use_matches_eager(run, wrap)


def test_a_write_under_enable_grad_inside_no_grad():
    def accumulate(total, x):
        with torch.enable_grad():
            total += x.sin()

    def run(wrap):
        total, (x,) = torch.zeros(3, dtype=torch.float64), leaves((3,))
        with torch.no_grad():
            wrap(accumulate)(total, x)
        return grad(total.sum(), x)

    assert_use_matches_eager(run)


def in_a_branch(x):
    return ft.cond(x.sum() < 99, enables_grad, lambda x: (x * 2, x[1:] * 2, x * 2), x)


@pytest.mark.parametrize("f", [ft.vmap(enables_grad), in_a_branch])
def test_enable_grad_in_a_batch_or_a_branch_under_no_grad(f):
    (x,) = leaves((2, 3))
    with torch.no_grad():
        y, _, constant = ft.jit(f)(x)
    assert_same(grad(y.sum(), x)[0], x.detach().cos())
    assert f is in_a_branch or not constant.requires_grad  # the results of a branch share one node


@pytest.mark.parametrize("fate", ["written", "dropped", "dropped view"])
def test_a_second_derivative_passes_the_hook_on_a_result_that_is_gone(fate):
    def f(x):
        base = x.sin() * torch.rand_like(x)
        h = base[1:] if fate == "dropped view" else base
        return (h + 1).exp().sum(), h, base

    def run(wrap):
        (x,) = leaves((3,))
        y, h, _ = wrap(f)(x)
        h.register_hook(torch.tanh)
        h = h.mul_(2) if fate == "written" else None
        del _
        return grad(grad(y, x, create_graph=True)[0].square().sum(), x)

    assert_use_matches_eager(run)


def second_derivative_past_a_dropped_result(wrap):
    (x,) = leaves((3,))
    y = wrap(torch.exp)(x)
    y.register_hook(torch.tanh)
    total = y.sum()
    del y
    return grad(grad(total, x, create_graph=True)[0].sum() + total, x)


@pytest.mark.skipif(torch.__version__ < "2.12", reason="torch has no weak reference to a node's output")
def test_a_second_derivative_passes_the_hook_on_a_last_result_that_is_gone():
    assert_use_matches_eager(second_derivative_past_a_dropped_result)


def test_a_second_derivative_that_cannot_reach_a_hook_says_so(monkeypatch):
    monkeypatch.delattr(torch._C._autograd, "_make_saved_tensor", raising=False)
    with pytest.raises(ft.errors.DifferentiationError, match="Keep that result"):
        second_derivative_past_a_dropped_result(ft.jit)


def test_a_hook_keeps_no_result_alive():
    y, h = ft.jit(lambda x: ((h := x * 2).sum(), h))(*leaves((3,)))
    h.register_hook(torch.neg), y.register_hook(torch.neg)
    memory, node = weakref.ref(h.untyped_storage()), weakref.ref(y.grad_fn)
    del h
    assert memory() is None
    del y
    assert node() is None


def test_independent_results_save_only_their_own_inputs():
    xs, saved = [x * 1 for x in leaves(*[(3,)] * 10)], []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        ys = ft.jit(lambda xs: [(x + 1).exp() for x in xs])(xs)
    assert len(saved) <= 2 * len(xs)
    assert_same(grad(grad(ys[3].sum(), xs[3], create_graph=True)[0].sum(), xs[3])[0], ys[3].detach())


def test_create_graph_through_a_linear_result_beside_a_checked_index():
    x, table = leaves((3,), (4,))
    y, _ = ft.jit(lambda x, i: (x + 1, table[i]))(x, torch.tensor([1, 2]))
    assert_same(grad(y.sum(), x, create_graph=True)[0], torch.ones_like(x))
