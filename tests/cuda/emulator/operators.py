"""Stand-ins for the kernels that only CUDA has, or that take more there than on the CPU."""

import contextlib
import ctypes
import warnings

import torch

aten = torch.ops.aten
_KERNELS = {}
_waits = []


def implements(*names, key="CUDA", waits=False):
    """The function gets the operator's arguments, on the device. `on_host` gives it the CPU's kernel.

    Its own copies to the host count as waits only if CUDA's kernel `waits`.
    """

    def register(kernel):
        def unnoticed(*args, **kwargs):
            before = bytes(_waits[0])
            try:
                return kernel(*args, **kwargs)
            finally:  # `jit` would take an assignment for a change to the traced function's state
                ctypes.memmove(ctypes.byref(_waits[0]), before, len(before))

        _KERNELS.update({(name, key): kernel if waits else unnoticed for name in names})
        return kernel

    return register


def on_host(op, *args):
    """`op`, for one that has a single result and writes to nothing."""
    device = args[0].device
    return op(*(x.cpu() if isinstance(x, torch.Tensor) else x for x in args)).to(device)


for _op in (aten._softmax, aten._log_softmax):

    @implements(_op.__name__)
    def _softmax(x, dim, half_to_float, op=_op):
        """The CPU's kernel rounds a row's total to a half type, and CUDA's does not."""
        result = on_host(op, x.float() if x.dtype in (torch.float16, torch.bfloat16) else x, dim, False)
        return result if half_to_float else result.to(x.dtype)


for _op in (aten._softmax_backward_data, aten._log_softmax_backward_data):

    @implements(_op.__name__)
    def _softmax_backward(cotangent, result, dim, dtype, op=_op):
        return on_host(op, cotangent, result, dim, result.dtype).to(dtype)


for _op in (aten.pixel_shuffle, aten.pixel_unshuffle):

    @implements(_op.__name__)
    def _shuffle(x, factor, op=_op):
        """Only the CPU's kernel keeps channels last."""
        return on_host(op, x, factor).contiguous()


@implements("histc", waits=True)
def _histc(x, *args):
    """CUDA's kernel reads the least and the greatest value, and so waits."""
    return on_host(aten.histc, x, *args)


@contextlib.contextmanager
def installed(count):
    """`count` is the C number of waits so far."""
    _waits[:] = [count]
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # that kernels are overridden
        for (name, key), kernel in _KERNELS.items():
            library.impl(name, kernel, key)
    try:
        yield
    finally:
        library._destroy()
