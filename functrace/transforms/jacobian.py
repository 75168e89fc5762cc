"""Jacobians: the derivative's linear map, batched over a basis."""

from collections.abc import Sequence

import torch

from functrace import primitives as p
from functrace.ir import CPU, Atom, Program, TensorType, inline
from functrace.ir.checker import checked
from functrace.primitives.rules import Batching, dense
from functrace.transforms.bodies import build_body, types_of
from functrace.transforms.chunks import emit_in_chunks
from functrace.transforms.flags import Flags, place, select
from functrace.transforms.linearize import linearize
from functrace.transforms.reverse import emit_primal, emit_pullback
from functrace.transforms.vmap import is_batched


def _basis_vector(position: Atom, types: Sequence[TensorType]) -> list[Atom]:
    """Values of `types` that are zero but for a one at `position` among all of their elements."""
    values, start = [], 0
    for type in types:
        flat = (type.numel,)
        hit = p.eq(p.iota(flat, 0, type.device), p.broadcast_to(position - start, flat, type.device))
        values.append(p.reshape(p.convert(hit, type.dtype), type.shape))
        start += type.numel
    return values


def jacobian_program(
    program: Program, active: Flags, wanted: Flags, reverse: bool, chunk_size: int | None
) -> Program:
    """inputs -> (a block for each `wanted` output and within it each `active` input; then all outputs)."""
    linearized = linearize(program, active, reverse)
    xs, ys = select(program.inputs, active), select(program.outputs, wanted)
    seeded, found = (ys, xs) if reverse else (xs, ys)
    sizes = [x.type.numel for x in seeded]
    batching = Batching(sum(sizes), "same")

    def line(positions: list[Atom], residuals: list[Atom]) -> list[Atom]:
        """One row of the Jacobian in reverse mode, or one column in forward mode."""
        seeds = _basis_vector(positions[0], types_of(seeded))
        if reverse:
            return list(map(dense, emit_pullback(linearized, residuals, place(seeds, wanted)), found))
        tangents = place(inline(linearized.tangent, residuals + seeds), linearized.nonzero)
        return list(map(dense, select(tangents, wanted), found))

    def body(inputs: list[Atom]) -> list[Atom]:
        outputs, residuals = emit_primal(linearized, inputs)
        if not ys:
            return outputs
        one = build_body([[TensorType((), torch.int64)], types_of(residuals)], line)
        lines = emit_in_chunks(one, [p.iota((batching.size,), 0, CPU), *residuals], batching, chunk_size)
        pieces = [p.split(x, 0, sizes) for x in batching.lift_all(lines, list(map(is_batched, lines, found)))]
        blocks = [
            p.reshape(pieces[j][i] if reverse else p.move_axis(pieces[i][j], 0, -1), y.shape + x.shape)
            for i, y in enumerate(ys)
            for j, x in enumerate(xs)
        ]
        return blocks + outputs

    return checked(build_body([program.input_types], body, f"jacobian_{program.name}"))
