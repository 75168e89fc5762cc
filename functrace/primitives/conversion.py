"""Changes of dtype and device, and the parts of complex numbers.

Transposes here do not conjugate: they hold under the pairing Re(sum(cotangent * tangent)).
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from functrace import primitives as p
from functrace.ir import Atom, Fusion, Literal, Number, Primitive, TensorType, zeros
from functrace.ir.evaluate import scalar_tensor
from functrace.ir.promotion import COMPLEX_OF, REAL_PART
from functrace.ir.sizes import Size
from functrace.ir.types import COMPLEX, INEXACT, require
from functrace.primitives import parts
from functrace.primitives.rules import Elementwise, Tangent, elementwise, leading_batch, linear_jvp


def _infer_convert(x: TensorType, dtype: torch.dtype) -> TensorType:
    require(x.dtype not in COMPLEX or dtype in COMPLEX, "convert would drop the imaginary part of {}", x)
    return x.with_dtype(dtype)


def _jvp_convert(tangents: Sequence[Atom], _: Sequence[Atom], __: Atom, dtype: torch.dtype) -> Tangent:
    return convert(tangents[0], dtype)


convert_p = Elementwise(
    "convert",
    _infer_convert,
    lambda x, dtype: x.to(dtype, copy=True),
    _jvp_convert,
    transpose=lambda ct, operands, dtype: [convert(ct, operands[0].dtype)],
    batch=leading_batch("convert"),
    parts=parts.convert,
    fusion=Fusion.CONVERT,
    elementwise=True,
)


def convert(x: Atom, dtype: torch.dtype) -> Atom:
    if x.dtype in COMPLEX and dtype not in COMPLEX:
        nonzero = dtype == torch.bool
        return convert(real(x), dtype) | convert(imag(x), dtype) if nonzero else convert(real(x), dtype)
    return x if x.dtype == dtype else convert_p(x, dtype=dtype)


to_device_p = Primitive(
    "to_device",
    lambda x, device: TensorType(x.shape, x.dtype, device),
    lambda x, device: x.to(device, copy=True),
    linear_jvp("to_device"),
    transpose=lambda ct, operands, device: [to_device(ct, operands[0].device)],
    batch=leading_batch("to_device"),
)


def to_device(x: Atom, device: torch.device) -> Atom:
    return x if x.device == device else to_device_p(x, device=device)


real: Primitive = elementwise(
    "real",
    lambda z: z.real.clone(),
    COMPLEX,
    None,
    lambda dz, z, y: real(dz),
    result=REAL_PART.__getitem__,
    transpose=lambda ct, _: [make_complex(ct, zeros(ct.type))],
    parts=lambda z: z.real,
)
imag: Primitive = elementwise(
    "imag",
    lambda z: z.imag.clone(),
    COMPLEX,
    None,
    lambda dz, z, y: imag(dz),
    result=REAL_PART.__getitem__,
    transpose=lambda ct, _: [make_complex(zeros(ct.type), -ct)],
    parts=lambda z: z.imag,
)
make_complex: Primitive = elementwise(
    "complex",
    torch.complex,
    INEXACT & set(REAL_PART.values()),
    None,
    lambda dx, x, y, z: make_complex(dx, 0),
    lambda dy, x, y, z: make_complex(0, dy),
    result=COMPLEX_OF.__getitem__,
    transpose=lambda ct, _: [real(ct), -imag(ct)],
    parts=parts.Parts,
)
conj_p = elementwise(
    "conj",
    torch.conj_physical,
    COMPLEX,
    None,
    lambda dz, z, y: conj(dz),
    transpose=lambda ct, _: [conj(ct)],
    parts=lambda z: parts.Parts(z.real, -z.imag),
)


def conj(x: Atom) -> Atom:
    return conj_p(x) if x.dtype in COMPLEX else x


size_p = Primitive(
    "size",
    lambda value, dtype: TensorType((), dtype),
    lambda value, dtype: scalar_tensor(value, dtype),
)


def size_value(value: int, dtype: torch.dtype) -> Atom:
    """An int that may be symbolic, as a 0-dim tensor on the CPU."""
    return size_p(value=value, dtype=dtype) if type(value) is Size else Literal(value, TensorType((), dtype))


def constant_like(value: Number, like: TensorType) -> Atom:
    """A literal, or for a symbolic size its value over the whole of `like`."""
    if type(value) is not Size:
        return Literal(value, like)
    return p.broadcast_to(size_value(value, like.dtype), like.shape, like.device)
