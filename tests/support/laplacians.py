"""The Laplacian as one takes it with autograd."""

import torch


def _gradient(y, x):
    if not y.requires_grad:
        return torch.zeros_like(x)
    return torch.autograd.grad(y, x, create_graph=True, materialize_grads=True)[0]


def eager_laplacian(f, x):
    """The value, the Jacobian and the Laplacian of a function of one tensor, which is called once."""
    x = x.clone().requires_grad_()
    y = f(x)
    rows = [_gradient(element, x).flatten() for element in y.flatten()]
    sums = [sum(_gradient(slope, x).flatten()[i] for i, slope in enumerate(row)) for row in rows]
    return y, torch.stack(rows).view(y.shape + x.shape), torch.stack(sums).view(y.shape)
