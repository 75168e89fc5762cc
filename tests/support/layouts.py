"""Comparing the strides and offsets of traced values with eager's."""

import optree
import torch

import functrace as ft
from tests.support.eager import fresh


def _layouts(results):
    tensors = [x for x in optree.tree_leaves(results) if isinstance(x, torch.Tensor) and x.numel()]
    return [
        ([stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1], x.storage_offset())
        for x in tensors
    ]


def assert_layouts_match_eager(f, *args):
    """The strides of dimensions of size 1, and of empty tensors, address nothing and may differ."""
    traced = []
    ft.eval_shape(lambda *args: traced.extend(_layouts(f(*args))), *fresh(args))
    assert traced == _layouts(f(*fresh(args)))
