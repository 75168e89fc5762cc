"""The work that a function gives to torch's kernels on a GPU."""

from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import functrace as ft


class Call(NamedTuple):
    name: str
    tensors: list


class Recorder(TorchDispatchMode):
    """Views, allocations and work on the host are left out."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name, tensors = op.overloadpacket.__name__, [x for x in args if isinstance(x, torch.Tensor)]
        if (
            any(x.is_cuda for x in tensors)
            and not op.is_view
            and "empty" not in name
            and name != "_unsafe_view"
        ):
            self.calls.append(Call(name, tensors))
        return op(*args, **kwargs or {})


def calls_of(f, *args):
    """Those of `jit(f)`, once it has been traced."""
    jitted = ft.jit(f)
    jitted(*args)
    with Recorder() as recorder:
        jitted(*args)
    return recorder.calls
