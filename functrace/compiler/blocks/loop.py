"""`blocked`: a loop over the blocks of a chain, which threads share out. It exists only after the last transform.

Its bodies map a block of each operand to a block of each result. `body` does `rows` rows, `count` times for each
position in the stack, and `tail` does the rest of them. Either may be None.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch

from functrace import primitives as p
from functrace.compiler.blocks.chains import Chain, Cut
from functrace.compiler.budget.costs import operations
from functrace.compiler.kinds import through_views
from functrace.ir import (
    Atom,
    Equation,
    Literal,
    Origin,
    Primitive,
    Program,
    Shape,
    TensorType,
    Var,
    current_builder,
)
from functrace.ir.checker import checked
from functrace.ir.evaluate import evaluate
from functrace.ir.primitive import Fusion, Nesting
from functrace.ir.program import Body
from functrace.ir.sizes import is_same, maximum, value_of
from functrace.primitives.tiling import Dims
from functrace.transforms.bodies import build_body


class Blocks(NamedTuple):
    """`cuts` are those of the operands and then of the results."""

    grid: Shape
    rows: int
    count: int  # type: ignore[assignment]
    cuts: tuple[Dims, ...]
    types: tuple[TensorType, ...]


def block_type(type: TensorType, dims: Dims, rows: int) -> TensorType:
    sizes = dict.fromkeys(dims[:-1], 1) | {dims[-1]: rows}
    return type.with_shape(sizes.get(dim, size) for dim, size in enumerate(type.shape))


def _body(chain: Chain, operands: Sequence[Cut], rows: int) -> Program:
    def emit(inputs: list[Atom]) -> list[Atom]:
        values = dict(zip(operands, inputs, strict=True))
        for equation, cuts, (result, dims) in chain.links:
            current_builder().origin = equation.origin
            blocks = [
                Literal(x.value, block_type(x.type, own, rows)) if isinstance(x, Literal) else values[x, own]
                for x, own in cuts
            ]
            shape = {"shape": block_type(result.type, dims, rows).shape} if "shape" in equation.params else {}
            values[result, dims] = equation.primitive(*blocks, **equation.params | shape)
        return [values[cut] for cut in chain.results]

    return checked(build_body([[block_type(x.type, dims, rows) for x, dims in operands]], emit, "block"))


def loop_for(chain: Chain, producers: Mapping[Atom, Equation]) -> list[Equation]:
    """The loop, after the copies of any iotas that it reads, since a block cannot tell where it is."""
    made = {link.result for link in chain.links}
    cuts = {cut: None for link in chain.links for cut in link.operands if isinstance(cut[0], Var)}
    operands = [cut for cut in cuts if cut not in made]
    height, rows = chain.grid[-1], chain.rows
    # The tail takes a whole block more, so that it is never tiny, whatever a symbolic height becomes.
    is_even = is_same(height % rows, 0)
    count = height // rows if is_even else maximum(0, height // rows - 1)
    dims, types = tuple(x for _, x in (*operands, *chain.results)), tuple(x.type for x, _ in chain.results)
    params = {
        "blocks": Blocks(chain.grid, rows, count, dims, types),
        "body": None if is_same(count, 0) else _body(chain, operands, rows),
        "tail": None if is_even else _body(chain, operands, height - count * rows),
    }
    members = [link.equation for link in chain.links]
    largest = max(members, key=operations).origin
    origin = Origin(largest.location, largest.regions, any(e.origin.backward for e in members))
    sources = {x: producers.get(through_views(x, producers)[0]) for x, _ in operands}
    copies = {x: Var(x.type) for x, e in sources.items() if e and e.primitive.fusion is Fusion.IOTA}
    results = tuple(cast(Var, x) for x, _ in chain.results)
    return [
        *(Equation(p.materialize, (x,), (copy,), {}, origin) for x, copy in copies.items()),
        Equation(blocked_p, tuple(copies.get(x, x) for x, _ in operands), results, params, origin),
    ]


def _run(
    *operands: torch.Tensor, blocks: Blocks, body: Program | None, tail: Program | None
) -> list[torch.Tensor]:
    results = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype, device in blocks.types]
    *stack, height = blocks.grid
    for *position, number in itertools.product(*map(range, stack), range(blocks.count + (tail is not None))):
        top, is_tail = number * blocks.rows, number == blocks.count
        ranges = [*((index, 1) for index in position), (top, height - top if is_tail else blocks.rows)]
        parts = []
        for x, dims in zip((*operands, *results), blocks.cuts, strict=True):
            for dim, (start, length) in zip(dims, ranges, strict=True):
                x = x if dim is None else x.narrow(dim, start, length)
            parts.append(x)
        values = evaluate(cast(Program, tail if is_tail else body), parts[: len(operands)])
        for target, value, dims in zip(
            parts[len(operands) :], values, blocks.cuts[len(operands) :], strict=True
        ):
            (target.add_ if number and dims[-1] is None else target.copy_)(value)
    return results


def _bodies(blocks: Blocks, body: Program | None, tail: Program | None) -> list[Body]:
    stack = math.prod(blocks.grid[:-1])
    bodies = ("body", body, stack * blocks.count), ("tail", tail, stack)
    return [Body(name, program, runs) for name, program, runs in bodies if program is not None]


def _count(**params: Any) -> int:
    return sum(value_of(body.runs) for body in _bodies(**params))


def _scratch(equation: Equation, _: Any) -> int:
    """Each thread has two more of each sum: a block's, and that of a position that it shares with another."""
    blocks = equation.params["blocks"]
    pairs = zip(blocks.types, blocks.cuts[len(equation.operands) :], strict=True)
    sums = sum(block_type(type, dims, 0).nbytes for type, dims in pairs)
    return 2 * sums * torch.get_num_threads()


blocked_p = Primitive(
    "blocked",
    lambda *_, blocks, **__: blocks.types,
    _run,
    scratch=_scratch,
    nesting=Nesting(
        _bodies,
        fit=lambda _, **params: params,
        note=lambda **params: f"in {_count(**params)} blocks",
        on_each_thread=True,
    ),
    multiple=True,
)
