"""`tiled`: a loop that does some equations a piece at a time, straight into its results.

Its body takes a piece of each operand and of each result, or all of one that is not cut, and returns
nothing. The three primitives that write to a result are the only ones that write to an operand. They exist
only here, after the last transform, and write only to memory that the loop has just allocated.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, cast

import torch

from functrace import primitives as p
from functrace.compiler.budget.factors import units_of
from functrace.compiler.budget.room import Params, Room
from functrace.ir import Atom, Effect, Equation, Literal, Primitive, Program, TensorType, current_builder
from functrace.ir.checker import checked
from functrace.ir.evaluate import evaluate
from functrace.ir.primitive import Nesting
from functrace.ir.program import Body
from functrace.ir.promotion import compute_dtype
from functrace.ir.sizes import Size, gcd, value_of
from functrace.ir.substitution import evaluated
from functrace.ir.types import HALF
from functrace.primitives.tiling import Factor
from functrace.transforms.bodies import build_body

# A value, and the dimension that it is cut along, if any.
Cut = tuple[Atom, int | None]

PIECE = "piece"  # the name of a body

_MAX_PIECES = 1024
_TRIES = 5
# Once a piece is this many times smaller than the whole, recomputing inside it is not worth the search.
_NEGLIGIBLE = 256
# A body of fewer equations is planned so fast that a better size is worth another try.
_SHORT_BODY = 400


class Pieces(NamedTuple):
    """The parameter `body` does `units` units, `times` times in a row."""

    body: str
    units: int
    times: int


def _writing(name: str, write: Callable[..., object], **rules: Any) -> Primitive:
    def run(*operands: torch.Tensor) -> Sequence[torch.Tensor]:
        write(*operands)
        return ()

    return Primitive(
        name,
        lambda *_: (),
        run,
        strides=lambda *_: (),
        effects=frozenset({Effect.IO}),
        multiple=True,
        **rules,
    )


copy_into = _writing("copy_into", torch.Tensor.copy_)
add_into = _writing("add_into", torch.Tensor.add_)
add_matmul_into = _writing(
    "add_product_into", torch.Tensor.addmm_, flops=p.matmul_flops, scratch=p.matmul_scratch
)


@dataclass(frozen=True, eq=False)
class Work:
    """What one loop does, at full size. A result that is not cut is a sum over the pieces."""

    equations: Sequence[tuple[Equation, Factor]]
    operands: Sequence[Cut]
    results: Sequence[Cut]
    totals: Mapping[Atom, Atom]  # the result for each sum that is only one of its terms

    @cached_property
    def units(self) -> int:
        """The count of the smallest pieces."""
        return gcd(*(units_of(equation, factor) for equation, factor in self.equations))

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
            target_of.update({(term, None): target_of[total, None] for term, total in self.totals.items()})
            for equation, factor in self.equations:
                current_builder().origin = equation.origin
                operands = [
                    Literal(x.value, piece(x.type, dim)) if isinstance(x, Literal) else values[x, dim]
                    for x, dim in zip(equation.operands, factor.operands, strict=True)
                ]
                cuts = list(zip(equation.outputs, factor.results, strict=True))
                params = equation.params
                if "shape" in params:
                    params = params | {"shape": piece(cuts[0][0].type, cuts[0][1]).shape}
                if _adds_in_place(equation, factor):
                    add_matmul_into.many(target_of[cuts[0]], *operands)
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
    """Whether a matmul's pieces can be added to the total by BLAS, and so never exist."""
    result = equation.outputs[0]
    is_summed = equation.primitive is p.matmul_p and factor.results == (None,)
    return is_summed and result.ndim == 2 and result.dtype not in HALF


def _run(*operands: torch.Tensor, work: Work, pieces: tuple[Pieces, ...], **bodies: Program | None) -> Any:
    results = [
        (torch.zeros if dim is None else torch.empty)(shape, dtype=dtype, device=device)
        for (shape, dtype, device), (_, dim) in zip(evaluated(work.result_types), work.results, strict=True)
    ]
    tensors, total, start = list(zip((*operands, *results), work.dims, strict=True)), value_of(work.units), 0
    for name, units, count in pieces:
        for _ in range(count):
            parts = [
                x if dim is None else x.narrow(dim, (unit := x.shape[dim] // total) * start, unit * units)
                for x, dim in tensors
            ]
            evaluate(cast(Program, bodies[name]), parts)
            start += units
    return results


def _piece_size(total: int, units: int) -> int:
    """At most `units`. A size that divides `total` is preferred, since a tail is another program to compile."""
    pieces = -(-total // units)
    dividing = (count for count in range(pieces, min(2 * pieces, total + 1)) if total % count == 0)
    return -(-total // next(dividing, pieces))


def _pieces_of(work: Work, units: int) -> Params:
    """For pieces of at most `units`, in the call at hand."""
    total = work.units
    if type(total) is Size and value_of(total // (count := -(-value_of(total) // units))) > 1:
        # The count stays, and the pieces grow and shrink. Some have one unit more, so that none is ever tiny.
        pieces = [
            Pieces("body", total // count, count - total % count),
            Pieces("tail", total // count + 1, total % count),
        ]
        pieces = pieces[: 1 + (type(total % count) is Size or total % count > 0)]
    else:
        count, left = divmod(int(total), units)
        pieces = [Pieces("body", units, count), *[Pieces("tail", left, 1)] * bool(left)]
    bodies = {"tail": None} | {name: work.body(units) for name, units, _ in pieces}
    return {"work": work, "pieces": tuple(pieces), **bodies}


def _fit(room: Room, work: Work, **_: Any) -> Params:
    """About the largest pieces that fit, taking their memory to grow in proportion to their size."""
    total = value_of(work.units)
    least = _piece_size(total, -(-total // (room.most_pieces or _MAX_PIECES)))
    fitting, largest, too_large = None, 0, total + 1
    guess = total * room.free / room.unsplit
    params: Params = {}
    need = 0
    for _try in range(_TRIES):
        units = _piece_size(total, max(least, min(int(guess), too_large - 1)))
        if units >= too_large or units <= largest:
            break
        params = _pieces_of(work, units)
        need = room.need(params)
        guess = 0.95 * units * room.free / max(need, 1)
        if need > room.free:
            too_large = units
        else:
            fitting, largest = params, units
        if fitting and len(work.equations) > _SHORT_BODY:
            break
    if fitting or need < room.unsplit / _NEGLIGIBLE:
        return fitting or params
    left = room.most_pieces and max(1, room.most_pieces * too_large // total)
    return room._replace(most_pieces=left).with_limited_bodies(params)


def _unlimited(**params: Any) -> Params:
    return params if params["pieces"] else _pieces_of(params["work"], value_of(params["work"].units))


def _bodies(work: Work, pieces: tuple[Pieces, ...], **bodies: Program) -> list[Body]:
    return [Body(name, bodies[name], count) for name, _, count in pieces]


def _note(pieces: tuple[Pieces, ...], **_: Any) -> str:
    return f"in {sum(each.times for each in pieces)} pieces"


# `body` does pieces of one size, and `tail` those of another. Both are None until the sizes are chosen, so the
# primitive itself stands for the checks that they may hold.
tiled_p = Primitive(
    "tiled",
    lambda *_, work, **__: work.result_types,
    _run,
    effects=frozenset({Effect.CHECK}),
    scratch=lambda *_: 0,
    nesting=Nesting(_bodies, fit=_fit, unlimited=_unlimited, note=_note, in_place=True),
    multiple=True,
)
