"""The equations that give a batch of sums of outer products, and those that can do without forming one."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from functrace import primitives as p
from functrace.compiler.contractions import modes as m
from functrace.compiler.contractions.factored import Factored
from functrace.compiler.contractions.modes import Role
from functrace.compiler.contractions.terms import OneHot, Terms
from functrace.compiler.kinds import is_zero, through_views
from functrace.ir import Atom, Equation, Literal, Primitive, Shape, zeros
from functrace.ir.sizes import are_same, value_of
from functrace.ir.types import FLOAT

# Fewer elements than this cost less than the steps that would avoid them.
_MIN_ELEMENTS = 1 << 14

Result = Factored | Atom | None


def _patches(x: Atom, windows: Shape, taps: Shape, sliding: p.Sliding) -> Atom:
    """What each window of a convolution reads: [groups, examples * windows, taps * inputs]."""
    rank, (examples, channels) = len(taps), x.shape[:2]
    x = p.permute(x, (*range(2, x.ndim), 0, 1))
    shape, positions = (*windows, *taps), []
    for axis, (stride, pad, gap) in enumerate(zip(*sliding[:3], strict=True)):
        padded = (*x.shape[:axis], x.shape[axis] + 2 * pad, *x.shape[axis + 1 :])
        x = p.update_slice(zeros(x.type.with_shape(padded)), x, axis, pad)
        positions.append(p.iota(shape, axis, x.device) * stride + p.iota(shape, rank + axis, x.device) * gap)
    groups, inputs = sliding.groups, channels // sliding.groups
    read = p.reshape(p.gather(x, *positions), (math.prod(windows), math.prod(taps), examples, groups, inputs))
    return p.reshape(
        p.permute(read, (3, 2, 0, 1, 4)), (groups, examples * math.prod(windows), math.prod(taps) * inputs)
    )


def _source(terms: Terms, modes: m.Modes, result: Atom) -> Factored | None:
    has_every_role = len({mode.role for mode in modes}) == len(Role)
    return Factored((terms,), modes, result.type, result.dtype) if has_every_role else None


class Rules:
    """Each rule emits what it needs, and gives the result by its factors, or as a value, or None."""

    def __init__(self, producers: Mapping[Atom, Equation]) -> None:
        self.factored: dict[Atom, Factored] = {}
        self._producers = producers
        self._sources: dict[Primitive, Callable[..., Factored | None]] = {
            p.matmul_p: self._matrix_products,
            p.mul: self._outer_products,
            p.convolution_weight: self._grouped_convolution,
            p.scatter_add: self._scattered_rows,
            p.embedding_backward: self._stacked_tables,
        }
        self._readers: dict[Primitive, Callable[..., Result]] = {
            p.reshape_p: lambda x, shape: self.factored[x].reshaped(shape),
            p.permute_p: lambda x, order: self.factored[x].permuted(order),
            p.convert_p: lambda x, dtype: self.factored[x].converted(dtype),
            p.sum_p: lambda x, axes: self.factored[x].summed(axes),
            p.power_p: lambda x, exponent: self._mul(x, x) if exponent == 2 else None,
            p.neg: lambda x: self._scaled(p.mul, x, Literal(-1, x.type)),
            p.div: lambda x, y: self._scaled(p.div, x, y),
            p.mul: self._mul,
            p.add: self._add,
            p.sub: self._sub,
            p.where: self._where,
            p.matmul_p: self._matmul,
        }

    def source(self, equation: Equation) -> Factored | None:
        rule = self._sources.get(equation.primitive)
        if rule is None:
            return None
        (result,) = equation.outputs
        if result.dtype not in FLOAT or value_of(result.type.numel) < _MIN_ELEMENTS:
            return None
        if any(0 in x.shape for x in equation.operands):
            return None
        return rule(result, *equation.operands, **equation.params)

    def reader(self, equation: Equation) -> Result:
        """For an equation with an operand that is factored."""
        rule = self._readers.get(equation.primitive)
        return rule(*equation.operands, **equation.params) if rule else None

    def _made_by(self, x: Atom, primitive: Primitive) -> Equation | None:
        equation = self._producers.get(x)
        return equation if equation is not None and equation.primitive is primitive else None

    def _unbroadcast(self, x: Atom) -> tuple[Atom, Shape] | None:
        """What `x` repeats, and along which of its dimensions that varies."""
        if isinstance(x, Literal):
            return Literal(x.value, x.type.with_shape(())), ()
        broadcast = self._made_by(x, p.broadcast_p)
        return (broadcast.operands[0], broadcast.params["dims"]) if broadcast else None

    def _matrix_products(self, result: Atom, a: Atom, b: Atom) -> Factored | None:
        batch, (rows, length), columns = math.prod(a.shape[:-2]), a.shape[-2:], b.shape[-1]
        left, right = (
            p.transposed(p.reshape(a, (batch, rows, length))),
            p.reshape(b, (batch, length, columns)),
        )
        return _source(Terms(left, right), m.in_order(zip(Role, (batch, rows, columns), strict=True)), result)

    def _outer_products(self, result: Atom, x: Atom, y: Atom) -> Factored | None:
        left, right = self._unbroadcast(x), self._unbroadcast(y)
        if left is None or right is None or not (left[1] and right[1]):
            return None
        shared = [dim for dim in left[1] if dim in right[1]]
        roles = dict.fromkeys(left[1], Role.ROW) | dict.fromkeys(right[1], Role.COLUMN)
        roles |= dict.fromkeys(shared, Role.BATCH)
        if any(dim not in roles and size != 1 for dim, size in enumerate(result.shape)):
            return None

        def side(vectors: Atom, dims: Shape) -> Atom:
            own = [dim for dim in dims if dim not in shared]
            batch, elements = (math.prod(result.shape[dim] for dim in some) for some in (shared, own))
            return p.reshape(p.permute(vectors, map(dims.index, shared + own)), (batch, 1, elements))

        modes = m.in_order((roles[dim], result.shape[dim]) for dim in sorted(roles))
        return _source(Terms(side(*left), side(*right)), modes, result)

    def _grouped_convolution(
        self, result: Atom, x: Atom, y: Atom, size: Shape, sliding: p.Sliding
    ) -> Factored | None:
        """`vmap` makes each example a group."""
        groups, windows = sliding.groups, math.prod(y.shape[2:])
        if groups == 1:
            return None
        examples, outputs, inputs = y.shape[0], y.shape[1] // groups, result.shape[1]
        left = p.permute(p.reshape(y, (examples, groups, outputs, windows)), (1, 0, 3, 2))
        left = p.reshape(left, (groups, examples * windows, outputs))
        columns = m.in_order([(Role.COLUMN, math.prod(size)), (Role.COLUMN, inputs)])[::-1]
        modes = m.in_order([(Role.BATCH, groups), (Role.ROW, outputs)]) + columns
        return _source(Terms(left, _patches(x, y.shape[2:], size, sliding)), modes, result)

    def _tables(self, result: Atom, rows: Atom, index: Atom, size: int) -> Factored | None:
        """For each position along the first dimension of `index`, a table of `size` rows that are added up."""
        batch, length, columns = (
            index.shape[0],
            math.prod(index.shape[1:]),
            math.prod(rows.shape[index.ndim :]),
        )
        left = OneHot(p.reshape(index, (batch, length)), size, zeros(rows.type.with_shape([batch])))
        modes = m.in_order(zip(Role, (batch, size, columns), strict=True))
        return _source(Terms(left, p.reshape(rows, (batch, length, columns))), modes, result)

    def _along_batch(self, index: Atom) -> Atom | None:
        """The vector that `index` repeats, if it varies only along its first dimension."""
        vector, dims = self._unbroadcast(index) or (index, tuple(range(index.ndim)))
        return vector if dims == (0,) else None

    def _scattered_rows(self, result: Atom, table: Atom, rows: Atom, *indices: Atom) -> Factored | None:
        if not is_zero(table) or len(indices) != 2:
            return None
        example = self._along_batch(indices[0])
        if (
            example is None
            or not self._made_by(example, p.iota_p)
            or not are_same(example.shape, table.shape[:1])
        ):
            return None
        return self._tables(result, rows, indices[1], table.shape[1])

    def _stacked_tables(self, result: Atom, rows: Atom, index: Atom, size: int) -> Factored | None:
        """`vmap` lays the tables end to end, and adds `example * rows in a table` to indices that were checked."""
        shifted = self._made_by(index, p.add)
        starts = self._along_batch(shifted.operands[0]) if shifted else None
        product = self._made_by(starts, p.mul) if starts else None
        if not (shifted and product and self._made_by(product.operands[0], p.iota_p)):
            return None
        step, own = product.operands[1], shifted.operands[1]
        if not isinstance(step, Literal) or not are_same([step.value * index.shape[0]], [size]):
            return None
        height = int(step.value.real)
        return self._tables(result, rows, own, height) if self._is_below(own, height) else None

    def _is_below(self, index: Atom, limit: int) -> bool:
        """Whether a check has found `0 <= index < limit`."""
        check = self._made_by(through_views(index, self._producers)[0], p.check_p)
        both = self._made_by(check.operands[1], p.bitwise_and) if check else None
        if not (check and both):
            return False
        low, high = self._made_by(both.operands[0], p.le), self._made_by(both.operands[1], p.lt)
        if not (low and high) or not low.operands[1] is high.operands[0] is check.operands[0]:
            return False
        bounds = [x.value for x in (low.operands[0], high.operands[1]) if isinstance(x, Literal)]
        return bounds == [0, limit]

    def _scaled(self, operator: Any, x: Atom, factor: Atom) -> Factored | None:
        repeated = self._unbroadcast(factor)
        return self.factored[x].scaled(operator, *repeated) if repeated and x in self.factored else None

    def _mul(self, x: Atom, y: Atom) -> Factored | None:
        if x in self.factored and y in self.factored:
            return self.factored[x].times(self.factored[y])
        return self._scaled(p.mul, x, y) or self._scaled(p.mul, y, x)

    def _add(self, x: Atom, y: Atom) -> Factored | None:
        if x in self.factored and y in self.factored:
            return self.factored[x].plus(self.factored[y])
        kept, other = (x, y) if x in self.factored else (y, x)
        return self.factored[kept] if is_zero(other) else None

    def _sub(self, x: Atom, y: Atom) -> Factored | None:
        negated = self._scaled(p.mul, y, Literal(-1, y.type)) if x in self.factored else None
        return self.factored[x].plus(negated) if negated else None

    def _where(self, condition: Atom, x: Atom, y: Atom) -> Factored | None:
        repeated, some = self._unbroadcast(condition), self.factored.get(x) or self.factored[y]
        first, second = (self.factored.get(z) or self._filled(some, z) for z in (x, y))
        if not (repeated and first and second):
            return None
        if chosen := first.where(*repeated, second):
            return chosen
        first, second = first.where(*repeated, first.zeroed()), second.zeroed().where(*repeated, second)
        return first.plus(second) if first and second else None

    def _filled(self, like: Factored, x: Atom) -> Factored | None:
        repeated = self._unbroadcast(x)
        return like.filled(*repeated) if repeated else None

    def _matmul(self, a: Atom, b: Atom) -> Result:
        """A product with a vector is a weighted sum, or a norm. `einsum` and `tensordot` come to these."""
        stack, length = a.shape[:-2], a.shape[-1]
        shape, last = (*stack, a.shape[-2], b.shape[-1]), len(stack)
        product: Factored | None
        if a in self.factored and b in self.factored:
            vectors: Sequence[Factored] = [self.factored[x].reshaped((*stack, length)) for x in (a, b)]
            product, axis = vectors[0].times(vectors[1]) if shape[-2] == shape[-1] == 1 else None, last
        else:
            matrices, weights, axis = (b, a, last) if b in self.factored else (a, b, last + 1)
            if shape[axis] != 1:
                return None
            weights = p.reshape(weights, (*stack, length))
            product = self.factored[matrices].scaled(p.mul, weights, (*range(last), axis))
        total = product.summed((axis,)) if product else None
        if isinstance(total, Atom):
            return p.reshape(total, shape)
        return total.reshaped(shape) if total else None
