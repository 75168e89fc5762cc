"""`tiled`: a loop that does some equations a piece at a time, straight into its results.

Its body takes a piece of each operand and of each result, or all of one that is not cut, and returns
nothing. The three primitives that write to a result are the only ones that write to an operand. They exist
only here, after the last transform, and write only to memory that the loop has just allocated.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from functrace import primitives as p
from functrace.compiler.budget.factors import Factor, units_of
from functrace.ir import Atom, Effect, Equation, Literal, Primitive, Program, TensorType, current_builder
from functrace.ir.checker import checked
from functrace.ir.evaluate import evaluate
from functrace.ir.promotion import compute_dtype
from functrace.ir.types import HALF
from functrace.transforms.nested import build_body

# A value, and the dimension that it is cut along, if any.
Cut = tuple[Atom, int | None]

PIECE = "piece"  # the name of a body


def _writing(name: str, write: Callable[..., object]) -> Primitive:
    def run(*operands: torch.Tensor) -> Sequence[torch.Tensor]:
        write(*operands)
        return ()

    return Primitive(
        name, lambda *_: (), run, strides=lambda *_: (), effects=frozenset({Effect.IO}), multiple=True
    )


copy_into = _writing("copy_into", torch.Tensor.copy_)
add_into = _writing("add_into", torch.Tensor.add_)
add_product_into = _writing("add_product_into", torch.Tensor.addmm_)


@dataclass(frozen=True, eq=False)
class Work:
    """What one loop does, at full size. A result that is not cut is a sum over the pieces."""

    equations: Sequence[tuple[Equation, Factor]]
    operands: Sequence[Cut]
    results: Sequence[Cut]

    @cached_property
    def units(self) -> int:
        """The count of the smallest pieces."""
        return math.gcd(*(units_of(equation, factor) for equation, factor in self.equations))

    @cached_property
    def result_types(self) -> list[TensorType]:
        """A sum of half-precision pieces is kept wider, and rounded once."""
        return [
            x.type.with_dtype(compute_dtype(x.dtype)) if dim is None and x.dtype in HALF else x.type
            for x, dim in self.results
        ]

    @cached_property
    def dims(self) -> list[int | None]:
        return [dim for _, dim in (*self.operands, *self.results)]

    def body(self, units: int) -> Program:
        """The program for a piece of `units` units."""

        def piece(type: TensorType, dim: int | None) -> TensorType:
            return type.with_shape(
                n // self.units * units if d == dim else n for d, n in enumerate(type.shape)
            )

        def emit(inputs: list[Atom], targets: list[Atom]) -> list[Atom]:
            values = dict(zip(self.operands, inputs, strict=True))
            target_of = dict(zip(self.results, targets, strict=True))
            for equation, factor in self.equations:
                current_builder().origin = equation.origin
                operands = [
                    Literal(x.value, piece(x.type, dim)) if isinstance(x, Literal) else values[x, dim]
                    for x, dim in zip(equation.operands, factor.operands, strict=True)
                ]
                cuts = list(zip(equation.outputs, factor.results, strict=True))
                params = equation.params
                if equation.primitive in (p.broadcast_p, p.reshape_p):
                    params = params | {"shape": piece(cuts[0][0].type, cuts[0][1]).shape}
                if _adds_in_place(equation, factor):
                    add_product_into.many(target_of[cuts[0]], *operands)
                    continue
                for cut, value in zip(cuts, equation.primitive.bind(operands, params), strict=True):
                    values[cut] = value
                    if cut in target_of:
                        (add_into if cut[1] is None else copy_into).many(target_of[cut], value)
            return []

        whole = [x.type for x, _ in self.operands] + self.result_types
        types = list(map(piece, whole, self.dims))
        return checked(build_body([types[: len(self.operands)], types[len(self.operands) :]], emit, PIECE))


def _adds_in_place(equation: Equation, factor: Factor) -> bool:
    """Whether a product's pieces can be added to the total by BLAS, and so never exist."""
    result = equation.outputs[0]
    is_summed = equation.primitive is p.matmul_p and factor.results == (None,)
    return is_summed and result.ndim == 2 and result.dtype not in HALF


def _run(*operands: torch.Tensor, work: Work, units: int, body: Program, tail: Program | None) -> Any:
    results = [
        (torch.zeros if dim is None else torch.empty)(shape, dtype=dtype, device=device)
        for (shape, dtype, device), (_, dim) in zip(work.result_types, work.results, strict=True)
    ]
    tensors = list(zip((*operands, *results), work.dims, strict=True))
    for start in range(0, work.units, units):
        count = min(units, work.units - start)
        pieces = [
            x if dim is None else x.narrow(dim, (unit := x.shape[dim] // work.units) * start, unit * count)
            for x, dim in tensors
        ]
        evaluate(tail if tail is not None and count < units else body, pieces)
    return results


# `body` does `units` units at a time, and `tail` the rest. Both are None until the size is chosen, so the
# primitive itself stands for the checks that they may hold.
tiled_p = Primitive(
    "tiled",
    lambda *_, work, **__: work.result_types,
    _run,
    effects=frozenset({Effect.CHECK}),
    multiple=True,
    nests=True,
)
