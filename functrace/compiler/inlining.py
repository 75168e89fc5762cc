"""Computing an elementwise result at the elements that its reader wants, and never storing it.

Slices and padding shift positions, so their two sides cannot share axes. If nothing else needs the producer, it
needs no axes: its reader computes it from shifted operands.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping

from functrace.compiler.axes import ZERO, Affine, Axis, Coordinates, coordinates_in_operand, extent
from functrace.compiler.groups import Group, Node
from functrace.compiler.kinds import is_pointwise, through_views
from functrace.ir import Atom, Equation, Fusion
from functrace.ir.sizes import value_of

# How many elements may be computed for each of the result's, as they are over padding. Copies cost less.
_MAX_WASTE, _MAX_COPY_WASTE = 1.25, 2
# Bounds the depth to which building a kernel recurses.
_MAX_INLINED = 48


def _coordinates_of(reader: Node, index: int) -> Coordinates | None:
    if reader.pieces is None or not reader.selects:
        return reader.operand_coordinates(index)
    dim, spans, _ = reader.pieces
    window = Affine({Axis(len(spans[index])): 1}) if len(spans[index]) > 1 else ZERO
    return [*reader.coordinates[:dim], window, *reader.coordinates[dim + 1 :]]


def _in_source(chain: list[Equation], coordinates: Coordinates | None) -> Coordinates | None:
    """None if the views take a division, run backwards, or are to keep their source apart."""
    for view in chain:
        if coordinates is None or view.primitive.fusion is Fusion.BARRIER:
            return None
        coordinates = coordinates_in_operand(view, coordinates)
    is_forwards = all(step > 0 for coordinate in coordinates or () for step in coordinate.terms.values())
    return coordinates if is_forwards else None


def _stays_affine(group: Group, result: Node, at: Coordinates, producers: Mapping[Atom, Equation]) -> bool:
    """Whether the views between the group's equations take no division, for the result's elements `at`."""
    found: dict[Atom, Coordinates | None] = {result.output: at}
    inside = {node.output for node in group.nodes}
    for node in sorted(group.nodes, key=lambda node: -node.position):
        for index, operand in enumerate(node.equation.operands):
            source, chain = through_views(operand, producers)
            if source in inside:
                own = _coordinates_of(node, index) if node.pieces else found[node.output]
                found[source] = _in_source(chain, own)
                if found[source] is None:
                    return False
    return True


def can_inline(
    group: Group, result: Node, into: Group, readers: list[Node], producers: Mapping[Atom, Equation]
) -> bool:
    """`readers` are the nodes of `into` that read `result`, which is all that leaves `group`."""
    count = len(group.nodes) + sum(node.is_inlined for node in into.nodes)
    if count > _MAX_INLINED or any(reader.is_inlined for reader in readers):
        return False
    if not all(is_pointwise(node.equation) or node.selects for node in group.nodes):
        return False
    # Pieces are only selected by plain axes, so they can be inlined only as an operand of more such pieces.
    if any(node.pieces and not node.is_inlined and node is not result for node in group.nodes):
        return False
    computed: dict[Hashable, int] = {}
    for reader in readers:
        for index, operand in enumerate(reader.equation.operands):
            source, chain = through_views(operand, producers)
            if source is not result.output:
                continue
            at = _in_source(chain, _coordinates_of(reader, index))
            if at is None or (result.pieces and (chain or not reader.selects)):
                return False
            if not _stays_affine(group, result, at, producers):
                return False
            is_one_part = reader.pieces and not reader.selects
            computed[tuple(x.key for x in at)] = operand.type.numel if is_one_part else extent(reader.domain)
    waste = _MAX_COPY_WASTE if all(node.pieces for node in group.nodes) else _MAX_WASTE
    return sum(map(value_of, computed.values())) <= waste * value_of(result.output.type.numel)
