"""Choosing which forward values a backward pass keeps, and which it computes again.

Elementwise work is free inside a kernel, and memory traffic is not. So what passes from the forward to the
backward half is a minimum cut, weighted by bytes, through the forward half's elementwise equations.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence

from functrace.compiler.kinds import is_expected_to_fuse, is_free, is_pointwise, through_views
from functrace.compiler.padding import absorbed_paddings, padding_of
from functrace.ir import CPU, Atom, Equation, Program, Var
from functrace.ir.checker import checked
from functrace.ir.sizes import value_of
from functrace.transforms.linearize import Linearized, join_halves

# Below this, a residual costs less than finding the cut does.
_MIN_BYTES_TO_CUT = 1 << 16


def _activations(forward: Sequence[Equation]) -> set[Atom]:
    """The elementwise functions of one result of a torch call, and otherwise only of numbers."""
    # For each such value that result, and None for a number.
    sources: dict[Atom, Atom | None] = {}
    for equation in forward:
        if not is_expected_to_fuse(equation):
            sources.update((x, x) for x in equation.outputs)
        elif is_pointwise(equation) and all(x in sources or not x.shape for x in equation.variables):
            found = {sources.get(x) for x in equation.variables} - {None}
            if len(found) <= 1:
                sources.update(dict.fromkeys(equation.outputs, next(iter(found), None)))
    return {x for x, source in sources.items() if source not in (None, x)}


def _stored(forward: Sequence[Equation], backward: Sequence[Equation]) -> set[Atom]:
    """The values that will be in memory whatever the cut: operands of torch calls, and those that outlive one."""
    stored: set[Atom] = set()
    calls_before: dict[Atom, int] = {}
    calls = 0
    # Fusion puts these off until their first reader, so a call before that does not count.
    late = _activations(forward)
    for equation in forward:
        stored.update(x for x in equation.operands if calls_before.setdefault(x, calls) != calls)
        calls += not is_expected_to_fuse(equation)
        calls_before.update((x, calls) for x in equation.outputs if x not in late)
    for equation in reversed([*forward, *backward]):
        if not is_expected_to_fuse(equation) or (
            is_free(equation) and not stored.isdisjoint(equation.outputs)
        ):
            stored.update(equation.operands)
    return stored


def _without_padding(
    forward: Sequence[Equation], backward: Sequence[Equation], needed: Iterable[Var]
) -> tuple[set[Atom], dict[Var, None]]:
    """The padding that the backward half gets for nothing, and what it then needs of the forward half."""
    producers: dict[Atom, Equation] = {x: equation for equation in forward for x in equation.outputs}
    padded = absorbed_paddings(backward, producers)
    repeated: set[Atom] = set()
    sinks: dict[Var, None] = {}
    pending = list(needed)[::-1]
    while pending:
        var = pending.pop()
        if var in padded and (padding := padding_of(var, producers)):
            blocks = [x for x in producers[var].operands if x is not padding.inner]
            repeated.update([var], *(view.outputs for x in blocks for view in through_views(x, producers)[1]))
            pending += (x for x in (padding.inner, padding.fill) if isinstance(x, Var))
        else:
            sinks[var] = None
    return repeated, sinks


def _to_recompute(
    forward: Sequence[Equation],
    backward: Sequence[Equation],
    needed: Iterable[Var],
    copied: Collection[Atom] = (),
    are_apart: bool = False,
) -> set[Atom]:
    stored = _stored(forward, backward)
    # Between two programs, all residuals stay until the last gradient is made. A CPU computes a stored value again
    # about as fast as it reads it back from memory, so there it is saved only if that takes fewer bytes.
    kept = {x for x in stored if not are_apart or x.device != CPU}
    cheap = {
        output: equation
        for equation in forward
        if is_pointwise(equation) and (is_free(equation) or kept.isdisjoint(equation.outputs))
        for output in equation.outputs
    }
    unwritten = {x for x, equation in cheap.items() if is_free(equation) or x not in stored}.union(copied)
    recomputed, sinks = _without_padding(forward, backward, needed)
    if all(value_of(var.type.nbytes) < _MIN_BYTES_TO_CUT or var not in cheap for var in sinks):
        return recomputed
    import networkx  # takes a tenth of a second, which small programs are spared

    graph = networkx.Graph()
    graph.add_nodes_from(sinks)
    pending = list(sinks)
    while pending:
        var = pending.pop()
        for operand in cheap[var].variables if var in cheap else ():
            if operand not in graph:
                pending.append(operand)
            graph.add_edge(var, operand)
    rank = {var: position for position, var in enumerate(graph)}
    for component in networkx.connected_components(graph):
        if not cheap.keys().isdisjoint(component):
            number = {var: position for position, var in enumerate(sorted(component, key=rank.__getitem__))}
            nodes = tuple(
                (
                    # A value that is stored anyway is only read; any other must be written as well.
                    value_of(var.type.nbytes) * (2 if var in unwritten else 1) + 1,
                    tuple(number[operand] for operand in cheap[var].variables) if var in cheap else None,
                    var in sinks,
                )
                for var in number
            )
            beyond = _beyond_the_cut(nodes)
            recomputed.update(var for var, position in number.items() if position in beyond)
    return recomputed


@functools.lru_cache(maxsize=1024)
def _beyond_the_cut(nodes: tuple[tuple[int, tuple[int, ...] | None, bool], ...]) -> frozenset[int]:
    """Each node is (weight, operands or None if it cannot be recomputed, whether it is needed)."""
    import networkx

    graph = networkx.DiGraph()
    source, sink = -1, -2
    graph.add_nodes_from((source, sink))
    for node, (weight, operands, is_needed) in enumerate(nodes):
        graph.add_edge(2 * node, 2 * node + 1, capacity=weight)
        graph.add_edges_from(
            (start, 2 * node) for start in ([source] if operands is None else [2 * x + 1 for x in operands])
        )
        if is_needed:
            graph.add_edge(2 * node + 1, sink)
    _, (_, far_side) = networkx.minimum_cut(graph, source, sink, flow_func=networkx.flow.boykov_kolmogorov)
    return frozenset(node for node in range(len(nodes)) if 2 * node in far_side)


class _Copier:
    """Gives backward equations their own copies of the recomputed values, each made just before its first use."""

    def __init__(self, forward: Sequence[Equation], recomputed: set[Atom]) -> None:
        self._producers = {
            x: (position, e) for position, e in enumerate(forward) for x in e.outputs if x in recomputed
        }
        self._copies: dict[Atom, Var] = {}

    def rewritten(self, equation: Equation) -> list[Equation]:
        missing: dict[int, Equation] = {}
        pending = list(equation.operands)
        while pending:
            atom = pending.pop()
            if (
                atom in self._producers
                and atom not in self._copies
                and self._producers[atom][0] not in missing
            ):
                position, producer = self._producers[atom]
                missing[position] = producer
                pending += producer.operands
        result = []
        for _, original in sorted(missing.items()):
            outputs = tuple(Var(output.type) for output in original.outputs)
            origin = original.origin._replace(backward=equation.origin.backward, recomputed=True)
            result.append(original.replace(self._latest(original.operands), outputs, origin=origin))
            self._copies.update(zip(original.outputs, outputs, strict=True))
        return [*result, equation.replace(operands=self._latest(equation.operands))]

    def _latest(self, operands: Sequence[Atom]) -> list[Atom]:
        return [self._copies.get(operand, operand) for operand in operands]


def recompute_in_backward(program: Program) -> Program:
    """For a simplified program that holds both halves of a gradient. Simplifying it again would undo this."""
    forward = [equation for equation in program.equations if not equation.origin.backward]
    backward = [equation for equation in program.equations if equation.origin.backward]
    known = {*program.inputs, *(var for equation in forward for var in equation.outputs)}
    recomputed = _to_recompute(
        forward, backward, (var for equation in backward for var in equation.variables if var in known)
    )
    if not recomputed:
        return program
    copier = _Copier(forward, recomputed)
    equations = [
        new for e in program.equations for new in (copier.rewritten(e) if e.origin.backward else [e])
    ]
    return checked(program.replace(equations=equations).pruned())


def save_less(linearized: Linearized, copied: Collection[Atom] = ()) -> Linearized:
    """The same choice, for halves that run as separate programs. To save an input in `copied` takes a copy."""
    primal, tangent, nonzero = linearized
    count = linearized.residual_count
    recomputed = _to_recompute(
        primal.equations, tangent.equations, tangent.inputs[:count], copied, are_apart=True
    )
    if not recomputed:
        return linearized
    copier = _Copier(primal.equations, recomputed)
    rest = [new for equation in tangent.equations for new in copier.rewritten(equation)]
    outputs = primal.outputs[: len(nonzero)]
    halves = join_halves(
        primal.name,
        primal.inputs,
        primal.equations,
        outputs,
        tangent.inputs[count:],
        rest,
        tangent.outputs,
        nonzero,
    )
    return halves._replace(primal=halves.primal.pruned())
