"""Running one use of a transformed function against the same use of the plain one."""

import torch

import functrace as ft
from tests.support.eager import assert_same

WRAPPERS = {"jit": ft.jit, "remat": ft.remat, "jit_of_remat": lambda f: ft.jit(ft.remat(f))}


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def assert_use_matches_eager(use, wrap=ft.jit):
    """`use(wrap)` gives what it gives when `wrap` leaves the function as it is."""
    torch.manual_seed(0)
    expected = use(lambda f: f)
    torch.manual_seed(0)
    assert_same(use(wrap), expected)
