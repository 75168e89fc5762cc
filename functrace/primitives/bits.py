"""Reading a tensor's bytes as another dtype."""

from __future__ import annotations

import torch

from functrace.ir import Primitive, TensorType
from functrace.ir.types import require
from functrace.primitives.rules import elementwise, leading_batch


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

SAME_WIDTH = {torch.float32: torch.int32, torch.float64: torch.int64}
SAME_WIDTH |= {whole: real for real, whole in SAME_WIDTH.items()}
# Between a float and the integer with its bits. Unlike `bitcast`, it runs in kernels.
reinterpret = elementwise(
    "reinterpret",
    lambda x: x.clone().view(SAME_WIDTH[x.dtype]),
    SAME_WIDTH.keys(),
    lambda dtype: "bits({0})" if dtype.is_floating_point else "from_bits<F>({0})",
    result=SAME_WIDTH.__getitem__,
)
