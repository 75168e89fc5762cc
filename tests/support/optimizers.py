"""Optimizer steps as users write them."""

import torch


def adamw(params, grads, means, squares, count, rate):
    count += 1
    for p, g, m, v in zip(params, grads, means, squares, strict=True):
        p.mul_(1 - rate * 0.01)
        m.lerp_(g, 0.1)
        v.mul_(0.999).addcmul_(g, g, value=0.001)
        p.sub_(rate * (m / (1 - 0.9**count)) / ((v / (1 - 0.999**count)).sqrt() + 1e-8))


def foreach_adamw(params, grads, means, squares, count, rate):
    count += 1
    torch._foreach_mul_(params, 1 - rate * 0.01)
    torch._foreach_lerp_(means, grads, 0.1)
    torch._foreach_mul_(squares, 0.999)
    torch._foreach_addcmul_(squares, grads, grads, 0.001)
    roots = torch._foreach_sqrt(squares)
    torch._foreach_add_(roots, 1e-8)
    torch._foreach_addcdiv_(params, means, roots, -rate)


def clipped(grads):
    norm = torch.linalg.vector_norm(torch.stack([g.norm() for g in grads]))
    return [g * (1 / (norm + 1e-6)).clamp(max=1) for g in grads], norm


def clipped_adamw(params, grads, *state):
    grads, norm = clipped(grads)
    adamw(params, grads, *state)
    return norm


def lamb(params, grads, means, squares, count, rate):
    """Each update needs the norm of the whole of it."""
    for p, g, m, v in zip(params, grads, means, squares, strict=True):
        update = m.lerp_(g, 0.1) / (v.lerp_(g * g, 0.01).sqrt() + 1e-6)
        p.sub_(rate * p.norm() / update.norm() * update)


def functional_adam(params, means, squares, grads):
    means = [0.9 * m + 0.1 * g for m, g in zip(means, grads, strict=True)]
    squares = [0.99 * v + 0.01 * g * g for v, g in zip(squares, grads, strict=True)]
    return (
        [p - 0.1 * m / (v.sqrt() + 1e-3) for p, m, v in zip(params, means, squares, strict=True)],
        means,
        squares,
    )


def state_for(shapes, make=torch.rand):
    """The arguments of a step that writes in place."""
    return *([make(shape) for shape in shapes] for _ in range(4)), make(()), 0.1
