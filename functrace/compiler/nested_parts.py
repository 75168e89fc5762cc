"""A small part of a part, read or written in one step.

`table[i, j] = x` is traced as: read a row, write into it, and write it back. That would cost the whole row.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

from functrace import primitives as p
from functrace.compiler.axes import ZERO, Affine, Axis, Coordinates, combined, coordinates_in_operand
from functrace.compiler.kinds import through_views, whole_source
from functrace.compiler.updates import is_small_part
from functrace.ir import Atom, Equation, Program, Shape, TensorType, current_builder, replay
from functrace.ir.builder import rewrite
from functrace.ir.sizes import value_of
from functrace.ir.strides import Strides

_UPDATES = (p.update_slice_p, p.scatter, p.scatter_add)
# torch copies this many elements in the time that it takes to set up a scatter.
_MIN_FOR_TORCH = 1 << 17


class _Part(NamedTuple):
    """Elements of `tensor`, as a function of axes that stand for an index or for a dimension of their own."""

    tensor: Atom
    coordinates: Coordinates

    @property
    def key(self) -> Hashable:
        return self.tensor, *(x.key for x in self.coordinates)


class _Parts:
    def __init__(self, least: int) -> None:
        self._least = least
        self.producers: dict[Atom, Equation] = {}
        self._index_axes: dict[Hashable, Axis] = {}
        self._meanings: dict[Hashable, Atom | int] = {}  # of each axis: an index, or a dimension of the part
        # The values that have been updated, which a read must not keep alive any longer.
        self.outdated: set[Atom] = set()
        self._replaced: dict[Atom, Atom] = {}
        self.has_merged = False

    def _whole(self, shape: Shape) -> Coordinates:
        axes = [Axis(size) for size in shape]
        self._meanings.update((axis, dim) for dim, axis in enumerate(axes))
        return [Affine({axis: 1}) if axis.size != 1 else ZERO for axis in axes]

    def _indexed(self, table: Atom, indices: Sequence[Atom], at: Coordinates) -> _Part:
        """What `gather(table, *indices)` has at the coordinates `at`."""
        axes = [
            self._index_axes.setdefault(key, Axis(key[1])) for key in zip(indices, table.shape, strict=False)
        ]
        self._meanings.update(zip(axes, indices, strict=True))
        return _Part(
            table, [*(Affine({axis: 1}) if axis.size != 1 else ZERO for axis in axes), *at[indices[0].ndim :]]
        )

    def _written(self, update: Equation, at: Coordinates) -> _Part:
        """Where an update puts the elements `at` of its second operand."""
        table, _, *indices = update.operands
        if update.primitive is not p.update_slice_p:
            return self._indexed(table, indices, at)
        axis, start, step = (update.params[name] for name in ("axis", "start", "step"))
        return _Part(table, [*at[:axis], combined([at[axis]], [step], start), *at[axis + 1 :]])

    def _traced(self, part: _Part, end: Atom | None = None) -> _Part | None:
        """The same elements, back through views and lookups of one position to `end`, or as far as those go."""
        tensor, at = part
        while tensor is not end and (producer := self.producers.get(tensor)):
            first, *indices = producer.operands or [tensor]
            if producer.primitive in (p.slice_p, p.permute_p, p.reshape_p):
                closer = coordinates_in_operand(producer, at)
                if closer is None:
                    return None
                tensor, at = first, closer
            elif producer.primitive is p.gather and not indices[0].shape:
                tensor, at = self._indexed(first, indices, at)
            else:
                break
        # A reshape may have split an axis into parts that stand for nothing.
        is_known = all(axis in self._meanings for x in at for axis in x.resolved().terms)
        return _Part(tensor, at) if is_known and end in (None, tensor) else None

    def _indices(self, part: _Part, shape: Shape) -> list[Atom]:
        """Emit those with which a gather of this `shape` reads `part`."""
        type = TensorType(shape, torch.int64, part.tensor.device)

        def positions(axis: Hashable) -> Atom:
            meaning = self._meanings[axis]
            if isinstance(meaning, int):
                return p.iota(shape, meaning, type.device)
            return p.broadcast_in_dim(meaning, shape, range(meaning.ndim))

        def index(coordinate: Affine) -> Atom:
            terms = (positions(axis) * step for axis, step in coordinate.terms.items())
            return functools.reduce(p.add, terms, p.constant_like(coordinate.offset, type))

        return list(map(index, part.coordinates))

    def _pays(self, part: Atom, outer: Atom) -> bool:
        return (
            bool(part.type.numel) and value_of(outer.type.numel) >= self._least and is_small_part(part, outer)
        )

    def _again(self, atom: Atom, old: Atom, new: Atom) -> Atom:
        """Emit the views and lookups that lead from `old` to `atom`, but from `new`."""
        if atom is old:
            return new
        first, *rest = (producer := self.producers[atom]).operands
        return self._replayed(producer, [self._again(first, old, new), *rest])

    def read(self, equation: Equation) -> Atom | None:
        """Emit a gather or a slice of a lookup as one gather."""
        (result,), (first, *indices) = equation.outputs, equation.operands
        source = through_views(first, self.producers)[0]
        lookup = self.producers.get(source)
        if not (lookup and lookup.primitive is p.gather and self._pays(result, source)):
            return None
        at = self._whole(result.shape)
        part = self._traced(self._indexed(first, indices, at) if indices else _Part(result, at))
        table = part and through_views(part.tensor, self.producers)[0]
        if part is None or table is source or table in self.outdated:
            return None
        return p.gather(part.tensor, *self._indices(part, result.shape))

    def write(self, outer: Equation) -> Atom | None:
        """Emit an update that only writes back an updated part as one scatter."""
        table, block, *indices = outer.operands
        inner = self.producers.get(updated := whole_source(block, self.producers))
        if inner is None or inner.primitive not in _UPDATES or any(x.shape for x in indices):
            return None
        if outer.primitive is p.scatter_add or not self._pays(updates := inner.operands[1], block):
            return None
        at, base = self._whole(block.shape), whole_source(table, self.producers)
        in_inner = self._traced(_Part(block, at), updated)
        read = in_inner and self._traced(_Part(inner.operands[0], in_inner.coordinates), base)
        written = self._traced(self._written(outer, at), base)
        part = self._traced(self._written(inner, self._whole(updates.shape)), base)
        if not (read and written and part and read.key == written.key):
            return None
        scatter = p.scatter_add if inner.primitive is p.scatter_add else p.scatter
        result = scatter(base, updates, *self._indices(part, updates.shape))
        # Whoever still reads the updated part reads it from the result.
        self._replaced[updated] = self._again(inner.operands[0], base, result)
        return self._again(table, base, result)

    def _current(self, atom: Atom) -> Atom:
        """`atom`, or if it is read from a value that has been replaced, the same from its replacement."""
        if atom in self._replaced:
            return self._current(self._replaced[atom])
        producer = self.producers.get(atom)
        if producer is None or not (producer.primitive.view or producer.primitive is p.gather):
            return atom
        first, *rest = producer.operands
        if (newer := self._current(first)) is first:
            return atom
        self._replaced[atom] = self._replayed(producer, [newer, *rest])
        return self._replaced[atom]

    def _replayed(self, equation: Equation, operands: Sequence[Atom]) -> Atom:
        (result,) = replay(equation, operands)
        self.producers[result] = current_builder().equations[-1]
        return result

    def emit(self, equation: Equation, operands: list[Atom]) -> Sequence[Atom]:
        equations = current_builder().equations
        results = replay(equation, [*map(self._current, operands)] if self._replaced else operands)
        count, equation = len(equations), equations[-1]
        self.producers.update(dict.fromkeys(results, equation))
        merged = None
        if equation.primitive in (p.gather, p.slice_p):
            merged = self.read(equation)
        elif equation.primitive in _UPDATES:
            merged = self.write(equation)
            self.outdated.add(whole_source(equation.operands[0], self.producers))
        self.has_merged |= merged is not None
        self.producers.update((x, new) for new in equations[count:] for x in new.outputs)
        return results if merged is None else [merged]


def with_nested_parts_merged(program: Program, _: Sequence[Strides], least: int | None = None) -> Program:
    """Only parts of at least `least` elements are spared."""
    kinds = (equation.primitive for equation in program.equations)
    if not any(primitive is p.gather or primitive in _UPDATES for primitive in kinds):
        return program
    parts = _Parts(_MIN_FOR_TORCH if least is None else least)
    merged = rewrite(program, parts.emit)
    return merged if parts.has_merged else program
