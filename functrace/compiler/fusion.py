"""Partitioning a program into kernels and torch calls, and putting them in order.

Every equation starts alone. From the last to the first, each joins its readers where one loop nest can run
both and no other step must run between them, so values are computed as late as they can be. Kernels are joined
across slices and concatenations only after that, by unrolling and then by inlining, so that neither comes in the
way of plainer fusion.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping

from functrace.compiler.axes import extent, unrolled
from functrace.compiler.groups import Group, Link, Node, Read
from functrace.compiler.inlining import can_inline
from functrace.compiler.kinds import is_computed_by_readers, is_fusible, through_views
from functrace.compiler.layouts import ExpectedLayouts, Place, expected_layouts
from functrace.compiler.pieces import crowds_rows
from functrace.compiler.targets import Target
from functrace.compiler.updates import updated_operands
from functrace.ir import Atom, Effect, Equation, Program, Var
from functrace.ir.sizes import value_of

# How many vertices a search for a path may visit before it assumes one. It keeps fusion linear.
_SEARCH_LIMIT = 64
_ROUNDS = 4


class _Vertex:
    """A group or a torch call. `position` is its place in a topological order."""

    def __init__(self, work: Group | Equation, position: int) -> None:
        self.work = work
        self.position = position
        self.after: set[_Vertex] = set()
        self.before: set[_Vertex] = set()

    def precedes(self, other: _Vertex) -> None:
        self.after.add(other)
        other.before.add(self)


class _Graph:
    def __init__(self, program: Program, places: Mapping[Atom, Place], target: Target | None) -> None:
        by_layout = target and target.occupancy.joins_interleaved_rows
        self._layouts = expected_layouts(program, places) if by_layout else ExpectedLayouts()
        self._producers = program.producers()
        self._vertex_of: dict[Atom, _Vertex] = {}
        self._nodes: dict[Atom, Node] = {}
        self._reads: dict[Node, list[Read]] = {}
        self._readers: defaultdict[Atom, list[tuple[Node, Read]]] = defaultdict(list)
        self._small_readers: defaultdict[Atom, list[_Vertex]] = defaultdict(list)
        self.vertices: set[_Vertex] = set()
        self.joins_pieces = False
        self._results = {through_views(output, self._producers)[0] for output in program.outputs}
        last_effect: _Vertex | None = None
        checks: list[_Vertex] = []
        for position, equation in enumerate(program.equations):
            if is_computed_by_readers(equation):
                continue
            vertex = self._add(equation, position, target)
            effects = equation.effects
            # Checks may pass each other and draws, which only changes which error is raised. They precede output.
            if effects - {Effect.CHECK}:
                for earlier in filter(None, [last_effect, *(checks if Effect.IO in effects else ())]):
                    earlier.precedes(vertex)
                last_effect, checks = vertex, [] if Effect.IO in effects else checks
            elif effects:
                checks.append(vertex)

    def _add(self, equation: Equation, position: int, target: Target | None) -> _Vertex:
        work: Group | Equation = equation
        sources = [through_views(operand, self._producers)[0] for operand in equation.operands]
        if target and is_fusible(equation, target.device_type) and not crowds_rows(equation, sources):
            node = self._nodes[equation.outputs[0]] = Node(equation, position)
            if node.reduces and (fastest := self._layouts.fastest_dim(equation.operands[0])) is not None:
                node.has_interleaved_rows = fastest not in equation.params["axes"]
            self._reads[node] = node.reads(self._producers)
            for read in self._reads[node]:
                self._readers[read.source].append((node, read))
            work = Group(node, target.occupancy)
        vertex = _Vertex(work, position)
        self.vertices.add(vertex)
        for source in sources:
            if producer := self._vertex_of.get(source):
                producer.precedes(vertex)
        self._vertex_of.update(dict.fromkeys(equation.outputs, vertex))
        self._keep_reads_before_updates(equation, sources, vertex)
        return vertex

    def _keep_reads_before_updates(self, equation: Equation, sources: list[Atom], vertex: _Vertex) -> None:
        """A small read that is put off past an update would leave that a copy of the whole to make."""
        for index, _ in updated_operands(equation):
            for reader in self._small_readers.pop(sources[index], ()):
                reader.precedes(vertex)
        size = max((value_of(x.type.numel) for x in equation.outputs), default=0)
        for source in sources:
            if isinstance(source, Var) and (vertex.work is equation or size < value_of(source.type.numel)):
                self._small_readers[source].append(vertex)

    @property
    def has_pieces(self) -> bool:
        return any(node.pieces or any(read.unrolls for read in reads) for node, reads in self._reads.items())

    def fuse_with_readers(self, totals: bool) -> bool:
        """Without `totals`, reductions to one number stay apart: fusing them gains little, and may block more."""
        changed = False
        refused: set[tuple[_Vertex, _Vertex]] = set()
        for output, producer in reversed(self._nodes.items()):
            if not totals and producer.domain and not producer.output_axes:
                continue
            readers = {self._vertex_of[node.output]: node for node, _ in self._readers.get(output, ())}
            for reader in sorted(readers, key=lambda vertex: vertex.position)[:_SEARCH_LIMIT]:
                pair = self._vertex_of[output], self._vertex_of[readers[reader].output]
                if pair[0] is not pair[1] and pair not in refused:
                    if self._merge(*pair, []):
                        changed = True
                    else:
                        refused.add(pair)
        return changed

    def fuse_siblings(self) -> bool:
        """Equations that read all of one stored tensor read it once."""
        changed = False
        for source, readers in self._readers.items():
            whole = [
                (node, read.nest)
                for node, read in readers
                if read.nest and not node.pieces and extent(node.domain) == source.type.numel
            ]
            for pair in itertools.pairwise(whole):
                (a, a_nest), (b, b_nest) = sorted(
                    pair, key=lambda item: self._vertex_of[item[0].output].position
                )
                first, second = self._vertex_of[a.output], self._vertex_of[b.output]
                changed |= first is not second and self._merge(first, second, [(a_nest, b_nest)])
        return changed

    def inline_producers(self) -> None:
        """From first to last, move each kernel that only one other reads into that one, if it can compute it."""
        for vertex in sorted(self.vertices, key=lambda vertex: vertex.position):
            if len(vertex.after) != 1:
                continue
            (reader,) = vertex.after
            group, into = vertex.work, reader.work
            if not isinstance(group, Group) or not isinstance(into, Group):
                continue
            edges = {
                (source, node): None
                for source in group.nodes
                for node, _ in self._readers.get(source.output, ())
                if self._vertex_of[node.output] is reader
            }
            leaving, readers = {source for source, _ in edges}, [node for _, node in edges]
            if len(leaving) != 1 or any(node.output in self._results for node in group.nodes):
                continue
            if can_inline(group, leaving.pop(), into, readers, self._producers):
                self._vertex_of.update({node.output: reader for node in group.nodes})
                into.inline(group)
                _contract(vertex, reader, [], [])
                self.vertices.remove(vertex)

    def _merge(self, first: _Vertex, second: _Vertex, links: list[Link]) -> bool:
        assert isinstance(first.work, Group) and isinstance(second.work, Group)
        if not self.joins_pieces and (first.work.is_copy or second.work.is_copy):
            return False
        downstream = _between(first, second, forward=True)
        upstream = _between(second, first, forward=False) if downstream else []
        if downstream is None or upstream is None:
            return False
        used = []
        for node, read in self._edges(first, second):
            if read.nest is None:
                return False
            links.append((node.output_axes, read.nest))
            used.append(node)
        if not self.joins_pieces and any(unrolled(nest) for link in links for nest in link):
            return False
        nodes = first.work.nodes
        if not second.work.absorb(first.work, links, used):
            return False
        self._vertex_of.update({node.output: second for node in nodes})
        _contract(first, second, upstream, downstream)
        self.vertices.remove(first)
        return True

    def _edges(self, first: _Vertex, second: _Vertex) -> Iterator[tuple[Node, Read]]:
        """Each read by `second` of a node of `first`, found from the smaller side."""
        assert isinstance(first.work, Group) and isinstance(second.work, Group)
        if (
            len(first.work.nodes) == 1
            and len(readers := self._readers.get(first.work.nodes[0].output, [])) < _SEARCH_LIMIT
        ):
            reads = [read for node, read in readers if self._vertex_of[node.output] is second]
        else:
            reads = [read for node in second.work.nodes for read in self._reads[node]]
        return (
            (self._nodes[read.source], read) for read in reads if self._vertex_of.get(read.source) is first
        )


def _between(start: _Vertex, end: _Vertex, forward: bool) -> list[_Vertex] | None:
    """What `start` reaches among the vertices placed between it and `end`. None if one of them reaches `end`."""
    low, high = sorted((start.position, end.position))
    found: dict[_Vertex, None] = {}
    pending = [start]
    while pending:
        vertex = pending.pop()
        neighbours = vertex.after if forward else vertex.before
        if (vertex is not start and end in neighbours) or len(found) > _SEARCH_LIMIT:
            return None
        fresh = [other for other in neighbours if low < other.position < high and other not in found]
        found.update(dict.fromkeys(fresh))
        pending += fresh
    return sorted(found, key=lambda vertex: vertex.position) if len(found) <= _SEARCH_LIMIT else None


def _contract(first: _Vertex, second: _Vertex, upstream: list[_Vertex], downstream: list[_Vertex]) -> None:
    """Make `second` stand for both, and reassign the affected positions so that the order stays valid."""
    for other in first.before:
        other.after.remove(first)
        other.precedes(second)
    for other in first.after:
        other.before.remove(first)
        if other is not second:
            second.precedes(other)
    positions = sorted(vertex.position for vertex in (first, second, *upstream, *downstream))
    del positions[len(upstream)]
    for vertex, position in zip((*upstream, second, *downstream), positions, strict=True):
        vertex.position = position


def fuse(program: Program, places: Mapping[Atom, Place], target: Target | None) -> list[Group | Equation]:
    """The program's work in an order in which it can run. Views and iotas are left to whoever reads them."""
    graph = _Graph(program, places, target)
    for totals, pieces in [(False, False), *[(False, True)] * graph.has_pieces, (True, True)]:
        graph.joins_pieces = pieces
        for _ in range(_ROUNDS):
            if not (graph.fuse_with_readers(totals) or graph.fuse_siblings()):
                break
    graph.inline_producers()
    work = (vertex.work for vertex in sorted(graph.vertices, key=lambda vertex: vertex.position))
    return [item.nodes[0].equation if isinstance(item, Group) and item.is_copy else item for item in work]
