"""Convolution in one to three dimensions.

The sum of y * convolution(x, w) is linear in each of x, w and y. The three primitives are its gradients:
each gives one of the tensors from the other two, so their derivatives and transposes are each other.

    x  [examples, groups * inputs, *positions]
    w  [groups * outputs, inputs, *taps]
    y  [examples, groups * outputs, *windows]
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from functrace import primitives as p
from functrace.ir import CPU, Atom, Equation, Primitive, Shape, TensorType, zeros
from functrace.ir.primitive import Rule
from functrace.ir.strides import Strides, channel_strides
from functrace.ir.types import REAL, require
from functrace.primitives.rules import Batching, Linear, NotLinear, Tangent, total
from functrace.primitives.tiling import Factor


class Sliding(NamedTuple):
    """How the weights move over the input, and the memory format that the kernel works in."""

    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int = 1
    channels_last: bool = False

    def reach(self, positions: Shape, taps: Shape) -> Shape:
        """How far the weights can move along each dimension."""
        sizes = zip(positions, taps, self.padding, self.dilation, strict=True)
        return tuple(size + 2 * pad - gap * (count - 1) - 1 for size, count, pad, gap in sizes)

    def windows(self, positions: Shape, taps: Shape) -> Shape:
        return tuple(
            far // step + 1 for far, step in zip(self.reach(positions, taps), self.stride, strict=True)
        )


def memory_format(ndim: int, channels_last: bool) -> torch.memory_format:
    if not channels_last:
        return torch.contiguous_format
    return torch.channels_last if ndim == 4 else torch.channels_last_3d


def _infer(role: str, given: dict[str, TensorType], size: Shape, sliding: Sliding) -> TensorType:
    first, second = given.values()
    fits = first.ndim == second.ndim == len(size) + 2 and first[1:] == second[1:] and first.dtype in REAL
    require(fits, "cannot convolve {} and {}", first, second)
    shapes, groups = {name: type.shape for name, type in given.items()}, sliding.groups
    if role == "y":
        shapes[role] = (shapes["x"][0], shapes["w"][0], *size)
    elif role == "x":
        shapes[role] = (shapes["y"][0], shapes["w"][1] * groups, *size)
    else:
        shapes[role] = (shapes["y"][1], shapes["x"][1] // groups, *size)
    x, w, y = (shapes[name] for name in "xwy")
    fits = x[1] == w[1] * groups and w[0] % groups == 0 and y == (x[0], w[0], *sliding.windows(x[2:], w[2:]))
    require(
        fits and all(size > 0 for size in w + x[2:] + y[2:]), "{} is not a convolution of {} by {}", y, x, w
    )
    return first.with_shape(shapes[role])


def _run_forward(x: torch.Tensor, w: torch.Tensor, shape: Shape, sliding: Sliding) -> torch.Tensor:
    return torch.convolution(x, w, None, *sliding[:3], False, (0,) * (x.ndim - 2), sliding.groups)


def _backward(
    y: torch.Tensor, x: torch.Tensor, w: torch.Tensor, sliding: Sliding, wanted: int
) -> torch.Tensor:
    options = (*sliding[:3], False, (0,) * (x.ndim - 2), sliding.groups)
    mask = [i == wanted for i in range(3)]
    return torch.ops.aten.convolution_backward(y, x, w, None, *options, mask)[wanted]


def _shape_only(like: torch.Tensor, shape: Shape, sliding: Sliding) -> torch.Tensor:
    """An argument that only gives its shape. An expanded one would be copied, where this is never touched."""
    format = memory_format(len(shape), sliding.channels_last)
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=format)


def _run_input(w: torch.Tensor, y: torch.Tensor, shape: Shape, sliding: Sliding) -> torch.Tensor:
    if w.is_floating_point():
        return _backward(y, _shape_only(y, shape, sliding), w, sliding, 0)
    # Integers have a transposed convolution, but no backward kernel.
    reach = sliding.reach(shape[2:], w.shape[2:])
    spare = [far % step for far, step in zip(reach, sliding.stride, strict=True)]
    return torch.convolution(y, w, None, *sliding[:3], True, spare, sliding.groups)


def _run_weight(x: torch.Tensor, y: torch.Tensor, shape: Shape, sliding: Sliding) -> torch.Tensor:
    return _backward(y, x, _shape_only(y, shape, sliding), sliding, 1)


def _fold(x: Atom, axis: int, groups: int) -> Atom:
    """The batch merged into `axis`: inside its `groups`, and outside the rest of it."""
    size, *shape = x.shape
    before, own, after = shape[:axis], shape[axis], shape[axis + 1 :]
    parted = p.reshape(x, (size, *before, groups, own // groups, *after))
    return p.reshape(p.move_axis(parted, 0, axis + 1), (*before, size * own, *after))


def _unfold(x: Atom, axis: int, groups: int, size: int) -> Atom:
    before, own, after = x.shape[:axis], x.shape[axis] // size, x.shape[axis + 1 :]
    parted = p.reshape(x, (*before, groups, size, own // groups, *after))
    return p.reshape(p.move_axis(parted, axis + 1, 0), (size, *before, own, *after))


def _folds(unbatched: str, groups: int) -> dict[str, tuple[int, int]]:
    """Where each batched tensor takes the batch: as more examples, outputs, inputs or groups."""
    return {
        "w": {"x": (0, 1), "y": (0, 1)},
        "x": {"w": (0, groups), "y": (1, groups)},
        "y": {"x": (1, groups), "w": (1, 1)},
        "": {"x": (1, 1), "w": (0, 1), "y": (1, 1)},
    }[unbatched]


def _scratch(equation: Equation, _: object) -> int:
    """The kernel library works on copies of the operands and the result, in layouts of its own."""
    return sum(x.type.nbytes for x in (*equation.operands, *equation.outputs))


def _padded_image(equation: Equation) -> Atom | None:
    """The routines of the cpu backend do that."""
    x = equation.operands[0]
    is_plain = x.device == CPU and x.dtype in (torch.float32, torch.float64)
    return x if is_plain and not any(equation.params["sliding"].padding) else None


def _gradient(name: str, role: str, kernel: Rule) -> Primitive:
    """The primitive that gives the tensor `role`, with the spatial shape `size`, from the other two."""
    roles = "xwy".replace(role, "")

    def infer(*types: TensorType, size: Shape, sliding: Sliding) -> TensorType:
        return _infer(role, dict(zip(roles, types, strict=True)), size, sliding)

    def run(*operands: torch.Tensor, size: Shape, sliding: Sliding) -> torch.Tensor:
        shape = infer(*map(TensorType.of, operands), size=size, sliding=sliding).shape
        format = memory_format(len(shape), sliding.channels_last)
        return kernel(*(x.contiguous(memory_format=format) for x in operands), shape, sliding)

    def jvp(tangents: Sequence[Tangent], operands: Sequence[Atom], _: Atom, **params: Any) -> Tangent:
        (da, db), (a, b) = tangents, operands
        return total([da and primitive(da, b, **params), db and primitive(a, db, **params)])

    def transpose(ct: Atom, operands: Sequence[Atom], size: Shape, sliding: Sliding) -> list[Tangent]:
        linear = [isinstance(x, Linear) for x in operands]
        if all(linear):
            raise NotLinear
        tensors = {role: ct, **dict(zip(roles, operands, strict=True))}
        wanted = roles[linear.index(True)]
        others = [tensors[other] for other in "xwy" if other != wanted]
        share = _BY_ROLE[wanted](*others, size=tensors[wanted].shape[2:], sliding=sliding)
        return [share if flag else None for flag in linear]

    def batch(
        batching: Batching, operands: Sequence[Atom], batched: Sequence[bool], size: Shape, sliding: Sliding
    ) -> Atom:
        if not batching.size:
            types = [x.type.with_shape(x.shape[flag:]) for x, flag in zip(operands, batched, strict=True)]
            return batching.lift(zeros(infer(*types, size=size, sliding=sliding)), False)
        folds = _folds("" if all(batched) else roles[batched.index(False)], sliding.groups)
        if all(batched):
            sliding = sliding._replace(groups=sliding.groups * batching.size)
        folded = [
            _fold(x, *folds[own]) if own in folds else x for x, own in zip(operands, roles, strict=True)
        ]
        return _unfold(primitive(*folded, size=size, sliding=sliding), *folds[role], batching.size)

    def strides(*types: TensorType, size: Shape, sliding: Sliding) -> Strides:
        return channel_strides(infer(*types, size=size, sliding=sliding).shape, sliding.channels_last)

    def flops(equation: Equation) -> int:
        tensors = dict(zip(roles + role, (*equation.operands, *equation.outputs), strict=True))
        return 2 * tensors["y"].type.numel * math.prod(tensors["w"].shape[1:])

    def tiling(_: Equation) -> list[Factor]:
        """The examples, which the weights do not have."""
        dims = [None if own == "w" else 0 for own in roles + role]
        return [Factor(tuple(dims[:2]), tuple(dims[2:]))]

    primitive = Primitive(
        name,
        infer,
        run,
        jvp,
        transpose=transpose,
        batch=batch,
        strides=strides,
        flops=flops,
        scratch=_scratch,
        absorbs_padding=None if role == "x" else _padded_image,
        tiling=tiling,
        is_dot=role != "w",
    )
    return primitive


convolution = _gradient("convolution", "y", _run_forward)
convolution_input = _gradient("convolution_input", "x", _run_input)
convolution_weight = _gradient("convolution_weight", "w", _run_weight)
_BY_ROLE = {"y": convolution, "x": convolution_input, "w": convolution_weight}
