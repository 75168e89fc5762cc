"""Scatters as native steps.

Updates to one element are applied in order, and threads divide a dimension along which they cannot collide. So the
result has the same bits on any number of threads.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from functrace import primitives as p
from functrace.backends.c.arguments import ceil_div, estimate, is_symbolic
from functrace.backends.cpu.routines import Routine, from_template
from functrace.compiler.kinds import through_views
from functrace.errors import BackendError
from functrace.ir import CPU, Atom, Equation, Fusion, Literal, Primitive, Program, Shape, Var
from functrace.ir.builder import rewrite
from functrace.ir.primitive import Effect
from functrace.ir.sizes import maximum, minimum
from functrace.ir.strides import Strides
from functrace.ir.types import ORDERED

_COMBINERS = ("set", "add", "max", "min")  # as scatter.c numbers them
_ARITHMETIC = (torch.float32, torch.float64, torch.int32, torch.int64)
_UPDATES_PER_THREAD = 1 << 15
_CACHE_LINE = 64

# For each axis of x: the dimension of the updates that runs along it, or None if the next index gives its positions.
Dims = tuple[int | None, ...]
# The class and the message of the error for an index that is out of range.
Refusal = tuple[type[Exception], str]
_UNEXPECTED: Refusal = (BackendError, "The index {} has passed its check, but is out of range.")


def _run_into(
    x: torch.Tensor,
    updates: torch.Tensor,
    *indices: torch.Tensor,
    dims: Dims,
    combiner: str,
    refusals: Sequence[Refusal | None],
    out: torch.Tensor,
) -> torch.Tensor:
    given, coordinates = zip(indices, refusals, strict=True), []
    primitive = {"set": p.scatter, "add": p.scatter_add}.get(combiner, p.scatter_extremum)
    assert p.check_p.run and primitive.run
    for size, dim in zip(x.shape, dims, strict=True):
        if dim is None:
            index, refusal = next(given)
            coordinates.append(
                p.check_p.run(index, (index >= 0) & (index < size), *refusal) if refusal else index
            )
        else:
            along = torch.arange(updates.shape[dim], device=x.device)
            coordinates.append(along.view(-1, *[1] * (updates.ndim - dim - 1)).expand(updates.shape))
    params = {"largest": combiner == "max"} if primitive is p.scatter_extremum else {}
    return out.copy_(primitive.run(x, updates, *coordinates, **params))


def _reaches(
    x: torch.Tensor,
    updates: torch.Tensor,
    *indices: torch.Tensor,
    dims: Dims,
    combiner: str,
    refusals: Sequence[Refusal | None],
) -> tuple[torch.Tensor | slice, ...]:
    """An index that is out of range reaches nothing, since its check fails, and so any other may stand for it."""
    given, subscript = zip(indices, refusals, strict=True), []
    along = [dim for dim in dims if dim is not None]
    varies = any(index.stride(dim) and index.shape[dim] > 1 for index in indices for dim in along)
    for size, dim in zip(x.shape, dims, strict=True):
        item: torch.Tensor | slice
        if dim is None:
            index, refusal = next(given)
            shape = [
                length if stride else 1 for length, stride in zip(index.shape, index.stride(), strict=True)
            ]
            index = index.as_strided((1, *shape), (0, *index.stride()))
            item = index.clamp(0, size - 1) if refusal else index
        elif varies:
            item = torch.arange(updates.shape[dim], device=CPU).view(-1, *[1] * (updates.ndim - dim - 1))
        else:
            item = slice(updates.shape[dim])
        subscript.append(item)
    return tuple(subscript)


# (x, updates, *indices), where the indices have the updates' shape. Those with a refusal are not yet checked.
strided_scatter = Primitive(
    "strided_scatter",
    lambda x, *_, **__: x,
    lambda x, *rest, **params: _run_into(x, *rest, **params, out=x.new_empty(x.shape)),
    run_into=_run_into,
    reaches=_reaches,
    effects_of=lambda refusals, **_: frozenset({Effect.CHECK} if any(refusals) else ()),
)


def _combiner(equation: Equation) -> str | None:
    """None unless the equation is a scatter that scatter.c can run."""
    combiner = {p.scatter: "set", p.scatter_add: "add"}.get(equation.primitive)
    if equation.primitive is p.scatter_extremum:
        combiner = "max" if equation.params["largest"] else "min"
    if combiner is None:
        return None
    x, updates, *_ = equation.operands
    fits = x.dtype in (ORDERED if combiner == "set" else _ARITHMETIC)
    return combiner if fits and x.device == CPU and 0 not in updates.shape else None


def _iota_dim(index: Atom, producers: Mapping[Atom, Equation]) -> int | None:
    """The dimension whose positions `index` holds, if that is all that it is."""
    producer, dims = producers.get(index), (0,)
    if producer and producer.primitive is p.broadcast_p:
        dims = producer.params["dims"]
        producer = producers.get(producer.operands[0])
    if producer is None or producer.primitive.fusion is not Fusion.IOTA:
        return None
    return dims[0] if producer.outputs[0].shape[0] == index.shape[dims[0]] else None


def _is_range_check(check: Equation, size: int, producers: Mapping[Atom, Equation]) -> bool:
    """Whether all that it tests is `0 <= index < size`."""
    index, valid = check.operands
    both = producers.get(valid)
    if both is None or both.primitive is not p.bitwise_and:
        return False
    tests = [
        (
            test.primitive,
            *(x.value if isinstance(x, Literal) else x is index and "index" for x in test.operands),
        )
        for test in map(producers.get, both.operands)
        if test
    ]
    return not is_symbolic(size) and tests == [(p.le, 0, "index"), (p.lt, "index", size)]


def with_strided_scatters(program: Program, _: Sequence[Strides]) -> Program:
    scatters = list(filter(_combiner, program.equations))
    if not scatters:
        return program
    producers = program.producers()
    # A scatter along another axis than the first stands between two permutations, which then cancel.
    orders = {e.operands[0]: e.params["order"] for e in program.equations if e.primitive is p.permute_p}
    # A scatter checks an index that only it reads. That spares a pass over the index, and a copy.
    uses = program.uses()
    absorbed = {
        index: check
        for scatter in scatters
        for index, size in zip(scatter.operands[2:], scatter.operands[0].shape, strict=False)
        if uses[index] == 1 and (check := producers.get(index)) and check.primitive is p.check_p
        if _is_range_check(check, size, producers)
    }

    def in_memory(old: Atom, new: Atom) -> Atom:
        source, views = through_views(old, producers)
        is_iota = source in producers and producers[source].primitive.fusion is Fusion.IOTA
        return p.materialize(new) if is_iota or not all(view.primitive.aliases for view in views) else new

    def emit(equation: Equation, operands: list[Atom]) -> Sequence[Atom]:
        if equation.outputs and equation.outputs[0] in absorbed:
            return [in_memory(equation.operands[0], operands[0])]
        if not (combiner := _combiner(equation)):
            return equation.primitive.bind(operands, equation.params)
        x, updates, *indices = map(in_memory, equation.operands, operands)
        old, rank = equation.operands[2:], indices[0].ndim
        dims = [_iota_dim(index, producers) for index in old]
        dims[0] = dims[0] if None in dims else None
        dims += range(rank, updates.ndim)
        order = orders.get(equation.outputs[0], range(x.ndim))
        indexed = [axis for axis in order if dims[axis] is None]
        checks = (absorbed.get(old[axis]) for axis in indexed)
        result = strided_scatter(
            p.permute(x, order),
            updates,
            *(p.broadcast_in_dim(indices[axis], updates.shape, range(rank)) for axis in indexed),
            dims=tuple(dims[axis] for axis in order),
            combiner=combiner,
            refusals=tuple(check and (check.params["error"], check.params["message"]) for check in checks),
        )
        return [p.permute(result, p.inverse_order(order))]

    return rewrite(program, emit)


class _Loop(NamedTuple):
    size: int
    strides: tuple[int, ...]  # of the result, the source and each index
    is_independent: bool  # whether different positions write to different elements


def _coalesced(loops: Sequence[_Loop]) -> list[_Loop]:
    result: list[_Loop] = []
    for loop in [loop for loop in loops if loop.size != 1] or loops[-1:]:
        whole = tuple(stride * loop.size for stride in loop.strides)
        if result and result[-1][1:] == (whole, loop.is_independent):
            loop = loop._replace(size=loop.size * result.pop().size)
        result.append(loop)
    return result


def routines(equation: Equation, strides: Sequence[Strides]) -> list[Routine]:
    *strides, out = strides
    x, updates, *indices = equation.operands
    dims, combiner = equation.params["dims"], equation.params["combiner"]
    indexed = [axis for axis, dim in enumerate(dims) if dim is None]
    kernel = from_template(
        "scatter.c",
        torch.int32 if combiner == "set" else x.dtype,
        helpers=("maximum", "minimum"),
        COMBINER=_COMBINERS.index(combiner),
        BYTES=x.dtype.itemsize,
        INDICES=len(indices),
    )

    refusals = (refusal or _UNEXPECTED for refusal in equation.params["refusals"])
    checks = [
        Equation(p.check_p, (), (Var(index.type),), {"error": error, "message": message}, equation.origin)
        for index, (error, message) in zip(indices, refusals, strict=True)
    ]

    def launch(nest: Sequence[_Loop], shape: Shape, copies: bool) -> Routine:
        loops = _coalesced(nest)
        # Threads do not share cache lines, and a long loop further out is better than one further in.
        grains = [1] * (len(loops) - 1) + [_CACHE_LINE // x.dtype.itemsize]
        counts = [ceil_div(a.size, b) if a.is_independent else 1 for a, b in zip(loops, grains, strict=True)]
        divided = max(range(len(loops)), key=lambda number: min(estimate(counts[number]), 64))
        trips, grain = (
            counts[divided],
            grains[divided] if loops[divided].is_independent else loops[divided].size,
        )
        threads = maximum(1, minimum(trips, math.prod(shape) // _UPDATES_PER_THREAD))
        settings = [int(copies), divided, grain, len(loops)]
        settings += (number for axis in indexed for number in (x.shape[axis], out[axis]))
        settings += (number for loop in loops for number in (loop.size, *loop.strides))
        return Routine(kernel._replace(trips=trips, max_threads=threads), tuple(settings), checks=checks)

    def loop_over(dim: int) -> _Loop:
        step = sum(stride for stride, along in zip(out, dims, strict=True) if along == dim)
        return _Loop(updates.shape[dim], (step, *(each[dim] for each in strides[1:])), dim in dims)

    copy = [
        _Loop(n, (a, b, *[0] * len(indices)), True) for n, a, b in zip(x.shape, out, strides[0], strict=True)
    ]
    # The loops follow the result's memory. Those along which updates may collide keep their order.
    order = sorted(range(updates.ndim), key=lambda dim: dims.index(dim if dim in dims else None))
    scatter = [*map(loop_over, order)] or [_Loop(1, (0,) * len(strides), False)]
    return [launch(copy, x.shape, copies=True), launch(scatter, updates.shape, copies=False)]
