"""Everyday code, written afresh from public reports on other tracers: autograd, inside a function and around it."""

import time

import torch
from torch import nn

from tests.everyday.toolkit import f64, like_eager, mlp, train


# https://github.com/pytorch/pytorch/issues/115750
@like_eager(may_refuse=True)
def test_backward_hook_added_after_tracing(t):
    """A full backward hook added to a submodule after the first call scales the gradient."""
    net, x = mlp(), torch.randn(2, 3, requires_grad=True)
    fast = t.jit(net)
    fast(x)
    net[2].register_full_backward_hook(lambda m, gi, go: (gi[0] * 3,))
    return torch.autograd.grad(fast(x).sum(), x)


# https://github.com/pytorch/pytorch/issues/114693
@like_eager()
def test_undecorated_backward_runs_without_autocast(t):
    """A Function's backward with no custom_bwd runs in float32 when `.backward()` is outside autocast."""

    class Rescale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, m):
            ctx.save_for_backward(m)
            return x.clone()

        @staticmethod
        def backward(ctx, g):
            return g @ ctx.saved_tensors[0], None

    x, m = torch.ones(1, 2, requires_grad=True), torch.tensor([[70000.0, 0.0], [0.0, 1.0001]])
    with torch.autocast("cpu", torch.half):
        y = t.jit(lambda x: Rescale.apply(x, m))(x)
    return torch.autograd.grad(y.sum(), x)


# https://github.com/pytorch/pytorch/issues/114693
@like_eager()
def test_undecorated_backward_under_grad(t):
    """With autocast inside the loss and grad outside it, a Function's backward runs in float32."""

    class Rescale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, g):
            return g @ torch.tensor([[70000.0]])

    def loss(x):
        with torch.autocast("cpu", torch.half):
            return Rescale.apply(x).sum()

    return t.jit(t.grad(loss))(torch.ones(1, 1))


# https://github.com/pytorch/pytorch/issues/159299
@like_eager()
def test_backward_asserts_target_needs_no_gradient(t):
    """A loss Function that refuses gradients for its target works with a computed constant target."""

    class Loss(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, target):
            ctx.save_for_backward(x - target)
            return (x - target).square().sum()

        @staticmethod
        def backward(ctx, g):
            if ctx.needs_input_grad[1]:
                raise RuntimeError("no gradient for the target")
            return 2 * g * ctx.saved_tensors[0], None

    return t.jit(t.grad(lambda x, y: Loss.apply(x, y.float())))(torch.randn(3), torch.arange(3))


# https://github.com/pytorch/pytorch/issues/106391
@like_eager()
def test_unmaterialized_gradients_are_none(t):
    """With set_materialize_grads(False), backward skips an unused output whose slope is infinite."""

    class Both(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.set_materialize_grads(False)
            ctx.save_for_backward(x)
            return x * 2, x.sqrt()

        @staticmethod
        def backward(ctx, a, b):
            total = 2 * a
            return total if b is None else total + b / (2 * ctx.saved_tensors[0].sqrt())

    return t.jit(t.grad(lambda x: Both.apply(x)[0].sum()))(torch.tensor([0.0, 4.0]))


# https://github.com/pytorch/pytorch/issues/51978
@like_eager(may_refuse=True)
def test_graph_built_in_forward_used_in_backward(t):
    """A Function that keeps an inner graph in ctx and differentiates it in backward gives eager's gradient."""

    class Inner(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            with torch.enable_grad():
                ctx.x = x.detach().requires_grad_()
                ctx.y = ctx.x.sin()
            return ctx.y.detach()

        @staticmethod
        def backward(ctx, g):
            return torch.autograd.grad(ctx.y, ctx.x, g)

    return t.jit(t.grad(lambda x: Inner.apply(x).square().sum()))(torch.randn(3))


# https://github.com/pytorch/pytorch/issues/159299
@like_eager(may_refuse=True)
def test_backward_branches_on_the_gradient(t):
    """A backward that clips by `if g.norm() > 1` gives eager's gradient."""

    class Clip(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, g):
            return g / g.norm() if g.norm() > 1 else g

    return t.jit(t.grad(lambda x: Clip.apply(x).square().sum()))(torch.tensor([3.0, 4.0]))


# https://github.com/pytorch/pytorch/issues/51978
@like_eager()
def test_hand_written_checkpoint_function(t):
    """A hand-written checkpoint Function that takes a block's parameters as extra inputs trains as in eager."""

    class Again(torch.autograd.Function):
        @staticmethod
        def forward(ctx, block, x, *params):
            ctx.block, ctx.x, ctx.params = block, x, params
            return block(x)

        @staticmethod
        def backward(ctx, g):
            x = ctx.x.detach().requires_grad_()
            with torch.enable_grad():
                y = ctx.block(x)
            return None, *torch.autograd.grad(y, (x, *ctx.params), g, allow_unused=True)

    net, x = mlp(), torch.randn(2, 3)
    fast = t.jit(lambda x: Again.apply(net, x, *net.parameters()))
    return train(net, lambda _: fast(x).square().sum())


# https://github.com/pytorch/pytorch/issues/144344
@like_eager()
def test_custom_op_backward_replaced(t):
    """A custom operator's backward reads the current value of a setting, or one registered anew."""
    scale = {"k": 1.0}
    op = torch.library.custom_op(
        f"reports::twice_{t.mode}_{time.monotonic_ns()}",
        lambda x: x * 2,
        mutates_args=(),
        schema="(Tensor x) -> Tensor",
    )
    op.register_fake(torch.empty_like)
    op.register_autograd(lambda ctx, g: g * scale["k"])
    fast, x, out = t.jit(lambda x: op(x)), torch.ones(1, requires_grad=True), []
    out += torch.autograd.grad(fast(x).sum(), x)
    op.register_autograd(lambda ctx, g: g * 5)
    out += torch.autograd.grad(fast(x).sum(), x)
    return out


# https://github.com/pytorch/pytorch/issues/132929
@like_eager()
def test_gradient_of_one_result_in_another(t):
    """The gradient of a loss on the decoder's output in the returned latent is eager's."""

    class Auto(nn.Module):
        def __init__(self):
            super().__init__()
            self.down, self.up = nn.Linear(3, 2), nn.Linear(2, 3)

        def forward(self, x):
            z = self.down(x)
            return self.up(z), z

    y, z = t.jit(Auto())(torch.randn(2, 3))
    return torch.autograd.grad(y.square().sum() + z.sum(), z)


# https://github.com/pytorch/pytorch/issues/132929
@like_eager()
def test_retain_grad_on_a_returned_feature(t):
    """Grad-CAM: `retain_grad` on a returned feature map gives the gradient that flows through it."""
    w = torch.tensor([2.0, 3.0], requires_grad=True)

    def f(x):
        features = x * w
        return features.square().sum(), features

    score, features = t.jit(f)(torch.ones(2))
    features.retain_grad()
    score.backward()
    return features.grad


# https://github.com/pytorch/pytorch/issues/131794
@like_eager()
def test_two_heads_backward_one_after_the_other(t):
    """Two independent results of one call can each be backpropagated, without retain_graph."""
    a, b = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    first, second = t.jit(lambda a, b: (a.exp().sum(), b.sin().sum()))(a, b)
    first.backward()
    second.backward()
    return a.grad, b.grad


# https://github.com/pytorch/pytorch/issues/114338
@like_eager()
def test_enable_grad_inside_under_no_grad(t):
    """A result made under enable_grad inside the function has history, though the caller is under no_grad."""

    def f(x):
        with torch.enable_grad():
            y = x * 3
        return y, x * 3

    x = torch.ones(2, requires_grad=True)
    with torch.no_grad():
        y, z = t.jit(f)(x)
    return y.requires_grad, z.requires_grad


# https://github.com/pytorch/pytorch/issues/132929
@like_eager()
def test_grad_cam_from_a_hooked_feature(t):
    """Grad-CAM: the gradient of a score in a feature that a forward hook collected is eager's."""
    net, seen = mlp(), {}
    net[1].register_forward_hook(lambda m, i, o: seen.update(hidden=o))
    score = t.jit(net)(torch.randn(2, 3))[:, 0].sum()
    return torch.autograd.grad(score, seen["hidden"])


# https://github.com/pytorch/pytorch/issues/132929
@like_eager()
def test_gradient_penalty_on_returned_embeddings(t):
    """A penalty on d(loss)/d(returned embedding), with materialize_grads, is not zero."""
    w = torch.tensor([2.0, 3.0], requires_grad=True)

    def f(x):
        e = x * w
        return e.square().sum(), e

    loss, e = t.jit(f)(torch.ones(2))
    return torch.autograd.grad(loss, e, materialize_grads=True)


# https://github.com/pytorch/pytorch/issues/105912
@like_eager(may_refuse=True)
def test_bincount_per_example(t):
    """vmap of bincount with a minlength that covers every value equals the loop."""
    return t.jit(t.vmap(lambda k: k.bincount(minlength=5)))(torch.randint(5, (3, 8)))


# https://github.com/pytorch/pytorch/issues/37154
@like_eager(may_refuse=True)
def test_cdist_in_forward_mode(t):
    """jacfwd of cdist equals eager's Jacobian."""
    x, y = torch.randn(3, 2, dtype=f64), torch.randn(2, 2, dtype=f64)
    return t.jit(t.jacfwd(lambda x: torch.cdist(x, y)))(x)
