"""The primitives that replace convolutions in a plan for the CPU, and that convolution.py runs.

Each takes the two tensors, an image first, and then a number. With `fills`, the padding holds that number, and
otherwise it takes no part, even beside an infinity. `margins` count the padding before and after each dimension,
beyond those of `sliding`. Images come out channels-last, plus a bias for each channel if there is a fourth operand.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from functrace import primitives as p
from functrace.backends.cpu import convolution
from functrace.backends.cpu.routines import RoutineRule
from functrace.ir import Atom, Equation, Primitive, Shape, TensorType
from functrace.ir.strides import Strides, channel_strides, contiguous_strides
from functrace.primitives.tiling import Factor

Margins = tuple[tuple[int, int], ...]
# The tensors that give each one, as in primitives/convolution.py.
OPERAND_ROLES = {"y": "xw", "x": "yw", "w": "xy"}


def _layout(role: str, shape: Shape) -> Strides:
    return channel_strides(shape, channels_last=True) if role != "w" else contiguous_strides(shape)


def _padded(positions: Shape, margins: Margins) -> Shape:
    return tuple(size + sum(margin) for size, margin in zip(positions, margins, strict=True))


def _direct(role: str, plain: Any) -> Primitive:
    roles = OPERAND_ROLES[role]

    def infer(
        a: TensorType, b: TensorType, *_: TensorType, size: Shape, sliding: p.Sliding, **__: Any
    ) -> TensorType:
        if role == "y":
            return a.with_shape((a.shape[0], b.shape[0], *size))
        if role == "x":
            return a.with_shape((a.shape[0], b.shape[1] * sliding.groups, *size))
        return a.with_shape((b.shape[1], a.shape[1] // sliding.groups, *size))

    def run(
        a: torch.Tensor,
        b: torch.Tensor,
        fill: torch.Tensor,
        bias: torch.Tensor | None = None,
        *,
        size: Shape,
        sliding: p.Sliding,
        margins: Margins,
        fills: bool,
    ) -> torch.Tensor:
        """For operands whose strides do not suit the routine, as when a budget has rearranged the plan."""
        counts = [count for margin in margins[::-1] for count in margin]
        if role == "x":
            whole = plain.run(b, a, size=_padded(size, margins), sliding=sliding)
            result = torch.constant_pad_nd(whole, [-count for count in counts])
        else:
            padded = torch.constant_pad_nd(a, counts, fill.item()) if any(counts) else a
            result = plain.run(padded, b, size=size, sliding=sliding)
        return result if bias is None else result.add_(bias.view(-1, *[1] * len(size)))

    def operand_strides(equation: Equation) -> dict[Atom, Strides]:
        return {x: _layout(own, x.shape) for x, own in zip(equation.operands, roles, strict=False)}

    def takes_strides(equation: Equation, index: int, strides: Strides) -> bool:
        shape = equation.operands[index].shape
        if roles[index] == "w":
            return convolution.weight_steps(shape, strides) is not None
        return convolution.has_adjacent_channels(shape, strides)

    def flops(equation: Equation) -> int:
        tensors = dict(zip(roles + role, (*equation.operands[:2], *equation.outputs), strict=True))
        return 2 * tensors["y"].type.numel * math.prod(tensors["w"].shape[1:])

    def scratch(equation: Equation, strides_of: Callable[[Atom], Strides]) -> int:
        for kernel, *_ in convolution.routines(equation, [*map(strides_of, equation.operands)], role):
            return min(kernel.max_threads, torch.get_num_threads()) * kernel.work_bytes
        return 2 * plain.scratch(equation, strides_of)

    dims = [None if own == "w" else 0 for own in roles + role]
    return Primitive(
        f"direct_{plain.name}",
        infer,
        run,
        strides=lambda *types, **params: _layout(role, infer(*types, **params).shape),
        run_into=lambda *operands, out, **params: out.copy_(run(*operands, **params)),
        operand_strides=operand_strides,
        takes_strides=takes_strides,
        flops=flops,
        scratch=scratch,
        tiling=lambda equation: [Factor((*dims[:2], *(None for _ in equation.operands[2:])), (dims[2],))],
        is_dot=plain.is_dot,
    )


PLAIN = {"y": p.convolution, "x": p.convolution_input, "w": p.convolution_weight}
DIRECT = {role: _direct(role, plain) for role, plain in PLAIN.items()}
ROUTINES: dict[Primitive, RoutineRule] = {
    primitive: functools.partial(convolution.routines, role=role) for role, primitive in DIRECT.items()
}
