"""Everyday code, written afresh from public reports on other tracers: writes in place, and kinds of tensors."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.everyday.toolkit import like_eager, train


# https://github.com/Lightning-AI/lightning-thunder/issues/1699
@like_eager()
def test_queue_updated_between_forward_and_backward(t):
    """MoCo: a queue that forward clones may be overwritten before backward."""
    net, queue, x = nn.Linear(3, 3), torch.randn(4, 3), torch.randn(2, 3)
    fast = t.jit(lambda x: net(x) @ queue.clone().T)

    def loss(i):
        logits = fast(x)
        queue[i] = x[0]
        return logits.logsumexp(1).mean()

    return train(net, loss)


# https://github.com/Lightning-AI/lightning-thunder/issues/1699
@like_eager()
def test_residual_added_in_place_to_the_input(t):
    """`x += block(x)` works where eager allows it, since the block saves nothing of x."""
    w = torch.randn(3, requires_grad=True)
    block = t.jit(lambda x: (x + w).tanh())
    x = torch.randn(3, requires_grad=True) * 1
    x += block(x)
    return torch.autograd.grad(x.square().sum(), w)


# https://github.com/Lightning-AI/lightning-thunder/issues/1699
@like_eager()
def test_two_results_share_memory(t):
    """A write to one result shows in another that is a view of it."""

    def f(x):
        flat = x * 2
        return flat, flat[:2]

    flat, head = t.jit(f)(torch.ones(4))
    head.zero_()
    return flat


# https://github.com/zalandoresearch/pytorch-vq-vae/issues/5
@like_eager()
def test_codebook_average_reassigned(t):
    """A quantizer that reassigns its buffers and wraps a new Parameter in forward matches eager."""

    class Codebook(nn.Module):
        def __init__(self):
            super().__init__()
            self.project, self.codes = nn.Linear(3, 2), nn.Embedding(4, 2)
            self.register_buffer("counts", torch.ones(4))

        def forward(self, x):
            z = self.project(x)
            hot = F.one_hot(torch.cdist(z, self.codes.weight).argmin(1), 4).float()
            self.counts = 0.9 * self.counts + 0.1 * hot.sum(0)
            self.codes.weight = nn.Parameter(
                0.9 * self.codes.weight + 0.1 * (hot.T @ z) / self.counts[:, None]
            )
            return F.mse_loss(z, (hot @ self.codes.weight).detach())

    net, x = Codebook(), torch.randn(6, 3)
    fast = t.jit(net)
    return train(net, lambda _: fast(x)), type(net.codes.weight).__name__, net.codes.weight.requires_grad


# https://github.com/Lightning-AI/lightning-thunder/issues/1699
@like_eager()
def test_transposed_result_edited_in_place(t):
    """A jitted function's transposed result can be scaled in place."""
    w = torch.ones(2, 3, requires_grad=True)
    y = t.jit(lambda w: (w * 2).t())(w)
    y *= 3
    return torch.autograd.grad(y.sum(), w)


# https://github.com/zalandoresearch/pytorch-vq-vae/issues/5
@like_eager()
def test_parameter_made_in_forward_is_trainable(t):
    """A Parameter made in forward on first use (data-dependent init) then gets gradients."""

    class Init(nn.Module):
        shift = None

        def forward(self, x):
            if "shift_" not in self._parameters:
                self.shift_ = nn.Parameter(x.mean(0).detach())
            return x - self.shift_

    net = Init()
    fast = t.jit(net)
    fast(torch.randn(4, 2))
    fast(torch.randn(4, 2)).square().sum().backward()
    return [(p.requires_grad, p.grad) for p in net.parameters()]


# https://github.com/pytorch/pytorch/issues/149975
@like_eager()
def test_plain_subclass_keeps_its_type(t):
    """A bare Tensor subclass passed in is seen as such, and its type reaches the result."""

    class Image(torch.Tensor):
        pass

    def f(x):
        return x * 2 if isinstance(x, Image) else x

    y = t.jit(f)(torch.ones(2).as_subclass(Image))
    return y.as_subclass(torch.Tensor), type(y).__name__


# https://github.com/pytorch/pytorch/issues/149975
@like_eager()
def test_as_subclass_inside(t):
    """`as_subclass` inside the function keeps values and gradients."""

    class Image(torch.Tensor):
        pass

    return t.jit(t.grad(lambda x: (x.as_subclass(Image) * 2).as_subclass(torch.Tensor).square().sum()))(
        torch.ones(2)
    )


# https://github.com/pytorch/pytorch/issues/160886
@like_eager()
def test_parameter_subclass_with_an_attribute(t):
    """A Parameter subclass's own attribute is used in forward, and read anew after it changes."""

    class Scaled(nn.Parameter):
        pass

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.w = Scaled(torch.ones(2))
            self.w.gain = 2.0

        def forward(self, x):
            return x * self.w * self.w.gain

    net = Net()
    fast = t.jit(net)
    first = fast(torch.ones(2))
    net.w.gain = 5.0
    return first, fast(torch.ones(2))


# https://github.com/pytorch/pytorch/issues/160886
@like_eager()
def test_attribute_on_a_plain_parameter_changes(t):
    """A mask kept as an attribute of a plain Parameter is read anew after it is replaced."""
    w = nn.Parameter(torch.ones(2))
    w.mask = torch.tensor([1.0, 1.0])
    fast = t.jit(lambda x: x * w * w.mask)
    first = fast(torch.ones(2))
    w.mask = torch.tensor([1.0, 0.0])
    return first, fast(torch.ones(2))


# https://github.com/pytorch/pytorch/issues/160886
@like_eager()
def test_attribute_set_on_a_result(t):
    """An attribute that the function sets on its result is there afterwards."""

    def f(x):
        y = x * 2
        y.scale = 2
        return y

    return getattr(t.jit(f)(torch.ones(2)), "scale", None)


# https://github.com/pytorch/pytorch/issues/160886
@like_eager()
def test_dict_keyed_by_parameter(t):
    """Optimizer-style state in a dict keyed by the tensors passed in is found."""
    w = torch.ones(2)
    rates = {w: 0.5}
    return t.jit(lambda p: p * rates.get(p, 1.0))(w)
