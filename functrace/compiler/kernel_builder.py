"""From a group of equations to a kernel."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch

from functrace.compiler.axes import Affine, Axis, combined, extent, likely_extent, looped
from functrace.compiler.complex_values import element_dtype
from functrace.compiler.groups import Axes, Group, Node
from functrace.compiler.kernel import Address, Kernel, Load, Position, Reduce, Store, Value, readdressed
from functrace.compiler.kernel_body import Body
from functrace.compiler.layouts import Place
from functrace.ir import Atom, Equation, Var
from functrace.ir.promotion import compute_dtype
from functrace.ir.sizes import value_of
from functrace.ir.strides import Strides, dense_strides

# The most columns that each thread keeps partial sums for.
_MAX_COLUMNS = 1 << 16
_LONG_COLUMN = 16
_SLAB_ROWS, _SLAB_COLUMNS, _MANY_RESULTS = 256, 128, 4096


class Launch(NamedTuple):
    """One run of a kernel. Its buffers are `reads`, then `writes`, each passed by its first element."""

    kernel: Kernel
    reads: tuple[Var, ...]
    writes: tuple[Var, ...]
    checks: tuple[Equation, ...]  # by their number in the kernel
    equations: tuple[Equation, ...]
    # Pairs of a value in `writes`, and the input whose memory it takes.
    reuses: tuple[tuple[Var, Var], ...] = ()
    is_guarded: bool = False  # it writes to the caller's tensors, and must not once a check has failed
    # If there are any, this runs them side by side. It then has the first one's kernel, and the buffers of all.
    parts: tuple[Launch, ...] = ()

    @property
    def device(self) -> torch.device:
        return self.equations[0].outputs[0].device

    @property
    def overwrites_a_read(self) -> bool:
        return any(source in self.reads for _, source in self.reuses)


class PlanContext(NamedTuple):
    """What building one kernel needs to know of the rest of the plan."""

    producers: Mapping[Atom, Equation]
    places: dict[Atom, Place]  # of everything stored so far; a kernel adds what it writes
    preferred: Mapping[Atom, Strides]
    stored: Collection[Atom]  # the values that are needed outside their own group


def _memory_order(axes: list[Axis], accesses: Sequence[Affine]) -> list[Axis]:
    """`axes` as they lie in the first of the accesses that covers them all."""
    for access in accesses:
        if all(axis in access.terms for axis in axes):
            return sorted(axes, key=lambda axis: -abs(value_of(access.terms[axis])))
    return axes


def _choose_outer(choices: list[Axes], order: list[Axis]) -> Axes:
    """A reduction may run along each row or accumulate across rows. Choose the one that follows memory."""
    if len(choices) == 1:
        return choices[0]
    kept, reduced = choices
    # With a short reduction between kept axes, each small slab is read whole and needs no partial sums.
    last_run = likely_extent(frozenset(itertools.takewhile(kept.__contains__, reversed(order))))
    is_slab = last_run <= _SLAB_COLUMNS and likely_extent(reduced) <= _SLAB_ROWS
    if order[-1] in kept and not (is_slab and likely_extent(kept) >= _MANY_RESULTS):
        return (
            reduced
            if likely_extent(kept) <= _MAX_COLUMNS and likely_extent(reduced) >= _LONG_COLUMN
            else kept
        )
    return kept


def _strides_following(node: Node, order: list[Axis]) -> Strides:
    """Dense strides for a node's result, in the kernel's memory order."""
    terms = [coordinate.resolved().terms for coordinate in node.output_coordinates]
    ranks = [next((rank for rank, axis in enumerate(order) if axis in own), -1) for own in terms]
    moving = iter(sorted((dim for dim, rank in enumerate(ranks) if rank >= 0), key=ranks.__getitem__))
    return dense_strides(
        node.output.shape, [next(moving) if rank >= 0 else dim for dim, rank in enumerate(ranks)]
    )


def _coalesced(nest: list[Axis], accesses: Sequence[Affine]) -> list[list[Axis]]:
    """Runs of neighbouring axes that every access steps through as one."""
    runs: list[list[Axis]] = []
    for axis in nest:
        if runs and all(a.terms.get(runs[-1][-1], 0) == a.terms.get(axis, 0) * axis.size for a in accesses):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    return runs


def build_launch(group: Group, context: PlanContext) -> Launch:
    nodes = sorted(group.nodes, key=lambda node: node.position)
    axes = None
    while axes != looped(group.axes):  # a load may split an axis, and earlier addresses then need it in parts
        axes = looped(group.axes)
        body = Body(nodes, context.producers, context.places)
    written = [node for node in nodes if node.output in context.stored]
    needed = body.needed_for(number for node in written for _, number in body.results(node))
    accesses = [Affine(dict(terms), offset) for terms, offset in body.addresses]
    loads = [value for value in needed.values() if isinstance(value, Load)]
    settled = [node for node in written if node.output in context.preferred]
    stored = [combined(at, context.preferred[x.output]) for x in settled for at, _ in body.results(x)]
    order = _memory_order(axes, [accesses[load.address.offset] for load in loads] + stored)
    used = [accesses[x.address.offset] for x in needed.values() if isinstance(x, Load | Position)]
    used += [accesses[bound.position.offset] for load in loads for bound in load.bounds]
    targets = []
    for buffer, node in enumerate(written, len(body.reads)):
        strides = context.preferred.get(node.output) or _strides_following(node, order)
        context.places[node.output] = Place(node.output, strides)
        targets += [(buffer, *store) for store in body.stores(node, strides)]
    used += [target for _, target, _ in targets]
    outer = _choose_outer(group.loop_nest().outer_choices(), order)
    outer_runs = _coalesced([axis for axis in order if axis in outer], used)
    runs = outer_runs + _coalesced([axis for axis in order if axis not in outer], used)

    def address(affine: Affine) -> Address:
        return Address(tuple(affine.terms.get(run[-1], 0) for run in runs), affine.offset)

    values: list[Value] = []
    numbers: dict[int, int] = {}
    for number, value in needed.items():
        value = dataclasses.replace(value, args=tuple(numbers[arg] for arg in value.args))
        if isinstance(value, Reduce):
            values += _scheduled(
                value, body.reductions[number], outer, len(outer_runs), len(runs), len(values)
            )
        else:
            values.append(readdressed(value, lambda placeholder: address(accesses[placeholder.offset])))
        numbers[number] = len(values) - 1
    stores = [Store(buffer, address(target), numbers[number]) for buffer, target, number in targets]
    reads, writes = tuple(body.reads), tuple(node.output for node in written)
    dtypes = tuple(element_dtype(var.dtype) for var in reads + writes)
    kernel = Kernel(tuple(map(extent, runs)), len(outer_runs), dtypes, tuple(values), tuple(stores))
    return Launch(kernel, reads, writes, tuple(body.checks), tuple(node.equation for node in nodes))


def _scheduled(
    value: Reduce, node: Node, outer: Axes, outer_count: int, count: int, number: int
) -> list[Value]:
    """A reduction in terms of the kernel's axes. A total over everything first reduces each row."""
    across, along = tuple(range(outer_count)), tuple(range(outer_count, count))
    kept = frozenset(looped(node.output_axes))
    if kept == outer:
        return [dataclasses.replace(value, over=along)]
    if kept or frozenset(looped(node.domain)) == outer:
        return [dataclasses.replace(value, over=across, per_column=bool(kept))]
    row = dataclasses.replace(value, dtype=compute_dtype(value.dtype), over=along)
    return [row, dataclasses.replace(value, args=(number,), over=across)]
