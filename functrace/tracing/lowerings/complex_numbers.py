"""Building complex numbers, and the views that take them apart."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from functrace import primitives as p
from functrace import torch_internals
from functrace.ir import Atom
from functrace.ir.promotion import COMPLEX_OF, Kind
from functrace.ir.torch_version import TORCH_VERSION
from functrace.ir.types import COMPLEX, require
from functrace.tracing.aliasing.steps import Reinterpret, Step
from functrace.tracing.lowerings.copies import strides_like
from functrace.tracing.lowerings.elementwise import ANALYTIC, elementwise_op
from functrace.tracing.lowerings.operands import align, promote, widened
from functrace.tracing.lowerings.registry import lowers
from functrace.tracing.trace import Trace
from functrace.tracing.tracer import Alias, Layout, Tracer


class _Part(NamedTuple):
    """The step from a complex tensor to its real or imaginary part."""

    imaginary: bool

    def apply(self, parent: Atom) -> Atom:
        return p.imag(parent) if self.imaginary else p.real(parent)

    def update(self, parent: Atom, new: Atom) -> Atom:
        return p.make_complex(p.real(parent), new) if self.imaginary else p.make_complex(new, p.imag(parent))

    def of_tensor(self, parent: Tensor) -> Tensor:
        return parent.imag if self.imaginary else parent.real


def _to_pairs(z: Atom) -> Atom:
    return p.concat([p.reshape(part(z), (*z.shape, 1)) for part in (p.real, p.imag)], z.ndim)


def _from_pairs(x: Atom) -> Atom:
    return p.make_complex(*(p.reshape(part, x.shape[:-1]) for part in p.split(x, x.ndim - 1, (1, 1))))


_CONJUGATE = Reinterpret(p.conj, p.conj, torch.conj)
_NEGATE = Reinterpret(p.neg, p.neg, torch_internals.negated_view)


def _is_lazily(alias: Alias, step: Step) -> bool:
    """Whether eager would have set the tensor's conjugate or negative bit. Tracers carry neither."""
    if step is _CONJUGATE and alias.value.dtype not in COMPLEX:
        return False
    source = alias.storage.source
    if isinstance(source, Tracer):
        inherited = _is_lazily(source._alias, step)
    else:
        inherited = source is not None and (source.is_conj() if step is _CONJUGATE else source.is_neg())
    return inherited != bool(alias.steps.count(step) % 2)


def _lazy_view(name: str, resolver: str, step: Step) -> None:
    @lowers(name, takes_tensors=True)
    def view(trace: Trace, x: Tensor) -> Tensor:
        return trace.view(x, trace.alias(x).layout, step)

    @lowers(resolver, takes_tensors=True)
    def resolve(trace: Trace, x: Tensor) -> Tensor:
        alias = trace.alias(x)
        if not _is_lazily(alias, step):
            return x
        return trace.wrap(p.copy(alias.current()), strides_like(alias.layout), x.requires_grad)


_lazy_view("_conj", "resolve_conj", _CONJUGATE)
_lazy_view("_neg_view", "resolve_neg", _NEGATE)


def _layout_of_parts(layout: Layout, imaginary: bool = False) -> Layout:
    return Layout(layout.shape, tuple(2 * stride for stride in layout.strides), 2 * layout.offset + imaginary)


@lowers("real", takes_tensors=True)
def _real(trace: Trace, z: Tensor) -> Tensor:
    return trace.view(z, _layout_of_parts(trace.alias(z).layout), _Part(False)) if z.dtype in COMPLEX else z


@lowers("imag", takes_tensors=True)
def _imag(trace: Trace, z: Tensor) -> Tensor:
    alias = trace.alias(z)
    steps: list[Step] = [_CONJUGATE, _Part(True), _NEGATE] if _is_lazily(alias, _CONJUGATE) else [_Part(True)]
    return trace.view(z, _layout_of_parts(alias.layout, imaginary=True), *steps)


@lowers("view_as_real", takes_tensors=True)
def _view_as_real(trace: Trace, z: Tensor) -> Tensor:
    alias = trace.alias(z)
    require(not _is_lazily(alias, _CONJUGATE), "view_as_real doesn't work on unresolved conjugated tensors.")
    shape, strides, offset = _layout_of_parts(alias.layout)
    return trace.view(
        z, Layout((*shape, 2), (*strides, 1), offset), Reinterpret(_to_pairs, _from_pairs, torch.view_as_real)
    )


@lowers("view_as_complex", takes_tensors=True)
def _view_as_complex(trace: Trace, x: Tensor) -> Tensor:
    shape, strides, offset = trace.alias(x).layout
    require(shape[-1:] == (2,) and strides[-1] == 1, "the last dimension must hold adjacent pairs")
    steps = [stride for size, stride in zip(shape[:-1], strides, strict=False) if size != 1]
    require(not any(step % 2 for step in (offset, *steps)), "strides and offset must be divisible by 2")
    layout = Layout(shape[:-1], tuple(stride // 2 for stride in strides[:-1]), offset // 2)
    return trace.view(x, layout, Reinterpret(_from_pairs, _to_pairs, torch.view_as_complex))


@lowers("conj_physical", takes_tensors=True)
def _conj_physical(trace: Trace, z: Tensor) -> Tensor:
    if z.dtype not in COMPLEX:
        return z
    return trace.wrap(p.conj(trace.read(z)), strides_like(trace.alias(z).layout), z.requires_grad)


@elementwise_op("complex", casts_result=False)
def _complex(real: Atom, imag: Atom) -> Atom:
    return p.make_complex(*align(real, imag))


@elementwise_op("polar", casts_result=False)
def _polar(length: Atom, angle: Atom) -> Atom:
    dtype = length.dtype
    accepts = (torch.float32, torch.float64, *[torch.float16] * (TORCH_VERSION >= (2, 14)))
    require(dtype in accepts and angle.dtype == dtype, "polar is not implemented for {}", dtype)
    length, angle = align(widened(length), widened(angle))
    return p.convert(p.make_complex(length * p.cos(angle), length * p.sin(angle)), COMPLEX_OF[dtype])


@elementwise_op("angle")
def _angle(z: Atom) -> Atom:
    (z,), dtype = promote(Kind.INT_TO_FLOAT, z, accepts=ANALYTIC)
    if dtype in COMPLEX:
        return p.atan2(p.imag(z), p.real(z))
    return p.convert(p.where(z < 0, math.pi, p.where(p.isnan(z), p.stop_gradient(z), 0)), dtype)
