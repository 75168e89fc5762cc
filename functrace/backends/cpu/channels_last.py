"""A rewrite that keeps a convolutional network's images channels-last from end to end.

Convolutions become direct ones, which give that layout, and take in the padding around them. Kernels follow their
operands, and so do the poolings and concatenations here. Residuals stay as they lie, so a backward half follows too.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from functrace import primitives as p
from functrace.backends.cpu.convolution import has_routine, is_depthwise
from functrace.backends.cpu.direct_convolutions import DIRECT, OPERAND_ROLES, PLAIN, Margins
from functrace.compiler.layouts import ExpectedLayouts
from functrace.compiler.padding import absorbed_paddings, is_same_number, padding_of
from functrace.ir import (
    CPU,
    Atom,
    Equation,
    Literal,
    Primitive,
    Program,
    build_program,
    current_builder,
    inline,
    replay,
)
from functrace.ir.sizes import value_of
from functrace.ir.strides import Strides

_ROLES = {primitive: role for role, primitive in PLAIN.items()}
_POOLINGS = (p.max_pool, p.resample, p.resample_back)
_MANY_CHANNELS = 16
# torch gives oneDNN no single image with fewer elements, unless it has groups or a large window.
_LEAST_FOR_ONEDNN = 20480


def _multiplies_padding(x: Atom, w: Atom, groups: int) -> bool:
    """Whether eager gives NaN where padding meets an infinity. torch's own kernels do, and oneDNN's do not."""
    if x.dtype != torch.float32 or not (
        torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    ):
        return True
    has_large_window = w.ndim > 3 and min(w.shape[-2:]) > 3
    return groups == 1 and not has_large_window and x.shape[0] == 1 and x.type.numel <= _LEAST_FOR_ONEDNN


def _has_channels_last_kernel(kernel: p.PlaneKernel, ndim: int) -> bool:
    return ndim == 4 or (ndim == 5 and ("pool" not in kernel.name or "with_indices" in kernel.name))


def _pools_many_channels(equation: Equation) -> bool:
    """torch pools with vectors only across channels, which repays reordering them."""
    is_pooling = equation.primitive in _POOLINGS and "pool" in equation.params["kernel"].name
    return is_pooling and value_of(equation.operands[0].shape[1]) >= _MANY_CHANNELS


class _Rewriter:
    def __init__(self, program: Program, strides: Sequence[Strides]) -> None:
        self._program, self._strides = program, strides
        self._layouts = ExpectedLayouts()
        self._producers: dict[Atom, Equation] = {}
        self._uses = program.uses()
        # So little arithmetic does not repay reordering the images, and reordering them back.
        self._is_only_depthwise = all(
            e.primitive is p.convolution and is_depthwise(e.operands[1].shape, e.params["sliding"].groups)
            for e in program.equations
            if e.primitive.flops
        )
        self._absorbed = absorbed_paddings(program.equations, program.producers())

    def body(self, *inputs: Atom) -> list[Atom]:
        self._layouts.note(inputs, self._strides)
        return inline(self._program, inputs, self._visit)

    def _visit(self, equation: Equation, operands: list[Atom]) -> Sequence[Atom]:
        emitted = current_builder().equations
        start = len(emitted)
        results = self._rewritten(equation, operands) or replay(equation, operands)
        for new in emitted[start:]:
            self._layouts.follow(new)
            self._producers.update(dict.fromkeys(new.outputs, new))
        return results

    def _rewritten(self, equation: Equation, operands: list[Atom]) -> Sequence[Atom] | None:
        primitive, params = equation.primitive, equation.params
        atoms = (*operands, *equation.outputs)
        if not operands or operands[0].ndim < 3 or any(x.device != CPU or 0 in x.shape for x in atoms):
            return None
        if not operands[0].dtype.is_floating_point:  # torch resamples bytes differently in each layout
            return None
        if primitive in _ROLES and (result := self._direct(equation, operands)):
            return [result]
        if primitive is p.slice_p and self._uses[equation.operands[0]] == 1:
            return self._cropped(operands[0], **params)
        if primitive is p.add and self._uses[equation.operands[0]] == 1:
            return self._with_bias(*operands)
        if not (self._has_channels_last(operands) or _pools_many_channels(equation)):
            return None
        if primitive in _ROLES and operands[0].ndim == 4:
            return primitive.bind(
                operands, params | {"sliding": params["sliding"]._replace(channels_last=True)}
            )
        if primitive is p.unpool and operands[0].ndim == len(params["size"]) + 2:
            return primitive.bind(operands, params | {"channels_last": True})
        if primitive in _POOLINGS and _has_channels_last_kernel(params["kernel"], operands[0].ndim):
            return primitive.bind(
                operands, params | {"kernel": params["kernel"]._replace(channels_last=True)}
            )
        if primitive.copies and equation.outputs[0] not in self._absorbed:
            return [_with_channels_moved(primitive, operands, params)]
        return None

    def _has_channels_last(self, images: Sequence[Atom]) -> bool:
        return any(x.ndim == images[0].ndim and self._layouts.fastest_dim(x) == 1 for x in images)

    def _direct(self, equation: Equation, operands: list[Atom]) -> Atom | None:
        role, sliding = _ROLES[equation.primitive], equation.params["sliding"]
        tensors = dict(zip("xwy".replace(role, "") + role, (*operands, *equation.outputs), strict=True))
        if not has_routine(role, tensors["w"].type, sliding):
            return None
        if role == "y" and self._is_only_depthwise and not self._has_channels_last(operands[:1]):
            return None
        a, b = (tensors[own] for own in OPERAND_ROLES[role])
        margins: Margins = ((0, 0),) * len(sliding.stride)
        fill: Atom | None = None
        if role != "x" and any(sliding.padding):
            fill = (
                Literal(0, a.type.with_shape(()))
                if _multiplies_padding(a, tensors["w"], sliding.groups)
                else None
            )
        elif role != "x":
            a, margins, fill = self._unpadded(a)
        number = fill or Literal(0, a.type.with_shape(()))
        return DIRECT[role](a, b, number, **equation.params, margins=margins, fills=fill is not None)

    def _unpadded(self, x: Atom) -> tuple[Atom, Margins, Atom | None]:
        """The image inside any padding of the positions with one number, the padding's extent, and that number."""
        margins, fill = [(0, 0)] * (x.ndim - 2), None
        while padding := padding_of(x, self._producers):
            if padding.axis < 2 or (fill is not None and not is_same_number(fill, padding.fill)):
                break
            before, after = margins[padding.axis - 2]
            margins[padding.axis - 2] = before + padding.before, after + padding.after
            x, fill = padding.inner, padding.fill
        return x, tuple(margins), fill

    def _with_bias(self, x: Atom, term: Atom) -> list[Atom] | None:
        made, broadcast = self._producers.get(x), self._producers.get(term)
        if made is None or made.primitive not in (DIRECT["y"], DIRECT["x"]) or len(made.operands) > 3:
            return None
        if broadcast is None or broadcast.primitive is not p.broadcast_p or broadcast.params["dims"] != (1,):
            return None
        return [made.primitive(*made.operands, broadcast.operands[0], **made.params)]

    def _cropped(self, x: Atom, axis: int, start: int, size: int, step: int) -> list[Atom] | None:
        """A slice of an input's gradient, as the gradient of padding is, is all that need be computed."""
        made = self._producers.get(x)
        if made is None or made.primitive is not DIRECT["x"] or axis < 2 or step != 1:
            return None
        sizes, margins = list(made.params["size"]), list(made.params["margins"])
        before, after = margins[axis - 2]
        sizes[axis - 2], margins[axis - 2] = size, (before + start, after + x.shape[axis] - start - size)
        return [
            DIRECT["x"](*made.operands, **made.params | {"size": tuple(sizes), "margins": tuple(margins)})
        ]


def _with_channels_moved(primitive: Primitive, operands: Sequence[Atom], params: dict[str, Any]) -> Atom:
    """A copy of pieces gives a contiguous result, so it gets them with their channels as the last dimension."""
    axis = (0, operands[0].ndim - 1, *range(1, operands[0].ndim - 1))[params["axis"]]
    moved = primitive(*(p.move_axis(x, 1, -1) for x in operands), **params | {"axis": axis})
    return p.move_axis(moved, -1, 1)


def with_channels_last(program: Program, strides: Sequence[Strides]) -> Program:
    if {*_ROLES, *_POOLINGS, p.unpool}.isdisjoint(equation.primitive for equation in program.equations):
        return program
    return build_program(program.input_types, _Rewriter(program, strides).body, program.name)
