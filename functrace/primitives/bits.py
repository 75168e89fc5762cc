"""Reading a tensor's bytes as another dtype."""

from __future__ import annotations

import torch

from functrace.ir import Primitive, TensorType
from functrace.ir.types import require
from functrace.primitives.rules import leading_batch


def _infer_bitcast(x: TensorType, dtype: torch.dtype) -> TensorType:
    if x.dtype.itemsize == dtype.itemsize:
        return x.with_dtype(dtype)
    require(
        x.shape and x.shape[-1] * x.dtype.itemsize % dtype.itemsize == 0, "cannot view {} as {}", x, dtype
    )
    return TensorType((*x.shape[:-1], x.shape[-1] * x.dtype.itemsize // dtype.itemsize), dtype, x.device)


def _run_bitcast(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    result = x.new_empty(_infer_bitcast(TensorType.of(x), dtype).shape, dtype=dtype)
    if x.numel():
        result.view(x.dtype).copy_(x)
    return result


# The last dimension grows or shrinks by the ratio of the two dtypes' sizes. The derivative is zero.
bitcast = Primitive(
    "bitcast", _infer_bitcast, _run_bitcast, lambda *_, **__: None, batch=leading_batch("bitcast")
)
