"""Stand-ins for cuBLAS's and cuDNN's products and for CUDA's embedding gradient, where the CPU's differ."""

import torch

from tests.cuda.emulator.operators import aten, implements, on_host


def _in_dtype(op, out_dtype, *tensors, **factors):
    dtype = tensors[-1].dtype
    if out_dtype != dtype and (out_dtype != torch.float32 or dtype.itemsize != 2):
        raise RuntimeError("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
    if tensors[-2].dtype != dtype or tensors[0].dtype not in (dtype, out_dtype):
        raise RuntimeError("self dtype must match either out_dtype or mat1 dtype")
    return op(*(x.to(out_dtype) for x in tensors), **factors)


for _op in (aten.mm, aten.bmm, aten.addmm, aten.baddbmm):

    @implements(f"{_op.__name__}.dtype")
    def _product(*args, op=_op, **factors):
        return _in_dtype(op, args[-1], *args[:-1], **factors)


@implements("convolution")
def _convolution(x, *args):
    y = on_host(aten.convolution, x, *args)
    return y.contiguous() if x.dtype == torch.float64 else y


@implements("embedding_dense_backward")
def _embedding_backward(rows, index, size, padding, by_frequency):
    """It sums in float32: all the rows if there are many, and otherwise 32 at a time."""
    rows, index = rows.reshape(index.numel(), rows.shape[-1]), index.reshape(-1)
    wide = rows.to(torch.promote_types(rows.dtype, torch.float32))
    in_chunks = 0 < len(rows) <= 3072 and not by_frequency and wide.dtype != rows.dtype
    table = rows.new_zeros(size, rows.shape[1])
    for chunk in zip(*(x.split(32) if in_chunks else [x] for x in (wide, index)), strict=True):
        table += on_host(aten.embedding_dense_backward, *chunk, size, padding, by_frequency).to(rows.dtype)
    return table
