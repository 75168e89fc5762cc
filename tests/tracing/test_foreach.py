"""The operators on lists of tensors that torch.optim and gradient clipping use."""

import torch

from tests.support.eager import assert_matches_eager, assert_raises_like_eager


def tensors():
    return [torch.rand(3, 2) + 0.5, torch.rand(4, dtype=torch.float64) + 0.5, torch.rand(()) + 0.5]


def test_functional_forms(backend):
    def f(xs, ys):
        scalars = (
            torch._foreach_mul(xs, 0.5),
            torch._foreach_div(xs, [1.0, 2.0, 3.0]),
            torch._foreach_pow(0.9, xs),
        )
        lists = torch._foreach_add(xs, ys, alpha=2), torch._foreach_maximum(xs, ys), torch._foreach_sqrt(xs)
        return scalars, lists, torch._foreach_mul(xs, ys[-1].detach())

    assert_matches_eager(f, tensors(), tensors())


def test_an_adam_step_in_place(backend):
    def step(params, grads, means, squares, rate):
        torch._foreach_lerp_(means, grads, 0.1)
        torch._foreach_mul_(squares, 0.999)
        torch._foreach_addcmul_(squares, grads, grads, 0.001)
        scales = torch._foreach_sqrt(squares)
        torch._foreach_add_(scales, 1e-8)
        torch._foreach_addcdiv_(params, means, scales, [-rate] * len(params))

    assert_matches_eager(step, tensors(), tensors(), tensors(), tensors(), 0.01, grad=False)


def test_lists_must_have_one_length():
    assert_raises_like_eager(lambda xs: torch._foreach_add(xs, xs[1:]), tensors())
